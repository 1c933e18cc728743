//! Whether exactly one program gives out pod CIDRs.

use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api,
    api::{ApiResource, DynamicObject, ListParams},
};
use kubemoor_model::Cloud;
use serde_json::Value;
use tokio::time::timeout;

use super::{Check, Health};
use crate::{
    cluster::Tolerant,
    inspect::{FIRST_ANSWER, Inspector},
};

const CHECK: &str = "pod CIDR allocators";
const TURN_ONE_OFF: &str =
    "Pass --allocate-node-cidrs=false to either kube-controller-manager or kubemoor";
const TURN_ONE_ON: &str = "Pass --allocate-node-cidrs=true to kube-controller-manager, or \
     --allocate-node-cidrs --controllers=*,nodeipam to kubemoor";

/// What kubemoor does about pod CIDRs.
#[derive(Clone, Copy, Debug)]
enum Part {
    Nothing,
    OnlyRoutes,
    TakesAliasRanges,
    GivesWay,
    Allocates,
}

/// The programs that may give out pod CIDRs.
#[derive(Clone, Copy)]
pub struct Allocators {
    part: Part,
    /// Whether kube-controller-manager does. `None` if no pod of it can be seen.
    manager: Option<bool>,
}

impl Allocators {
    /// Names them, with `controller` for the cloud controller.
    pub fn describe(self, controller: &str) -> String {
        let own = match self.part {
            Part::Nothing | Part::OnlyRoutes => None,
            Part::TakesAliasRanges => {
                Some(format!("{controller} for instances with an alias range"))
            }
            Part::GivesWay | Part::Allocates => Some(controller.to_owned()),
        };
        match (own, self.manager) {
            (Some(own), Some(true)) => format!("{own} and kube-controller-manager"),
            (Some(own), _) => own,
            (None, Some(true)) => "kube-controller-manager".into(),
            (None, Some(false)) => "neither controller".into(),
            (None, None) => format!("not {controller}"),
        }
    }

    /// Where Nodes have pod CIDRs, a new one will need one too.
    pub(super) fn check(self, nodes_have_them: bool) -> Check {
        judge(self.part, self.manager, nodes_have_them)
    }
}

impl Inspector {
    pub(super) async fn allocators(&self) -> Allocators {
        let mut clouds = self.accounts.iter().map(|(_, it)| it.account.cloud);
        let is_gce = clouds.next() == Some(Cloud::Gce) && clouds.all(|it| it == Cloud::Gce);
        let part = match &self.settings.ipam {
            None if self.settings.routes.is_some() => Part::OnlyRoutes,
            None => Part::Nothing,
            Some(ipam) if ipam.asks_cloud && is_gce => Part::TakesAliasRanges,
            Some(ipam) if ipam.defers => Part::GivesWay,
            Some(_) => Part::Allocates,
        };
        let manager = self.manager_allocates().await;
        Allocators { part, manager }
    }

    /// `None` if no pod of kube-controller-manager can be seen.
    async fn manager_allocates(&self) -> Option<bool> {
        // The library's `Pod` refuses some times that the API server stores, and one would hide all.
        let pods = Api::<Tolerant<DynamicObject>>::namespaced_with(
            self.client.clone(),
            "kube-system",
            &ApiResource::erase::<Pod>(&()),
        );
        let pods = timeout(FIRST_ANSWER, pods.list(&ListParams::default())).await;
        let pods = pods.ok()?.ok()?.items;
        pods.iter()
            .filter_map(|pod| pod.0.data["spec"]["containers"].as_array())
            .flatten()
            .map(command_line)
            .filter(|line| line.contains("kube-controller-manager"))
            .map(|line| allocates(&line))
            .max()
    }
}

fn judge(part: Part, manager_allocates: Option<bool>, nodes_have_them: bool) -> Check {
    const BOTH: &str = "both kube-controller-manager and kubemoor have --allocate-node-cidrs";
    let not_ok = |status, detail: &str, fix| Check::not_ok(status, CHECK, detail, fix);
    match (part, manager_allocates) {
        (Part::OnlyRoutes, Some(false)) => not_ok(
            Health::Warning,
            "neither kubemoor nor kube-controller-manager allocates, and a Node without a pod CIDR gets no route",
            TURN_ONE_ON,
        ),
        (Part::Nothing, Some(false)) if nodes_have_them => not_ok(
            Health::Warning,
            "Nodes have pod CIDRs, but neither kubemoor nor kube-controller-manager allocates, so a new Node gets none unless the network plug-in gives it one",
            TURN_ONE_ON,
        ),
        (Part::Nothing | Part::OnlyRoutes, None) if nodes_have_them => not_ok(
            Health::Unknown,
            "Nodes have pod CIDRs, kubemoor allocates none, and no pod of kube-controller-manager can be seen",
            "Check that kube-controller-manager has --allocate-node-cidrs=true, or that another program allocates",
        ),
        (Part::Nothing | Part::OnlyRoutes, _) => Check::ok(
            CHECK,
            "kubemoor allocates none, so it can't clash with another",
        ),
        (Part::TakesAliasRanges, _) => Check::ok(
            CHECK,
            "kubemoor only takes the instances' alias ranges, and leaves another allocator's blocks alone",
        ),
        (_, Some(false)) => Check::ok(
            CHECK,
            "kubemoor allocates, and kube-controller-manager doesn't",
        ),
        (_, None) => not_ok(
            Health::Unknown,
            "kubemoor allocates, and no pod of kube-controller-manager can be seen",
            TURN_ONE_OFF,
        ),
        (Part::GivesWay, Some(true)) => not_ok(
            Health::Warning,
            &format!("{BOTH}, so kubemoor gives way"),
            TURN_ONE_OFF,
        ),
        (Part::Allocates, Some(true)) => not_ok(Health::Failed, BOTH, TURN_ONE_OFF),
    }
}

/// A container's command and arguments, and its name, which may be all that tells its program.
fn command_line(container: &Value) -> String {
    let lists = ["command", "args"].map(|key| container[key].as_array());
    let words = lists.into_iter().flatten().flatten();
    let words: Vec<_> = words
        .chain([&container["name"]])
        .filter_map(Value::as_str)
        .collect();
    words.join(" ")
}

/// Whether a command line, which may be a shell's, turns the allocator on.
fn allocates(line: &str) -> bool {
    let line = line.replace(['"', '\''], "").to_lowercase();
    let is_unselected = line
        .split([' ', '\n', '=', ','])
        .any(|word| ["-nodeipam", "-node-ipam-controller"].contains(&word));
    let last = line
        .split_whitespace()
        .filter_map(|word| word.strip_prefix("--allocate-node-cidrs"))
        .next_back();
    !is_unselected && last.is_some_and(|value| ["", "=true", "=t", "=1"].contains(&value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_two_allocators_that_both_insist_are_a_failure() {
        use Health::{Failed, Ok, Unknown, Warning};
        for (part, wanted) in [
            (Part::Nothing, [Ok, Ok, Ok]),
            (Part::OnlyRoutes, [Ok, Warning, Ok]),
            (Part::TakesAliasRanges, [Ok, Ok, Ok]),
            (Part::GivesWay, [Warning, Ok, Unknown]),
            (Part::Allocates, [Failed, Ok, Unknown]),
        ] {
            let found =
                [Some(true), Some(false), None].map(|other| judge(part, other, false).status);
            assert_eq!(found, wanted, "{part:?}");
        }
    }

    #[test]
    fn nodes_with_pod_cidrs_need_an_allocator() {
        for part in [Part::Nothing, Part::OnlyRoutes] {
            let found = [Some(true), Some(false), None].map(|it| judge(part, it, true).status);
            assert_eq!(found, [Health::Ok, Health::Warning, Health::Unknown]);
        }
    }

    #[test]
    fn a_command_line_is_read_as_kube_controller_manager_reads_it() {
        for (line, wanted) in [
            ("--allocate-node-cidrs", true),
            ("sh -c exec x --allocate-node-cidrs=\"True\"", true),
            ("--allocate-node-cidrs --allocate-node-cidrs=false", false),
            ("--allocate-node-cidrs --controllers=*,-nodeipam", false),
            ("--cluster-cidr=10.0.0.0/8", false),
        ] {
            assert_eq!(allocates(line), wanted, "{line}");
        }
    }
}
