//! A firewall write as a command, for the administrator of a shared VPC. Pure.

use serde_json::Value;

use super::{
    resource::Document,
    step::{Verb, Write},
};
use crate::names::{last_segment, segment_after};

pub(super) fn command(write: &Write) -> String {
    let (action, flags) = match &write.verb {
        Verb::Insert(rule) => {
            let network = last_segment(rule.text("network"));
            ("create", format!(" --network {network}{}", flags(rule)))
        }
        Verb::Patch(rule) => ("update", flags(rule)),
        _ => ("delete", String::new()),
    };
    let name = write.resource.name();
    let project = segment_after(&write.resource.path, "projects").unwrap_or_default();
    format!("gcloud compute firewall-rules {action} {name}{flags} --project {project}")
}

fn flags(rule: &Document) -> String {
    let allowed = rule.items("allowed").iter().flat_map(|entry| {
        let protocol = entry["IPProtocol"].as_str().unwrap_or_default();
        let ports = entry["ports"].as_array().into_iter().flatten();
        (ports.filter_map(Value::as_str)).map(move |ports| format!("{protocol}:{ports}"))
    });
    let joined = |field| Vec::from_iter(rule.texts(field)).join(",");
    let description = match rule.text("description") {
        "" => String::new(),
        text => format!("'{text}'"),
    };
    let flags = [
        ("description", description),
        ("allow", Vec::from_iter(allowed).join(",")),
        ("source-ranges", joined("sourceRanges")),
        ("destination-ranges", joined("destinationRanges")),
        ("target-tags", joined("targetTags")),
    ];
    let given = flags.iter().filter(|(_, value)| !value.is_empty());
    given
        .map(|(flag, value)| format!(" --{flag} {value}"))
        .collect()
}
