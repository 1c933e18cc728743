//! Which method a request calls.

use super::balancers;
use crate::{CallKind, Request};

pub(super) enum Endpoint<'a> {
    /// An item of the metadata server of the VM that the controller runs on.
    Metadata(&'a str),
    OAuth,
    TokenUrl,
    Compute {
        project: &'a str,
        method: Method<'a>,
    },
    Unknown,
}

#[derive(Clone, Copy)]
pub(super) enum Method<'a> {
    GetProject,
    ListZones,
    ListInstances { zone: &'a str },
    GetInstance { zone: &'a str, name: &'a str },
    ListRoutes,
    InsertRoute,
    DeleteRoute(&'a str),
    ListOperations { scope: &'a str },
    GetOperation { scope: &'a str, name: &'a str },
    WaitOperation { scope: &'a str, name: &'a str },
    Balancer(balancers::Call),
}

impl<'a> Endpoint<'a> {
    pub(super) fn of(request: &'a Request) -> Self {
        let (verb, path) = (request.method.as_str(), request.path.as_str());
        if let ("GET", Some(item)) = (verb, path.strip_prefix("/computeMetadata/v1/")) {
            return Self::Metadata(item);
        }
        let segments: Vec<_> = path.split('/').skip(1).collect();
        match (verb, &segments[..]) {
            ("POST", ["oauth", "token"]) => Self::OAuth,
            ("POST", ["token-url"]) => Self::TokenUrl,
            (_, ["compute", "v1", "projects", project, rest @ ..]) => {
                match Method::of(verb, rest) {
                    Some(method) => Self::Compute { project, method },
                    None => Self::Unknown,
                }
            }
            _ => Self::Unknown,
        }
    }

    pub(super) fn describe(&self) -> (CallKind, String) {
        let (kind, name) = match self {
            Self::Metadata(item) if item.ends_with("/token") => {
                (CallKind::SignIn, "metadata.token")
            }
            Self::Metadata(_) => (CallKind::SignIn, "metadata.get"),
            Self::OAuth => (CallKind::SignIn, "oauth.token"),
            Self::TokenUrl => (CallKind::SignIn, "token-url"),
            Self::Compute { method, .. } => return method.describe(),
            Self::Unknown => (CallKind::Read, "unknown"),
        };
        (kind, name.to_owned())
    }
}

impl<'a> Method<'a> {
    fn of(verb: &str, path: &[&'a str]) -> Option<Self> {
        Some(match (verb, path) {
            ("GET", []) => Self::GetProject,
            ("GET", ["zones"]) => Self::ListZones,
            ("GET", ["zones", zone, "instances"]) => Self::ListInstances { zone },
            ("GET", ["zones", zone, "instances", name]) => Self::GetInstance { zone, name },
            ("GET", ["global", "routes"]) => Self::ListRoutes,
            ("POST", ["global", "routes"]) => Self::InsertRoute,
            ("DELETE", ["global", "routes", name]) => Self::DeleteRoute(name),
            ("GET", [scope, .., "operations"]) => Self::ListOperations { scope },
            ("GET", [scope, .., "operations", name]) => Self::GetOperation { scope, name },
            ("POST", [scope, .., "operations", name, "wait"]) => {
                Self::WaitOperation { scope, name }
            }
            _ => Self::Balancer(balancers::Call::of(verb, path)?),
        })
    }

    pub(super) fn describe(self) -> (CallKind, String) {
        let poll = |scope: &str, verb| {
            (
                CallKind::Poll,
                format!("{}Operations.{verb}", scope.trim_end_matches('s')),
            )
        };
        let (kind, name) = match self {
            Self::GetProject => (CallKind::Read, "projects.get"),
            Self::ListZones => (CallKind::Read, "zones.list"),
            Self::ListInstances { .. } => (CallKind::Read, "instances.list"),
            Self::GetInstance { .. } => (CallKind::Read, "instances.get"),
            Self::ListRoutes => (CallKind::Read, "routes.list"),
            Self::InsertRoute => (CallKind::Write, "routes.insert"),
            Self::DeleteRoute(_) => (CallKind::Write, "routes.delete"),
            Self::ListOperations { scope } => return (CallKind::Read, poll(scope, "list").1),
            Self::GetOperation { scope, .. } => return poll(scope, "get"),
            Self::WaitOperation { scope, .. } => return poll(scope, "wait"),
            Self::Balancer(call) => return call.describe(),
        };
        (kind, name.to_owned())
    }

    /// The rate quota that it draws on.
    pub(super) fn quota_group(self) -> &'static str {
        match self {
            Self::GetProject => "Read requests",
            Self::ListZones | Self::ListRoutes => "List requests",
            Self::GetInstance { .. } => "Read requests per region",
            Self::ListInstances { .. } => "List requests per region",
            Self::InsertRoute | Self::DeleteRoute(_) => "Queries",
            Self::ListOperations { scope: "global" } => "List requests",
            Self::ListOperations { .. } => "List requests per region",
            Self::GetOperation {
                scope: "global", ..
            }
            | Self::WaitOperation {
                scope: "global", ..
            } => "Operation read requests",
            Self::GetOperation { .. } => "Operation read requests per region",
            Self::WaitOperation { .. } => "Heavy-weight read requests per region",
            Self::Balancer(call) => call.quota_group(),
        }
    }

    /// Whether the method has this query parameter, or every method has.
    pub(super) fn takes(self, parameter: &str) -> bool {
        let own: &[&str] = match self {
            Self::ListZones
            | Self::ListInstances { .. }
            | Self::ListRoutes
            | Self::ListOperations { .. } => &["filter", "maxResults", "pageToken"],
            Self::InsertRoute | Self::DeleteRoute(_) => &["requestId"],
            Self::Balancer(call) if call.is_listing() => &["filter", "maxResults", "pageToken"],
            Self::Balancer(call) if call.describe().0 == CallKind::Write => &["requestId"],
            _ => &[],
        };
        own.contains(&parameter) || ["alt", "fields", "prettyPrint"].contains(&parameter)
    }
}
