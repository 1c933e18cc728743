//! From a planner's report to what is written to the Service, and what its owner is told. Pure.

use kubemoor_model::{
    Event, EventReason,
    services::{Ingress, RefusalKind, ServiceReport, ServiceStatus},
};

use super::{
    assign::FINALIZER, edit::ServicePatch, message::for_condition, record::ServiceRecord,
    standing::Finding,
};
use crate::cluster::Edit;

const DELETION_FAILED: &str = "Error deleting load balancer: ";

/// The newest that an account's worker knows of a Service.
#[derive(Debug)]
pub(super) struct SyncResult {
    pub(super) report: ServiceReport,
    /// Why the last write for it failed.
    pub(super) last_error: Option<String>,
    /// Something is still to be written for it, be it only to tidy up.
    pub(super) has_steps: bool,
}

impl From<ServiceStatus> for SyncResult {
    fn from(status: ServiceStatus) -> Self {
        Self {
            report: status.into(),
            last_error: None,
            has_steps: false,
        }
    }
}

impl SyncResult {
    /// Whether the Service waits for writes, none of which has failed.
    pub(super) fn is_under_way(&self) -> bool {
        self.awaited().is_some()
    }

    /// What it waits for, if it is under way.
    pub(super) fn awaited(&self) -> Option<&str> {
        match (&self.report.status, &self.last_error) {
            (ServiceStatus::Waiting(what), None) => Some(what),
            _ => None,
        }
    }

    /// `last_error` is that of a write which still matters.
    fn finding(&self, last_error: Option<&str>) -> Finding {
        let status = &self.report.status;
        // A narrowing that is under way is no exposure yet.
        let is_at_work = last_error.is_none() && (self.has_steps || self.is_under_way());
        match (&self.report.too_open, status, last_error) {
            (Some(how), ServiceStatus::Refused(refusal), _) if !is_at_work => {
                Finding::Exposed(format!("{how}; it is refused: {refusal}"))
            }
            (Some(how), _, Some(error)) => {
                Finding::Exposed(format!("{how}; a write for it fails: {error}"))
            }
            (Some(how), ..) if !is_at_work => Finding::Exposed(how.clone()),
            (_, ServiceStatus::Refused(refusal), _) => Finding::Refused(refusal.message.clone()),
            (_, _, Some(error)) => Finding::WriteFailed(error.into()),
            (_, ServiceStatus::Unknown(why), _) => Finding::Unreadable(why.clone()),
            (Some(how), ..) => Finding::Narrowing(how.clone()),
            (None, ServiceStatus::Waiting(what), _) => Finding::Waiting(what.clone()),
            (None, ServiceStatus::Served(_), _) => Finding::Served,
            (None, ServiceStatus::Removed | ServiceStatus::LeftToOthers(_), _) => Finding::Released,
        }
    }
}

/// One write to a Service, and the Events that follow it.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Response {
    pub(super) edits: Vec<Edit<ServicePatch>>,
    pub(super) events: Vec<Event>,
    /// The Service is served, so any earlier failure is over.
    pub(super) is_served: bool,
    /// It is served, and nothing at all is left to write for it.
    pub(super) is_complete: bool,
    /// What its condition and metrics go by.
    pub(super) finding: Finding,
}

impl Response {
    /// The finalizer and the pin, which must be there before the cloud is touched.
    pub(super) fn claim(record: &ServiceRecord, account_key: &str) -> Self {
        let mut response = Self::default();
        response.add_finalizers(record, &[FINALIZER]);
        if !record.is_pinned_to(account_key) {
            let why = "records which account builds its load balancer";
            response.edit(ServicePatch::Pin(Some(account_key.into())), why);
        }
        // Taking over a Service that upstream has settled is no news.
        if record.service.ingress.is_empty() {
            let message = format!("Ensuring load balancer in {account_key}");
            response.record(EventReason::EnsuringLoadBalancer.because(message));
        }
        response
    }

    /// Upstream's Event for a Service that isn't getting what it wants.
    pub(super) fn failure(record: &ServiceRecord, why: &str) -> Self {
        Self {
            events: vec![failure(record, why)],
            finding: Finding::Unassigned(why.into()),
            ..Self::default()
        }
    }

    /// `cloud_finalizers` are those of the Service's cloud, which go with the common one.
    pub(super) fn to(
        record: &ServiceRecord,
        result: &SyncResult,
        cloud_finalizers: &[&'static str],
    ) -> Self {
        let SyncResult {
            report,
            last_error,
            has_steps,
        } = result;
        let mut response = Self {
            events: report
                .events
                .iter()
                .map(|it| in_upstreams_words(record, it))
                .collect(),
            ..Self::default()
        };
        response.add_finalizers(record, &report.needed_finalizers);
        let why = "it has the other kind of load balancer now";
        response.remove_finalizers(record, &report.spare_finalizers, why);
        let is_settled = report.status.is_settled();
        let is_served = matches!(report.status, ServiceStatus::Served(_));
        let last_error = last_error.as_deref().filter(|_| !is_settled || is_served);
        match (&report.status, record.wants_balancer()) {
            (ServiceStatus::Served(ingress), true) => response.publish(record, ingress),
            (ServiceStatus::Removed, false) => {
                response.release(record, cloud_finalizers);
                // With a class, the status is another controller's.
                if !record.service.ingress.is_empty() && record.class.is_none() {
                    let why = "its load balancer is gone";
                    response.edit(ServicePatch::Ingress(Vec::new()), why);
                }
                if report.events.is_empty() {
                    response
                        .record(EventReason::DeletedLoadBalancer.because("Deleted load balancer"));
                }
            }
            // The other controller has a finalizer of its own.
            (ServiceStatus::LeftToOthers(_), false) => response.release(record, cloud_finalizers),
            (ServiceStatus::Refused(refusal), _) => {
                if refusal.kind == RefusalKind::MixedProtocols && !record.service.has_ports_error {
                    let patch = ServicePatch::PortsError(Some(refusal.message.clone()));
                    response.edit(
                        patch,
                        "Kubernetes asks for a condition when protocols can't be mixed",
                    );
                }
                response.record(failure(record, &refusal.message));
            }
            (ServiceStatus::Unknown(why), _) if last_error.is_none() => {
                response.record(failure(record, why));
            }
            (ServiceStatus::Waiting(_), false) if last_error.is_none() => {
                response
                    .record(EventReason::DeletingLoadBalancer.because("Deleting load balancer"));
            }
            _ => {}
        }
        response.finding = result.finding(last_error);
        response.note_write_failure(record, last_error, is_settled);
        response.is_complete =
            response.is_served && response.edits.is_empty() && !has_steps && !report.awaits_status;
        response
    }

    fn publish(&mut self, record: &ServiceRecord, ingress: &[Ingress]) {
        self.is_served = true;
        if ingress != record.service.ingress {
            let why = match record.service.ingress.is_empty() {
                true => "it has no address yet",
                false => "its status is not its load balancer's address",
            };
            self.edit(ServicePatch::Ingress(ingress.to_vec()), why);
            self.record(ensured(ingress));
        }
        if record.service.has_ports_error {
            self.edit(ServicePatch::PortsError(None), "it is served");
        }
    }

    fn release(&mut self, record: &ServiceRecord, cloud_finalizers: &[&'static str]) {
        let all = [cloud_finalizers, &[FINALIZER]].concat();
        self.remove_finalizers(
            record,
            &all,
            "its finalizer goes once nothing of it is left",
        );
        if record.pin.is_some() {
            self.edit(ServicePatch::Pin(None), "no account has anything of it");
        }
    }

    /// A preview makes no write, so only this condition can tell it that one fails.
    fn note_write_failure(
        &mut self,
        record: &ServiceRecord,
        error: Option<&str>,
        is_settled: bool,
    ) {
        if let Some(error) = error {
            let event = match is_settled {
                true => EventReason::UpdateLoadBalancerFailed.because(format!(
                    "Error updating load balancer: it is served, but not all as asked: {error}"
                )),
                false => failure(record, error),
            };
            let message = for_condition(error, &record.service.namespace);
            if record.write_failure.as_ref() != Some(&message) {
                let patch = ServicePatch::WriteFailed(Some(event.reason.because(message)));
                self.edit(patch, "records the last failed write");
            }
            self.record(event);
        } else if is_settled && record.write_failure.is_some() {
            self.edit(
                ServicePatch::WriteFailed(None),
                "no write for it fails any more",
            );
        }
    }

    fn add_finalizers(&mut self, record: &ServiceRecord, names: &[&'static str]) {
        let absent = Vec::from_iter(names.iter().copied().filter(|it| !record.has_finalizer(it)));
        if !absent.is_empty() {
            let why = "it must outlast its cloud resources";
            self.edit(ServicePatch::AddFinalizers(absent), why);
        }
    }

    fn remove_finalizers(
        &mut self,
        record: &ServiceRecord,
        names: &[&'static str],
        why: &'static str,
    ) {
        let present = Vec::from_iter(names.iter().copied().filter(|it| record.has_finalizer(it)));
        if !present.is_empty() {
            self.edit(ServicePatch::RemoveFinalizers(present), why);
        }
    }

    fn edit(&mut self, patch: ServicePatch, reason: &'static str) {
        self.edits.push(Edit::new(patch, reason));
    }

    fn record(&mut self, event: Event) {
        self.events.push(event);
    }
}

pub(super) fn ensured(ingress: &[Ingress]) -> Event {
    let addresses = Vec::from_iter(ingress.iter().map(Ingress::as_str)).join(", ");
    EventReason::EnsuredLoadBalancer.because(format!("Ensured load balancer at {addresses}"))
}

/// Users' alerts match the words with which upstream's messages begin.
fn failure(record: &ServiceRecord, why: &str) -> Event {
    match record.wants_balancer() {
        true => sync_failure("ensure", why),
        false => EventReason::DeleteLoadBalancerFailed.because(format!("{DELETION_FAILED}{why}")),
    }
}

fn sync_failure(verb: &str, why: &str) -> Event {
    EventReason::SyncLoadBalancerFailed.because(format!(
        "Error syncing load balancer: failed to {verb} load balancer: {why}"
    ))
}

/// Upstream reports the failed removal of a Service that still exists as a failed sync.
pub(super) fn as_sync_failure(event: &Event) -> Option<Event> {
    let why = event.message.strip_prefix(DELETION_FAILED)?;
    (event.reason == EventReason::DeleteLoadBalancerFailed).then(|| sync_failure("delete", why))
}

/// A planner gives only the cause.
fn in_upstreams_words(record: &ServiceRecord, event: &Event) -> Event {
    let why = &event.message;
    match event.reason {
        EventReason::SyncLoadBalancerFailed => failure(record, why),
        reason @ EventReason::UpdateLoadBalancerFailed => reason.because(format!(
            "Error updating load balancer with new hosts: {why}"
        )),
        _ => event.clone(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn patches(
        record: &ServiceRecord,
        status: ServiceStatus,
        error: Option<&str>,
    ) -> Vec<ServicePatch> {
        let result = SyncResult {
            last_error: error.map(str::to_owned),
            ..status.into()
        };
        let edits = Response::to(record, &result, &["own"]).edits;
        edits.into_iter().map(|edit| edit.patch).collect()
    }

    #[test]
    fn the_finalizers_go_only_when_nothing_is_left() {
        let metadata = json!({"finalizers": [FINALIZER, "own", "anothers"]});
        let leaving = ServiceRecord::from_json(metadata, json!({"type": "ClusterIP"}));
        assert_eq!(
            patches(&leaving, ServiceStatus::Waiting("an address".into()), None),
            []
        );
        assert_eq!(
            patches(&leaving, ServiceStatus::Unknown("403".into()), None),
            []
        );
        assert_eq!(
            patches(&leaving, ServiceStatus::Removed, None),
            [ServicePatch::RemoveFinalizers(vec!["own", FINALIZER])]
        );
    }

    #[test]
    fn a_failure_has_upstreams_words_and_then_its_cause() {
        let said = |kind: &str| {
            let record = ServiceRecord::from_json(json!({}), json!({"type": kind}));
            let event = Response::failure(&record, "403").events.remove(0);
            let twin = as_sync_failure(&event);
            Vec::from_iter(
                [event]
                    .into_iter()
                    .chain(twin)
                    .map(|it| format!("{}: {}", it.reason, it.message)),
            )
        };
        let sync = "SyncLoadBalancerFailed: Error syncing load balancer: failed to";
        assert_eq!(
            said("LoadBalancer"),
            [format!("{sync} ensure load balancer: 403")]
        );
        assert_eq!(
            said("ClusterIP"),
            [
                "DeleteLoadBalancerFailed: Error deleting load balancer: 403".into(),
                format!("{sync} delete load balancer: 403")
            ]
        );
    }

    #[test]
    fn a_failed_write_is_on_record_until_the_service_is_served() {
        let mut record = ServiceRecord::from_json(json!({}), json!({"type": "LoadBalancer"}));
        let waiting = || ServiceStatus::Waiting("a listener".into());
        let recorded = patches(&record, waiting(), Some("denied"));
        assert!(
            matches!(&recorded[..], [ServicePatch::WriteFailed(Some(it))] if it.message == "denied")
        );
        record.write_failure = Some("denied".into());
        assert_eq!(patches(&record, waiting(), Some("denied")), []);
        assert_eq!(patches(&record, waiting(), None), []);
        let served = ServiceStatus::Served(Vec::new());
        assert_eq!(
            patches(&record, served, None),
            [ServicePatch::WriteFailed(None)]
        );
    }
}
