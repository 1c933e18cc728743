//! What a read adds to a stored document.

use serde_json::{Value, json};

use super::{admit::fill, forwarding::ip_in, items, store::MEMBERS, text};
use crate::gce::{LINK_BASE, TIMESTAMP, id_of, listing::Resource, mask::Mask, world::World};

/// The fingerprint of no labels.
const NO_LABELS: &str = "42WmSpB8rSM=";

/// What a backend service shows though only a proxy has a use for it.
pub(super) fn proxy_defaults() -> Value {
    json!({"port": 80, "portName": "http", "enableCDN": false, "affinityCookieTtlSec": 0})
}

/// A document in a listing. Only those that the filter passes are worth the work of showing.
pub(super) struct Entry<'a> {
    pub(super) world: &'a World,
    pub(super) path: &'a str,
    pub(super) stored: &'a Value,
}

impl Resource for Entry<'_> {
    fn text(&self, field: &str) -> Option<&str> {
        self.stored.text(field)
    }

    fn render(&self, mask: &Mask, fingerprint: u64) -> String {
        (self.world.shown(self.path).unwrap_or_default()).render(mask, fingerprint)
    }
}

/// The `kind` of a collection's members, such as `compute#address`.
pub(super) fn kind_of(collection: &str) -> String {
    let singular = match collection {
        "addresses" => "address",
        plural => plural.trim_end_matches('s'),
    };
    format!("compute#{singular}")
}

impl World {
    /// A document as a read shows it.
    pub(super) fn shown(&self, path: &str) -> Option<Value> {
        let store = &self.balancers;
        let mut shown = store.documents.get(path)?.clone();
        let mut segments = path.rsplitn(3, '/').skip(1);
        let (collection, scope) = (segments.next()?, segments.next()?);
        shown["kind"] = kind_of(collection).into();
        shown["id"] = id_of(path).into();
        shown["selfLink"] = format!("{LINK_BASE}{path}").into();
        shown["creationTimestamp"] = TIMESTAMP.into();
        for (field, mark) in [("region", "/regions/"), ("zone", "/zones/")] {
            if scope.contains(mark) {
                shown[field] = format!("{LINK_BASE}{scope}").into();
            }
        }
        fill(&mut shown, json!({"description": ""}));
        let defaults = match collection {
            "addresses" => self.use_of(&mut shown),
            "backendServices" => {
                shown["fingerprint"] = store.fingerprint(path).into();
                proxy_defaults()
            }
            "firewalls" => json!({"logConfig": {"enable": false}}),
            "forwardingRules" => {
                json!({"fingerprint": store.fingerprint(path), "labelFingerprint": NO_LABELS})
            }
            "httpHealthChecks" => json!({"host": ""}),
            "instanceGroups" => {
                shown.as_object_mut()?.remove(MEMBERS);
                let mut added = json!({"size": store.members(path).count()});
                if let Some(subnet) = self.subnet_of_group(path) {
                    added["network"] = self.layout.network_link().into();
                    added["subnetwork"] = subnet.into();
                }
                added
            }
            _ => Value::Null,
        };
        fill(&mut shown, defaults);
        Some(shown)
    }

    /// Names the rules that have an address among its users, and returns its other defaults.
    fn use_of(&self, address: &mut Value) -> Value {
        let ip = ip_in(text(address, "address"));
        let rules = (self.balancers.documents.iter())
            .filter(|(_, it)| it["IPAddress"].as_str().is_some_and(|it| ip_in(it) == ip));
        let rules = rules.map(|(path, _)| format!("{LINK_BASE}{path}").into());
        let users = Vec::from_iter(items(address, "users").cloned().chain(rules));
        let mut defaults = json!({"status": "RESERVED", "labelFingerprint": NO_LABELS});
        if !users.is_empty() {
            (address["users"], defaults["status"]) = (users.into(), "IN_USE".into());
        }
        if address["addressType"] == "INTERNAL" {
            defaults["purpose"] = "GCE_ENDPOINT".into();
        }
        defaults
    }
}
