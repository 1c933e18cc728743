//! The command line, as the binary's `--help` shows it.

use anyhow::{Result, ensure};
use regex::Regex;

use crate::kubemoor;

/// A flag, an argument or a subcommand.
#[derive(PartialEq)]
pub(super) struct Entry {
    /// Such as `-o, --output <FORMAT>`.
    pub(super) form: String,
    pub(super) text: String,
}

/// The entries under one heading.
#[derive(PartialEq)]
pub(super) struct Group {
    pub(super) heading: String,
    pub(super) entries: Vec<Entry>,
}

pub(super) struct Help {
    /// Such as `kubemoor plan`.
    pub(super) command: String,
    pub(super) summary: String,
    pub(super) usage: String,
    pub(super) groups: Vec<Group>,
    /// What follows the flags: notes and examples.
    pub(super) epilogue: String,
}

impl Help {
    /// The help of `kubemoor` and of every command below it, each command before its own.
    pub(super) async fn all() -> Result<Vec<Self>> {
        let mut all = Vec::new();
        let mut waiting = vec!["kubemoor".to_owned()];
        while let Some(command) = waiting.pop() {
            let program = kubemoor().args(command.split(' ').skip(1)).arg("--help");
            let output = program.output().await?;
            ensure!(output.code == Some(0), "{command}: {}", output.stderr);
            let help = Self::parse(command, &output.stdout);
            let groups = help.groups.iter().filter(|it| it.heading == "Commands");
            let names = groups.flat_map(|it| &it.entries).map(|it| &it.form);
            waiting.extend(names.rev().map(|name| format!("{} {name}", help.command)));
            all.push(help);
        }
        Ok(all)
    }

    fn parse(command: String, text: &str) -> Self {
        let heading = Regex::new(r"^([A-Z].*):$").unwrap();
        let entry = Regex::new(r"^(?: {2}| {6})(\S.*?)(?: {2,}(.*))?$").unwrap();
        let (summary, rest) = text.split_once("\n\nUsage: ").unwrap();
        let (usage, rest) = rest.split_once("\n\n").unwrap();
        let mut groups = Vec::<Group>::new();
        let mut lines = rest.lines().peekable();
        let is_about_entries = |line: &&str| {
            let starts_group = heading.is_match(line) && !line.starts_with("Example");
            starts_group || line.is_empty() || line.starts_with(' ')
        };
        while let Some(line) = lines.next_if(is_about_entries) {
            if let Some(found) = heading.captures(line) {
                groups.push(Group {
                    heading: found[1].into(),
                    entries: Vec::new(),
                });
                continue;
            }
            let entries = &mut groups.last_mut().unwrap().entries;
            if let Some(found) = entry.captures(line) {
                entries.push(Entry {
                    form: found[1].into(),
                    text: found.get(2).map_or("", |it| it.as_str()).into(),
                });
            } else if let Some(last) = entries.last_mut() {
                last.text = format!("{} {}", last.text, line.trim()).trim().into();
            }
        }
        let epilogue = Vec::from_iter(lines).join("\n");
        assert!(
            !epilogue.contains("Logging:"),
            "some flags of {command} were not read"
        );
        for group in &mut groups {
            let everywhere = ["help", "-h, --help", "-V, --version"];
            group.entries.retain(|it| !everywhere.contains(&&*it.form));
        }
        groups.retain(|group| !group.entries.is_empty());
        Self {
            command,
            summary: summary.into(),
            usage: usage.into(),
            groups,
            epilogue,
        }
    }

    /// Whether it shows `flag`, which is given with its dashes.
    pub(super) fn has(&self, flag: &str) -> bool {
        let mut entries = self.groups.iter().flat_map(|group| &group.entries);
        ["--help", "--version"].contains(&flag)
            || entries.any(|it| it.form.split([' ', ',', '[']).any(|word| word == flag))
    }
}
