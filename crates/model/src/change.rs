//! The cloud-neutral description of a write.

use std::{fmt, str::FromStr};

use serde::{Serialize, Serializer};

/// One write, in a cloud or in the cluster, and why it is wanted.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Change {
    /// What happens to the resource.
    pub action: Action,
    /// The resource, as its owner would name it.
    pub resource: String,
    /// On whose behalf.
    #[serde(rename = "for")]
    pub subject: Subject,
    /// Why, in a sentence.
    pub reason: String,
    /// The fields that it sets, changes or removes.
    pub differences: Vec<Difference>,
}

/// One field, before and after a [`Change`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Difference {
    /// Its path within the resource.
    pub field: String,
    /// Its value now, if it has one.
    pub from: Option<String>,
    /// Its value afterwards, if it keeps one.
    pub to: Option<String>,
}

impl Difference {
    /// `None` if the two are equal.
    pub fn of(field: impl Into<String>, from: Option<String>, to: Option<String>) -> Option<Self> {
        (from != to).then(|| Self {
            field: field.into(),
            from,
            to,
        })
    }
}

/// What a [`Change`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    /// Makes a resource.
    Create,
    /// Edits one.
    Update,
    /// Removes one.
    Delete,
}

/// The Kubernetes object that a [`Change`] serves.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Subject {
    /// A Node, by name.
    Node(String),
    /// A Service.
    Service {
        /// Its namespace.
        namespace: String,
        /// Its name.
        name: String,
    },
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node(name) => write!(f, "node/{name}"),
            Self::Service { namespace, name } => write!(f, "service/{namespace}/{name}"),
        }
    }
}

impl FromStr for Subject {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split('/').collect::<Vec<_>>()[..] {
            ["node" | "nodes" | "no", name] if !name.is_empty() => Ok(Self::Node(name.into())),
            ["service" | "services" | "svc", namespace, name]
                if !namespace.is_empty() && !name.is_empty() =>
            {
                Ok(Self::Service {
                    namespace: namespace.into(),
                    name: name.into(),
                })
            }
            _ => Err("expected node/NAME or service/NAMESPACE/NAME".into()),
        }
    }
}

impl Serialize for Subject {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let action = match self.action {
            Action::Create => "create",
            Action::Update => "update",
            Action::Delete => "delete",
        };
        write!(
            f,
            "{action} {} for {}: {}",
            self.resource, self.subject, self.reason
        )
    }
}
