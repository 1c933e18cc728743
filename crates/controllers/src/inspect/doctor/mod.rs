//! Checks of the clouds and the cluster, each with its fix.

mod allocators;
mod check;
mod cluster;

use std::{collections::BTreeMap, sync::Arc};

use kubemoor_model::{EventReason, Subject, services::Leftover, some_of};

pub use self::{
    allocators::Allocators,
    check::{Check, Health},
};
use super::{Inspector, Preview, Report, dry_run};
use crate::{accounts::Owner, cluster::NodeRecord, focus::Focus, lease};

/// What a controller would find if it took over now.
pub struct Takeover {
    /// What it would change.
    pub preview: Preview,
    /// Whether each account could be read.
    pub reads: Vec<Check>,
    /// The plan's obstacles, by reason.
    pub obstacles: Vec<Check>,
    /// Who would give out pod CIDRs.
    pub allocators: Allocators,
    /// Whether that is in order.
    pub pod_cidrs: Check,
}

impl Inspector {
    /// Checks all that the controller depends on.
    ///
    /// `rights` is [`Self::check_rights`], which is awaited beside the rest.
    pub async fn doctor(
        &self,
        rights: impl Future<Output = Check>,
        election: Option<&lease::Settings>,
        own_accounts: bool,
    ) -> Vec<Check> {
        let (report, rights, lease, allocators) = tokio::join!(
            self.read_and_pass(),
            rights,
            self.check_lease(election),
            self.allocators()
        );
        let mut checks = Vec::new();
        match report {
            Ok(report) => {
                checks.push(Check::ok(
                    "cluster",
                    format!("{} has {} Nodes", self.server, report.nodes.len()),
                ));
                checks.extend([rights, lease, allocators.check(has_pod_cidrs(&report))]);
                checks.extend(self.check_reads(&report));
                checks.extend([self.check_kubelets(&report), check_taints(&report)]);
                checks.extend(obstacles(&report));
                checks.extend(self.check_leftovers(&report).await);
            }
            Err(unknown) => {
                checks.push(Check::unreadable(&unknown));
                let without_cluster =
                    dry_run::run(self, Vec::new(), Ok(Vec::new()), Focus::Everything).await;
                checks.extend(self.check_reads(&without_cluster));
                let detail = "RBAC, the Lease, Nodes and Services need the cluster";
                checks.push(Check::not_ok(
                    Health::Unknown,
                    "the rest",
                    detail,
                    "Run doctor again once the Nodes can be read",
                ));
            }
        }
        checks.push(self.unchecked_writes(own_accounts));
        checks
    }

    /// The plan, and what would become of pod CIDRs, for a controller that takes over.
    pub async fn plan_takeover(&self) -> Result<Takeover, Check> {
        let (report, allocators) = tokio::join!(self.read_and_pass(), self.allocators());
        let report = report.map_err(|unknown| Check::unreadable(&unknown))?;
        Ok(Takeover {
            reads: self.check_reads(&report),
            obstacles: obstacles(&report),
            pod_cidrs: allocators.check(has_pod_cidrs(&report)),
            allocators,
            preview: report.preview,
        })
    }

    fn check_reads(&self, report: &Report) -> Vec<Check> {
        let unknown = &report.preview.unknown;
        let mut checks: Vec<_> = unknown.iter().map(Check::unreadable).collect();
        for (id, inventory) in self.accounts.iter() {
            let name = &inventory.account.name;
            if unknown
                .iter()
                .any(|unknown| unknown.account.as_ref() == Some(name))
            {
                continue;
            }
            let has_services = report
                .balancers
                .intents
                .get(&id)
                .is_some_and(|intent| !intent.services.is_empty());
            let reads = [
                (true, "machines"),
                (self.settings.routes.is_some(), "routes"),
                (has_services, "load balancers"),
            ];
            let reads: Vec<_> = reads
                .into_iter()
                .filter_map(|(was_read, what)| was_read.then_some(what))
                .collect();
            checks.push(Check::ok(
                name,
                format!("the credentials work, and can read {}", reads.join(", ")),
            ));
        }
        checks
    }

    fn check_kubelets(&self, report: &Report) -> Check {
        let was_passed_over = |node: &&Arc<NodeRecord>| {
            !node.is_uninitialized() && self.accounts.owner(node) == Owner::Unidentified
        };
        let names: Vec<_> = report
            .nodes
            .iter()
            .filter(was_passed_over)
            .map(|node| &*node.name)
            .collect();
        if names.is_empty() {
            return Check::ok(
                "kubelets",
                "every managed Node has a provider ID or waits for one",
            );
        }
        let detail = format!(
            "with neither provider ID nor taint, so the kubelet is not external: {}",
            some_of(&names)
        );
        let fix = "Give each kubelet --cloud-provider=external, delete its Node and restart it; or label the Node kubemoor.io/managed=false";
        Check::not_ok(Health::Failed, "kubelets", detail, fix)
    }

    /// One check for each leftover.
    async fn check_leftovers(&self, report: &Report) -> Vec<Check> {
        let mut checks = Vec::new();
        for search in self.search_leftovers(report).await {
            let check = format!("leftovers in {}", search.inventory.account.name);
            let warning = |it: Leftover| {
                let fix = match it.departed {
                    Some(_) => "Run `kubemoor prune`",
                    None => "Delete it by hand if it is this cluster's, and nothing uses it",
                };
                Check::not_ok(Health::Warning, &check, it.to_string(), fix)
            };
            match search.found {
                Ok(found) if found.is_empty() => checks.push(Check::ok(
                    &check,
                    "no load balancer resource outlives its Service",
                )),
                Ok(found) => checks.extend(found.into_iter().map(warning)),
                Err(error) => {
                    let fix = "Run doctor again with access to list load balancers";
                    checks.push(Check::not_ok(
                        Health::Unknown,
                        &check,
                        error.to_string(),
                        fix,
                    ));
                }
            }
        }
        checks
    }

    fn unchecked_writes(&self, own_accounts: bool) -> Check {
        let writes = [
            (
                self.settings.routes.is_some(),
                "creating and deleting routes",
            ),
            (
                self.settings.services.is_some(),
                "creating, changing and deleting load balancers, their addresses, firewall rules and pool members",
            ),
            (
                own_accounts,
                "the RBAC of the controllers' own ServiceAccounts",
            ),
        ];
        let writes: Vec<_> = writes
            .into_iter()
            .filter_map(|(is_needed, what)| is_needed.then_some(what))
            .collect();
        if writes.is_empty() {
            return Check::ok(
                "write permissions",
                "these controllers write nothing in a cloud",
            );
        }
        let detail = format!(
            "not checked, as that would take a write: {}",
            writes.join("; ")
        );
        Check::not_ok(
            Health::Unknown,
            "write permissions",
            detail,
            "Compare the credentials' role with the permissions in docs/reference/permissions.md",
        )
    }
}

fn has_pod_cidrs(report: &Report) -> bool {
    report.nodes.iter().any(|node| !node.pod_cidrs.is_empty())
}

fn check_taints(report: &Report) -> Check {
    let tainted: Vec<_> = report
        .nodes
        .iter()
        .filter(|node| node.is_uninitialized())
        .map(|node| &*node.name)
        .collect();
    if tainted.is_empty() {
        return Check::ok("tainted Nodes", "none is uninitialized");
    }
    let detail = format!("still uninitialized: {}", some_of(&tainted));
    Check::not_ok(
        Health::Warning,
        "tainted Nodes",
        detail,
        "Run `kubemoor explain node/NAME` if that lasts",
    )
}

/// One check for each reason, however many objects share it.
fn obstacles(report: &Report) -> Vec<Check> {
    let mut by_reason: BTreeMap<_, Vec<(&Subject, &str)>> = BTreeMap::new();
    for obstacle in &report.preview.obstacles {
        by_reason
            .entry(obstacle.reason)
            .or_default()
            .push((&obstacle.subject, &obstacle.message));
    }
    let check = |(reason, cases): (EventReason, Vec<(&Subject, &str)>)| {
        let cases: Vec<_> = cases
            .iter()
            .map(|(subject, message)| format!("{subject} ({message})"))
            .collect();
        let is_harmless = matches!(
            reason,
            EventReason::IgnoredAnnotation | EventReason::LabelsWithheld
        );
        Check::not_ok(
            if is_harmless {
                Health::Warning
            } else {
                Health::Failed
            },
            reason.to_string(),
            some_of(&cases),
            reason.advice(),
        )
    };
    by_reason.into_iter().map(check).collect()
}
