//! Reading objects whose times are outside the range of ours.
//!
//! The API server stores any time, such as the last second of 9999, which is a common way to
//! write "never". The library's types end a day earlier, and would refuse the whole object.

use std::borrow::Cow;

use jiff::Timestamp;
use kube::{Resource, api::ObjectMeta};
use serde::{
    Deserialize, Deserializer, Serialize,
    de::{DeserializeOwned, Error},
};
use serde_json::Value;

/// A `K` in which each time that can't be held is the nearest that can.
#[derive(Clone, Debug, Serialize)]
#[serde(transparent)]
pub struct Tolerant<K>(pub K);

impl<'de, K: DeserializeOwned> Deserialize<'de> for Tolerant<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut object = Value::deserialize(deserializer)?;
        // A taint has the first of these, and a Lease the next two.
        for path in [
            "/timeAdded",
            "/spec/acquireTime",
            "/spec/renewTime",
            "/metadata/deletionTimestamp",
        ] {
            object.pointer_mut(path).into_iter().for_each(clamp);
        }
        if let Some(Value::Array(entries)) = object.pointer_mut("/metadata/managedFields") {
            let times = entries.iter_mut().filter_map(|entry| entry.get_mut("time"));
            times.for_each(clamp);
        }
        K::deserialize(object).map(Self).map_err(D::Error::custom)
    }
}

fn clamp(time: &mut Value) {
    if let Value::String(text) = time
        && text.parse::<Timestamp>().is_err()
    {
        *text = match text.starts_with('-') {
            true => "0001-01-01T00:00:00Z",
            false => "9999-12-30T00:00:00Z",
        }
        .into();
    }
}

impl<K: Resource> Resource for Tolerant<K> {
    type DynamicType = K::DynamicType;
    type Scope = K::Scope;

    fn kind(of: &K::DynamicType) -> Cow<'_, str> {
        K::kind(of)
    }

    fn group(of: &K::DynamicType) -> Cow<'_, str> {
        K::group(of)
    }

    fn version(of: &K::DynamicType) -> Cow<'_, str> {
        K::version(of)
    }

    fn plural(of: &K::DynamicType) -> Cow<'_, str> {
        K::plural(of)
    }

    fn meta(&self) -> &ObjectMeta {
        self.0.meta()
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.0.meta_mut()
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::{coordination::v1::Lease, core::v1::ConfigMap};
    use serde_json::json;

    use super::*;
    use crate::cluster::NodeRecord;

    #[test]
    fn any_time_that_the_api_server_stores_is_read() {
        for time in [
            "9999-12-31T23:59:59Z",
            "10000-01-01T00:00:00Z",
            "-0001-01-01T00:00:00Z",
        ] {
            let object = json!({
                "metadata": {"name": "a", "deletionTimestamp": time, "managedFields": [{"time": time}]},
                "spec": {
                    "holderIdentity": "them", "acquireTime": time, "renewTime": time,
                    "taints": [{"key": "k", "effect": "NoExecute", "timeAdded": time}],
                },
            });
            let lease = Tolerant::<Lease>::deserialize(&object).unwrap().0;
            assert_eq!(lease.spec.unwrap().holder_identity.unwrap(), "them");
            Tolerant::<ConfigMap>::deserialize(&object).unwrap();
            let node = NodeRecord::from_json(object);
            assert!(node.deleting && node.has_taint("k"));
        }
    }
}
