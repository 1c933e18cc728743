//! Nodes that have no provider ID, and so can be found by name only.
//!
//! One that matches no machine looks the same whether its machine is gone, on-prem or merely named
//! otherwise. So it is kept, unless the operator has opted in.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::future::join_all;
use kubemoor_model::{Detail, Event, EventReason, Power, STUCK_AFTER};
use tokio::time::Instant;

use super::{Lifecycle, monitor::carry_over};
use crate::{
    accounts::{Answer, Need, Owner},
    cluster::NodeRecord,
    keys,
};

/// A search costs more than a lookup, so it is made once in this many monitor periods.
const PERIODS_BETWEEN_SEARCHES: u32 = 6;

#[derive(Clone, Copy)]
struct Searched {
    at: Instant,
    /// Since when every search has come back empty.
    unmatched_since: Option<Instant>,
    /// Since when every search has failed.
    failing_since: Option<Instant>,
}

pub(crate) async fn run(lifecycle: Arc<Lifecycle>) {
    let mut searched = HashMap::new();
    loop {
        pass(&lifecycle, &mut searched).await;
        tokio::time::sleep(lifecycle.settings.monitor_period).await;
    }
}

/// What a pass would do once the time that the operator set had gone by.
pub(crate) async fn dry_run(lifecycle: &Lifecycle) {
    let mut searched = HashMap::new();
    if lifecycle.settings.delete_unmatched_after.is_some() {
        pass(lifecycle, &mut searched).await;
    }
    pass(lifecycle, &mut searched).await;
}

async fn pass(lifecycle: &Lifecycle, searched: &mut HashMap<Arc<str>, Searched>) {
    let (context, period) = (&lifecycle.context, lifecycle.settings.monitor_period);
    let mut nodes = context.nodes_in_focus();
    nodes.retain(|node| is_unidentified(lifecycle, node) && !context.joining.contains(node));
    let (ready, mut unready): (Vec<_>, Vec<_>) = nodes.into_iter().partition(|node| node.ready);
    for node in ready {
        lifecycle
            .unmark_stopped(
                &node,
                context.accounts.any(|it| it.out_of_service_taint),
                false,
            )
            .await;
    }
    *searched = carry_over(std::mem::take(searched), &unready);
    unready.retain(|node| {
        searched
            .get(&node.uid)
            .is_none_or(|last| is_due(lifecycle, last))
    });

    let need = Need {
        detail: Detail::Power,
        max_age: period,
    };
    let searches: Vec<_> = unready
        .iter()
        .map(|node| context.accounts.locate_by_name(node, need))
        .collect();
    let mut overdue = Vec::new();
    for (node, answer) in unready.iter().zip(join_all(searches).await) {
        let before = searched
            .get(&node.uid)
            .and_then(|last| last.unmatched_since);
        let at = Instant::now();
        let unmatched_since = matches!(answer, Answer::Missing).then(|| before.unwrap_or(at));
        let failed_before = searched.get(&node.uid).and_then(|last| last.failing_since);
        let failing_since =
            matches!(answer, Answer::Failed(_)).then(|| failed_before.unwrap_or(at));
        searched.insert(
            node.uid.clone(),
            Searched {
                at,
                failing_since,
                unmatched_since,
            },
        );
        match (answer, deadline(lifecycle, node)) {
            (Answer::Seen(sighting), _) if sighting.power == Power::Stopped => {
                let policy = sighting.machine.provider_id.policy();
                lifecycle
                    .mark_stopped(node, policy.out_of_service_taint)
                    .await;
            }
            (Answer::Seen(sighting), _) => {
                let policy = sighting.machine.provider_id.policy();
                (lifecycle.unmark_stopped(node, policy.out_of_service_taint, true)).await;
            }
            (Answer::Failed(error), _) => {
                tracing::warn!(node = &*node.name, %error, "cannot search for the machine; the Node is kept");
                if failing_since.is_some_and(|since| since.elapsed() >= STUCK_AFTER) {
                    lifecycle.report_unreadable(node, &error);
                }
            }
            (Answer::Missing, Some(limit))
                if before.is_some_and(|since| since.elapsed() >= limit)
                    && is_old_enough(lifecycle, node) =>
            {
                overdue.push((node, limit));
            }
            (Answer::Missing, limit) => lifecycle.events.record(node, unmatched(node, limit)),
        }
    }
    if !overdue.is_empty() {
        delete(lifecycle, &overdue).await;
    }
    let unmatched = searched
        .values()
        .filter(|last| last.unmatched_since.is_some())
        .count();
    context.metrics.set_unmatched_nodes(unmatched);
}

fn is_unidentified(lifecycle: &Lifecycle, node: &NodeRecord) -> bool {
    node.provider_id.is_none() && lifecycle.context.accounts.owner(node) == Owner::Unidentified
}

fn is_old_enough(lifecycle: &Lifecycle, node: &NodeRecord) -> bool {
    let mut accounts = lifecycle.context.accounts.iter();
    accounts.all(|(_, inventory)| node.age() >= inventory.account.machines.youngest_deletable())
}

fn is_due(lifecycle: &Lifecycle, last: &Searched) -> bool {
    let settings = &lifecycle.settings;
    let rest = settings
        .monitor_period
        .saturating_mul(PERIODS_BETWEEN_SEARCHES);
    last.at.elapsed()
        >= settings
            .delete_unmatched_after
            .map_or(rest, |limit| limit.min(rest))
}

/// After how long unmatched `node` is deleted. A hint may be wrong, and then hides the machine.
fn deadline(lifecycle: &Lifecycle, node: &NodeRecord) -> Option<Duration> {
    lifecycle
        .settings
        .delete_unmatched_after
        .filter(|_| node.group_hint().is_none())
}

fn unmatched(node: &NodeRecord, limit: Option<Duration>) -> Event {
    let fate = match (limit, node.group_hint()) {
        (Some(limit), _) => format!("It is deleted if that lasts for {limit:?}"),
        (None, Some(group)) => {
            format!(
                "It is kept, as its label {}={group} may be wrong",
                keys::GROUP_HINT_LABEL
            )
        }
        (None, None) => {
            "It is kept, as it may not be a cloud machine: delete it by hand, label it \
                         kubemoor.io/managed=false, or set --delete-unmatched-nodes-after"
                .into()
        }
    };
    EventReason::NodeUnmatched.because(format!(
        "The Node is not Ready, has no provider ID and matches no machine. {fate}"
    ))
}

async fn delete(lifecycle: &Lifecycle, overdue: &[(&Arc<NodeRecord>, Duration)]) {
    let absent = lifecycle.context.some_account_absent;
    let mut doubt = absent.then(|| "a configured account is not connected".to_owned());
    for (account_id, inventory) in lifecycle.context.accounts.iter() {
        let check = lifecycle.check_account(account_id, inventory).await;
        doubt = doubt.or(check.trust(&inventory.account.name).err());
    }
    for (node, limit) in overdue {
        let latest = lifecycle.context.index.latest(node);
        let Some(node) =
            latest.filter(|node| !node.ready && !node.deleting && is_unidentified(lifecycle, node))
        else {
            continue;
        };
        if let Some(doubt) = &doubt {
            let message = format!("The Node matches no machine, but is kept: {doubt}");
            lifecycle
                .events
                .record(&node, EventReason::DeletionBlocked.because(message));
            continue;
        }
        // The last search came before the check, and so perhaps from the wrong account.
        let fresh = Need {
            detail: Detail::Power,
            max_age: Duration::ZERO,
        };
        if !matches!(
            lifecycle
                .context
                .accounts
                .locate_by_name(&node, fresh)
                .await,
            Answer::Missing
        ) {
            continue;
        }
        let message = format!(
            "Deleting node {} because it does not exist in the cloud provider: it has no provider \
             ID, and for {limit:?} has been not Ready and has \
             matched no machine, as --delete-unmatched-nodes-after allows",
            node.name
        );
        lifecycle
            .delete(&node, EventReason::DeletingNode.because(message))
            .await;
    }
}
