//! From what metadata holds to the files that the folder should have.

use std::collections::BTreeMap;

use aws_lc_rs::digest::{SHA256, digest};
use kubemoor_input::yaml::Tally;
use kubemoor_metadata::is_dns_subdomain;

use super::{
    check, manifest,
    names::{SAFE_NAME_LENGTH, is_pod_name},
    user_data::{self, Part},
};

const POD_LIMIT: usize = 256;
const PREFIX: &str = "kubemoor-";
const SUFFIX: &str = ".yaml";
/// Leaves room for the longest namespace within a file name's 255 bytes.
const LONGEST_NAME: usize = 170;

/// Contents by file name.
pub(super) type Files = BTreeMap<String, String>;

/// For a text that is nothing but a manifest.
pub(super) fn from_manifest(text: String) -> Result<Files, String> {
    files(&[Part {
        place: String::new(),
        text,
    }])
}

pub(super) fn from_user_data(data: &[u8]) -> Result<Files, String> {
    files(&user_data::manifests(data)?)
}

fn files(parts: &[Part]) -> Result<Files, String> {
    let (mut files, mut tally) = (Files::new(), Tally::default());
    for part in parts {
        add(&mut files, &part.text, &mut tally).map_err(|cause| match part.place.as_str() {
            "" => cause,
            place => format!("{place}: {cause}"),
        })?;
    }
    Ok(files)
}

fn add(files: &mut Files, text: &str, tally: &mut Tally) -> Result<(), String> {
    for (place, mut pod) in manifest::pods(text, tally)? {
        // The same Pod gives the same bytes however it was written. And JSON, being YAML with no
        // bare words, means the same to every parser.
        pod.sort_all_objects();
        let (namespace, name) =
            check::static_pod(&pod).map_err(|cause| format!("{place}: {cause}"))?;
        if name.len() > SAFE_NAME_LENGTH {
            tracing::warn!(
                "{place}: the kubelet refuses this Pod if its name of {} characters, a dash and \
                 the node name come to over 253",
                name.len()
            );
        }
        if files
            .insert(file_name(namespace, name), format!("{pod:#}\n"))
            .is_some()
        {
            return Err(format!("{place}: Pod {namespace}/{name} is defined twice"));
        }
        if files.len() > POD_LIMIT {
            return Err(format!(
                "{place}: that is over the limit of {POD_LIMIT} Pods"
            ));
        }
    }
    Ok(())
}

/// A stored format: the kubelet hashes the path into the pod's UID, so a new one restarts the pod.
/// No name holds an underscore, so no two Pods share a file.
fn file_name(namespace: &str, name: &str) -> String {
    if name.len() <= LONGEST_NAME {
        return format!("{PREFIX}{namespace}_{name}{SUFFIX}");
    }
    let start: String = name.chars().take(LONGEST_NAME - 31).collect();
    let hash: String = hex::encode(digest(&SHA256, name.as_bytes()))
        .chars()
        .take(32)
        .collect();
    format!("{PREFIX}{namespace}_{start}{hash}{SUFFIX}")
}

/// Whether [`file_name`] could have made it. Someone's `kubemoor-controller.yaml` is not ours.
pub(super) fn is_ours(file: &str) -> bool {
    let middle = file
        .strip_prefix(PREFIX)
        .and_then(|rest| rest.strip_suffix(SUFFIX));
    let names = middle.and_then(|middle| middle.split_once('_'));
    names.is_some_and(|(namespace, name)| is_dns_subdomain(namespace) && is_pod_name(name))
}

#[cfg(test)]
mod tests;
