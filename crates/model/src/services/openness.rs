//! Whether a load balancer admits more than its Service asks for. Pure.

use std::net::IpAddr;

use super::{Exposure, Parsed, Scheme, ServiceReport, ServiceStatus, Source, Sources};
use crate::{EventReason, IpFamily};

impl<Basics, Spec> Parsed<Basics, Spec> {
    /// How the load balancer in `report` is open wider than this spec asks, if it is.
    pub(super) fn too_open(&self, report: &ServiceReport) -> Option<String> {
        let exposure = report.exposure.as_ref()?;
        let is_served = matches!(report.status, ServiceStatus::Served(_));
        // A doubtful annotation that gets a Service refused has opened nothing.
        let unenforced = self.unenforced.iter().filter(|_| is_served);
        let ignored =
            (report.events.iter()).filter(|it| it.reason == EventReason::SourceRangesIgnored);
        if let Some(event) = ignored.chain(unenforced).next() {
            return Some(event.message.clone());
        }
        let mut schemes = self.addresses.iter().map(|it| it.scheme);
        let is_internal = !self.addresses.is_empty() && schemes.all(|it| it == Scheme::Internal);
        if is_internal && exposure.scheme == Scheme::Public {
            return Some("it asks for a private address, and still has a public one".into());
        }
        let stranger = stranger(&self.sources, exposure, is_served)?;
        Some(format!(
            "its load balancer admits {stranger}, which its source ranges don't allow"
        ))
    }
}

/// A source that `exposure` admits and `asked` doesn't.
///
/// Once the planner is content, only "anyone" counts, since the cloud's own needs, such as health
/// checks, may open a port to more ranges.
fn stranger(asked: &Sources, exposure: &Exposure, is_served: bool) -> Option<Sources> {
    let is_open = |it: &Sources| it.is_open_to(IpFamily::V4) || it.is_open_to(IpFamily::V6);
    // Only the cloud knows what a tag stands for.
    if is_open(asked) || asked.iter().any(|it| matches!(it, Source::Tag(_))) {
        return None;
    }
    if is_open(&exposure.sources) {
        return Some(Sources::anyone());
    }
    let is_private = |ip| matches!(ip, IpAddr::V4(ip) if ip.is_private());
    let clients = (exposure.sources.ranges())
        .filter(|it| !is_served && (exposure.scheme == Scheme::Internal || !is_private(it.addr())));
    let clients = clients.map(Source::Range).collect();
    Some(Sources::from_iter([asked.first_outside(&clients)?.clone()]))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sources(text: &str) -> Sources {
        let source = |it: &str| it.parse().map_or(Source::Tag(it.into()), Source::Range);
        text.split_whitespace().map(source).collect()
    }

    #[test]
    fn only_a_client_that_was_not_asked_for_is_a_stranger() {
        let office = "192.0.2.0/25";
        for (asked, admitted, is_served, expected) in [
            (office, "0.0.0.0/0", true, true),
            (office, "192.0.2.0/25 ::/0", true, true),
            (office, "192.0.2.0/24", false, true),
            (office, "192.0.2.0/24", true, false),
            (office, "192.0.2.0/26", false, false),
            (office, "192.0.2.0/25 10.0.0.0/16 Probes", false, false),
            ("0.0.0.0/0", "0.0.0.0/0 ::/0", false, false),
            ("Internet", "0.0.0.0/0", true, false),
        ] {
            let exposure = Exposure {
                scheme: Scheme::Public,
                sources: sources(admitted),
            };
            let found = stranger(&sources(asked), &exposure, is_served);
            assert_eq!(found.is_some(), expected, "{asked} and {admitted}");
        }
    }
}
