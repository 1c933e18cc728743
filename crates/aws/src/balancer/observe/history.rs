//! What has been read and written for one Service, which decides how much its next read covers.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use kubemoor_model::{CloudError, ErrorClass};
use tokio::time::Instant;

use super::{Details, Observed, Reach, snapshot::ByName};
use crate::{
    api::{
        Request,
        elb_shapes::{ClassicBalancer, NetworkBalancer, TargetGroup},
    },
    balancer::{Settings, Wanted},
};

/// How long a Service may be read by name alone. Edits that keep coming put off its drift pass.
const KEPT_LIFE: Duration = Duration::from_secs(900);

/// How a Service is read.
pub(super) enum Method {
    /// From a listing that is younger than this. Unless it is fresh, no write may rest on it.
    Listing(Duration),
    /// By the names in `Kept`, as far as the `Reach` goes.
    Names(Box<Kept>, Reach),
}

/// The resources that a Service had at its last read, and those that were made for it since.
#[derive(Clone)]
pub(super) struct Kept {
    /// When a listing last showed that it has no others.
    listed_at: Instant,
    /// When its present revision was first read.
    pub(super) edited_at: Instant,
    pub(super) classic: Held<ClassicBalancer>,
    pub(super) network: Held<NetworkBalancer>,
    pub(super) target_groups: Held<TargetGroup>,
    /// The IDs of the security groups that it owns, has or names.
    pub(super) groups: BTreeSet<String>,
    /// See [`Observed::rule_holders`].
    pub(super) rule_holders: BTreeSet<String>,
    /// The names of the balancer and the target groups that are still as AWS has created them.
    blank: BTreeSet<String>,
    details: Details,
}

/// A Service's resources of one kind.
#[derive(Clone)]
pub(super) struct Held<T> {
    pub(super) read: ByName<T>,
    /// The names of those that have been created since.
    pub(super) created: BTreeSet<String>,
}

impl<T> Held<T> {
    fn of<'a>(all: &ByName<T>, names: impl IntoIterator<Item = &'a String>) -> Self {
        let found = names.into_iter().filter_map(|name| all.get_key_value(name));
        Self {
            read: (found.map(|(name, it)| (name.clone(), Arc::clone(it)))).collect(),
            created: BTreeSet::new(),
        }
    }
}

#[derive(Default)]
pub(crate) struct History {
    /// It is `None` while only a listing can tell what the Service has.
    kept: Option<Kept>,
    last: Option<LastRead>,
    /// How many requests have ended.
    pub(super) writes: u64,
    /// What requests have changed since a read last left nothing to do.
    touched: Reach,
}

#[derive(Clone, Copy)]
struct LastRead {
    revision: u64,
    ended: Instant,
    /// How many requests had ended when it began.
    writes: u64,
    /// It held writes that EC2 does not list yet.
    is_ahead: bool,
    /// It left nothing to do.
    is_quiet: bool,
}

impl History {
    /// How to read the Service now, and the details that need not be read again.
    pub(super) fn next_read(
        &self,
        wanted: &Wanted,
        is_for_nodes: bool,
        was_complete: bool,
    ) -> (Method, Details) {
        let listing = |life| (Method::Listing(life), Details::default());
        let Some(last) = self.last else {
            // A Service that has an address when we first see it is most likely complete.
            return listing(match wanted.service.ingress.is_empty() {
                true => Duration::ZERO,
                false => Duration::MAX,
            });
        };
        let is_edited = last.revision != wanted.revision;
        let goes_on = last.writes != self.writes || last.is_ahead;
        if !is_edited && !goes_on && !is_for_nodes {
            // This is a check for drift, which must see a later state than the last read did.
            return listing(match last.is_quiet {
                true => last.ended.elapsed(),
                false => Duration::ZERO,
            });
        }
        let Some(mut kept) = (self.kept.clone()).filter(|it| it.listed_at.elapsed() < KEPT_LIFE)
        else {
            return listing(Duration::ZERO);
        };
        let mut reach = self.touched;
        if !is_edited && !is_for_nodes && last.writes == self.writes {
            // The last read has shown all the writes, but for those that EC2 has yet to list.
            reach = Reach::GROUPS | Reach::RULES;
        } else if is_edited || !is_for_nodes {
            reach = reach | Reach::OWN;
            // The one rule that a Classic balancer has on the Nodes does not depend on its spec.
            if wanted.parsed.basics.is_network || !was_complete {
                reach = reach | Reach::RULES;
            }
        }
        let mut details = std::mem::take(&mut kept.details);
        details.forget(Reach::NOTHING, reach);
        if is_edited {
            (kept.edited_at, details) = (Instant::now(), Details::default());
        } else {
            if kept.blank.remove(&wanted.service.balancer_name()) {
                details = Details::of_new_balancer(&wanted.parsed.basics);
            }
            details.new_groups = std::mem::take(&mut kept.blank);
        }
        (Method::Names(Box::new(kept), reach), details)
    }

    /// What the last read kept, for one that must go further.
    pub(super) fn kept(&self) -> Option<Box<Kept>> {
        self.kept.clone().map(Box::new)
    }

    /// Takes in a read. Unless it `is_sure` to show all that the Service has, the next one lists.
    pub(super) fn record_read(
        &mut self,
        wanted: &Wanted,
        seen: &Observed,
        settings: &Settings,
        is_sure: bool,
    ) {
        let is_same_revision = self.last.is_some_and(|it| it.revision == wanted.revision);
        self.last = Some(LastRead {
            revision: wanted.revision,
            ended: Instant::now(),
            writes: seen.writes,
            is_ahead: seen.is_ahead_of_listing(),
            is_quiet: false,
        });
        // A request that has ended meanwhile is in what is kept, and may not be in this read.
        let is_overtaken = seen.writes != self.writes;
        if !is_sure || is_overtaken && !is_same_revision {
            self.kept = None;
        }
        if !is_sure || is_overtaken {
            return;
        }
        let (vpc, basics) = (&seen.vpc, &wanted.parsed.basics);
        let before = self.kept.as_ref().filter(|_| !vpc.is_whole());
        let named = (basics.groups.iter().chain(&basics.extra_groups))
            .chain(&settings.common_group)
            .chain(seen.balancer().map_or(&[][..], |it| it.groups));
        let groups = (named.chain(&seen.own_group_ids)).filter(|id| vpc.group(id).is_some());
        let target_groups = seen.target_groups.iter().map(|it| &it.target_group_name);
        self.kept = Some(Kept {
            listed_at: before.map_or(seen.began, |it| it.listed_at),
            edited_at: (before.filter(|_| is_same_revision)).map_or(seen.began, |it| it.edited_at),
            classic: Held::of(&vpc.classic, [&seen.name]),
            network: Held::of(&vpc.network, [&seen.name]),
            target_groups: Held::of(&vpc.target_groups, target_groups),
            groups: groups.cloned().collect(),
            rule_holders: seen.rule_holders.clone(),
            blank: BTreeSet::new(),
            details: seen.details.clone(),
        });
    }

    /// Notes that the last read has left nothing to write.
    pub(crate) fn record_quiet(&mut self) {
        let last = self.last.as_mut();
        if let Some(last) = last.filter(|it| it.writes == self.writes && !it.is_ahead) {
            (last.is_quiet, self.touched) = (true, Reach::NOTHING);
        }
    }

    /// Takes in a request that `touches` so much. Its outcome has the ID of a new security group.
    pub(crate) fn record_write(
        &mut self,
        request: &Request,
        touches: Reach,
        outcome: &Result<Option<String>, CloudError>,
    ) {
        self.writes += 1;
        self.touched = self.touched | touches;
        let Some(kept) = &mut self.kept else { return };
        match (request.action, outcome) {
            // Services that share a rule often add it at the same time.
            (_, Err(error))
                if error.class == ErrorClass::Throttled
                    || error.code == "InvalidPermission.Duplicate" => {}
            (_, Err(_)) | ("CreateSecurityGroup", Ok(None)) => self.kept = None,
            (_, Ok(Some(id))) => drop(kept.groups.insert(id.clone())),
            (action @ ("CreateLoadBalancer" | "CreateTargetGroup"), _) => {
                let (created, name) = match (action, request.value("Name")) {
                    ("CreateTargetGroup", name) => (&mut kept.target_groups.created, name),
                    (_, "") => (&mut kept.classic.created, request.value("LoadBalancerName")),
                    (_, name) => (&mut kept.network.created, name),
                };
                created.insert(name.to_owned());
                kept.blank.insert(name.to_owned());
            }
            ("DeleteTargetGroup", _) => {
                let arn = request.value("TargetGroupArn");
                (kept.target_groups.read).retain(|_, it| it.target_group_arn != arn);
            }
            ("AuthorizeSecurityGroupIngress" | "RevokeSecurityGroupIngress", _) => {}
            (action, _) => {
                kept.blank.clear();
                kept.details.has_attributes &=
                    !matches!(action, "ModifyLoadBalancerAttributes" | "AddTags");
            }
        }
    }
}
