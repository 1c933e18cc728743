//! Which account serves a Service, and what is written to the Service itself. Pure.

use std::sync::Arc;

use kubemoor_model::{
    Cloud, Standing,
    services::{Balancers, Ingress, MIXED_PROTOCOLS, Remark, ServiceOutcome, ServiceRules},
};
use serde_json::{Value, json};

use super::record::{PORTS_ERROR, PORTS_ERROR_REASON, ServiceRecord};
use crate::{accounts::Inventory, cluster::Note, keys};

/// Upstream's, so that either program cleans up after the other.
pub(crate) const FINALIZER: &str = "service.kubernetes.io/load-balancer-cleanup";
/// Picks a cloud, or one account of it, for a Service that isn't pinned yet.
pub(crate) const CLOUD_ANNOTATION: &str = "kubemoor.io/cloud";

/// An account that can build load balancers.
pub(crate) struct Site {
    pub(crate) number: usize,
    pub(crate) cloud: Cloud,
    /// What a pin calls it, once that is known.
    pub(crate) home: Option<Arc<str>>,
    pub(crate) rules: Arc<dyn ServiceRules>,
}

impl Site {
    pub(crate) fn new(number: usize, inventory: &Inventory, balancers: &Balancers) -> Self {
        Self {
            number,
            cloud: inventory.account.cloud,
            home: balancers
                .home
                .as_deref()
                .map(Arc::from)
                .or_else(|| inventory.identity()),
            rules: balancers.rules.clone(),
        }
    }
}

/// All such accounts, in the order of their flags.
pub(crate) struct Sites {
    pub(crate) sites: Vec<Site>,
    /// Some configured account could not be set up yet, so nothing may fall to the next in line.
    pub(crate) incomplete: bool,
}

/// What is to be done about a Service.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Duty {
    /// Nothing, for this reason.
    None(String),
    /// It is ours, but no account can take it now, for this reason.
    Stranded(String),
    /// It needs the finalizer, and the pin to `home`, before the cloud is touched.
    Claim { home: Arc<str> },
    /// The account with this number builds its load balancer.
    Serve(usize),
    /// The account with this number removes whatever it has.
    CleanUp(usize),
}

pub(crate) fn duty(record: &ServiceRecord, sites: &Sites) -> Duty {
    let own_finalizer = |site: &Site| {
        site.rules
            .finalizers()
            .iter()
            .any(|f| record.has_finalizer(f))
    };
    let claimed = record.has_finalizer(FINALIZER) || sites.sites.iter().any(own_finalizer);
    // A class can come only by way of another type, so a pin beside one is from before that.
    let lost_to_class = record.class.is_some() && record.pin.is_some();
    let leaving = record.deleting || !record.is_balancer || lost_to_class;
    match &record.class {
        _ if leaving && !claimed => return Duty::None("it wants no load balancer".into()),
        Some(class) if !leaving => return Duty::None(format!("its loadBalancerClass is {class}")),
        _ => {}
    }
    match choose(record, sites) {
        Ok(site) => duty_at(record, site),
        Err(why) => Duty::Stranded(why),
    }
}

/// The duty for a Service that belongs to `site`, whatever its pin and finalizers say.
pub(crate) fn duty_at(record: &ServiceRecord, site: &Site) -> Duty {
    if !record.wants_balancer() {
        return Duty::CleanUp(site.number);
    }
    if let Some(why) = site.rules.left_to_others(&record.service) {
        return Duty::None(why);
    }
    match &site.home {
        Some(home) if record.is_pinned_to(home) && record.has_finalizer(FINALIZER) => {
            Duty::Serve(site.number)
        }
        Some(home) => Duty::Claim { home: home.clone() },
        None => Duty::Stranded(format!("the {} account has not answered yet", site.cloud)),
    }
}

fn choose<'a>(record: &ServiceRecord, sites: &'a Sites) -> Result<&'a Site, String> {
    let mut candidates = sites.sites.iter();
    if let Some(pin) = &record.pin {
        let is_home = |site: &&Site| {
            site.home
                .as_deref()
                .is_some_and(|home| record.is_pinned_to(home))
        };
        return candidates.find(is_home).ok_or_else(|| {
            format!(
                "it is pinned to {pin}, which is not among the accounts that answer. If nothing of it is there, remove its annotation {}",
                keys::ACCOUNT_ANNOTATION
            )
        });
    }
    let wish = record
        .service
        .annotation(CLOUD_ANNOTATION)
        .map(|wish| wish.trim().to_lowercase());
    let Some(wish) = wish else {
        let first = candidates
            .next()
            .filter(|site| site.number == 0 && !sites.incomplete);
        return first
            .ok_or_else(|| "the first account can't build load balancers at present".into());
    };
    let fits = |site: &&Site| {
        let home = site
            .home
            .as_deref()
            .unwrap_or(site.cloud.name())
            .to_lowercase();
        format!("{home}/").starts_with(&format!("{wish}/"))
    };
    candidates.find(fits).ok_or_else(|| {
        format!("{CLOUD_ANNOTATION} is {wish:?}, which names no account that answers")
    })
}

/// The finalizer and the pin.
pub(crate) fn claim(home: &str) -> Value {
    json!({"metadata": {"finalizers": [FINALIZER], "annotations": {keys::ACCOUNT_ANNOTATION: home}}})
}

/// What the cloud showed of a Service.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Finding {
    pub(crate) standing: Standing<ServiceOutcome>,
    /// Why the reads or writes for it fail.
    pub(crate) complaint: Option<String>,
}

/// A strategic patch of `services/status`, the only write that upstream's roles all allow, and the
/// Events that follow it.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Response {
    pub(crate) patch: Option<Value>,
    pub(crate) notes: Vec<Note>,
    /// The Service is served, so any earlier failure is over.
    pub(crate) is_served: bool,
}

pub(crate) fn respond(
    record: &ServiceRecord,
    finding: &Finding,
    rules: &dyn ServiceRules,
) -> Response {
    let say = |note| Response {
        patch: None,
        notes: vec![note],
        is_served: false,
    };
    match (&finding.standing, &finding.complaint) {
        (Standing::Settled(ServiceOutcome::Served { ingress, remarks }), _)
            if record.wants_balancer() =>
        {
            let mut notes: Vec<_> = remarks.iter().map(note).collect();
            let mut patch = (*ingress != record.service.ingress).then(|| status(ingress));
            if patch.is_some() {
                let addresses: Vec<_> = ingress.iter().map(Ingress::to_string).collect();
                let message = format!("Ensured load balancer at {}", addresses.join(", "));
                notes.push(Note::normal("EnsuredLoadBalancer", message));
            }
            if record.ports_error {
                patch.get_or_insert_default()["status"]["conditions"] =
                    json!([{"type": PORTS_ERROR, "$patch": "delete"}]);
            }
            Response {
                patch,
                notes,
                is_served: true,
            }
        }
        (Standing::Settled(ServiceOutcome::Removed), _) if !record.wants_balancer() => Response {
            patch: Some(release(record, rules.finalizers())),
            notes: vec![Note::normal("DeletedLoadBalancer", "Deleted load balancer")],
            is_served: false,
        },
        (Standing::Settled(ServiceOutcome::RemovedExcept(remarks)), _)
            if !record.wants_balancer() =>
        {
            Response {
                patch: Some(release(record, rules.finalizers())),
                notes: remarks.iter().map(note).collect(),
                is_served: false,
            }
        }
        (Standing::Settled(ServiceOutcome::SpareFinalizer(name)), _) => Response {
            patch: (record.has_finalizer(name))
                .then(|| json!({"metadata": {"$deleteFromPrimitiveList/finalizers": [name]}})),
            notes: Vec::new(),
            is_served: false,
        },
        // The other controller has a finalizer of its own.
        (Standing::Settled(ServiceOutcome::LeftToOthers(_)), _) if !record.wants_balancer() => {
            Response {
                patch: Some(without_claim(rules.finalizers())),
                notes: Vec::new(),
                is_served: false,
            }
        }
        (Standing::Settled(ServiceOutcome::NeedsFinalizer(name)), _) => Response {
            patch: (!record.has_finalizer(name))
                .then(|| json!({"metadata": {"finalizers": [name]}})),
            notes: Vec::new(),
            is_served: false,
        },
        (Standing::Refused(why), _) if why == MIXED_PROTOCOLS && !record.ports_error => Response {
            patch: Some(ports_error()),
            notes: vec![failure(record, why)],
            is_served: false,
        },
        (Standing::Refused(why), _) | (Standing::Waiting(_) | Standing::Unknown(_), Some(why)) => {
            say(failure(record, why))
        }
        (Standing::Waiting(_), None) if !record.wants_balancer() => say(Note::normal(
            "DeletingLoadBalancer",
            "Deleting load balancer",
        )),
        (Standing::Unknown(why), None) => say(failure(record, why)),
        (Standing::Settled(_) | Standing::Waiting(_), _) => Response::default(),
    }
}

fn note(remark: &Remark) -> Note {
    Note {
        warning: remark.warning,
        reason: remark.reason,
        message: remark.message.clone(),
    }
}

/// Upstream's Event for a Service that isn't getting what it wants.
pub(crate) fn failure(record: &ServiceRecord, why: &str) -> Note {
    if record.wants_balancer() {
        Note::warning(
            "SyncLoadBalancerFailed",
            format!("Cannot sync the load balancer: {why}"),
        )
    } else {
        Note::warning(
            "DeleteLoadBalancerFailed",
            format!("Cannot delete the load balancer: {why}"),
        )
    }
}

fn status(ingress: &[Ingress]) -> Value {
    let entry = |ingress: &Ingress| match ingress {
        Ingress::Ip(ip) => json!({"ip": ip}),
        Ingress::Hostname(hostname) => json!({"hostname": hostname}),
    };
    json!({"status": {"loadBalancer": {"ingress": ingress.iter().map(entry).collect::<Vec<_>>()}}})
}

fn ports_error() -> Value {
    json!({"status": {"conditions": [{
        "type": PORTS_ERROR,
        "status": "True",
        "reason": PORTS_ERROR_REASON,
        "message": MIXED_PROTOCOLS,
        "lastTransitionTime": format!("{:.0}", jiff::Timestamp::now()),
    }]}})
}

fn without_claim(own_finalizers: &[&str]) -> Value {
    let finalizers: Vec<_> = own_finalizers.iter().chain([&FINALIZER]).collect();
    json!({"metadata": {
        "$deleteFromPrimitiveList/finalizers": finalizers,
        "annotations": {keys::ACCOUNT_ANNOTATION: null},
    }})
}

fn release(record: &ServiceRecord, own_finalizers: &[&str]) -> Value {
    let mut patch = without_claim(own_finalizers);
    // With a class, the status is another controller's.
    if !record.service.ingress.is_empty() && record.class.is_none() {
        patch["status"] = json!({"loadBalancer": {"ingress": null}});
    }
    patch
}

#[cfg(test)]
mod tests {
    use kubemoor_model::services::{BackendNode, Outline, Service, ServiceIntent};

    use super::*;

    struct Rules;

    impl ServiceRules for Rules {
        fn left_to_others(&self, service: &Service) -> Option<String> {
            service.annotation("theirs").map(str::to_owned)
        }

        fn unsupported(&self, _: &Service) -> Vec<String> {
            Vec::new()
        }

        fn outline(&self, _: &Service, _: &ServiceIntent) -> Result<Outline, String> {
            Err("not asked".into())
        }

        fn passes_over(&self, _: &Service, _: &BackendNode) -> Option<String> {
            None
        }

        fn finalizers(&self) -> &'static [&'static str] {
            &["own"]
        }
    }

    fn record(metadata: Value, spec: Value) -> ServiceRecord {
        let service = json!({"metadata": metadata, "spec": spec});
        serde_json::from_value::<crate::service::wire::WireService>(service)
            .unwrap()
            .record
    }

    fn duty_of(metadata: Value, spec: Value, incomplete: bool) -> Duty {
        let site = |(number, (cloud, home)): (_, (_, &str))| Site {
            number,
            cloud,
            home: Some(home.into()),
            rules: Arc::new(Rules),
        };
        let homes = [
            (Cloud::Gce, "gce/p/r"),
            (Cloud::Aws, "aws/1/r"),
            (Cloud::Aws, "aws/12/r"),
        ];
        let sites = homes.into_iter().enumerate().map(site).collect();
        duty(&record(metadata, spec), &Sites { sites, incomplete })
    }

    fn balancer(metadata: Value) -> Duty {
        duty_of(metadata, json!({"type": "LoadBalancer"}), false)
    }

    #[test]
    fn the_annotation_picks_an_account_and_the_pin_keeps_it() {
        let claim = |home: &str| Duty::Claim { home: home.into() };
        let wishing = |wish| balancer(json!({"annotations": {CLOUD_ANNOTATION: wish}}));
        assert_eq!(balancer(json!({})), claim("gce/p/r"));
        assert_eq!(wishing("AWS"), claim("aws/1/r"));
        assert_eq!(wishing("aws/12"), claim("aws/12/r"));
        assert!(matches!(wishing("azure"), Duty::Stranded(_)));

        let pinned = |pin| {
            let annotations = json!({CLOUD_ANNOTATION: "gce", keys::ACCOUNT_ANNOTATION: pin});
            balancer(json!({"finalizers": [FINALIZER], "annotations": annotations}))
        };
        assert_eq!(pinned("aws/12/r"), Duty::Serve(2));
        assert!(matches!(pinned("aws/3/r"), Duty::Stranded(_)));
    }

    #[test]
    fn nothing_falls_to_the_next_account_while_one_is_missing() {
        assert!(matches!(
            duty_of(json!({}), json!({"type": "LoadBalancer"}), true),
            Duty::Stranded(_)
        ));
    }

    #[test]
    fn others_services_are_left_alone_but_a_finalizer_of_ours_is_honoured() {
        let classy = json!({"type": "LoadBalancer", "loadBalancerClass": "x"});
        let finalized = |annotations| {
            let metadata = json!({"finalizers": [FINALIZER], "annotations": annotations});
            duty_of(metadata, classy.clone(), false)
        };
        assert!(matches!(finalized(json!({})), Duty::None(_)));
        assert_eq!(
            finalized(json!({keys::ACCOUNT_ANNOTATION: "aws/1/r"})),
            Duty::CleanUp(1)
        );
        assert_eq!(
            balancer(json!({"annotations": {"theirs": "why"}})),
            Duty::None("why".into())
        );
        let plain = || json!({"type": "ClusterIP"});
        assert!(matches!(duty_of(json!({}), plain(), false), Duty::None(_)));
        assert_eq!(
            duty_of(json!({"finalizers": ["own"]}), plain(), false),
            Duty::CleanUp(0)
        );
    }

    #[test]
    fn the_finalizer_goes_only_when_nothing_is_left() {
        let leaving = record(
            json!({"finalizers": [FINALIZER]}),
            json!({"type": "ClusterIP"}),
        );
        let patch = |standing| {
            respond(
                &leaving,
                &Finding {
                    standing,
                    complaint: None,
                },
                &Rules,
            )
            .patch
        };
        assert_eq!(patch(Standing::Waiting("an address".into())), None);
        assert_eq!(patch(Standing::Unknown("403".into())), None);
        let released = patch(Standing::Settled(ServiceOutcome::Removed)).unwrap();
        assert_eq!(
            released["metadata"]["$deleteFromPrimitiveList/finalizers"],
            json!(["own", FINALIZER])
        );
    }
}
