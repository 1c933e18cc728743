//! The caller against a server that fails on demand.
#![cfg(test)]

use std::{sync::Arc, time::Duration};

use kubemoor_model::{Cloud, CloudError, ErrorClass, Permit};
use kubemoor_sim::{
    CallKind, Effect, Fault, Listen, Operation, Request, Response, Server, Service,
};
use kubemoor_transport::{Access, Call, CallMetrics, Caller, Reply, metadata_client};

struct Agreeable;

impl Service for Agreeable {
    fn operation(&self, _: &Request) -> Operation {
        Operation::new(CallKind::Read, "Any")
    }

    async fn handle(&self, _: Request) -> Response {
        Response::empty(200)
    }
}

async fn start() -> (Server, Caller) {
    let server = Server::start(Listen::HTTP, Arc::new(Agreeable))
        .await
        .unwrap();
    let metrics = CallMetrics::register(&mut Default::default(), Cloud::Azure);
    (server, Caller::new(metadata_client().unwrap(), metrics))
}

async fn send(server: &Server, caller: &Caller, access: Access<'_>) -> Result<(), ErrorClass> {
    let outcome = send_to(server, caller, ("Any", "/"), access).await;
    outcome.map_err(|error| error.class)
}

async fn send_to(
    server: &Server,
    caller: &Caller,
    (operation, path): (&str, &str),
    access: Access<'_>,
) -> Result<(), CloudError> {
    let call = Call {
        operation,
        access,
        quotas: &[],
    };
    let url = format!("{}{path}", server.url());
    let build = || async { Ok(caller.client().post(&url).build().unwrap()) };
    let judge = |reply: &Reply| match reply.status.as_u16() {
        200 => Ok(()),
        409 => Err(CloudError::new(ErrorClass::Busy, "not now")),
        429 => Err(CloudError::new(ErrorClass::Throttled, "slow down")),
        _ => Err(CloudError::new(ErrorClass::Transient, "down")),
    };
    caller.send(call, build, judge).await.map(drop)
}

#[tokio::test]
async fn after_a_429_no_worker_calls_until_retry_after_has_passed() {
    let (server, caller) = start().await;
    server.inject(Fault::respond(Response::empty(429).with_header("retry-after", 2)).times(1));
    let first = send(&server, &caller, Access::Read);
    tokio::pin!(first);
    // The first call is left waiting once it has had time to take in the reply.
    while server
        .log()
        .calls()
        .first()
        .is_none_or(|call| call.status.is_none())
    {
        let _ = tokio::time::timeout(Duration::from_millis(50), &mut first).await;
    }
    let _ = tokio::time::timeout(Duration::from_millis(500), &mut first).await;
    assert_eq!(send(&server, &caller, Access::Read).await, Ok(()));
    let calls = server.log().calls();
    assert!(calls[1].at - calls[0].at >= Duration::from_secs(2));
}

#[tokio::test]
async fn a_lost_reply_repeats_a_read_but_never_a_write() {
    let (server, caller) = start().await;
    server.inject(Fault::new(Effect::LoseReply).times(1));
    assert_eq!(send(&server, &caller, Access::Read).await, Ok(()));
    assert_eq!(server.log().count_of("Any"), 2);

    server.inject(Fault::new(Effect::LoseReply).times(1));
    let outcome = send(&server, &caller, Access::Write(&Permit::unlimited())).await;
    assert_eq!(outcome, Err(ErrorClass::OutcomeUnknown));
    assert_eq!(server.log().count_of("Any"), 3);
}

#[tokio::test]
async fn without_a_permit_no_write_leaves() {
    let (server, caller) = start().await;
    let permit = Permit::unlimited();
    permit.revoke();
    assert_eq!(
        send(&server, &caller, Access::Write(&permit)).await,
        Err(ErrorClass::Denied)
    );
    assert_eq!(server.log().count_of("Any"), 0);
}

#[tokio::test]
async fn a_long_pause_fails_its_own_kind_of_call_at_once_and_no_other() {
    // The calls that go through: another resource, another operation.
    for (status, words, spared) in [
        (429, "slow down", [false, true]),
        (409, "not now", [true, true]),
    ] {
        let (server, caller) = start().await;
        let reply = Response::empty(status).with_header("retry-after", 1200);
        server.inject(Fault::respond(reply).times(1));
        let read = |call| send_to(&server, &caller, call, Access::Read);
        for _ in 0..3 {
            let error = read(("Get", "/a")).await.unwrap_err();
            assert_eq!(error.message, words);
            assert!(!error.is_ordinary_wait(Duration::ZERO));
        }
        assert_eq!(server.log().count_of("Any"), 1);
        let others = [read(("Get", "/b")).await, read(("List", "/a")).await];
        assert_eq!(others.map(|it| it.is_ok()), spared);
    }
}
