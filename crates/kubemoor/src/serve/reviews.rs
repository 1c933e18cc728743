//! What the API server says about a caller, by TokenReview and SubjectAccessReview.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use aws_lc_rs::digest::{SHA256, digest};
use clap::Args;
use k8s_openapi::api::{
    authentication::v1::{TokenReview, TokenReviewSpec, UserInfo},
    authorization::v1::{NonResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec},
};
use kube::{Api, Client, api::PostParams};
use kubemoor_controllers::describe;
use parking_lot::Mutex;

use crate::cli::values;

const MAX_CACHED: usize = 1024;
/// However long answers are kept, a failure to get one is soon tried again.
const MAX_FAILURE_TTL: Duration = Duration::from_secs(10);

#[derive(Args, Clone, Copy)]
pub(super) struct CacheFlags {
    /// How long the answer about a token is remembered
    #[arg(
        long = "authentication-token-webhook-cache-ttl",
        value_name = "DURATION"
    )]
    #[arg(default_value = "10s", value_parser = values::duration)]
    token_ttl: Duration,

    /// How long it is remembered that a caller may read a page
    #[arg(
        long = "authorization-webhook-cache-authorized-ttl",
        value_name = "DURATION"
    )]
    #[arg(default_value = "10s", value_parser = values::duration)]
    allowed_ttl: Duration,

    /// How long it is remembered that a caller may not read a page
    #[arg(
        long = "authorization-webhook-cache-unauthorized-ttl",
        value_name = "DURATION"
    )]
    #[arg(default_value = "10s", value_parser = values::duration)]
    denied_ttl: Duration,
}

/// Answers and their ends, by a digest of the question, so that no token is kept.
#[derive(Default)]
struct Cache<T>(Mutex<HashMap<Vec<u8>, (Instant, T)>>);

impl<T: Clone> Cache<T> {
    /// `ask` gives the answer, and how long it holds.
    async fn get_or(&self, question: &str, ask: impl Future<Output = (T, Duration)>) -> T {
        let key = digest(&SHA256, question.as_bytes()).as_ref().to_vec();
        if let Some((end, answer)) = self.0.lock().get(&key)
            && Instant::now() < *end
        {
            return answer.clone();
        }
        let (answer, ttl) = ask.await;
        let mut answers = self.0.lock();
        if answers.len() >= MAX_CACHED {
            answers.clear();
        }
        answers.insert(key, (Instant::now() + ttl, answer.clone()));
        answer
    }
}

pub(super) struct TokenReviewer {
    api: Api<TokenReview>,
    ttl: Duration,
    cache: Cache<Option<UserInfo>>,
}

impl TokenReviewer {
    pub(super) fn new(client: Client, flags: CacheFlags) -> Self {
        Self {
            api: Api::all(client),
            ttl: flags.token_ttl,
            cache: Cache::default(),
        }
    }

    /// `None` unless the API server vouches for `token`.
    pub(super) async fn user(&self, token: &str) -> Option<UserInfo> {
        let review = TokenReview {
            spec: TokenReviewSpec {
                token: Some(token.into()),
                ..Default::default()
            },
            ..Default::default()
        };
        let ask = async {
            match self.api.create(&PostParams::default(), &review).await {
                Ok(TokenReview { status, .. }) => {
                    let status = status.filter(|status| status.authenticated == Some(true));
                    (status.and_then(|status| status.user), self.ttl)
                }
                Err(error) => {
                    tracing::warn!("cannot check a caller's token: {}", describe(&error));
                    (None, self.ttl.min(MAX_FAILURE_TTL))
                }
            }
        };
        self.cache.get_or(token, ask).await
    }
}

pub(super) struct AccessReviewer {
    api: Api<SubjectAccessReview>,
    flags: CacheFlags,
    cache: Cache<Option<bool>>,
}

impl AccessReviewer {
    pub(super) fn new(client: Client, flags: CacheFlags) -> Self {
        Self {
            api: Api::all(client),
            flags,
            cache: Cache::default(),
        }
    }

    /// `None` if the API server doesn't say.
    pub(super) async fn may_get(&self, user: UserInfo, path: &str) -> Option<bool> {
        let review = SubjectAccessReview {
            spec: SubjectAccessReviewSpec {
                user: user.username,
                uid: user.uid,
                groups: user.groups,
                extra: user.extra,
                non_resource_attributes: Some(NonResourceAttributes {
                    path: Some(path.into()),
                    verb: Some("get".into()),
                }),
                resource_attributes: None,
            },
            ..Default::default()
        };
        let ask = async {
            let reviewed = self.api.create(&PostParams::default(), &review).await;
            match reviewed.map(|it| it.status.is_some_and(|status| status.allowed)) {
                Ok(true) => (Some(true), self.flags.allowed_ttl),
                Ok(false) => (Some(false), self.flags.denied_ttl),
                Err(error) => {
                    tracing::warn!("cannot check a caller's rights: {}", describe(&error));
                    (None, self.flags.denied_ttl.min(MAX_FAILURE_TTL))
                }
            }
        };
        let question = serde_json::json!(review.spec).to_string();
        self.cache.get_or(&question, ask).await
    }
}
