//! The annotations that a cloud knows, and what is said of any other that seems meant for it.

use super::{Service, service::ITEM_LIMIT, sources::SOURCE_RANGES};
use crate::{Event, EventReason, nearest};

/// A key this close to that of a restriction is taken for a slip.
const SLIP_DISTANCE: usize = 2;
/// Each costs an Event, so only so many unknown keys of one Service are named.
const NAMED: usize = 5;

/// One cloud's annotations, by their full keys. In a key, `{N}` stands for a number.
#[derive(Clone, Debug, Default)]
pub struct Catalog {
    /// What begins the keys that can only be meant for this cloud's load balancers.
    pub prefixes: Vec<&'static str>,
    /// The keys that the cloud's provider reads.
    pub known: Vec<String>,
    /// Those of them that limit who can connect. The common one for source ranges always counts.
    pub restrictions: Vec<String>,
    /// The keys that another controller reads, such as the vendor's newer one.
    pub of_others: Vec<String>,
}

/// What a Service's unknown annotations amount to.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Review {
    /// A warning for each that has no effect.
    pub(super) ignored: Vec<Event>,
    /// The first that looks like a misspelt restriction.
    pub(super) slip: Option<Event>,
}

impl Catalog {
    /// Each of `names` after `prefix`.
    pub fn keys<'a>(prefix: &str, names: impl IntoIterator<Item = &'a str>) -> Vec<String> {
        Vec::from_iter(names.into_iter().map(|name| format!("{prefix}{name}")))
    }

    pub(super) fn review(&self, service: &Service) -> Review {
        let mut review = Review::default();
        let unknown = service.annotations.keys().filter(|key| !self.reads(key));
        for key in unknown.take(ITEM_LIMIT) {
            let is_anothers = self.of_others.contains(key);
            let lower = key.to_lowercase();
            if let Some(meant) = self.restriction_like(&lower).filter(|_| !is_anothers) {
                let message = format!(
                    "The annotation {key} has no effect, and looks like a slip for {meant}. Correct or remove it"
                );
                review
                    .slip
                    .get_or_insert(EventReason::DoubtfulAnnotation.because(message));
            } else if review.ignored.len() < NAMED
                && self.prefixes.iter().any(|it| lower.starts_with(it))
            {
                let whose = if is_anothers {
                    ", as only another controller reads it"
                } else {
                    ""
                };
                let hint = nearest(key, self.known.iter().map(String::as_str));
                let hint = hint
                    .map(|it| format!(". The nearest that kubemoor reads is {it}"))
                    .unwrap_or_default();
                let message = format!("The annotation {key} has no effect{whose}{hint}");
                review
                    .ignored
                    .push(EventReason::IgnoredAnnotation.because(message));
            }
        }
        review
    }

    fn reads(&self, key: &str) -> bool {
        let fits = |known: &String| match known.split_once("{N}") {
            None => known == key,
            Some((start, end)) => (key
                .strip_prefix(start)
                .and_then(|rest| rest.strip_suffix(end)))
            .is_some_and(|number| number.parse::<u16>().is_ok()),
        };
        key == SOURCE_RANGES || self.known.iter().any(fits)
    }

    fn restriction_like(&self, key: &str) -> Option<&str> {
        let mut restrictions =
            (self.restrictions.iter().map(String::as_str)).chain([SOURCE_RANGES]);
        restrictions.find(|it| {
            it.len().abs_diff(key.len()) <= SLIP_DISTANCE
                && strsim::osa_distance(it, key) <= SLIP_DISTANCE
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether `key` is taken for a slip, and the warning for it otherwise.
    fn review(key: &str) -> (bool, Option<String>) {
        let keys = |names: &[&str]| Catalog::keys("example.com/lb-", names.iter().copied());
        let catalog = Catalog {
            prefixes: vec!["example.com/lb-"],
            known: keys(&["internal", "timeout", "port_{N}_probe"]),
            restrictions: keys(&["internal"]),
            of_others: keys(&["external"]),
        };
        let service = Service {
            annotations: [(key.into(), "true".into())].into(),
            ..Service::default()
        };
        let mut review = catalog.review(&service);
        (
            review.slip.is_some(),
            review.ignored.pop().map(|it| it.message),
        )
    }

    #[test]
    fn a_slip_counts_wherever_in_the_key_it_is() {
        for key in [
            "example.com/lb-interal",
            "example.com/lb-Internal",
            "exmaple.com/lb_internal",
            "service.beta.kubernetes.io/loadbalancer-source-range",
        ] {
            assert_eq!(review(key), (true, None), "{key}");
        }
    }

    #[test]
    fn other_unknown_keys_are_named_only_under_the_clouds_prefix() {
        for key in [
            "example.com/lb-internal",
            "example.com/lb-port_80_probe",
            "example.org/note",
            SOURCE_RANGES,
        ] {
            assert_eq!(review(key), (false, None), "{key}");
        }
        let said = |key| {
            Some(review(key))
                .filter(|(is_slip, _)| !is_slip)
                .unwrap()
                .1
                .unwrap()
        };
        assert!(said("example.com/lb-time-out").ends_with("reads is example.com/lb-timeout"));
        assert!(said("example.com/lb-port_http_probe").ends_with("lb-port_{N}_probe"));
        assert!(said("example.com/lb-external").contains("another controller"));
    }
}
