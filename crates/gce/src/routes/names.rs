//! The names of routes.

use kubemoor_model::routes::NewRoute;
use uuid::Uuid;

const UID_LENGTH: usize = 36;

/// What the names of a cluster's routes start with. With a UID it fills a name's 63 characters.
pub(super) fn prefix(cluster_name: &str) -> String {
    cluster_name.chars().take(26).chain(['-']).collect()
}

/// The names that a route may take, the better one first.
///
/// Upstream has one name for each Node, which leaves none for a dual-stack Node's second route.
pub(super) fn candidates(prefix: &str, route: &NewRoute, dual_stack: bool) -> [String; 2] {
    let uid = &route.node_uid;
    let is_v6 = route.destination.addr().is_ipv6();
    let family = if is_v6 { "v6" } else { "v4" };
    let upstreams = format!("{prefix}{uid}");
    let by_family = format!("{prefix}{}-{family}", uid.replace('-', ""));
    match dual_stack && is_v6 {
        true => [by_family, upstreams],
        false => [upstreams, by_family],
    }
}

/// Whether `name` is one of the [`candidates`] for some Node.
pub(super) fn is_a_nodes(prefix: &str, name: &str) -> bool {
    let rest = name.strip_prefix(prefix).unwrap_or_default();
    let uid = rest.strip_suffix("-v4").or(rest.strip_suffix("-v6"));
    Uuid::try_parse(uid.unwrap_or(rest)).is_ok()
}

/// Whether a name that starts with `prefix` is that of a cluster with a longer name: `prod-2-UID`
/// starts with `prod-` too.
pub(super) fn is_another_clusters(prefix: &str, name: &str) -> bool {
    let rest = name.strip_prefix(prefix).unwrap_or_default();
    let (rest, length) = match rest.strip_suffix("-v4").or(rest.strip_suffix("-v6")) {
        Some(rest) => (rest, UID_LENGTH - 4),
        None => (rest, UID_LENGTH),
    };
    let parts = rest.len().checked_sub(length);
    let parts = parts.and_then(|start| rest.split_at_checked(start));
    parts.is_some_and(|(more, uid)| more.ends_with('-') && Uuid::try_parse(uid).is_ok())
}
