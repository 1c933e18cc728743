//! Which machines are due to get or lose the tags. Pure.

use std::{collections::HashMap, sync::Arc, time::Duration};

use kubemoor_model::{Action, Change, Difference, Subject, TagEdit, Tags};
use tokio::time::Instant;

use crate::{allowance::Allowance, cluster::NodeRecord, keys::TAGGED_LABEL};

const LONGEST_DELAY: Duration = Duration::from_secs(600);
/// A Node is tried for as long as it lives. A deleted one must be forgotten some time.
const REMOVAL_ATTEMPTS: u32 = 10;

/// The value of [`TAGGED_LABEL`]. It is upstream's, so each program trusts the other's work.
pub(super) fn checksum(tags: &Tags) -> String {
    let mut pairs: Vec<_> = tags.iter().map(|(k, v)| format!("{k}={v}")).collect();
    // Not the order of the keys: `a-b=` precedes `a=`.
    pairs.sort();
    format!("{:x}", md5::compute(pairs.join(",")))
}

pub(super) fn is_tagged(node: &NodeRecord, checksum: &str) -> bool {
    node.labels.get(TAGGED_LABEL) == Some(checksum)
}

/// An edit of the tags on a Node's machine.
pub(super) struct Job {
    pub(super) node: Arc<NodeRecord>,
    pub(super) edit: TagEdit,
    /// When it was first due.
    pub(super) since: Instant,
    failures: u32,
    due: Instant,
}

impl Job {
    pub(super) fn new(node: Arc<NodeRecord>, edit: TagEdit, due: Instant) -> Self {
        Self {
            node,
            edit,
            since: due,
            failures: 0,
            due,
        }
    }

    /// The machine's present tags are not read, so the differences show one side only.
    pub(super) fn change(&self, resource: String, tags: &Tags) -> Change {
        let difference = |(key, value): (&String, &String)| {
            let (field, value) = (format!("tags[{key}]"), Some(value.clone()));
            match self.edit {
                TagEdit::Add => Difference::of(field, None, value),
                TagEdit::Remove => Difference::of(field, value, None),
            }
        };
        let reason = match self.edit {
            TagEdit::Add => "its Node is not labelled as having the tags of --tags",
            TagEdit::Remove => "its Node is deleted, so it loses the tags of --tags",
        };
        Change {
            action: Action::Update,
            resource,
            subject: Subject::Node(self.node.name.to_string()),
            reason: reason.into(),
            differences: tags.iter().filter_map(difference).collect(),
        }
    }
}

/// The jobs that wait. One may have become needless by the time it is taken.
#[derive(Default)]
pub(super) struct Backlog {
    /// By name, as last seen: a deleted Node can't be read any more.
    nodes: HashMap<Arc<str>, Arc<NodeRecord>>,
    /// By the Node's UID.
    jobs: HashMap<Arc<str>, Job>,
    /// By name. A Node can take its label off again and again.
    allowances: HashMap<Arc<str>, Allowance>,
}

impl Backlog {
    /// Takes in what now has this `name`.
    pub(super) fn notice(
        &mut self,
        name: &str,
        node: Option<Arc<NodeRecord>>,
        checksum: &str,
        now: Instant,
    ) {
        if let Some(before) = self.nodes.remove(name)
            && node.as_ref().is_none_or(|node| node.uid != before.uid)
        {
            self.allowances.remove(name);
            self.jobs
                .insert(before.uid.clone(), Job::new(before, TagEdit::Remove, now));
        }
        let Some(node) = node else { return };
        if !is_tagged(&node, checksum) && !self.jobs.contains_key(&node.uid) {
            let allowance = self.allowances.entry(node.name.clone()).or_default();
            // A job that has to wait is paid for when it is due.
            let due = allowance.spend(now).err().unwrap_or(now);
            if due > now {
                let _ = allowance.spend(due);
            }
            (self.jobs).insert(node.uid.clone(), Job::new(node.clone(), TagEdit::Add, due));
        }
        self.nodes.insert(node.name.clone(), node);
    }

    pub(super) fn next_due(&self) -> Option<Instant> {
        self.jobs.values().map(|job| job.due).min()
    }

    /// At `most` so many of those that are due. First tries lead, so failures can't crowd them out.
    pub(super) fn take(&mut self, most: usize, now: Instant) -> Vec<Job> {
        let due = self.jobs.values().filter(|job| job.due <= now);
        let mut order: Vec<_> = due
            .map(|job| (job.failures, job.due, job.node.uid.clone()))
            .collect();
        order.sort_unstable();
        let taken = order.iter().take(most);
        taken
            .filter_map(|(.., uid)| self.jobs.remove(uid))
            .collect()
    }

    /// Puts back a job that failed, unless a newer one has taken its place.
    pub(super) fn retry(&mut self, mut job: Job, now: Instant) {
        job.due = now + Duration::from_secs(1 << job.failures.min(10)).min(LONGEST_DELAY);
        job.failures += 1;
        if job.edit == TagEdit::Add || job.failures < REMOVAL_ATTEMPTS {
            self.jobs.entry(job.node.uid.clone()).or_insert(job);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn node(uid: &str, label: &str) -> Option<Arc<NodeRecord>> {
        let metadata = json!({"name": "a", "uid": uid, "labels": {TAGGED_LABEL: label}});
        let record = NodeRecord::from_json(json!({"metadata": metadata}));
        Some(Arc::new(record))
    }

    #[test]
    fn the_checksum_sorts_whole_pairs() {
        let tags = [("a", "1"), ("a-b", "2")].map(|(k, v)| (k.to_owned(), v.to_owned()));
        let expected = format!("{:x}", md5::compute("a-b=2,a=1"));
        assert_eq!(checksum(&tags.into()), expected);
    }

    #[test]
    fn a_successor_does_not_hide_a_deletion() {
        let (mut backlog, now) = (Backlog::default(), Instant::now());
        backlog.notice("a", node("1", "sum"), "sum", now);
        assert_eq!(backlog.next_due(), None);
        backlog.notice("a", node("2", "old"), "sum", now);
        let jobs = backlog.take(9, now);
        let jobs: Vec<_> = jobs.iter().map(|job| (&*job.node.uid, job.edit)).collect();
        assert_eq!(jobs, [("1", TagEdit::Remove), ("2", TagEdit::Add)]);
    }

    #[test]
    fn a_node_that_keeps_dropping_its_label_is_tagged_seldom() {
        let (mut backlog, start) = (Backlog::default(), Instant::now());
        let rounds = (0..=60).map(|second| {
            let now = start + Duration::from_secs(second);
            backlog.notice("a", node("1", ""), "sum", now);
            backlog.take(9, now).len()
        });
        assert_eq!(rounds.sum::<usize>(), 7);
    }

    #[test]
    fn a_deletion_outlasts_a_failed_tagging_but_not_for_ever() {
        let (mut backlog, now) = (Backlog::default(), Instant::now());
        backlog.notice("a", node("1", "old"), "sum", now);
        let adding = backlog.take(1, now).remove(0);
        backlog.notice("a", None, "sum", now);
        backlog.retry(adding, now);
        for _ in 0..REMOVAL_ATTEMPTS {
            let job = backlog.take(1, now + LONGEST_DELAY).remove(0);
            assert_eq!(job.edit, TagEdit::Remove);
            backlog.retry(job, now);
            assert!(backlog.take(1, now).is_empty());
        }
        assert_eq!(backlog.next_due(), None);
    }
}
