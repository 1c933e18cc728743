//! The SDK's HTTP calls, over our own clients.
//!
//! Its own client would send metadata requests through a proxy, and ignore `AWS_CA_BUNDLE`.

use std::time::Duration;

use aws_smithy_runtime_api::client::{
    http::{
        HttpConnector, HttpConnectorFuture, SharedHttpClient, SharedHttpConnector, http_client_fn,
    },
    orchestrator::{HttpRequest, HttpResponse},
    result::ConnectorError,
};
use aws_smithy_types::body::SdkBody;
use kubemoor_transport::{Reply, describe_failure};
use reqwest::Client;
use url::{Host, Url};

const BODY_LIMIT: usize = 1 << 20;
/// What upstream's SDK gives a call to instance metadata.
const METADATA_TIMEOUT: Duration = Duration::from_secs(5);
/// What upstream gives any other call. An agent may itself have to ask AWS before it answers.
const AGENT_TIMEOUT: Duration = Duration::from_secs(30);
const TOKEN_PATH: &str = "/latest/api/token";
const TOKEN_HEADER: &str = "x-aws-ec2-metadata-token";

#[derive(Clone, Debug)]
pub(super) struct Connector {
    pub(super) cloud: Client,
    /// Knows no proxy.
    pub(super) direct: Client,
}

impl Connector {
    pub(super) fn into_http_client(self) -> SharedHttpClient {
        let shared = SharedHttpConnector::new(self);
        http_client_fn(move |_, _| shared.clone())
    }

    async fn exchange(self, request: HttpRequest) -> Result<HttpResponse, ConnectorError> {
        let url = Url::parse(request.uri()).map_err(|error| ConnectorError::user(error.into()))?;
        let for_metadata = url.path() == TOKEN_PATH || request.headers().contains_key(TOKEN_HEADER);
        let method = request
            .method()
            .parse()
            .map_err(|error| ConnectorError::user(Box::new(error)))?;
        let mut builder = if for_metadata {
            self.direct.request(method, url).timeout(METADATA_TIMEOUT)
        } else if is_local(&url) {
            self.direct.request(method, url).timeout(AGENT_TIMEOUT)
        } else {
            self.cloud.request(method, url)
        };
        for (name, value) in request.headers() {
            builder = builder.header(name, value);
        }
        let body = request.body().bytes().unwrap_or_default().to_vec();
        let sent = builder.body(body).send().await;
        let response = sent.map_err(|error| ConnectorError::io(describe_failure(error).into()))?;
        let reply = Reply::read(response, BODY_LIMIT).await;
        to_sdk(reply.map_err(|error| ConnectorError::io(error.into()))?)
    }
}

impl HttpConnector for Connector {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        HttpConnectorFuture::new(self.clone().exchange(request))
    }
}

/// Whether `url` is that of an agent on this machine, such as the one for Pod Identity.
fn is_local(url: &Url) -> bool {
    url.scheme() == "http"
        && match url.host() {
            Some(Host::Ipv4(ip)) => ip.is_loopback() || ip.is_link_local(),
            Some(Host::Ipv6(ip)) => ip.is_loopback() || ip.segments().starts_with(&[0xfd00, 0xec2]),
            Some(Host::Domain(name)) => name == "localhost",
            None => false,
        }
}

fn to_sdk(reply: Reply) -> Result<HttpResponse, ConnectorError> {
    let mut response = http::Response::new(SdkBody::from(reply.body));
    *response.status_mut() = reply.status;
    *response.headers_mut() = reply.headers;
    HttpResponse::try_from(response).map_err(|error| ConnectorError::other(error.into(), None))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn local_agents_skip_the_proxy() {
        let local = |url| is_local(&Url::parse(url).unwrap());
        assert!(local("http://169.254.170.23/v1/credentials") && local("http://[fd00:ec2::23]/"));
        assert!(!local("https://sts.eu-west-1.amazonaws.com/") && !local("http://10.0.0.1/"));
    }
}
