//! Reading the script's own odd objects, which the library's types refuse.

use std::borrow::Cow;

use k8s_openapi::serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{DeserializeOwned, Error},
};
use kube::{Resource, api::ObjectMeta};
use serde_json::Value;

/// An object without its managed fields and a Service's conditions, which no rule looks at.
#[derive(Clone, Debug)]
pub(crate) struct Lenient<K>(pub(crate) K);

impl<'de, K: Resource<DynamicType = ()> + DeserializeOwned> Deserialize<'de> for Lenient<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut object = Value::deserialize(deserializer)?;
        object
            .pointer_mut("/metadata/managedFields")
            .map(Value::take);
        if K::kind(&()) == "Service" {
            object.pointer_mut("/status/conditions").map(Value::take);
        }
        K::deserialize(object).map(Self).map_err(D::Error::custom)
    }
}

impl<K: Serialize> Serialize for Lenient<K> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

impl<K: Resource<DynamicType = ()>> Resource for Lenient<K> {
    type DynamicType = ();
    type Scope = K::Scope;

    fn kind(of: &()) -> Cow<'_, str> {
        K::kind(of)
    }

    fn group(of: &()) -> Cow<'_, str> {
        K::group(of)
    }

    fn version(of: &()) -> Cow<'_, str> {
        K::version(of)
    }

    fn plural(of: &()) -> Cow<'_, str> {
        K::plural(of)
    }

    fn meta(&self) -> &ObjectMeta {
        self.0.meta()
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.0.meta_mut()
    }
}
