//! Who may read a page. A caller is known by client certificate or token, and RBAC decides.

use std::time::Duration;

use clap::Args;
use http::{HeaderMap, StatusCode, header::AUTHORIZATION, request::Parts};
use k8s_openapi::api::authentication::v1::UserInfo;
use kubemoor_model::ConfigError;

use super::{
    authorities::{Authorities, AuthorityFlags},
    handshake::ClientCertificate,
    identity,
    reviews::{AccessReviewer, CacheFlags, TokenReviewer},
};
use crate::api_server::ApiServer;

const REVIEW_TIMEOUT: Duration = Duration::from_secs(10);

type Refusal = (StatusCode, String);

#[derive(Args)]
pub(super) struct GuardFlags {
    /// Credentials for checking who calls [default: on Azure --kubeconfig, else the pod's service
    /// account]
    #[arg(long, value_name = "FILE", default_value = "")]
    authentication_kubeconfig: String,

    /// Credentials for checking callers' rights [default: as for --authentication-kubeconfig]
    #[arg(long, value_name = "FILE", default_value = "")]
    authorization_kubeconfig: String,

    /// Paths that anybody may read; a trailing * matches any rest
    #[arg(long, value_name = "PATHS", value_delimiter = ',')]
    #[arg(default_value = "/healthz,/readyz,/livez")]
    authorization_always_allow_paths: Vec<String>,

    #[command(flatten)]
    authorities: AuthorityFlags,

    #[command(flatten)]
    cache: CacheFlags,
}

pub(super) struct Guard {
    authorities: Authorities,
    tokens: Option<TokenReviewer>,
    rights: Option<AccessReviewer>,
    open_paths: Vec<String>,
}

enum Caller {
    Known(UserInfo),
    /// With what to answer, unless anybody may read the page.
    Anonymous(Refusal),
}

impl Guard {
    pub(super) fn new(flags: &GuardFlags, api_server: &ApiServer) -> Result<Self, ConfigError> {
        let client = |flag, file| api_server.review_client(flag, file);
        let tokens = client(
            "--authentication-kubeconfig",
            &flags.authentication_kubeconfig,
        )?;
        let rights = client(
            "--authorization-kubeconfig",
            &flags.authorization_kubeconfig,
        )?;
        if tokens.is_none() || rights.is_none() {
            tracing::info!(
                "outside a pod, callers of /metrics can be checked only with \
                 --authentication-kubeconfig and --authorization-kubeconfig"
            );
        }
        Ok(Self {
            authorities: Authorities::new(&flags.authorities, tokens.clone())?,
            tokens: tokens.map(|client| TokenReviewer::new(client, flags.cache)),
            rights: rights.map(|client| AccessReviewer::new(client, flags.cache)),
            open_paths: flags.authorization_always_allow_paths.clone(),
        })
    }

    pub(super) fn takes_certificates(&self) -> bool {
        self.authorities.has_any_source()
    }

    pub(super) async fn admit(&self, request: &Parts) -> Result<(), Refusal> {
        let decided = tokio::time::timeout(REVIEW_TIMEOUT, self.decide(request)).await;
        decided.unwrap_or_else(|_| {
            tracing::warn!("the API server did not review a caller of the secure port in time");
            Err(undecided())
        })
    }

    async fn decide(&self, request: &Parts) -> Result<(), Refusal> {
        let (path, token) = (request.uri.path(), bearer_token(&request.headers));
        let is_open = is_open(&self.open_paths, path);
        // A probe waits for no API server, whatever certificate it has.
        if is_open && token.is_none() {
            return Ok(());
        }
        let mut caller = self.by_certificate(request).await;
        if let (Caller::Anonymous(_), Some(tokens), Some(token)) = (&caller, &self.tokens, token) {
            let unknown = || (StatusCode::UNAUTHORIZED, "Unauthorized\n".into());
            caller = Caller::Known(tokens.user(token).await.ok_or_else(unknown)?);
        }
        let (user, refusal) = match caller {
            Caller::Known(user) => (user, None),
            Caller::Anonymous(refusal) => (identity::anonymous(), Some(refusal)),
        };
        let mut groups = user.groups.iter().flatten();
        if is_open || groups.any(|group| group == "system:masters") {
            return Ok(());
        }
        let is_allowed = match &self.rights {
            Some(rights) => rights.may_get(user, path).await,
            None => Some(false),
        };
        match is_allowed {
            Some(true) => Ok(()),
            Some(false) => Err(refusal.unwrap_or_else(forbidden)),
            None => Err(refusal.unwrap_or_else(undecided)),
        }
    }

    async fn by_certificate(&self, request: &Parts) -> Caller {
        let Some(Some(shown)) = request.extensions.get::<Option<ClientCertificate>>() else {
            return Caller::Anonymous(forbidden());
        };
        let known = self.authorities.current().await;
        Caller::Anonymous(match known.trust.identify(shown, &request.headers) {
            Ok(Some(user)) => return Caller::Known(user),
            _ if known.is_incomplete => (
                StatusCode::UNAUTHORIZED,
                "Unauthorized: the cluster's client CAs could not be read; see the log\n".into(),
            ),
            Ok(None) => forbidden(),
            Err(cause) => (
                StatusCode::UNAUTHORIZED,
                format!("Unauthorized: the client certificate is not trusted: {cause}\n"),
            ),
        })
    }
}

fn forbidden() -> Refusal {
    (StatusCode::FORBIDDEN, "Forbidden\n".into())
}

fn undecided() -> Refusal {
    let text = "The API server did not say whether this is allowed\n";
    (StatusCode::INTERNAL_SERVER_ERROR, text.into())
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    Some(token.trim()).filter(|token| scheme.eq_ignore_ascii_case("bearer") && !token.is_empty())
}

fn is_open(open_paths: &[String], path: &str) -> bool {
    let path = path.trim_start_matches('/');
    let mut patterns = open_paths.iter().map(|open| open.trim_start_matches('/'));
    patterns.any(|pattern| match pattern.strip_suffix('*') {
        Some(prefix) => path.starts_with(prefix),
        None => path == pattern,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_open_by_its_whole_name_or_a_starred_prefix() {
        let open = ["/healthz".into(), "met*".into(), String::new()];
        assert!(is_open(&open, "/healthz"));
        assert!(is_open(&open, "/metrics"));
        assert!(!is_open(&open, "/healthz/ping"));
        assert!(!is_open(&open, "/configz"));
    }
}
