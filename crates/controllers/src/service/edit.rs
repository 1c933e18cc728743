//! The writes to a Service. All go to `services/status`, the only one that upstream's roles allow.

use std::sync::Arc;

use kubemoor_model::{Action, Change, Difference, Event, services::Ingress};
use serde_json::{Value, json};

use super::record::{
    NotReady, PORTS_ERROR, PORTS_ERROR_REASON, READY, ServiceRecord, WRITE_FAILED,
};
use crate::{
    cluster::{Cluster, ClusterError, Edit, Recorder},
    keys,
};

/// One thing that a write does to a Service.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum ServicePatch {
    AddFinalizers(Vec<&'static str>),
    RemoveFinalizers(Vec<&'static str>),
    /// Sets or removes the annotation that names its account.
    Pin(Option<Arc<str>>),
    Ingress(Vec<Ingress>),
    /// Sets the condition for mixed protocols, with this message, or removes it.
    PortsError(Option<String>),
    /// Sets or removes the condition by which `explain` and `doctor` learn of a failed write.
    WriteFailed(Option<Event>),
    /// Sets or removes the condition of a stuck Service.
    NotReady(Option<NotReady>),
}

/// Makes `edits` in one write, which lands only if the Service is still as in `record`.
pub(super) async fn write(
    cluster: &Cluster,
    record: &ServiceRecord,
    edits: &[Edit<ServicePatch>],
) -> Result<ServiceRecord, ClusterError> {
    if let Some(recorder) = cluster.recorder() {
        let mut copy = record.clone();
        edits
            .iter()
            .for_each(|edit| edit_copy(&mut copy, edit, recorder));
        copy.version = record.version.successor();
        return Ok(copy);
    }
    let mut body = json!({});
    edits.iter().for_each(|edit| edit.patch.add_to(&mut body));
    let written = cluster.patch_service(&record.service, &record.version, body);
    Ok(written.await?.record)
}

fn edit_copy(copy: &mut ServiceRecord, edit: &Edit<ServicePatch>, recorder: &Recorder) {
    let change = Change {
        action: Action::Update,
        resource: format!("Service {}", copy.service.qualified_name()),
        subject: copy.service.subject(),
        reason: edit.reason.into(),
        differences: Vec::from_iter(edit.patch.apply(copy)),
    };
    match &edit.patch {
        ServicePatch::Pin(_) | ServicePatch::WriteFailed(_) | ServicePatch::NotReady(_) => {
            recorder.note(|preview| preview.records.push(change));
        }
        _ => recorder.change(change),
    }
}

impl ServicePatch {
    /// Adds it to a strategic merge patch.
    fn add_to(&self, body: &mut Value) {
        let condition = match self {
            Self::AddFinalizers(names) => return body["metadata"]["finalizers"] = json!(names),
            Self::RemoveFinalizers(names) => {
                return body["metadata"]["$deleteFromPrimitiveList/finalizers"] = json!(names);
            }
            Self::Pin(key) => {
                return body["metadata"]["annotations"] = json!({keys::ACCOUNT_ANNOTATION: key});
            }
            Self::Ingress(ingress) => {
                let entry = |ingress: &Ingress| match ingress {
                    Ingress::Ip(ip) => json!({"ip": ip}),
                    Ingress::Hostname(hostname) => json!({"hostname": hostname}),
                };
                let entries =
                    (!ingress.is_empty()).then(|| Vec::from_iter(ingress.iter().map(entry)));
                return body["status"]["loadBalancer"] = json!({"ingress": entries});
            }
            Self::PortsError(Some(message)) => condition(PORTS_ERROR, PORTS_ERROR_REASON, message),
            Self::WriteFailed(Some(Event { reason, message })) => {
                condition(WRITE_FAILED, &reason.to_string(), message)
            }
            Self::NotReady(Some(it)) => {
                let mut condition = condition(READY, &it.state.reason(), &it.message);
                condition["status"] = "False".into();
                if let Some(since) = it.since {
                    condition["lastTransitionTime"] = json!(since);
                }
                condition
            }
            Self::NotReady(None) => json!({"type": READY, "$patch": "delete"}),
            Self::PortsError(None) => json!({"type": PORTS_ERROR, "$patch": "delete"}),
            Self::WriteFailed(None) => json!({"type": WRITE_FAILED, "$patch": "delete"}),
        };
        match body["status"]["conditions"].as_array_mut() {
            Some(conditions) => conditions.push(condition),
            None => body["status"]["conditions"] = json!([condition]),
        }
    }

    /// Does to `record` what the API server would, and returns what differs.
    pub(super) fn apply(&self, record: &mut ServiceRecord) -> Option<Difference> {
        let service = Arc::make_mut(&mut record.service);
        let joined = |items: Vec<&str>| (!items.is_empty()).then(|| items.join(", "));
        let in_conditions = |kind| format!("status.conditions[{kind}]");
        match self {
            Self::AddFinalizers(names) => {
                service
                    .finalizers
                    .extend(names.iter().map(|name| name.to_string()));
                Difference::of("metadata.finalizers", None, joined(names.clone()))
            }
            Self::RemoveFinalizers(names) => {
                service
                    .finalizers
                    .retain(|name| !names.contains(&name.as_str()));
                Difference::of("metadata.finalizers", joined(names.clone()), None)
            }
            Self::Pin(key) => {
                let field = format!("metadata.annotations[{}]", keys::ACCOUNT_ANNOTATION);
                let before = std::mem::replace(&mut record.pin, key.as_deref().map(Into::into));
                Difference::of(field, before, record.pin.clone())
            }
            Self::Ingress(ingress) => {
                let listed = |all: &[Ingress]| joined(all.iter().map(Ingress::as_str).collect());
                let before = std::mem::replace(&mut service.ingress, ingress.clone());
                Difference::of(
                    "status.loadBalancer.ingress",
                    listed(&before),
                    listed(ingress),
                )
            }
            Self::PortsError(message) => {
                let had = std::mem::replace(&mut service.has_ports_error, message.is_some());
                Difference::of(
                    in_conditions(PORTS_ERROR),
                    had.then(|| "True".into()),
                    message.clone(),
                )
            }
            Self::WriteFailed(event) => {
                let message = event.as_ref().map(|event| event.message.clone());
                let before = std::mem::replace(&mut record.write_failure, message.clone());
                Difference::of(in_conditions(WRITE_FAILED), before, message)
            }
            Self::NotReady(wanted) => {
                let said = |it: &NotReady| format!("{}: {}", it.state.reason(), it.message);
                let before = std::mem::replace(&mut record.not_ready, wanted.clone().map(Box::new));
                let (before, wanted) = (before.as_deref().map(said), wanted.as_ref().map(said));
                Difference::of(in_conditions(READY), before, wanted)
            }
        }
    }
}

fn condition(kind: &str, reason: &str, message: &str) -> Value {
    let now = format!("{:.0}", jiff::Timestamp::now());
    json!({"type": kind, "status": "True", "reason": reason, "message": message, "lastTransitionTime": now})
}
