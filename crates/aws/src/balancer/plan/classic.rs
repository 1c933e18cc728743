//! A Classic Load Balancer.

use std::collections::BTreeSet;

use kubemoor_model::Difference;

use super::{
    Draft, PlanInput, Stage, backends, backends::Backends, field_changes, fields, list_change,
    node_rules, own_group, subnets,
};
use crate::{
    api::{
        Api, Write,
        elb_shapes::{ClassicBalancer, ClassicListener, ListenerEntry},
    },
    balancer::spec::{Classic, Spec},
};

const PROXY_POLICY: &str = "k8s-proxyprotocol-enabled";
const INSTANCES_PER_CALL: usize = 1000;
/// What a new balancer has.
const DEFAULT_ATTRIBUTES: [(&str, &str); 4] = [
    ("CrossZoneLoadBalancing.Enabled", "false"),
    ("ConnectionSettings.IdleTimeout", "60"),
    ("ConnectionDraining.Enabled", "false"),
    ("AccessLog.Enabled", "false"),
];

pub(super) fn build(
    input: PlanInput,
    spec: &Spec,
    classic: &Classic,
    draft: &mut Draft,
) -> Result<(), String> {
    let subnets = subnets::choose(input, spec)?;
    let mut groups = node_rules::supplied_groups(input.settings, spec);
    if groups.is_empty() {
        groups.push(own_group::ensure(input, spec, draft)?);
    } else {
        draft.warn_of_ranges(
            spec,
            "only the supplied security groups say who may connect",
        );
    }
    for extra in &classic.extra_groups {
        if !groups.contains(extra) {
            groups.push(extra.clone());
        }
    }
    let (found, blank) = (
        input.vpc.classic_named(input.name),
        ClassicBalancer::default(),
    );
    let mut policy_stage = Stage::Wire;
    if let Some(balancer) = found {
        draft.found(spec, &balancer.dns_name, &balancer.scheme);
        move_subnets(input, balancer, &subnets, draft);
        add_tags(input, spec, draft);
        if let Some(change) = list_change("security groups", &balancer.security_groups, &groups) {
            if may_have_unlisted_rule(input, balancer) {
                return Ok(());
            }
            let write = input.classic_write("ApplySecurityGroupsToLoadBalancer");
            draft
                .update(Stage::Switch, "its security groups differ")
                .showing([change])
                .send([write.with_members("SecurityGroups", "", &groups)]);
        }
        if replace_listeners(input, balancer, classic, draft) {
            policy_stage = Stage::Trim;
        }
    } else {
        let write = with_listeners(
            input.classic_write("CreateLoadBalancer"),
            &classic.listeners,
        )
        .with_members("Subnets", "", &subnets)
        .with_members("SecurityGroups", "", &groups)
        .with_pairs("Tags.member", &input.tags(spec));
        draft.create_balancer(spec, &subnets, write).sets_user_tags = Some(spec.user_tags.clone());
    }
    let balancer = found.unwrap_or(&blank);
    configure(input, spec, classic, balancer, draft);
    set_proxy_policy(input, classic, balancer, policy_stage, draft);
    set_tls_policy(input, spec, classic, balancer, policy_stage, draft);
    let backends = backends::choose(input, spec, draft);
    let stage = if found.is_some() {
        Stage::Any
    } else {
        Stage::Wire
    };
    register(input, &backends, balancer, stage, draft);
    node_rules::admit_classic(input, &groups, &backends, draft);
    own_group::delete_unused(input, &groups, draft);
    Ok(())
}

/// The Nodes' rules go first: only the balancer shows which group they admit.
pub(super) fn remove(input: PlanInput, draft: &mut Draft) {
    node_rules::withdraw_classic(input, draft);
    if let Some(it) = input.vpc.classic_named(input.name)
        && !may_have_unlisted_rule(input, it)
    {
        let write = input.classic_write("DeleteLoadBalancer");
        draft.delete_balancer(Stage::Delete, &it.load_balancer_name, &it.dns_name, write);
    }
}

/// Whether the Nodes may have a rule, not listed yet, that only the balancer's groups lead to.
fn may_have_unlisted_rule(input: PlanInput, balancer: &ClassicBalancer) -> bool {
    let mut own = own_group::existing(input);
    input.observed.may_lag && !own.any(|group| balancer.security_groups.contains(&group.id))
}

/// A zone takes one subnet at a time, so new zones come first and replacements last.
fn move_subnets(
    input: PlanInput,
    balancer: &ClassicBalancer,
    wanted: &[String],
    draft: &mut Draft,
) {
    let Some(change) = list_change("subnets", &balancer.subnets, wanted) else {
        return;
    };
    let zone = |id: &String| input.vpc.subnet(id).map(|subnet| &subnet.availability_zone);
    let old: Vec<_> = balancer
        .subnets
        .iter()
        .filter(|id| !wanted.contains(id))
        .collect();
    let (replacing, new): (Vec<_>, Vec<_>) =
        (wanted.iter().filter(|id| !balancer.subnets.contains(id)))
            .partition(|id| old.iter().any(|other| zone(other) == zone(id)));
    let write = |action, ids: &[&String]| {
        (!ids.is_empty()).then(|| input.classic_write(action).with_members("Subnets", "", ids))
    };
    let step = draft
        .update(Stage::Switch, "its subnets differ")
        .showing([change]);
    step.send(write("AttachLoadBalancerToSubnets", &new))
        .send(write("DetachLoadBalancerFromSubnets", &old))
        .send(write("AttachLoadBalancerToSubnets", &replacing));
    if !replacing.is_empty() {
        step.undo.extend(write("AttachLoadBalancerToSubnets", &old));
    }
    for id in old {
        step.removing(format!("subnet {id}"));
    }
}

fn add_tags(input: PlanInput, spec: &Spec, draft: &mut Draft) {
    let actual = &input.observed.details.tags;
    let mut missing = input.tags(spec);
    missing.retain(|key, value| {
        spec.user_tags.get(key) == Some(value) && actual.get(key) != Some(value)
    });
    if !missing.is_empty() {
        let write = Api::Classic
            .write("AddTags")
            .with("LoadBalancerNames.member.1", input.name);
        draft
            .update(Stage::Wire, "it lacks tags")
            .showing(field_changes(fields(actual), fields(&missing)))
            .send([write.with_pairs("Tags.member", &missing)])
            .sets_user_tags = Some(spec.user_tags.clone());
    }
}

fn with_listeners<'a>(
    write: Write,
    listeners: impl IntoIterator<Item = &'a ClassicListener>,
) -> Write {
    (1..).zip(listeners).fold(write, |write, (n, listener)| {
        write.with_fields(&format!("Listeners.member.{n}."), listener.fields())
    })
}

fn describe(it: &ClassicListener) -> String {
    let text = format!(
        "{} to {}:{} {}",
        it.protocol, it.instance_protocol, it.instance_port, it.certificate
    );
    text.trim_end().to_owned()
}

fn is_same(a: &ClassicListener, b: &ClassicListener) -> bool {
    a.load_balancer_port == b.load_balancer_port && describe(a).eq_ignore_ascii_case(&describe(b))
}

fn listener_policies(input: PlanInput, port: u16, names: &[String]) -> Write {
    let write = input.classic_write("SetLoadBalancerPoliciesOfListener");
    write
        .with("LoadBalancerPort", port)
        .with_members("PolicyNames", "", names)
}

/// A listener can't be edited. Says whether any is replaced, added or removed.
fn replace_listeners(
    input: PlanInput,
    balancer: &ClassicBalancer,
    classic: &Classic,
    draft: &mut Draft,
) -> bool {
    let actual = &balancer.listener_descriptions;
    let is_wanted = |entry: &ListenerEntry| {
        classic
            .listeners
            .iter()
            .any(|it| is_same(it, &entry.listener))
    };
    let old: Vec<_> = actual.iter().filter(|entry| !is_wanted(entry)).collect();
    let exists = |it: &ClassicListener| actual.iter().any(|entry| is_same(it, &entry.listener));
    let new: Vec<_> = classic.listeners.iter().filter(|it| !exists(it)).collect();
    if old.is_empty() && new.is_empty() {
        return false;
    }
    let step = draft.update(
        Stage::Switch,
        "its listeners differ from the Service's ports",
    );
    let create = || input.classic_write("CreateLoadBalancerListeners");
    let field = |it: &ClassicListener| format!("listener {}", it.load_balancer_port);
    if !old.is_empty() {
        let ports = old.iter().map(|entry| entry.listener.load_balancer_port);
        step.send([input
            .classic_write("DeleteLoadBalancerListeners")
            .with_members("LoadBalancerPorts", "", ports)]);
    }
    if !new.is_empty() {
        step.send([with_listeners(create(), new.iter().copied())]);
    }
    if !old.is_empty() && !new.is_empty() {
        step.undo.push(with_listeners(
            create(),
            old.iter().map(|entry| &entry.listener),
        ));
        for entry in old.iter().filter(|entry| !entry.policy_names.is_empty()) {
            step.undo.push(listener_policies(
                input,
                entry.listener.load_balancer_port,
                &entry.policy_names,
            ));
        }
    }
    for ListenerEntry { listener, .. } in old {
        step.removing(field(listener)).showing(Difference::of(
            field(listener),
            Some(describe(listener)),
            None,
        ));
    }
    step.showing(
        new.into_iter()
            .filter_map(|it| Difference::of(field(it), None, Some(describe(it)))),
    );
    true
}

fn configure(
    input: PlanInput,
    spec: &Spec,
    classic: &Classic,
    balancer: &ClassicBalancer,
    draft: &mut Draft,
) {
    let changes = field_changes(balancer.health_check.fields(), classic.check.fields());
    if !changes.is_empty() {
        let write = input.classic_write("ConfigureHealthCheck");
        draft
            .update(Stage::Wire, "its health check differs")
            .showing(changes)
            .send([write.with_fields("HealthCheck.", classic.check.fields())]);
    }
    let defaults = DEFAULT_ATTRIBUTES.map(|(name, value)| (name, value.to_owned()));
    let actual = defaults
        .into_iter()
        .chain(fields(&input.observed.details.attributes));
    let changes = field_changes(actual, spec.attributes.clone());
    if !changes.is_empty() {
        let write = input.classic_write("ModifyLoadBalancerAttributes");
        draft
            .update(Stage::Wire, "its attributes differ")
            .showing(changes)
            .send([write.with_fields("LoadBalancerAttributes.", spec.attributes.clone())]);
    }
}

fn create_policy(input: PlanInput, name: &str, kind: &str, attribute: &str, value: &str) -> Write {
    (input
        .classic_write("CreateLoadBalancerPolicy")
        .with("PolicyName", name))
    .with("PolicyTypeName", kind)
    .with("PolicyAttributes.member.1.AttributeName", attribute)
    .with("PolicyAttributes.member.1.AttributeValue", value)
}

fn set_proxy_policy(
    input: PlanInput,
    classic: &Classic,
    balancer: &ClassicBalancer,
    stage: Stage,
    draft: &mut Draft,
) {
    let proxied = classic.listeners.iter().filter(|_| classic.proxy_protocol);
    let wanted: BTreeSet<_> = proxied.map(|it| it.instance_port).collect();
    let entries = || balancer.backend_server_descriptions.iter();
    let proxied = entries().filter(|it| it.policy_names.iter().any(|name| name == PROXY_POLICY));
    let actual: BTreeSet<_> = proxied.map(|it| it.instance_port).collect();
    if wanted == actual {
        return;
    }
    let step = draft.update(stage, "its use of the PROXY protocol differs");
    if !wanted.is_subset(&actual) {
        step.send([create_policy(
            input,
            PROXY_POLICY,
            "ProxyProtocolPolicyType",
            "ProxyProtocol",
            "true",
        )]);
    }
    for port in wanted.symmetric_difference(&actual) {
        let old = entries()
            .filter(|it| it.instance_port == *port)
            .flat_map(|it| it.policy_names.iter());
        let old: Vec<_> = old.cloned().collect();
        let mut new: Vec<_> = old
            .iter()
            .filter(|name| *name != PROXY_POLICY)
            .cloned()
            .collect();
        new.extend(wanted.contains(port).then(|| PROXY_POLICY.to_owned()));
        let write = input
            .classic_write("SetLoadBalancerPoliciesForBackendServer")
            .with("InstancePort", port);
        step.showing(list_change(&format!("policies of port {port}"), &old, &new));
        step.send([match new.is_empty() {
            true => write.with("PolicyNames", ""),
            false => write.with_members("PolicyNames", "", &new),
        }]);
    }
}

fn set_tls_policy(
    input: PlanInput,
    spec: &Spec,
    classic: &Classic,
    balancer: &ClassicBalancer,
    stage: Stage,
    draft: &mut Draft,
) {
    let Some(policy) = &spec.tls_policy else {
        return;
    };
    let name = format!("k8s-SSLNegotiationPolicy-{policy}");
    let has_it = |it: &ClassicListener| {
        let mut entries = balancer.listener_descriptions.iter();
        entries.any(|entry| is_same(it, &entry.listener) && entry.policy_names.contains(&name))
    };
    let lacking = classic
        .listeners
        .iter()
        .filter(|it| !it.certificate.is_empty() && !has_it(it));
    let names = std::slice::from_ref(&name);
    let writes: Vec<_> = lacking
        .map(|it| listener_policies(input, it.load_balancer_port, names))
        .collect();
    if !writes.is_empty() {
        draft
            .update(stage, "a listener lacks the TLS policy")
            .showing(Difference::of("TLS policy", None, Some(policy.clone())))
            .send([create_policy(
                input,
                &name,
                "SSLNegotiationPolicyType",
                "Reference-Security-Policy",
                policy,
            )])
            .send(writes);
    }
}

fn register(
    input: PlanInput,
    backends: &Backends,
    balancer: &ClassicBalancer,
    stage: Stage,
    draft: &mut Draft,
) {
    let actual: BTreeSet<_> = balancer
        .instances
        .iter()
        .map(|it| it.instance_id.as_str())
        .collect();
    let new = backends.instances.keys().filter(|id| !actual.contains(*id));
    let new: Vec<_> = new.map(|id| id.to_string()).collect();
    let old: Vec<_> = actual
        .difference(&backends.kept)
        .map(|id| id.to_string())
        .collect();
    for (action, ids, change, reason) in [
        (
            "RegisterInstancesWithLoadBalancer",
            &new,
            list_change("instances", &[], &new),
            "it lacks Nodes",
        ),
        (
            "DeregisterInstancesFromLoadBalancer",
            &old,
            list_change("instances", &old, &[]),
            "it has instances that are no backends",
        ),
    ] {
        if change.is_some() {
            let write = |ids| {
                input
                    .classic_write(action)
                    .with_members("Instances", ".InstanceId", ids)
            };
            draft
                .update(stage, reason)
                .showing(change)
                .send(ids.chunks(INSTANCES_PER_CALL).map(write));
        }
    }
}
