//! `--use-service-account-credentials`: tokens of the controllers' own ServiceAccounts.

use std::time::Duration;

use http::HeaderValue;
use k8s_openapi::api::{
    authentication::v1::{TokenRequest, TokenRequestSpec},
    core::v1,
};
use kube::{
    Api, Client,
    api::{ObjectMeta, PostParams},
};
use kubemoor_controllers::{Impairments, describe};
use tokio::{sync::Mutex, time::Instant};

const NAMESPACE: &str = "kube-system";
const LIFETIME_SECONDS: i64 = 3600;
const RENEW_AFTER: Duration = Duration::from_secs(48 * 60);
const RENEW_AGAIN_AFTER: Duration = Duration::from_secs(60);
const TIMEOUT: Duration = Duration::from_secs(20);

/// Calls that wait together share one failure, and don't each ask again.
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// Why no call can be made as a ServiceAccount.
#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot act as the ServiceAccount {NAMESPACE}/{name}: {cause}")]
pub(super) struct NoToken {
    name: &'static str,
    cause: String,
}

pub(super) struct ServiceAccount {
    name: &'static str,
    accounts: Api<v1::ServiceAccount>,
    impairments: Impairments,
    /// Whether an account that is missing is made.
    pub(super) creates: bool,
    last: Mutex<Option<Answer>>,
}

struct Answer {
    bearer: Result<HeaderValue, NoToken>,
    good_until: Instant,
}

impl ServiceAccount {
    /// `client` has the process's own identity. No call is made until a token is needed.
    pub(super) fn new(name: &'static str, client: Client, impairments: Impairments) -> Self {
        Self {
            name,
            accounts: Api::namespaced(client, NAMESPACE),
            impairments,
            creates: true,
            last: Mutex::default(),
        }
    }

    /// The value of the `Authorization` header.
    pub(super) async fn bearer(&self) -> Result<HeaderValue, NoToken> {
        let mut last = self.last.lock().await;
        if let Some(answer) = last.as_ref().filter(|a| Instant::now() < a.good_until) {
            return answer.bearer.clone();
        }
        let granted = tokio::time::timeout(TIMEOUT, self.new_bearer()).await;
        let granted = granted.unwrap_or_else(|_| Err("no answer in time".into()));
        let (bearer, good_for) = match (granted, last.take().map(|old| old.bearer)) {
            (Ok(bearer), _) => (Ok(bearer), RENEW_AFTER),
            // The old token serves until it is refused.
            (Err(cause), Some(Ok(old))) => {
                tracing::warn!(account = self.name, cause, "cannot renew a token");
                (Ok(old), RENEW_AGAIN_AFTER)
            }
            (Err(cause), _) => (Err(self.failed(cause)), RETRY_AFTER),
        };
        *last = Some(Answer {
            good_until: Instant::now() + good_for,
            bearer: bearer.clone(),
        });
        bearer
    }

    /// For when the token is refused, as it is once its account was deleted.
    pub(super) async fn refused(&self) {
        self.failed("the API server refuses its token".into());
        *self.last.lock().await = None;
    }

    pub(super) fn accepted(&self) {
        self.impairments.clear(self.name);
    }

    fn failed(&self, cause: String) -> NoToken {
        let error = NoToken {
            name: self.name,
            cause,
        };
        self.impairments.call_failed(self.name, error.to_string());
        error
    }

    async fn new_bearer(&self) -> Result<HeaderValue, String> {
        // Asking first spares the right to get accounts, which AWS's chart doesn't grant.
        let granted = match self.request_token().await {
            Err(kube::Error::Api(status)) if status.is_not_found() && self.creates => {
                self.create().await.map_err(|error| describe(&error))?;
                self.request_token().await
            }
            granted => granted,
        };
        let status = granted.map_err(|error| describe(&error))?.status;
        let token = status.ok_or("the reply has no token")?.token;
        let mut bearer = HeaderValue::try_from(format!("Bearer {token}"))
            .map_err(|_| "the token cannot go into a header")?;
        bearer.set_sensitive(true);
        Ok(bearer)
    }

    async fn request_token(&self) -> kube::Result<TokenRequest> {
        let request = TokenRequest {
            spec: TokenRequestSpec {
                expiration_seconds: Some(LIFETIME_SECONDS),
                ..Default::default()
            },
            ..Default::default()
        };
        self.accounts
            .create_token_request(self.name, &PostParams::default(), &request)
            .await
    }

    async fn create(&self) -> kube::Result<()> {
        let account = v1::ServiceAccount {
            metadata: ObjectMeta {
                name: Some(self.name.into()),
                ..Default::default()
            },
            ..Default::default()
        };
        match self.accounts.create(&PostParams::default(), &account).await {
            Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(()),
            created => created.map(drop),
        }
    }
}
