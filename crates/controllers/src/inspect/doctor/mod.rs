//! Checks of the clouds and the cluster, each with its fix.

mod allocators;
mod check;
mod cluster;

use std::{collections::BTreeMap, sync::Arc};

use futures::future::join_all;
use kube::Client;
use kubemoor_model::Subject;
use tokio::time::timeout;

pub use self::check::{Check, Health};
use super::{Inspector, Sheet, advice, pass};
use crate::{accounts::Owner, cluster::NodeRecord, lease};

/// How many objects a check names before it only counts them.
const NAMED: usize = 5;

impl Inspector {
    /// Checks all that the controller depends on.
    ///
    /// `reviewer` must be able to send access reviews. So must `lock_account`, as the
    /// ServiceAccount that takes Azure's lock. It is given with `--use-service-account-credentials`.
    pub async fn doctor(
        &self,
        reviewer: &Client,
        election: Option<&lease::Settings>,
        lock_account: Option<&Client>,
    ) -> Vec<Check> {
        let of_cluster = async {
            tokio::join!(
                self.check_rights(reviewer, election, lock_account),
                self.check_lease(election),
                self.check_allocators()
            )
        };
        let (sheet, (rights, lease, allocators)) = tokio::join!(self.read_and_pass(), of_cluster);
        let mut checks = Vec::new();
        match sheet {
            Ok(sheet) => {
                checks.push(Check::ok(
                    "cluster",
                    format!("{} has {} Nodes", self.server, sheet.nodes.len()),
                ));
                checks.extend([rights, lease, allocators]);
                checks.extend(self.check_reads(&sheet));
                checks.extend([self.check_kubelets(&sheet), check_taints(&sheet)]);
                checks.extend(obstacles(&sheet));
                checks.extend(self.check_leftovers(&sheet).await);
            }
            Err(unknown) => {
                checks.push(Check::unreadable(&unknown));
                let without_cluster = pass::run(self, Vec::new(), Ok(Vec::new())).await;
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
        checks.push(self.unchecked_writes(lock_account.is_some()));
        checks
    }

    fn check_reads(&self, sheet: &Sheet) -> Vec<Check> {
        let unknown = &sheet.preview.unknown;
        let mut checks: Vec<_> = unknown.iter().map(Check::unreadable).collect();
        for (number, inventory) in self.accounts.iter() {
            let name = &inventory.account.name;
            if unknown.iter().any(|unknown| unknown.what.contains(name)) {
                continue;
            }
            let has_services = sheet
                .intents
                .get(&number)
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

    fn check_kubelets(&self, sheet: &Sheet) -> Check {
        let was_passed_over = |node: &&Arc<NodeRecord>| {
            !node.is_uninitialized() && self.accounts.owner(node) == Owner::Unidentified
        };
        let names: Vec<_> = sheet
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

    async fn check_leftovers(&self, sheet: &Sheet) -> Vec<Check> {
        self.stage.send_replace("the leftovers");
        let searches = self.accounts.iter().map(|(number, inventory)| async move {
            let check = format!("leftovers in {}", inventory.account.name);
            let (balancers, intent) = (
                inventory.account.balancers.as_ref()?,
                sheet.intents.get(&number)?,
            );
            let unknown = |cause: String| {
                Check::not_ok(
                    Health::Unknown,
                    &check,
                    cause,
                    "Run doctor again with access to list load balancers",
                )
            };
            // Without every Service, all that the cloud holds would look left over.
            if !sheet.preview.unknown.is_empty() {
                return Some(unknown("not sought, as other reads failed".into()));
            }
            let intent = crate::service::preview::with_every_service(intent, &sheet.services);
            Some(
                match timeout(self.timeout, balancers.leftovers.find(&intent)).await {
                    Ok(Ok(found)) if found.is_empty() => {
                        Check::ok(&check, "no load balancer resource outlives its Service")
                    }
                    Ok(Ok(found)) => {
                        let detail = format!("their Service is gone: {}", found.join(", "));
                        Check::not_ok(
                            Health::Warning,
                            &check,
                            detail,
                            "Delete them by hand if nothing uses them; kubemoor never will",
                        )
                    }
                    Ok(Err(error)) => unknown(error.to_string()),
                    Err(_) => unknown("no answer in time".into()),
                },
            )
        });
        join_all(searches).await.into_iter().flatten().collect()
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
            "Compare the credentials' role with the permissions in docs/install.md",
        )
    }
}

fn check_taints(sheet: &Sheet) -> Check {
    let tainted: Vec<_> = sheet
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
fn obstacles(sheet: &Sheet) -> Vec<Check> {
    let mut by_reason: BTreeMap<_, Vec<(&Subject, &str)>> = BTreeMap::new();
    for obstacle in &sheet.preview.obstacles {
        by_reason
            .entry(obstacle.reason)
            .or_default()
            .push((&obstacle.subject, &obstacle.message));
    }
    let check = |(reason, cases): (&str, Vec<(&Subject, &str)>)| {
        let cases: Vec<_> = cases
            .iter()
            .map(|(subject, message)| format!("{subject} ({message})"))
            .collect();
        Check::not_ok(
            Health::Failed,
            reason,
            some_of(&cases),
            advice::for_reason(reason),
        )
    };
    by_reason.into_iter().map(check).collect()
}

fn some_of(all: &[impl AsRef<str>]) -> String {
    let mut named: Vec<_> = all.iter().map(AsRef::as_ref).collect();
    named.sort_unstable();
    named.truncate(NAMED);
    match all.len() - named.len() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}
