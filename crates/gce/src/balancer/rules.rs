//! What can be said of a Service without a call.

use kubemoor_model::services::{BackendNode, Outline, Service, ServiceIntent, ServiceRules};

use super::{
    GceBalancers,
    annotations::{BalancerKind, Spec, other_controller},
    names,
    plan::foreign_subnet,
};

const FINALIZERS: [&str; 2] = [BalancerKind::ExternalPool.finalizer(), BalancerKind::InternalService.finalizer()];

impl ServiceRules for GceBalancers {
    fn left_to_others(&self, service: &Service) -> Option<String> {
        // What we built for it under another type must go first.
        let was_ours = BalancerKind::BOTH
            .iter()
            .any(|kind| kind.has_claimed(service));
        other_controller(service).filter(|_| !was_ours)
    }

    /// Every annotation that upstream reads is supported.
    fn unsupported(&self, _: &Service) -> Vec<String> {
        Vec::new()
    }

    fn outline(&self, service: &Service, intent: &ServiceIntent) -> Result<Outline, String> {
        let spec = Spec::parse(service)?;
        let is_open = spec.is_open() || !self.settings.manages_firewalls;
        Ok(Outline {
            resources: names::outline(service, &spec, &intent.cluster_id),
            internal: spec.kind == BalancerKind::InternalService,
            sources: if is_open { Vec::new() } else { spec.sources },
        })
    }

    fn passes_over(&self, service: &Service, node: &BackendNode) -> Option<String> {
        let internal = BalancerKind::of(service) == BalancerKind::InternalService;
        let subnet = foreign_subnet(node, self.settings.subnet.as_deref().filter(|_| internal)?)?;
        Some(format!(
            "its node pool is in the subnet {subnet}, not the cluster's"
        ))
    }

    fn finalizers(&self) -> &'static [&'static str] {
        &FINALIZERS
    }
}
