//! Planning around the writes that fail or don't take, so that they hold up nothing else.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
};

use super::{Lane, Part};
use crate::{Change, Subject};

/// What the worker has learnt from its own writes, and no read shows.
#[derive(Debug, Default, PartialEq)]
pub struct Setbacks {
    /// Why the writes for a subject fail, once that is more than an ordinary wait.
    pub failures: BTreeMap<Subject, String>,
    /// The changes that were given up, and without which their resources still work.
    pub forgone: HashSet<Change>,
}

/// A step, with what its reconciler says of it.
pub(super) struct Described<Step> {
    pub(super) step: Step,
    pub(super) changes: Vec<Change>,
    pub(super) lane: Lane,
    pub(super) joining: Vec<Arc<str>>,
}

impl Setbacks {
    /// Orders `stages` so that nothing waits for upkeep, or for a change that is forgone.
    pub(super) fn arrange<Step>(
        &self,
        stages: impl Iterator<Item = Vec<Described<Step>>>,
    ) -> Vec<Vec<Described<Step>>> {
        let (mut arranged, mut forgone) = (Vec::<Vec<Described<Step>>>::new(), Vec::new());
        for mut stage in stages {
            forgone.extend(stage.extract_if(.., |it| self.forgoes(&it.changes)));
            match arranged.last_mut() {
                Some(last) if last.iter().all(|it| it.lane.part() == Part::Upkeep) => {
                    last.extend(stage);
                }
                _ => arranged.push(stage),
            }
        }
        arranged.push(forgone);
        arranged.retain(|stage| !stage.is_empty());
        arranged
    }

    fn forgoes(&self, changes: &[Change]) -> bool {
        !changes.is_empty() && changes.iter().all(|it| self.forgone.contains(it))
    }

    /// Whether traffic needs a step in `lane` that adds these Nodes, and it may yet succeed.
    pub fn awaits<'a>(&self, lane: &Lane, joining: impl Iterator<Item = &'a str>) -> bool {
        let mut nodes = joining.map(|name| Subject::Node(name.into())).peekable();
        match lane.part() {
            Part::Upkeep => false,
            Part::Backends if nodes.peek().is_some() => nodes.any(|it| !self.is_failing_node(&it)),
            _ => true,
        }
    }

    /// The subjects that have a change which is worth waiting for.
    pub(super) fn awaited<Step>(&self, stages: &[Vec<Described<Step>>]) -> BTreeSet<Subject> {
        let steps = stages.iter().flatten();
        let steps = steps.filter(|it| self.awaits(&it.lane, it.joining.iter().map(|name| &**name)));
        let changes = steps.flat_map(|it| &it.changes);
        let open =
            changes.filter(|it| !self.forgone.contains(it) && !self.is_failing_node(&it.subject));
        open.map(|it| it.subject.clone()).collect()
    }

    fn is_failing_node(&self, subject: &Subject) -> bool {
        matches!(subject, Subject::Node(_)) && self.failures.contains_key(subject)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Action;

    fn step(name: &'static str, part: Part, joining: &[&str]) -> Described<&'static str> {
        Described {
            step: name,
            changes: vec![Change {
                action: Action::Update,
                resource: name.into(),
                subject: format!("service/default/{name}").parse().unwrap(),
                reason: String::new(),
                differences: Vec::new(),
            }],
            lane: Lane::of(part),
            joining: joining.iter().map(|it| Arc::from(*it)).collect(),
        }
    }

    #[test]
    fn nothing_waits_for_upkeep_a_forgone_change_or_a_failing_node() {
        let setbacks = Setbacks {
            failures: [(Subject::Node("odd".into()), "refused".into())].into(),
            forgone: step("forgone", Part::Rest, &[])
                .changes
                .into_iter()
                .collect(),
        };
        let stages = setbacks.arrange(
            [
                vec![
                    step("tags", Part::Upkeep, &[]),
                    step("forgone", Part::Rest, &[]),
                ],
                vec![],
                vec![step("rule", Part::Rest, &[])],
                vec![
                    step("one", Part::Backends, &["odd"]),
                    step("both", Part::Backends, &["odd", "sound"]),
                ],
            ]
            .into_iter(),
        );
        let names = stages
            .iter()
            .map(|stage| Vec::from_iter(stage.iter().map(|it| it.step)));
        assert_eq!(
            Vec::from_iter(names),
            [vec!["tags", "rule"], vec!["one", "both"], vec!["forgone"]]
        );
        let awaited = Vec::from_iter(setbacks.awaited(&stages).iter().map(Subject::to_string));
        assert_eq!(awaited, ["service/default/both", "service/default/rule"]);
    }
}
