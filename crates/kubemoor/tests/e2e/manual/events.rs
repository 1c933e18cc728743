//! The reference of Events has every reason that kubemoor records, and no other.

use std::collections::BTreeSet;

use regex::Regex;

use super::{assert_none, captured, page::Page, product, read};

const DECLARATION: &str = "crates/model/src/event.rs";

/// The names that `pattern` finds in the declaration, from `start` until the next `end`.
fn declared(start: &str, end: &str, pattern: &str) -> BTreeSet<String> {
    let source = read(DECLARATION);
    let (_, rest) = source.split_once(start).unwrap();
    let (part, _) = rest.split_once(end).unwrap();
    let names = captured(&Regex::new(pattern).unwrap(), part);
    assert!(!names.is_empty(), "{DECLARATION} has no names in {start}");
    names
}

fn reasons() -> BTreeSet<String> {
    declared("pub enum EventReason {", "\n}", r"(?m)^    (\w+),$")
}

#[test]
fn every_reason_is_listed_with_its_type_meaning_and_remedy() {
    let normal = declared("pub fn is_warning", "\n    }", r"Self::(\w+)");
    let mut unlisted = reasons();
    let mut faults = Vec::new();
    let page = Page::read("docs/reference/events.md");
    for (reason, row) in page.entries() {
        let kind = match normal.contains(reason) {
            true => "Normal",
            false => "Warning",
        };
        if !unlisted.remove(reason) {
            faults.push(format!("{reason} is no reason, or is listed twice"));
        } else if row.len() != 4 || row[1] != kind || row.iter().any(String::is_empty) {
            faults.push(format!("{reason} needs {kind}, a meaning and a remedy"));
        }
    }
    faults.extend(unlisted.iter().map(|it| format!("{it} is not listed")));
    assert_none(faults);
}

#[test]
fn every_reason_is_in_use() {
    let mut code = product();
    code.retain(|(path, _)| !path.ends_with(DECLARATION));
    let is_used = |reason: &String| code.iter().any(|(_, text)| text.contains(reason.as_str()));
    let unused = reasons().into_iter().filter(|reason| !is_used(reason));
    assert_none(unused.map(|reason| format!("nothing records {reason}")));
}
