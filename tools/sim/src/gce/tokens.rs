//! Every way to get an access token, and the check of one.

use std::{collections::HashMap, time::Duration};

use aws_lc_rs::signature::{RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::errors::error;
use crate::{Request, Response};

/// What `token-body`, a user's refresh token and a federation's subject token must be.
pub const SECRET: &str = "simulated-secret";

pub(super) struct Tokens {
    pub(super) lifetime: Duration,
    /// The public halves of service account keys.
    pub(super) keys: Vec<Vec<u8>>,
    expiries: HashMap<String, Instant>,
    issued: usize,
}

impl Tokens {
    pub(super) fn new() -> Self {
        Self {
            lifetime: Duration::from_secs(3599),
            keys: Vec::new(),
            expiries: HashMap::new(),
            issued: 0,
        }
    }

    pub(super) fn revoke_all(&mut self) {
        self.expiries.clear();
    }

    /// An OAuth 2 reply, as the metadata server and Google's token services give it.
    pub(super) fn grant(&mut self) -> Response {
        let reply = json!({
            "access_token": self.issue(),
            "expires_in": self.lifetime.as_secs(),
            "token_type": "Bearer",
            "issued_token_type": "urn:ietf:params:oauth:token-type:access_token",
        });
        Response::json(200, &reply)
    }

    /// Serves a refresh, or a federation's token exchange, sent as a form or as JSON.
    pub(super) fn oauth(&mut self, request: &Request) -> Response {
        let json: Value = serde_json::from_slice(&request.body).unwrap_or_default();
        let field = |name| (json[name].as_str().map(str::to_owned)).or(request.form_field(name));
        let proof = match field("grant_type").as_deref() {
            Some("refresh_token") => field("refresh_token"),
            Some("urn:ietf:params:oauth:grant-type:token-exchange") => field("subject_token"),
            _ => None,
        };
        match proof.as_deref() {
            Some(SECRET) => self.grant(),
            _ => Response::json(400, &json!({"error": "invalid_grant"})),
        }
    }

    /// Serves `token-url`.
    pub(super) fn exchange(&mut self, request: &Request) -> Response {
        if let Some(refusal) = self.refusal(request) {
            return refusal;
        }
        if request.body != SECRET {
            return error(
                403,
                "forbidden",
                "The body names no cluster of the caller's.",
            );
        }
        let expiry = Timestamp::now() + self.lifetime;
        Response::json(
            200,
            &json!({"accessToken": self.issue(), "expireTime": expiry}),
        )
    }

    /// The answer to a request that has no valid token.
    pub(super) fn refusal(&self, request: &Request) -> Option<Response> {
        let header = request.header("authorization").unwrap_or_default();
        let token = header.strip_prefix("Bearer ").unwrap_or_default();
        let is_valid = match self.expiries.get(token) {
            Some(expiry) => Instant::now() < *expiry,
            None => self.check_self_signed(token).is_some(),
        };
        (!is_valid).then(|| error(401, "authError", "Invalid Credentials"))
    }

    fn check_self_signed(&self, token: &str) -> Option<()> {
        let (signed, signature) = token.rsplit_once('.')?;
        let signature = URL_SAFE_NO_PAD.decode(signature).ok()?;
        let signed_it = |key| {
            let key = UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, key);
            key.verify(signed.as_bytes(), &signature).is_ok()
        };
        let claims = URL_SAFE_NO_PAD.decode(signed.split_once('.')?.1).ok()?;
        let claims: Value = serde_json::from_slice(&claims).ok()?;
        let mut scopes = claims["scope"].as_str()?.split(' ');
        (self.keys.iter().any(signed_it)
            && claims["exp"].as_i64()? > Timestamp::now().as_second()
            && scopes
                .any(|scope| scope.ends_with("/cloud-platform") || scope.ends_with("/compute")))
        .then_some(())
    }

    fn issue(&mut self) -> String {
        self.issued += 1;
        let token = format!("simulated-token-{}", self.issued);
        (self.expiries).insert(token.clone(), Instant::now() + self.lifetime);
        token
    }
}
