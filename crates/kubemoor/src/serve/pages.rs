//! What the port serves.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{Request, State},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::get,
};
use http::{StatusCode, header::CONTENT_TYPE};
use kubemoor_controllers::Health;
use prometheus_client::{
    encoding::prometheus_text,
    metrics::{family::Family, gauge::Gauge},
    registry::Registry,
};

use super::guard::Guard;

/// What differs between the commands that serve.
pub(crate) struct Pages {
    /// Upstream's name for the program, which names the files in `--cert-dir`.
    pub(crate) program: &'static str,
    pub(crate) default_port: u16,
    pub(crate) metrics: Registry,
    pub(crate) health: Health,
    /// What `/configz` shows.
    pub(crate) settings: serde_json::Value,
}

/// A registry that so far describes the program and the process.
pub(crate) fn new_registry() -> Registry {
    let info = Family::<_, Gauge>::default();
    info.get_or_create(&[
        ("major", env!("CARGO_PKG_VERSION_MAJOR")),
        ("minor", env!("CARGO_PKG_VERSION_MINOR")),
        ("git_version", concat!("v", env!("CARGO_PKG_VERSION"))),
        ("program", "kubemoor"),
    ])
    .set(1);
    let mut registry = Registry::default();
    // Under Kubernetes' name for it, our version would count as skew in `KubeVersionMismatch`.
    registry.register("kubemoor_build_info", "The program's version", info);
    #[cfg(target_os = "linux")]
    registry.register_collector(Box::new(super::process::ProcessMetrics));
    registry
}

pub(super) fn router(pages: Pages, guard: Guard) -> Router {
    super::healthz::router(&pages.health)
        .route("/configz", get(Json(pages.settings)))
        .route("/metrics", get(metrics).with_state(Arc::new(pages.metrics)))
        .fallback((StatusCode::NOT_FOUND, "404 page not found\n"))
        .layer(middleware::from_fn_with_state(Arc::new(guard), admit))
}

async fn admit(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let (head, body) = request.into_parts();
    match guard.admit(&head).await {
        Ok(()) => next.run(Request::from_parts(head, body)).await,
        Err(refusal) => refusal.into_response(),
    }
}

async fn metrics(State(registry): State<Arc<Registry>>) -> Response {
    let mut text = String::new();
    match prometheus_text::encode(&mut text, &registry) {
        Ok(()) => ([(CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}
