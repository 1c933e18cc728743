//! The client of Azure Resource Manager.

mod batch;
mod endpoints;
mod reply;
mod write;

use std::{sync::Arc, time::Duration};

pub(crate) use batch::{Batch, FEW, Resource, is_refusal, parent};
pub(crate) use endpoints::{CloudSetting, Endpoints};
use http::{
    HeaderValue,
    header::{ACCEPT, AUTHORIZATION, USER_AGENT},
};
use kubemoor_model::{CloudError, ErrorClass};
use kubemoor_transport::{Access, Call, Caller, Pages, Quota, Reply, describe_failure};
use parking_lot::Mutex;
pub(crate) use reply::{POOL_IN_USE, means_over_limit, or_default, parse};
use reqwest::{Client, Request, RequestBuilder};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::sync::Semaphore;
use url::Url;
pub(crate) use write::Expected;

use crate::auth::{SignIn, Tenant};

/// The header for a token of a second tenant, to whose resources a write refers.
const AUXILIARY: &str = "x-ms-authorization-auxiliary";

/// Bounds connections, and the memory of replies that are not yet parsed.
const READS_AT_ONCE: usize = 24;
/// Writes have slots of their own, so that those which wait for the quota hold up no read.
const WRITES_AT_ONCE: usize = 128;

/// A family of resources that share an API version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Api {
    Vms,
    ScaleSets,
    /// The interfaces and public IPs below a uniform scale set, which newer versions lack.
    ScaleSetNetwork,
    Network,
    /// Private link services, which Azure Stack has only in a later version than the rest.
    PrivateLinks,
    /// What a resource provider offers, such as zones.
    Providers,
}

impl Api {
    fn version(self, is_stack: bool) -> &'static str {
        match (self, is_stack) {
            (Self::Vms | Self::ScaleSets, false) => "2025-04-01",
            (Self::Network | Self::PrivateLinks, false) => "2025-05-01",
            (Self::ScaleSetNetwork, _) => "2018-10-01",
            (Self::Providers, _) => "2021-04-01",
            (Self::Vms, true) => "2017-12-01",
            (Self::ScaleSets, true) => "2019-07-01",
            (Self::Network, true) => "2018-11-01",
            (Self::PrivateLinks, true) => "2019-03-01",
        }
    }
}

/// A resource or a collection to call.
pub(crate) struct Target {
    /// The call's name in metrics and errors.
    pub(crate) operation: &'static str,
    api: Api,
    pub(crate) path: String,
    query: Vec<(&'static str, String)>,
    /// A write holds one of these until Azure has accepted it. Its operation needs none.
    pub(crate) turns: Option<Arc<Semaphore>>,
}

impl Target {
    pub(crate) fn new(operation: &'static str, api: Api, path: impl Into<String>) -> Self {
        Self {
            operation,
            api,
            path: path.into(),
            query: Vec::new(),
            turns: None,
        }
    }

    pub(crate) fn with(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.query.push((name, value.into()));
        self
    }
}

/// One page of a listing.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Page<T> {
    value: Vec<T>,
    next_link: Option<String>,
}

/// What a listing showed.
pub(crate) struct Listing<T> {
    pub(crate) items: Vec<T>,
    pub(crate) pages: usize,
}

/// Resource Manager, as one credential sees it.
pub(crate) struct Arm {
    caller: Caller,
    sign_in: SignIn,
    is_stack: bool,
    user_agent: Option<HeaderValue>,
    reads: Quota,
    writes: Quota,
    read_slots: Semaphore,
    write_slots: Semaphore,
}

impl Arm {
    pub(crate) fn new(caller: Caller, sign_in: SignIn, user_agent: Option<HeaderValue>) -> Self {
        Self {
            caller,
            is_stack: sign_in.cloud().is_stack,
            sign_in,
            user_agent,
            // Azure's documented buckets for one subscription and principal.
            reads: Quota::new(250, Duration::from_millis(40)),
            writes: Quota::new(200, Duration::from_millis(100)),
            read_slots: Semaphore::new(READS_AT_ONCE),
            write_slots: Semaphore::new(WRITES_AT_ONCE),
        }
    }

    pub(crate) fn is_stack(&self) -> bool {
        self.is_stack
    }

    pub(crate) async fn get<T: DeserializeOwned>(&self, target: &Target) -> Result<T, CloudError> {
        let url = self.url(target).await?;
        parse(target.operation, &self.read(target.operation, &url).await?)
    }

    /// Reads every page. If one fails, so does the listing.
    pub(crate) async fn list<T: DeserializeOwned>(
        &self,
        target: &Target,
    ) -> Result<Listing<T>, CloudError> {
        self.list_pages(target, usize::MAX).await
    }

    /// Reads the first `most` pages.
    pub(crate) async fn list_pages<T: DeserializeOwned>(
        &self,
        target: &Target,
        most: usize,
    ) -> Result<Listing<T>, CloudError> {
        let operation = target.operation;
        let invalid =
            |cause: &str| CloudError::new(ErrorClass::Invalid, format!("{operation}: {cause}"));
        let mut url = self.url(target).await?;
        let mut listing = Listing {
            items: Vec::new(),
            pages: 0,
        };
        let mut pages = Pages::default();
        loop {
            let reply = self.read(operation, &url).await?;
            let page: Page<T> = parse(operation, &reply)?;
            listing.items.extend(page.value);
            listing.pages += 1;
            let Some(link) = page.next_link.filter(|link| !link.is_empty()) else {
                return Ok(listing);
            };
            if listing.pages == most {
                return Ok(listing);
            }
            let next = same_origin(&url, &link).ok_or_else(|| {
                invalid("the next page is on another host, which must not get our token")
            })?;
            (pages.turn(reply.body.len(), next.as_str())).map_err(|cause| invalid(&cause))?;
            url = next;
        }
    }

    async fn url(&self, target: &Target) -> Result<Url, CloudError> {
        let mut url = self
            .sign_in
            .session(&self.caller, self.sign_in.tenant_of(&target.path))
            .await?
            .endpoints
            .arm
            .clone();
        let path = format!("{}{}", url.path().trim_end_matches('/'), target.path);
        url.set_path(&path);
        let mut query = format!("api-version={}", target.api.version(self.is_stack));
        for (name, value) in &target.query {
            query.push_str(&format!("&{name}={value}"));
        }
        url.set_query(Some(&query));
        Ok(url)
    }

    async fn read(&self, operation: &str, url: &Url) -> Result<Reply, CloudError> {
        let call = Call {
            operation,
            access: Access::Read,
            quotas: &[&self.reads],
        };
        self.send(call, url, |client| client.get(url.clone())).await
    }

    /// Sends a call with a token, and once more with a new token if that one is rejected.
    async fn send(
        &self,
        call: Call<'_>,
        url: &Url,
        start: impl Fn(&Client) -> RequestBuilder,
    ) -> Result<Reply, CloudError> {
        let is_write = matches!(call.access, Access::Write(_));
        let slots = if is_write {
            &self.write_slots
        } else {
            &self.read_slots
        };
        let _slot = slots.acquire().await;
        let (sent, rejected) = (Mutex::new(None), Mutex::new(None));
        let tenant = self.sign_in.tenant_of(url.path());
        // Machines and private link services refer to the network, but not the other way round.
        let refers_abroad = self.sign_in.has_network_tenant() && tenant == Tenant::Home && is_write;
        let build = || async {
            let session = self.sign_in.session(&self.caller, tenant).await?;
            let mut request = start(self.caller.client())
                .header(ACCEPT, "application/json")
                .header(AUTHORIZATION, session.bearer.clone());
            if refers_abroad {
                let network = self.sign_in.session(&self.caller, Tenant::Network).await?;
                request = request.header(AUXILIARY, network.bearer.clone());
            }
            if let Some(user_agent) = &self.user_agent {
                request = request.header(USER_AGENT, user_agent);
            }
            *sent.lock() = Some(session);
            finish(request)
        };
        let judge = |reply: &Reply| {
            if reply.status == 401 {
                *rejected.lock() = sent.lock().take();
            }
            reply::judge(call, reply).and_then(|()| reply::check_content(call, reply))
        };
        let outcome = self.caller.send(call, &build, &judge).await;
        let rejected = rejected.lock().take();
        match rejected {
            Some(session) if self.sign_in.discard(&session, tenant).await => {
                self.caller.send(call, &build, &judge).await
            }
            _ => outcome,
        }
    }
}

pub(crate) fn finish(request: RequestBuilder) -> Result<Request, CloudError> {
    request
        .build()
        .map_err(|error| CloudError::new(ErrorClass::Invalid, describe_failure(error)))
}

/// A link from a reply, unless it leads to another scheme, host or port.
pub(crate) fn same_origin(base: &Url, link: &str) -> Option<Url> {
    base.join(link)
        .ok()
        .filter(|url| url.origin() == base.origin())
}

/// Whether `text` can be the name of a subscription, a group or a resource.
pub(crate) fn is_name(text: &str) -> bool {
    let fits = |c: char| c.is_alphanumeric() || "-_.()".contains(c);
    (1..=90).contains(&text.chars().count()) && text.chars().all(fits) && !text.ends_with('.')
}
