//! Which Services a resource's name, tags or description speak of.

use std::collections::{BTreeSet, HashMap};

use super::Service;
use crate::Subject;

/// The Services by each word that can stand for them in a mark.
#[derive(Clone, Default)]
pub(super) struct MarkIndex {
    /// By the name from which their resources' names derive.
    stems: Holders,
    /// By their qualified names and their published addresses.
    words: Holders,
}

type Holders = HashMap<String, Vec<Subject>>;

fn words_of(service: &Service) -> impl Iterator<Item = String> {
    let addresses = service.ingress.iter().map(|it| it.as_str().to_lowercase());
    addresses.chain([service.qualified_name()])
}

impl MarkIndex {
    pub(super) fn insert(&mut self, service: &Service) {
        let add = |all: &mut Holders, key| all.entry(key).or_default().push(service.subject());
        add(&mut self.stems, service.balancer_name());
        words_of(service).for_each(|word| add(&mut self.words, word));
    }

    pub(super) fn remove(&mut self, service: &Service) {
        let subject = service.subject();
        let remove = |all: &mut Holders, key: String| {
            if let Some(holders) = all.get_mut(&key) {
                holders.retain(|it| *it != subject);
                if holders.is_empty() {
                    all.remove(&key);
                }
            }
        };
        remove(&mut self.stems, service.balancer_name());
        words_of(service).for_each(|word| remove(&mut self.words, word));
    }

    pub(super) fn marked_by(&self, mark: &str) -> BTreeSet<&Subject> {
        let mark = mark.to_ascii_lowercase();
        let words = mark.split(|c: char| !c.is_ascii_alphanumeric() && !"-./:".contains(c));
        let stems = mark.split(|c: char| !c.is_ascii_alphanumeric());
        let by_stem = stems.filter_map(|stem| self.stems.get(stem.get(..32).unwrap_or(stem)));
        let by_word = words.filter_map(|word| self.words.get(word));
        by_stem.chain(by_word).flatten().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::services::Ingress;

    #[test]
    fn a_service_that_is_removed_leaves_only_the_others_behind() {
        let [one, other] = ["one", "other"].map(|name| Service {
            name: name.into(),
            uid: name.into(),
            ingress: vec![Ingress::Ip("192.0.2.1".into())],
            ..Service::default()
        });
        let mut index = MarkIndex::default();
        index.insert(&one);
        index.insert(&other);
        assert_eq!(index.marked_by("at 192.0.2.1").len(), 2);
        assert_eq!(index.marked_by("AONE-tcp-80"), [&one.subject()].into());
        index.remove(&one);
        assert_eq!(index.marked_by("aone 192.0.2.1"), [&other.subject()].into());
        index.remove(&other);
        assert!(index.stems.is_empty() && index.words.is_empty());
    }
}
