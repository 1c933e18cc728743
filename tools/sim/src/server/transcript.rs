//! The calls to the simulated clouds, written down for `tools/judge`.
//!
//! An entry is a line of JSON, then the request's body and the reply's, whose lengths the line
//! gives. Only an exact repeat is left out, so that no wrong value can hide behind a right one.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::sync::Mutex;

use anyhow::{Context, Result};
use aws_lc_rs::digest::{SHA256, digest};
use serde_json::json;

use crate::{CallKind, Operation, Request, Response, lock};

/// Names the folder in which each simulated cloud writes a transcript of its calls.
pub const TRANSCRIPTS_VARIABLE: &str = "KUBEMOOR_TRANSCRIPTS";

const CLOUDS: [&str; 3] = ["aws", "azure", "gce"];

/// One server's file. Servers never share one, so entries cannot interleave.
pub(super) struct Transcript {
    cloud: &'static str,
    /// The harness names a test's thread after the test.
    test: String,
    written: Mutex<(File, HashSet<Vec<u8>>)>,
}

impl Transcript {
    /// A transcript if the environment asks for one, and `S` is the API of a simulated cloud.
    pub(super) fn of<S>() -> Result<Option<Self>> {
        let folder = std::env::var_os(TRANSCRIPTS_VARIABLE).filter(|value| !value.is_empty());
        let (Some(folder), Some(cloud)) = (folder, cloud_of::<S>()) else {
            return Ok(None);
        };
        let folder = Path::new(&folder);
        let transcript = Self::create(folder, cloud)
            .with_context(|| format!("{TRANSCRIPTS_VARIABLE}={}", folder.display()))?;
        Ok(Some(transcript))
    }

    fn create(folder: &Path, cloud: &'static str) -> Result<Self> {
        fs::create_dir_all(folder)?;
        let named = tempfile::Builder::new()
            .prefix(&format!("{cloud}-"))
            .suffix(".calls")
            .tempfile_in(folder)?;
        Ok(Self {
            cloud,
            test: std::thread::current().name().unwrap_or_default().to_owned(),
            written: Mutex::new((named.keep()?.0, HashSet::new())),
        })
    }

    /// Adds a call. It has no `reply` if a fault kept it from the service.
    pub(super) fn add(
        &self,
        operation: &Operation,
        request: &Request,
        reply: Option<&Response>,
    ) -> Result<()> {
        // STS is the only sign-in service that has a published model.
        if operation.kind == CallKind::SignIn && self.cloud != "aws" {
            return Ok(());
        }
        let reply_body = reply.map_or(&[][..], |reply| &reply.body);
        let head = json!({
            "cloud": self.cloud,
            "test": self.test,
            "agent": request.header("user-agent"),
            "method": request.method.as_str(),
            "path": request.path,
            "query": request.query,
            "status": reply.map(|reply| reply.status),
            "lengths": [request.body.len(), reply_body.len()],
        });
        let entry = [format!("{head}\n").as_bytes(), &request.body, reply_body].concat();
        let (file, seen) = &mut *lock(&self.written);
        if seen.insert(digest(&SHA256, &entry).as_ref().to_vec()) {
            file.write_all(&entry)
                .context("cannot write the transcript")?;
        }
        Ok(())
    }
}

/// The module of this crate that holds `S`, if it is a cloud's.
fn cloud_of<S>() -> Option<&'static str> {
    let path = std::any::type_name::<S>().strip_prefix("kubemoor_sim::")?;
    let module = path.split("::").next()?;
    CLOUDS.into_iter().find(|cloud| *cloud == module)
}

#[cfg(test)]
mod tests {
    use hyper::{HeaderMap, Method};

    use super::*;

    #[test]
    fn only_exact_repeats_and_sign_ins_are_left_out() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let transcript = Transcript::create(folder.path(), "gce")?;
        let request = |body: &'static str| Request {
            method: Method::POST,
            origin: String::new(),
            path: "/routes".to_owned(),
            query: String::new(),
            headers: HeaderMap::new(),
            body: body.into(),
        };
        let write = Operation::new(CallKind::Write, "routes.insert");
        let done = Response::text(200, "done");
        transcript.add(&write, &request("TCP"), Some(&done))?;
        transcript.add(&write, &request("TCP"), Some(&done))?;
        transcript.add(&write, &request("TCp"), Some(&done))?;
        transcript.add(&write, &request("TCP"), None)?;
        let sign_in = Operation::new(CallKind::SignIn, "oauth.token");
        transcript.add(&sign_in, &request("secret"), Some(&done))?;

        let file = fs::read_dir(folder.path())?.next().context("no file")??;
        let text = fs::read_to_string(file.path())?;
        let bodies = text.lines().skip(1).filter_map(|it| it.split('{').next());
        assert_eq!(bodies.collect::<Vec<_>>(), ["TCPdone", "TCpdone", "TCP"]);
        Ok(())
    }

    #[test]
    fn only_the_clouds_are_written_down() {
        assert_eq!(cloud_of::<crate::AwsCloud>(), Some("aws"));
        assert_eq!(cloud_of::<crate::AzureCloud>(), Some("azure"));
        assert_eq!(cloud_of::<crate::gce::Gce>(), Some("gce"));
        assert_eq!(cloud_of::<crate::MetadataServer>(), None);
    }
}
