//! What an administrator sets up around a cluster: locks, policies and narrow roles.

use serde_json::Value;

use super::{AzureCloud, error};
use crate::{Request, Response};

/// A rule that Resource Manager applies to writes before their provider sees them. A scope is any
/// part of an ID, such as `loadBalancers/kubernetes`.
#[derive(Clone, Debug)]
pub enum Restriction {
    /// A lock against all writes in this scope.
    ReadOnly(&'static str),
    /// A lock against deletions in this scope.
    CanNotDelete(&'static str),
    /// The caller may not join this scope, so no write may refer to it.
    CanNotJoin(&'static str),
    /// A policy denies each write whose body has this text.
    Disallowed(&'static str),
    /// A policy gives each network resource that is written this tag and value.
    Tagged(&'static str, &'static str),
}

impl AzureCloud {
    /// Applies `restriction` to later writes.
    pub fn restrict(&self, restriction: Restriction) {
        self.state().restrictions.push(restriction);
    }

    /// Ends every restriction.
    pub fn lift_restrictions(&self) {
        self.state().restrictions.clear();
    }
}

impl Restriction {
    pub(super) fn apply(&self, request: &mut Request) -> Result<(), Response> {
        let has = |text: &str, part: &str| text.to_lowercase().contains(&part.to_lowercase());
        let (path, body) = (&request.path, String::from_utf8_lossy(&request.body));
        let locked = |scope| {
            error(
                409,
                "ScopeLocked",
                &format!("The scope '{scope}' is locked."),
            )
        };
        match *self {
            _ if request.method == "GET" => Ok(()),
            Self::ReadOnly(scope) if has(path, scope) => Err(locked(scope)),
            Self::CanNotDelete(scope) if request.method == "DELETE" && has(path, scope) => {
                Err(locked(scope))
            }
            Self::CanNotJoin(scope) if has(&body, scope) => {
                let message = format!("The client may not join the linked scope '{scope}'.");
                Err(error(403, "LinkedAuthorizationFailed", &message))
            }
            Self::Disallowed(text) if has(&body, text) => Err(error(
                403,
                "RequestDisallowedByPolicy",
                "A policy disallows the resource.",
            )),
            Self::Tagged(name, value) if has(path, "/Microsoft.Network/") => {
                let mut resource: Value = serde_json::from_str(&body).unwrap_or_default();
                if resource["location"].is_string() {
                    resource["tags"][name] = value.into();
                    request.body = resource.to_string().into();
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }
}
