//! New rules come before the old ones go, unless the security group has no room for both.

use kubemoor_model::{Action, Part};

use super::{Draft, PlanInput, Stage, access::covers};
use crate::{
    api::{Request, Rule},
    balancer::names::MTU_RULE,
};

/// Lets each step that adds rules revoke those of the same group that are to go later.
pub(super) fn offer(input: PlanInput, draft: &mut Draft) {
    let later =
        (draft.steps.iter()).filter(|it| it.part == Part::Access && it.stage == Stage::Trim);
    let revocations = Vec::from_iter(later.flat_map(|it| it.write.requests.clone()));
    for step in &mut draft.steps {
        if let (Part::Access, Action::Create, [request]) =
            (step.part, step.action, &step.write.requests[..])
        {
            step.write.make_room = revocation_for(input, request, &revocations);
        }
    }
}

fn revocation_for(input: PlanInput, request: &Request, revocations: &[Request]) -> Option<Request> {
    let (group, new) = (request.value("GroupId"), Rule::named_in(request));
    let in_group = revocations.iter().filter(|it| it.value("GroupId") == group);
    let (mtu, old): (Vec<_>, Vec<_>) =
        (in_group.flat_map(Rule::named_in)).partition(|rule| rule.description == MTU_RULE);
    let (mut spare, mut replaced): (Vec<_>, Vec<_>) =
        old.iter().cloned().partition(|rule| is_dead(input, rule));
    replaced.retain(|old| {
        let is_alike = |it: &&Rule| it.protocol == old.protocol && it.ports == old.ports;
        new.iter()
            .filter(is_alike)
            .any(|it| covers(&it.source, &old.source))
    });
    // These still carry clients, so they go only if what replaces them is then sure to fit.
    if new.len() <= spare.len() + replaced.len() {
        spare.extend(replaced);
    }
    // Nothing would come back for a path MTU rule once its clients' rules have gone.
    let stays = |source: &str| {
        old.iter()
            .any(|it| it.source == source && !spare.contains(it))
    };
    let unused = Vec::from_iter(mtu.into_iter().filter(|it| !stays(&it.source)));
    spare.extend(unused);
    (!spare.is_empty()).then(|| Rule::write("RevokeSecurityGroupIngress", group, &spare))
}

/// Whether `rule` is for a port that the Service no longer has.
fn is_dead(input: PlanInput, rule: &Rule) -> bool {
    let ports = input.service.ports.iter();
    let mut ports = ports.flat_map(|it| [Some(it.port), it.node_port]).flatten();
    matches!(&*rule.protocol, "tcp" | "udp") && !ports.any(|port| rule.opens(&rule.protocol, port))
}
