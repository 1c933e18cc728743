//! A container's variables, and which of them are secret.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Container;
use serde_json::{Value, json};

use super::{
    cluster::{Reader, Store},
    command_line::expand,
};

/// How the names of the variables that kubemoor or a cloud's SDK reads begin.
const READ_PREFIXES: [&str; 6] = [
    "AWS_",
    "AZURE_",
    "GOOGLE_",
    "GCE_",
    "SSL_CERT_",
    "KUBERNETES_SERVICE_",
];
const SECRET_WORDS: [&str; 6] = ["SECRET", "PASS", "TOKEN", "KEY", "CREDENTIAL", "AUTH_"];
const PATH_ENDINGS: [&str; 4] = ["_FILE", "PATH", "_DIR", "_APPLICATION_CREDENTIALS"];
/// A shorter secret would match harmless text by chance.
const SHORTEST_SECRET: usize = 8;

pub(crate) struct Variable {
    pub(crate) name: String,
    /// `None` if only the kubelet knows it, or if its source could not be read.
    pub(crate) value: Option<String>,
    /// Its `valueFrom`, unless the manifest holds the value itself.
    pub(crate) source: Option<Value>,
    /// The command line or another variable refers to it.
    pub(crate) is_referred_to: bool,
}

impl Variable {
    /// Whether its name or its value marks it as a credential.
    fn looks_secret(&self) -> bool {
        let name = self.name.to_uppercase();
        let is_path = PATH_ENDINGS.iter().any(|end| name.ends_with(end));
        let has_login = self.value.as_ref().is_some_and(|it| it.contains('@'));
        has_login || !is_path && SECRET_WORDS.iter().any(|word| name.contains(word))
    }

    /// Whether its value may not be written anywhere.
    pub(crate) fn is_secret(&self) -> bool {
        self.looks_secret()
            || self
                .source
                .as_ref()
                .is_some_and(|it| it.get("secretKeyRef").is_some())
    }

    /// Whether kubemoor would act on it.
    pub(crate) fn has_effect(&self) -> bool {
        READ_PREFIXES.iter().any(|it| self.name.starts_with(it))
            || self.name.to_uppercase().ends_with("_PROXY")
    }
}

#[derive(Default)]
pub(crate) struct Environment {
    pub(crate) variables: Vec<Variable>,
    /// The Secrets and ConfigMaps that could not be read, each with the cause.
    pub(crate) unread: Vec<String>,
}

impl Environment {
    pub(super) async fn read(reader: &Reader, namespace: &str, container: &Container) -> Self {
        let mut stores = Stores {
            reader,
            namespace,
            unread: Vec::new(),
        };
        let mut this = Self::default();
        for from in container.env_from.iter().flatten() {
            let (store, field, name, optional) = match (&from.secret_ref, &from.config_map_ref) {
                (Some(it), _) => (Store::Secret, "secretKeyRef", &it.name, it.optional),
                (_, Some(it)) => (Store::ConfigMap, "configMapKeyRef", &it.name, it.optional),
                _ => continue,
            };
            for (key, value) in stores.read(store, name, optional).await {
                let variable = format!("{}{key}", from.prefix.as_deref().unwrap_or_default());
                let source = json!({field: {"name": name, "key": key}});
                this.set(variable, Some(value), Some(source));
            }
        }
        for variable in container.env.iter().flatten() {
            let from = variable.value_from.as_ref();
            let secret = from.and_then(|it| it.secret_key_ref.as_ref());
            let value = match (secret, from.and_then(|it| it.config_map_key_ref.as_ref())) {
                (Some(it), _) => {
                    (stores.read(Store::Secret, &it.name, it.optional).await).remove(&it.key)
                }
                (_, Some(it)) => {
                    (stores.read(Store::ConfigMap, &it.name, it.optional).await).remove(&it.key)
                }
                _ if from.is_some() => None,
                _ => Some(expand(
                    variable.value.as_deref().unwrap_or_default(),
                    &|name| this.get(name),
                )),
            };
            this.set(variable.name.clone(), value, from.map(|it| json!(it)));
        }
        let text = json!([container.command, container.args, container.env]).to_string();
        for variable in &mut this.variables {
            let forms = ["$(", "${", "$"].map(|start| format!("{start}{}", variable.name));
            variable.is_referred_to = forms.iter().any(|form| text.contains(form));
        }
        stores.unread.dedup();
        this.unread = stores.unread;
        this
    }

    fn set(&mut self, name: String, value: Option<String>, source: Option<Value>) {
        self.variables.retain(|it| it.name != name);
        self.variables.push(Variable {
            name,
            value,
            source,
            is_referred_to: false,
        });
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.variables.iter().any(|it| it.name == name)
    }

    pub(crate) fn get(&self, name: &str) -> Option<String> {
        let variable = self.variables.iter().find(|it| it.name == name)?;
        variable.value.clone()
    }

    /// `text` with `$(NAME)` put back wherever a secret variable was expanded into it.
    pub(crate) fn conceal(&self, text: &str) -> String {
        self.replace(text, |it, _| it.is_referred_to && it.is_secret())
    }

    /// `text`, which is to be shown, without any credential that it may have picked up.
    pub(crate) fn scrub(&self, text: &str) -> String {
        self.replace(text, |it, value| {
            it.looks_secret() && value.len() >= SHORTEST_SECRET
        })
    }

    fn replace(&self, text: &str, must_go: impl Fn(&Variable, &str) -> bool) -> String {
        let known = self
            .variables
            .iter()
            .filter_map(|it| Some((it, it.value.as_deref()?.trim())));
        let secrets: Vec<_> = known
            .filter(|(it, value)| !value.is_empty() && must_go(it, value))
            .collect();
        // One pass, so that no reference that has been put in is searched again.
        let (mut done, mut rest) = (String::new(), text);
        while let Some(first) = rest.chars().next() {
            let here = secrets.iter().filter(|(_, value)| rest.starts_with(value));
            match here.max_by_key(|(_, value)| value.len()) {
                Some((variable, value)) => {
                    done.extend(["$(", &variable.name, ")"]);
                    rest = &rest[value.len()..];
                }
                None => {
                    done.push(first);
                    rest = &rest[first.len_utf8()..];
                }
            }
        }
        done
    }
}

/// Reads Secrets and ConfigMaps as text, and remembers what it could not.
struct Stores<'a> {
    reader: &'a Reader,
    namespace: &'a str,
    unread: Vec<String>,
}

impl Stores<'_> {
    async fn read(
        &mut self,
        store: Store,
        name: &str,
        optional: Option<bool>,
    ) -> BTreeMap<String, String> {
        let data = self.reader.data(store, self.namespace, name).await;
        if let (Err(cause), None | Some(false)) = (&data, optional) {
            let (kind, namespace) = (store.kind(), self.namespace);
            self.unread
                .push(format!("{kind} {namespace}/{name} ({cause})"));
        }
        let entries = data.into_iter().flatten();
        entries
            .filter_map(|(key, bytes)| Some((key, String::from_utf8(bytes).ok()?)))
            .collect()
    }
}
