//! The reference of flags is what `--help` says, and the manual's commands use flags that exist.
//!
//! `KUBEMOOR_RECORD=1` rewrites the reference below its introduction.

use std::fs;

use anyhow::Result;
use regex::Regex;
use serde_json::Value;

use super::{
    assert_none, captured,
    help::{Entry, Group, Help},
    page::Page,
    read, root,
};

const PAGE: &str = "docs/reference/flags.md";
const MARK: &str = "<!-- A test writes the rest of this page from the binary's help. -->\n";

fn row(entry: &Entry) -> String {
    let default = Regex::new(r" ?\[default: ([^\]]*)\]").unwrap();
    let value = default.captures(&entry.text).map(|it| it[1].to_owned());
    let meaning = default.replace(&entry.text, "");
    let escaped = |text: &str| {
        let special = Regex::new(r"[*<|]").unwrap();
        special.replace_all(text, r"\$0").into_owned()
    };
    let form = entry.form.replace('|', r"\|");
    let value = escaped(&value.unwrap_or_default());
    format!("| `{form}` | {value} | {} |\n", escaped(&meaning))
}

fn table(group: &Group) -> String {
    let rows = String::from_iter(group.entries.iter().map(row));
    let heading = &group.heading;
    let kind = match heading == "Arguments" {
        true => "Argument",
        false => "Flag",
    };
    format!("### {heading}\n\n| {kind} | Default | Meaning |\n|---|---|---|\n{rows}")
}

fn link(help: &Help) -> String {
    format!("[`{}`](#{})", help.command, help.command.replace(' ', "-"))
}

/// One command's part of the page. A group that one of `earlier` has too is only referred to.
fn section(help: &Help, earlier: &[Help]) -> String {
    let mut parts = vec![
        format!("## {}\n", help.command),
        format!("{}.\n", help.summary.trim_end_matches('.')),
    ];
    let example = format!("Usage: {}\n\n{}", help.usage, help.epilogue);
    parts.push(format!("```text\n{}\n```\n", example.trim_end()));
    let first_with = |group: &Group| earlier.iter().position(|it| it.groups.contains(group));
    for group in help.groups.iter().filter(|it| first_with(it).is_none()) {
        parts.push(match group.heading.as_str() {
            "Commands" => String::from_iter(group.entries.iter().map(|it| {
                let anchor = format!("{} {}", help.command, it.form).replace(' ', "-");
                format!("- [`{}`](#{anchor}): {}.\n", it.form, it.text)
            })),
            _ => table(group),
        });
    }
    // The first is `kubemoor` itself, whose flags every command takes.
    for (place, other) in earlier.iter().enumerate().skip(1) {
        let shared = (help.groups.iter()).filter(|it| first_with(it) == Some(place));
        let headings = Vec::from_iter(shared.map(|it| it.heading.as_str())).join("; ");
        if !headings.is_empty() {
            let other = link(other);
            parts.push(format!(
                "This command also takes these groups of flags of {other}: {headings}.\n"
            ));
        }
    }
    parts.join("\n")
}

#[tokio::test]
async fn the_reference_is_what_the_help_says() -> Result<()> {
    let all = Help::all().await?;
    assert!(all.iter().any(|help| help.has("--cluster-cidr")));
    let page = read(PAGE);
    let (introduction, _) = page.split_once(MARK).unwrap();
    let sections = (all.iter().enumerate()).map(|(place, help)| section(help, &all[..place]));
    let sections = Vec::from_iter(sections).join("\n");
    let expected = format!("{introduction}{MARK}\n{sections}");
    if std::env::var_os("KUBEMOOR_RECORD").is_some() {
        fs::write(root().join(PAGE), &expected)?;
    }
    let page = read(PAGE);
    let first = page.lines().zip(expected.lines()).find(|(a, b)| a != b);
    assert!(
        page == expected,
        "{PAGE} differs from the help, and KUBEMOOR_RECORD=1 rewrites it: {first:#?}"
    );
    Ok(())
}

#[test]
fn the_ignored_and_refused_flags_are_those_of_the_code() {
    let source = read("crates/kubemoor/src/cli/unsupported_flags.rs");
    let declaration = Regex::new(r#"\("([a-z0-9-]+)", Kind::"#).unwrap();
    let mention = Regex::new(r"`--([a-z0-9*-]+)`").unwrap();
    let page = Page::read("docs/reference/controller.md");
    let mut faults = Vec::new();
    for (heading, treatment) in [("### Ignored", "Ignore"), ("### Refused", "Refuse")] {
        let groups = source.split("Group(").map(str::trim_start);
        let groups = String::from_iter(groups.filter(|it| it.starts_with(treatment)));
        let declared = captured(&declaration, &groups);
        let mut listed = captured(&mention, &page.under(heading).text);
        // Only some of its values are refused.
        listed.remove("controllers");
        let covers = |pattern: &str, flag: &str| match pattern.strip_suffix('*') {
            Some(start) => flag.starts_with(start),
            None => pattern == flag,
        };
        assert!(!declared.is_empty());
        let unlisted = (declared.iter()).filter(|flag| !listed.iter().any(|it| covers(it, flag)));
        faults.extend(unlisted.map(|flag| format!("{heading} lacks --{flag}")));
        let unknown = (listed.iter()).filter(|it| !declared.iter().any(|flag| covers(it, flag)));
        faults.extend(unknown.map(|flag| format!("--{flag} is wrongly under {heading}")));
    }
    assert_none(faults);
}

#[tokio::test]
async fn the_manuals_commands_and_flags_exist() -> Result<()> {
    let all = Help::all().await?;
    let call = Regex::new(r"^(?:\$ |sudo )*(kubemoor(?: [a-z][a-z-]*)*)([^#|;&]*)").unwrap();
    let flag = Regex::new(r" (--?[a-z][a-z0-9-]*)").unwrap();
    let mut faults = Vec::new();
    let mut calls = 0;
    for page in Page::all() {
        let lines = page.code_lines.iter();
        for found in lines.filter_map(|line| call.captures(line)) {
            // Output can begin with the program's name too, as in `kubemoor: cannot ...`.
            if !found[2].is_empty() && !found[2].starts_with([' ', '/']) {
                continue;
            }
            calls += 1;
            let words = format!("{} ", &found[1]);
            let is_called = |help: &&Help| words.starts_with(&format!("{} ", help.command));
            let help = all.iter().rfind(is_called).unwrap();
            let mut wrong = captured(&flag, &found[2]);
            wrong.retain(|flag| !help.has(flag));
            if !wrong.is_empty() || (help.command == "kubemoor" && &found[1] != "kubemoor") {
                faults.push(format!(
                    "{}: {wrong:?} in {}",
                    page.path.display(),
                    &found[0]
                ));
            }
        }
    }
    assert!(calls > 0);
    assert_none(faults);
    Ok(())
}

#[test]
fn the_manuals_chart_values_exist() -> Result<()> {
    let values: Value = serde_saphyr::from_str(&read("deploy/chart/values.yaml"))?;
    let setting = Regex::new(r#"--set(?:-file|-string)?[ =]['"]?([a-z][\w.]*)"#).unwrap();
    // A map that is empty by default takes any key.
    let exists = |key: &String| {
        let found = key.split('.').try_fold(&values, |value, part| {
            let is_open = value.as_object().is_some_and(|map| map.is_empty());
            value.get(part).or(is_open.then_some(value))
        });
        found.is_some()
    };
    let mut faults = Vec::new();
    for page in Page::all() {
        let keys = captured(&setting, &page.text).into_iter();
        let unknown = keys.filter(|key| !exists(key));
        faults.extend(unknown.map(|key| format!("{}: {key}", page.path.display())));
    }
    let table = Page::read("docs/reference/chart.md").under("## Values");
    assert!(!table.rows.is_empty());
    let listed = table.entries().map(|(key, _)| key.to_owned());
    let unknown = listed.filter(|key| !exists(key));
    faults.extend(unknown.map(|key| format!("the chart has no value {key}")));
    assert_none(faults);
    Ok(())
}
