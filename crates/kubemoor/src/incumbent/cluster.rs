//! The few reads that finding a controller takes.

use std::{collections::BTreeMap, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use kube::Client;
use kubemoor_controllers::describe;
use serde_json::Value;
use tokio::time::timeout;
use url::form_urlencoded::Serializer;

use crate::cli::values;

const PATIENCE: Duration = Duration::from_secs(15);
const PAGE: &str = "200";

/// A cluster, for reads alone. An error is the cause, in words.
pub(crate) struct Reader(pub(crate) Client);

/// The two kinds of object that hold a pod's files and variables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Store {
    Secret,
    ConfigMap,
}

impl Store {
    /// Its name for kubectl.
    pub(crate) fn kind(self) -> &'static str {
        match self {
            Self::Secret => "secret",
            Self::ConfigMap => "configmap",
        }
    }
}

impl Reader {
    /// One object of the collection at `path`.
    pub(super) async fn get(&self, path: &str, name: &str) -> Result<Value, String> {
        // A pod may name anything, and the name becomes part of a URL.
        values::object_name("", name).map_err(|error| error.cause)?;
        self.request(format!("{path}/{name}")).await
    }

    /// What `keep` makes of each object at `path` whose labels match `selector`.
    pub(super) async fn list<T>(
        &self,
        path: &str,
        selector: &str,
        keep: impl Fn(&Value) -> Option<T>,
    ) -> Result<Vec<T>, String> {
        let (mut kept, mut next) = (Vec::new(), String::new());
        loop {
            let page = self.page(path, selector, &next).await?;
            kept.extend(items(&page).filter_map(&keep));
            match page["metadata"]["continue"].as_str() {
                None | Some("") => return Ok(kept),
                Some(token) => next = token.to_owned(),
            }
        }
    }

    pub(super) async fn page(&self, path: &str, selector: &str, at: &str) -> Result<Value, String> {
        let pairs = [
            ("limit", PAGE),
            ("labelSelector", selector),
            ("continue", at),
        ];
        let query = Serializer::new(String::new()).extend_pairs(pairs).finish();
        self.request(format!("{path}?{query}")).await
    }

    /// The keys and values of a Secret or ConfigMap.
    pub(super) async fn data(
        &self,
        store: Store,
        namespace: &str,
        name: &str,
    ) -> Result<BTreeMap<String, Vec<u8>>, String> {
        let path = format!("/api/v1/namespaces/{namespace}/{}s", store.kind());
        let object = self.get(&path, name).await?;
        let mut data = BTreeMap::new();
        for (field, is_encoded) in [("data", store == Store::Secret), ("binaryData", true)] {
            for (key, value) in object[field].as_object().into_iter().flatten() {
                let text = value.as_str().unwrap_or_default();
                let bytes = match is_encoded {
                    true => (STANDARD.decode(text)).map_err(|_| format!("{key} is not Base64"))?,
                    false => text.into(),
                };
                data.insert(key.clone(), bytes);
            }
        }
        Ok(data)
    }

    async fn request(&self, path: String) -> Result<Value, String> {
        let request = http::Request::get(path).body(Vec::new());
        let request = request.map_err(|error| error.to_string())?;
        match timeout(PATIENCE, self.0.request(request)).await {
            Ok(answer) => answer.map_err(|error| describe(&error)),
            Err(_) => Err(format!("the API server gave no answer in {PATIENCE:?}")),
        }
    }
}

/// The objects of a list.
pub(super) fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list["items"].as_array().into_iter().flatten()
}
