//! EC2's instance metadata service, with IMDSv2 required.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use super::{Content, plain};
use crate::{Request, Response};

pub(super) const TOKEN: &str = "/latest/api/token";
const TTL_HEADER: &str = "x-aws-ec2-metadata-token-ttl-seconds";

/// The tokens given out, and when each ends.
#[derive(Default)]
pub(super) struct Sessions {
    issued: u64,
    ends: HashMap<String, Instant>,
}

impl Sessions {
    pub(super) fn clear(&mut self) {
        self.ends.clear();
    }

    fn open(&mut self, request: &Request) -> Response {
        if request.header("x-forwarded-for").is_some() {
            return Response::empty(403);
        }
        let seconds = request.header(TTL_HEADER).and_then(|ttl| ttl.parse().ok());
        let Some(seconds @ 1..=21_600) = seconds else {
            return Response::empty(400);
        };
        self.issued += 1;
        let token = format!("AQAEAsession{}==", self.issued);
        let end = Instant::now() + Duration::from_secs(seconds);
        self.ends.insert(token.clone(), end);
        Response::text(200, token).with_header(TTL_HEADER, seconds)
    }

    fn admits(&self, request: &Request) -> bool {
        let token = request.header("x-aws-ec2-metadata-token");
        let end = token.and_then(|token| self.ends.get(token));
        end.is_some_and(|end| Instant::now() < *end)
    }
}

pub(super) fn answer(request: &Request, content: &Content, sessions: &mut Sessions) -> Response {
    match (request.method.as_str(), request.path.as_str()) {
        ("PUT", TOKEN) => sessions.open(request),
        ("PUT", _) => Response::empty(403),
        ("GET", TOKEN) => Response::empty(405),
        ("GET", _) if !sessions.admits(request) => Response::empty(401),
        ("GET", "/latest/user-data") => match &content.user_data {
            Some(data) => Response::new(200, "application/octet-stream", data.clone()),
            None => not_found(),
        },
        ("GET", path) => content
            .documents
            .get(path)
            .map_or_else(|| list(content, path), plain),
        _ => Response::empty(405),
    }
}

fn list(content: &Content, folder: &str) -> Response {
    let folder = format!("{}/", folder.trim_end_matches('/'));
    let below = content
        .documents
        .keys()
        .filter_map(|path| path.strip_prefix(&folder));
    let children: BTreeSet<_> = below
        .filter_map(|rest| rest.split_inclusive('/').next())
        .collect();
    if children.is_empty() {
        return not_found();
    }
    Response::text(200, Vec::from_iter(children).join("\n"))
}

fn not_found() -> Response {
    Response::new(
        404,
        "text/html",
        "<html><title>404 - Not Found</title></html>",
    )
}
