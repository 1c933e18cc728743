//! Access keys, and STS's actions.

use std::collections::HashMap;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::query::{Outcome, Params, Refusal, element};
use super::world::World;
use crate::Trouble;

/// Credentials that the simulator accepts.
#[derive(Clone, Debug)]
pub struct AwsKey {
    /// The access key's ID.
    pub id: String,
    /// The secret key.
    pub secret: String,
    /// The session's token and its end, for temporary credentials.
    pub session: Option<(String, Timestamp)>,
}

impl AwsKey {
    /// The key that every account accepts.
    pub fn permanent() -> Self {
        Self {
            id: "AKIDSIMULATED".to_owned(),
            secret: "simulated/secret+key".to_owned(),
            session: None,
        }
    }
}

/// The sessions given out, by key ID, with their ends on the runtime's clock.
#[derive(Default)]
pub(super) struct Keys(HashMap<String, (AwsKey, Instant)>);

impl Keys {
    pub(super) fn issue(&mut self, life: Duration) -> AwsKey {
        let serial = self.0.len();
        let end = Timestamp::now() + life;
        let key = AwsKey {
            id: format!("SESSIONKEY{serial:010}"),
            secret: format!("session-secret-{serial}"),
            session: Some((
                format!("session/token+{serial}="),
                Timestamp::from_second(end.as_second()).unwrap_or(end),
            )),
        };
        (self.0).insert(key.id.clone(), (key.clone(), Instant::now() + life));
        key
    }

    /// The key, and whether it has expired.
    pub(super) fn find(&self, id: &str) -> Option<(AwsKey, bool)> {
        match self.0.get(id) {
            Some((key, end)) => Some((key.clone(), *end <= Instant::now())),
            None => Some((AwsKey::permanent(), false)).filter(|(key, _)| key.id == id),
        }
    }

    pub(super) fn expire_sessions(&mut self) {
        for (_, end) in self.0.values_mut() {
            *end = Instant::now();
        }
    }
}

pub(super) fn caller_identity(world: &mut World, params: Params) -> Outcome {
    params.finish()?;
    let elsewhere = world.trouble == Some(Trouble::WrongAccount);
    let account = format!(
        "{:012}",
        if elsewhere {
            9999_8888_7777
        } else {
            world.account
        }
    );
    let arn = format!("arn:aws:iam::{account}:user/controller");
    Ok([
        element("Arn", arn),
        element("UserId", "AIDASIMULATED"),
        element("Account", account),
    ]
    .concat())
}

pub(super) fn assume_role_with_web_identity(world: &mut World, mut params: Params) -> Outcome {
    if params
        .required("WebIdentityToken")?
        .trim()
        .split('.')
        .count()
        != 3
    {
        return Err(Refusal::bad(
            "InvalidIdentityToken",
            "The token is not a JWT",
        ));
    }
    assume_role(world, params)
}

/// Any role of this account may be assumed.
pub(super) fn assume_role(world: &mut World, mut params: Params) -> Outcome {
    let (arn, name) = (
        params.required("RoleArn")?,
        params.required("RoleSessionName")?,
    );
    let seconds = params
        .optional("DurationSeconds")
        .map_or(Ok(3600), |text| text.parse());
    params.finish()?;
    let (Ok(seconds @ 900..=3600), 2..=64) = (seconds, name.len()) else {
        return Err(Refusal::bad(
            "ValidationError",
            "DurationSeconds or RoleSessionName is out of range",
        ));
    };
    if !arn.contains(&format!(":iam::{:012}:role/", world.account)) {
        return Err(Refusal::new(
            403,
            "AccessDenied",
            format!("Not authorized to perform sts:AssumeRole on {arn}"),
        ));
    }
    let key = world.keys.issue(Duration::from_secs(seconds));
    let (token, end) = key.session.unwrap_or_default();
    Ok(format!(
        "<Credentials><AccessKeyId>{}</AccessKeyId><SecretAccessKey>{}</SecretAccessKey>\
         <SessionToken>{token}</SessionToken><Expiration>{end}</Expiration></Credentials>\
         <AssumedRoleUser><AssumedRoleId>AROASIMULATED:{name}</AssumedRoleId>\
         <Arn>arn:aws:sts::{:012}:assumed-role/controller/{name}</Arn></AssumedRoleUser>",
        key.id, key.secret, world.account
    ))
}
