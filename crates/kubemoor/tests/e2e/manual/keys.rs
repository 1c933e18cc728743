//! The reference of annotations, labels, taints and finalizers has ours, and none that is not used.

use std::collections::BTreeSet;

use regex::Regex;

use super::{assert_none, captured, page::Page, product};

/// The files that declare the keys which kubemoor shares with Kubernetes and upstream.
const SHARED_KEYS: [&str; 2] = ["controllers/src/keys.rs", "model/src/labels.rs"];

/// The keys that the page lists. One that ends in a placeholder, such as `KEY`, is cut before it.
fn listed() -> BTreeSet<String> {
    let placeholder = Regex::new("[/=-]([A-Z]+)$").unwrap();
    let page = Page::read("docs/reference/annotations.md");
    let keys = page.entries().map(|(key, _)| {
        let end = placeholder.captures(key).map_or(0, |found| found[1].len());
        key[..key.len() - end].to_owned()
    });
    keys.collect()
}

#[test]
fn every_key_of_ours_is_listed() {
    let ours = Regex::new(r#""((?:[a-z]+\.)?kubemoor\.[a-z.-]+/[\w./=-]*)""#).unwrap();
    let any = Regex::new(r#""([a-z0-9-]+(?:\.[a-z0-9-]+)+/[\w./-]*)""#).unwrap();
    let mut used = BTreeSet::new();
    for (path, code) in product() {
        let is_shared = SHARED_KEYS.iter().any(|file| path.ends_with(file));
        used.extend(captured(if is_shared { &any } else { &ours }, &code));
    }
    assert!(used.contains("kubemoor.io/account"));
    let listed = listed();
    // The code also has prefixes, by which it finds a misspelt key.
    let is_listed = |key: &String| match key.ends_with(['/', '-']) {
        true => listed.iter().any(|it| it.starts_with(key.as_str())),
        false => listed.contains(key),
    };
    let unlisted = used.into_iter().filter(|key| !is_listed(key));
    assert_none(unlisted.map(|key| format!("{key} is not listed")));
}

#[test]
fn every_listed_key_is_in_use() {
    let code = product();
    let is_used = |key: &String| {
        let literal = format!("\"{key}\"");
        code.iter().any(|(_, text)| text.contains(&literal))
    };
    let unused = listed().into_iter().filter(|key| !is_used(key));
    assert_none(unused.map(|key| format!("the code has no {key}")));
}
