//! What a cloud holds for a Service that no longer exists.

use std::{fmt, sync::Arc};

use serde::Serialize;

use super::{Service, ServiceIntent};

/// A resource, or an entry of a shared one, that is named for a Service which the cluster lacks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Leftover {
    /// What it is, in the cloud's own term, such as `target pool`.
    pub kind: &'static str,
    /// Its name or ID.
    pub name: String,
    /// The Service that it was for: `NAMESPACE/NAME` if the cloud says, or else its balancer name.
    pub service: String,
    /// What shows that it is this cluster's or, if it can't be pruned, what leaves a doubt.
    pub evidence: String,
    /// A stand-in for that Service, if all that it has is provably this cluster's and leads to no
    /// machine but our Nodes. `prune` removes it with the cloud's own planner and the checker.
    #[serde(rename = "prunable", serialize_with = "is_some")]
    pub departed: Option<Arc<Service>>,
}

impl fmt::Display for Leftover {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            kind,
            name,
            service,
            evidence,
            ..
        } = self;
        write!(f, "{kind} {name}, made for {service}: {evidence}")
    }
}

fn is_some<S: serde::Serializer>(
    service: &Option<Arc<Service>>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.serialize_bool(service.is_some())
}

impl<P> ServiceIntent<P> {
    /// A stand-in for the departed Service that had `balancer_name` and, if the cloud says, the name
    /// `NAMESPACE/NAME`. It never takes the name of a present Service.
    pub fn departed(&self, balancer_name: &str, qualified_name: Option<&str>) -> Service {
        let named = |(namespace, name): (&str, &str)| Service {
            namespace: namespace.into(),
            name: name.into(),
            uid: balancer_name.get(1..).unwrap_or_default().into(),
            ..Service::default()
        };
        let known = qualified_name.and_then(|it| it.split_once('/')).map(named);
        (known.filter(|it| !self.services.contains_key(&it.subject())))
            .unwrap_or_else(|| named(("(unknown)", balancer_name)))
    }
}
