//! The server's log and faults, around a service that counts what reaches it.
#![cfg(test)]

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use kubemoor_sim::{
    CallKind, Effect, Fault, Listen, Operation, Request, Response, Server, Service,
};

#[derive(Default)]
struct Counter(AtomicUsize);

impl Service for Counter {
    fn operation(&self, request: &Request) -> Operation {
        match request.method.as_str() {
            "GET" => Operation::new(CallKind::Read, "Get"),
            _ => Operation::new(CallKind::Write, "Put"),
        }
    }

    async fn handle(&self, request: Request) -> Response {
        self.0.fetch_add(1, Ordering::SeqCst);
        Response::text(200, request.param("say").unwrap_or_default())
    }
}

async fn start() -> (Server, Arc<Counter>, reqwest::Client) {
    let counter = Arc::<Counter>::default();
    let server = Server::start(Listen::HTTPS, counter.clone()).await.unwrap();
    let ca = reqwest::Certificate::from_pem(server.ca_pem().unwrap().as_bytes()).unwrap();
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([ca]);
    (server, counter, client.build().unwrap())
}

#[tokio::test]
async fn a_fault_strikes_only_the_calls_it_names() {
    let (server, _, client) = start().await;
    server.inject(
        Fault::status(429)
            .on_method("PUT")
            .on_path("/A")
            .after(1)
            .times(1),
    );
    for (method, path) in [
        ("GET", "a"),
        ("PUT", "b"),
        ("PUT", "a"),
        ("PUT", "a"),
        ("PUT", "a"),
    ] {
        let url = format!("{}/{path}", server.url());
        client
            .request(method.parse().unwrap(), url)
            .send()
            .await
            .unwrap();
    }
    let statuses: Vec<_> = server
        .log()
        .calls()
        .iter()
        .flat_map(|call| call.status)
        .collect();
    assert_eq!(statuses, [200, 200, 200, 429, 200]);
    assert_eq!(server.log().count(CallKind::Write), 4);
    server.log().reset();
    assert!(server.log().summary().is_empty());
}

#[tokio::test]
async fn broken_connections_differ_in_whether_the_call_was_served() {
    let (server, counter, client) = start().await;
    let put = || client.put(format!("{}/?say=hello", server.url()));

    server.inject(Fault::new(Effect::DropConnection).times(1));
    put().send().await.unwrap_err();
    server.inject(Fault::new(Effect::Stall));
    let stalled = put().timeout(Duration::from_millis(200)).send().await;
    assert!(stalled.unwrap_err().is_timeout());
    server.clear_faults();
    assert_eq!(counter.0.load(Ordering::SeqCst), 0);

    server.inject(Fault::new(Effect::LoseReply).times(1));
    put().send().await.unwrap_err();
    server.inject(Fault::new(Effect::CutBody).times(1));
    put().send().await.unwrap().text().await.unwrap_err();
    assert_eq!(counter.0.load(Ordering::SeqCst), 2);
}

#[tokio::test]
async fn an_outage_refuses_connections_and_ends_on_the_same_port() {
    let (server, _, client) = start().await;
    let get = || client.get(format!("{}/?say=a%20b", server.url())).send();
    get().await.unwrap();
    server.begin_outage().await.unwrap();
    tokio::net::TcpStream::connect(server.address())
        .await
        .unwrap_err();
    get().await.unwrap_err();
    server.end_outage().unwrap();
    assert_eq!(get().await.unwrap().text().await.unwrap(), "a b");
}

#[tokio::test]
async fn a_silenced_connection_carries_nothing_and_a_new_one_works() {
    let (server, counter, client) = start().await;
    let get = || client.get(server.url());
    get().send().await.unwrap().bytes().await.unwrap();
    server.silence_connections();
    let on_the_old = get().timeout(Duration::from_millis(300)).send().await;
    assert!(on_the_old.unwrap_err().is_timeout());
    get().send().await.unwrap();
    assert_eq!(counter.0.load(Ordering::SeqCst), 2);
}
