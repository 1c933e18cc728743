//! A thin client of the Compute API. Paths are given from `projects/` on.

mod errors;
mod operations;

use std::time::Duration;

use http::HeaderMap;
use kubemoor_model::{CloudError, ErrorClass, decode_text};
use kubemoor_transport::{Access, Call, Caller, Pages, describe_failure};
use reqwest::{Request, RequestBuilder};
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::Value;

pub(crate) use errors::{is_code, is_forbidden, shows_absence};
pub(crate) use operations::Operation;

use crate::auth::Credentials;

/// A method of the API.
#[derive(Clone, Copy)]
pub(crate) struct Method {
    /// As the API's reference and IAM spell it.
    name: &'static str,
    /// As upstream's metrics spell it.
    metric: &'static str,
}

impl Method {
    pub(crate) const fn new(name: &'static str, metric: &'static str) -> Self {
        Self { name, metric }
    }
}

pub(crate) struct Compute {
    caller: Caller,
    credentials: Credentials,
    base: String,
}

/// One request, to be built anew for each try.
#[derive(Clone)]
struct Outgoing<'a> {
    method: Method,
    verb: http::Method,
    path: &'a str,
    query: Vec<(&'a str, &'a str)>,
    body: Option<&'a Value>,
    access: Access<'a>,
    timeout: Duration,
}

impl<'a> Outgoing<'a> {
    fn read(method: Method, path: &'a str) -> Self {
        Self {
            method,
            verb: http::Method::GET,
            path,
            query: Vec::new(),
            body: None,
            access: Access::Read,
            timeout: Duration::from_secs(30),
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Page<T> {
    items: Option<Vec<T>>,
    next_page_token: Option<String>,
}

impl Compute {
    /// `base` ends in a slash.
    pub(crate) fn new(caller: Caller, credentials: Credentials, base: String) -> Self {
        Self {
            caller,
            credentials,
            base,
        }
    }

    /// The given `fields` of one resource.
    pub(crate) async fn get<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        fields: &str,
    ) -> Result<T, CloudError> {
        let mut outgoing = Outgoing::read(method, path);
        outgoing.query.push(("fields", fields));
        self.send(&outgoing).await
    }

    /// One resource with all its fields, as an edit must send them back.
    pub(crate) async fn get_whole<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
    ) -> Result<T, CloudError> {
        self.send(&Outgoing::read(method, path)).await
    }

    /// The given `fields` of each resource in a collection: every page, or an error.
    pub(crate) async fn list<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        filter: Option<&str>,
        fields: &str,
    ) -> Result<Vec<T>, CloudError> {
        let fields = format!("items({fields}),nextPageToken");
        let mut first = Outgoing::read(method, path);
        first.query.push(("fields", &fields));
        first.query.extend(filter.map(|filter| ("filter", filter)));
        self.pages(first).await
    }

    /// The resources that match `filter`, with all their fields.
    pub(crate) async fn list_whole<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        filter: &str,
    ) -> Result<Vec<T>, CloudError> {
        let mut first = Outgoing::read(method, path);
        first.query.push(("filter", filter));
        self.pages(first).await
    }

    /// A listing that is asked for with a body.
    pub(crate) async fn search<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: &Value,
    ) -> Result<Vec<T>, CloudError> {
        let mut first = Outgoing::read(method, path);
        (first.verb, first.body) = (http::Method::POST, Some(body));
        self.pages(first).await
    }

    async fn pages<T: DeserializeOwned>(&self, first: Outgoing<'_>) -> Result<Vec<T>, CloudError> {
        let method = first.method;
        let mut items = Vec::new();
        let mut token: Option<String> = None;
        let mut pages = Pages::default();
        loop {
            let mut outgoing = first.clone();
            let query = &mut outgoing.query;
            query.extend(token.as_deref().map(|token| ("pageToken", token)));
            let (page, bytes): (Page<T>, _) = self.send_sized(&outgoing).await?;
            items.extend(page.items.unwrap_or_default());
            let Some(next) = page.next_page_token.filter(|next| !next.is_empty()) else {
                return Ok(items);
            };
            pages.turn(bytes, &next).map_err(|cause| {
                CloudError::new(ErrorClass::Transient, format!("{}: {cause}", method.name))
            })?;
            token = Some(next);
        }
    }

    /// Reads one item of a collection, only to see that it can be read.
    pub(crate) async fn peek(&self, method: Method, path: &str) -> Result<(), CloudError> {
        let mut outgoing = Outgoing::read(method, path);
        outgoing.query = vec![("maxResults", "1"), ("fields", "items(name)")];
        self.send::<Page<IgnoredAny>>(&outgoing).await.map(drop)
    }

    async fn send<T: DeserializeOwned>(&self, outgoing: &Outgoing<'_>) -> Result<T, CloudError> {
        self.send_sized(outgoing).await.map(|(value, _)| value)
    }

    /// Also gives the length of the reply.
    async fn send_sized<T: DeserializeOwned>(
        &self,
        outgoing: &Outgoing<'_>,
    ) -> Result<(T, usize), CloudError> {
        match self.send_with_token(outgoing).await {
            Err(error) if error.code == errors::UNAUTHENTICATED => {
                self.send_with_token(outgoing).await
            }
            outcome => outcome,
        }
    }

    async fn send_with_token<T: DeserializeOwned>(
        &self,
        outgoing: &Outgoing<'_>,
    ) -> Result<(T, usize), CloudError> {
        let method = outgoing.method;
        let call = Call {
            operation: method.metric,
            access: outgoing.access,
            quotas: &[],
        };
        // A token that expires while the call waits its turn costs no more than the second try.
        let token = self.credentials.headers().await?;
        let build = || async { self.build(outgoing, &token) };
        let judge = |reply: &_| errors::judge(method, reply);
        let reply = self.caller.send(call, build, judge).await;
        if matches!(&reply, Err(error) if error.code == errors::UNAUTHENTICATED) {
            self.credentials.discard(&token).await;
        }
        let body = reply?.body;
        let unreadable = |cause: &str| {
            let message = format!("{} gave a reply that can't be read: {cause}", method.name);
            CloudError::new(ErrorClass::Transient, message)
        };
        let text = decode_text(&body).map_err(|_| unreadable("it is not text"))?;
        let value = serde_json::from_str(&text).map(|value| (value, body.len()));
        value.map_err(|error| unreadable(&kubemoor_model::excerpt(&error.to_string())))
    }

    fn build(&self, outgoing: &Outgoing<'_>, token: &HeaderMap) -> Result<Request, CloudError> {
        let url = format!("{}{}", self.base, outgoing.path);
        let request = (self.caller.client())
            .request(outgoing.verb.clone(), url)
            .headers(token.clone())
            .query(&[("prettyPrint", "false")])
            .query(&outgoing.query)
            .timeout(outgoing.timeout);
        finish(match outgoing.body {
            Some(body) => request.json(body),
            // Google's front end answers 411 to a POST that doesn't state its length.
            None if outgoing.verb == http::Method::POST => request.header("content-length", 0),
            None => request,
        })
    }
}

/// Builds a request.
pub(crate) fn finish(request: RequestBuilder) -> Result<Request, CloudError> {
    let invalid = |error| CloudError::new(ErrorClass::Invalid, describe_failure(error));
    request.build().map_err(invalid)
}
