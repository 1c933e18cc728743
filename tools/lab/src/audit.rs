//! Who called the API server, from its audit log.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::json;

use crate::Scratch;
use crate::credentials::ADMIN;

/// One call to the API server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ApiCall {
    /// The caller. A service account in `kube-system`, as every lab user is, has its bare name.
    pub user: String,
    /// `get`, `list`, `watch`, `create`, `update`, `patch` or `delete`.
    pub verb: String,
    /// Such as `nodes` or `nodes/status`. Empty for a path like `/version`.
    pub resource: String,
    /// The object's name, if the call has one.
    pub name: String,
    /// The path and query.
    pub uri: String,
    /// The status of the answer, once it is logged.
    pub status: Option<u16>,
}

/// Calls in order of arrival: `lab.calls()?.by("agent").resource("nodes").writes().count()`.
#[derive(Clone, Debug)]
pub struct ApiCalls(pub Vec<ApiCall>);

impl ApiCalls {
    /// Those of one user.
    pub fn by(self, user: &str) -> Self {
        self.matching(|call| call.user == user)
    }

    /// Those with one verb.
    pub fn verb(self, verb: &str) -> Self {
        self.matching(|call| call.verb == verb)
    }

    /// Those on exactly this resource: `nodes` leaves out `nodes/status`.
    pub fn resource(self, resource: &str) -> Self {
        self.matching(|call| call.resource == resource)
    }

    /// Those that tried to change something.
    pub fn writes(self) -> Self {
        self.matching(|call| !["get", "list", "watch"].contains(&call.verb.as_str()))
    }

    /// Those that RBAC refused.
    pub fn forbidden(self) -> Self {
        self.matching(|call| call.status == Some(403))
    }

    /// Those that pass a test.
    pub fn matching(mut self, test: impl Fn(&ApiCall) -> bool) -> Self {
        self.0.retain(test);
        self
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Each as its verb and resource, such as `patch nodes/status`.
    pub fn summary(&self) -> Vec<String> {
        self.0
            .iter()
            .map(|call| format!("{} {}", call.verb, call.resource))
            .collect()
    }
}

pub(crate) struct AuditLog {
    policy: PathBuf,
    path: PathBuf,
    start: AtomicU64,
}

impl AuditLog {
    pub(crate) fn new(folder: &Scratch) -> Result<Self> {
        // A call is logged on arrival too, so it is in the log before its effect can be seen.
        let policy = json!({
            "apiVersion": "audit.k8s.io/v1",
            "kind": "Policy",
            "rules": [{"level": "None", "users": [ADMIN, "system:apiserver"]}, {"level": "Metadata"}],
        });
        Ok(Self {
            policy: folder.write("audit-policy.json", policy.to_string())?,
            path: folder.write("audit.log", "")?,
            start: AtomicU64::new(0),
        })
    }

    pub(crate) fn flags(&self) -> [String; 3] {
        [
            format!("--audit-policy-file={}", self.policy.display()),
            format!("--audit-log-path={}", self.path.display()),
            // In megabytes: never rotate.
            "--audit-log-maxsize=100000".to_owned(),
        ]
    }

    pub(crate) fn reset(&self) -> Result<()> {
        self.start
            .store(self.path.metadata()?.len(), Ordering::Relaxed);
        Ok(())
    }

    pub(crate) fn calls(&self) -> Result<ApiCalls> {
        let mut file = File::open(&self.path).context("cannot open the audit log")?;
        file.seek(SeekFrom::Start(self.start.load(Ordering::Relaxed)))?;
        let mut calls = Vec::new();
        let mut positions = HashMap::new();
        for line in BufReader::new(file).split(b'\n') {
            // The first and last lines may have been caught half written.
            let Ok(entry) = serde_json::from_slice::<Entry>(&line?) else {
                continue;
            };
            if entry.stage == "RequestReceived" {
                positions.insert(entry.id.clone(), calls.len());
                calls.push(entry.into());
            } else if let Some(call) = positions.get(&entry.id).and_then(|&at| calls.get_mut(at)) {
                *call = entry.into();
            }
        }
        Ok(ApiCalls(calls))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    #[serde(rename = "auditID")]
    id: String,
    stage: String,
    verb: String,
    #[serde(rename = "requestURI")]
    uri: String,
    user: Caller,
    #[serde(default)]
    object_ref: Object,
    response_status: Option<Status>,
}

#[derive(Deserialize)]
struct Caller {
    username: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Object {
    resource: String,
    subresource: Option<String>,
    name: String,
}

#[derive(Deserialize)]
struct Status {
    code: u16,
}

impl From<Entry> for ApiCall {
    fn from(entry: Entry) -> Self {
        let object = entry.object_ref;
        let user = entry.user.username;
        Self {
            user: user
                .trim_start_matches("system:serviceaccount:kube-system:")
                .to_owned(),
            verb: entry.verb,
            resource: match object.subresource {
                Some(subresource) => format!("{}/{subresource}", object.resource),
                None => object.resource,
            },
            name: object.name,
            uri: entry.uri,
            status: entry.response_status.map(|status| status.code),
        }
    }
}
