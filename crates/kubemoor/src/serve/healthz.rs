//! `/healthz` and `/readyz`, in the format of Kubernetes' own programs.

use std::collections::BTreeMap;

use axum::{
    Router,
    extract::{Path, Query},
    routing::get,
};
use http::StatusCode;
use kubemoor_controllers::{Health, lease};

/// Fails until the controller can compete for the Lease. A restart would not help, so only
/// `/readyz` has it.
pub(crate) const STARTUP_CHECK: &str = "startup";

type Results = BTreeMap<String, Result<(), String>>;
type Page = (StatusCode, String);

pub(super) fn router(health: &Health) -> Router {
    let mut router = Router::new();
    for page in ["healthz", "readyz"] {
        let health = health.clone();
        let results = move || {
            let mut results = health.results();
            results.retain(|name, _| match name.as_str() {
                lease::HEALTH_CHECK => true,
                STARTUP_CHECK => page == "readyz",
                _ => page == "healthz",
            });
            results.insert("ping".into(), Ok(()));
            results
        };
        let again = results.clone();
        let all = async move |Query(query): Query<Vec<_>>| summary(page, &results(), &query);
        let one = async move |Path(name): Path<String>| single(again().get(&name));
        router = router
            .route(&format!("/{page}"), get(all))
            .route(&format!("/{page}/{{name}}"), get(one));
    }
    router
}

/// Anybody may read this page, so it names the checks that fail and only logs why.
fn summary(page: &str, results: &Results, query: &[(String, String)]) -> Page {
    let is_excluded = |name| {
        query
            .iter()
            .any(|(key, value)| key == "exclude" && value == name)
    };
    let (mut lines, mut has_failed) = (String::new(), false);
    for (name, result) in results {
        lines += &match result {
            _ if is_excluded(name) => format!("[+]{name} excluded: ok\n"),
            Ok(()) => format!("[+]{name} ok\n"),
            Err(cause) => {
                tracing::warn!(check = name, "/{page} fails: {cause}");
                has_failed = true;
                format!("[-]{name} failed: reason withheld\n")
            }
        };
    }
    if has_failed {
        let text = format!("{lines}{page} check failed\n");
        (StatusCode::INTERNAL_SERVER_ERROR, text)
    } else if query.iter().any(|(key, _)| key == "verbose") {
        (StatusCode::OK, format!("{lines}{page} check passed\n"))
    } else {
        (StatusCode::OK, "ok".into())
    }
}

fn single(result: Option<&Result<(), String>>) -> Page {
    match result {
        Some(Ok(())) => (StatusCode::OK, "ok".into()),
        Some(Err(cause)) => (
            StatusCode::INTERNAL_SERVER_ERROR,
            format!("internal server error: {cause}\n"),
        ),
        None => (StatusCode::NOT_FOUND, "404 page not found\n".into()),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use axum::body::{Body, to_bytes};
    use tower::ServiceExt;

    use super::*;

    #[tokio::test]
    async fn a_failing_check_is_named_and_can_be_excluded() {
        let health = Health::default();
        health.pass("leaderElection");
        health.fail_after("watchdog", Duration::ZERO, "stuck");
        let passing = "[+]leaderElection ok\n[+]ping ok\n";
        let failing = "[-]watchdog failed: reason withheld\nhealthz check failed\n";
        for (path, status, text) in [
            ("/healthz", 500, format!("{passing}{failing}")),
            ("/healthz?exclude=ping&exclude=watchdog", 200, "ok".into()),
            ("/healthz/leaderElection", 200, "ok".into()),
            (
                "/healthz/watchdog",
                500,
                "internal server error: stuck\n".into(),
            ),
            (
                "/readyz?verbose",
                200,
                format!("{passing}readyz check passed\n"),
            ),
            ("/readyz/watchdog", 404, "404 page not found\n".into()),
        ] {
            let request = http::Request::get(path).body(Body::empty()).unwrap();
            let reply = router(&health).oneshot(request).await.unwrap();
            assert_eq!(reply.status(), status, "{path}");
            assert_eq!(to_bytes(reply.into_body(), 1000).await.unwrap(), text);
        }
    }
}
