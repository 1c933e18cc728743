//! Moving a Classic balancer to other subnets, one zone at a time.
//!
//! ELB takes one subnet in a zone, and never detaches the last. So new zones come first, then the
//! replacements, and what is left over goes last. Each plan makes the next of these moves.

use kubemoor_model::EventReason;

use super::{Draft, PlanInput, Stage, classic, list_change, subnets};
use crate::api::elb_shapes::ClassicBalancer;

pub(super) fn next(
    input: PlanInput,
    balancer: &ClassicBalancer,
    wanted: &[String],
    draft: &mut Draft,
) {
    let actual = &balancer.subnets[..];
    let Some((detached, attached)) = next_move(input, balancer, wanted) else {
        let message = format!(
            "the load balancer keeps {}: ELB never detaches the last subnet, and no other zone has one to stand in meanwhile",
            actual.join(", ")
        );
        return draft.warn(EventReason::ImmutableSetting, message);
    };
    let staying = actual.iter().filter(|id| !detached.contains(id));
    let after = Vec::from_iter(staying.chain(&attached).cloned());
    let Some(change) = list_change("subnets", actual, &after) else {
        return;
    };
    let request = |action, ids: &[String]| {
        (!ids.is_empty()).then(|| classic::request(input, action).with_members("Subnets", "", ids))
    };
    let why = format!("its subnets must become {}", wanted.join(", "));
    let step = draft.update(Stage::Switch, input.resource(), &why);
    step.showing([change])
        .send(request("DetachLoadBalancerFromSubnets", &detached))
        .send(request("AttachLoadBalancerToSubnets", &attached));
    if !attached.is_empty() {
        step.write.undo = Vec::from_iter(request("AttachLoadBalancerToSubnets", &detached));
    }
}

/// The subnets to detach and then to attach, unless there is no way to `wanted`.
fn next_move(
    input: PlanInput,
    balancer: &ClassicBalancer,
    wanted: &[String],
) -> Option<(Vec<String>, Vec<String>)> {
    let actual = &balancer.subnets[..];
    let zone = |id: &String| input.vpc.subnet(id).map(|it| &it.availability_zone);
    let old = Vec::from_iter(actual.iter().filter(|id| !wanted.contains(id)).cloned());
    let replaced_by = |id: &String| old.iter().find(|other| zone(other) == zone(id));
    let missing = wanted.iter().filter(|id| !actual.contains(id)).cloned();
    let (replacing, new): (Vec<_>, Vec<_>) = missing.partition(|id| replaced_by(id).is_some());
    match replacing.first() {
        _ if !new.is_empty() => Some((Vec::new(), new)),
        None => Some((old, Vec::new())),
        Some(id) if actual.len() > 1 => Some((vec![replaced_by(id)?.clone()], vec![id.clone()])),
        Some(id) => {
            let eligible = subnets::discover(input, balancer.scheme == "internal").ok()?;
            let stand_in = eligible.into_iter().find(|other| zone(other) != zone(id))?;
            Some((Vec::new(), vec![stand_in]))
        }
    }
}
