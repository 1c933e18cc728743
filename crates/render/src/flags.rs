//! A component's flags, and changes to them that are reported.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value;

use crate::report::{NoteKind, Report};

/// For one component. Each pool gets a copy of the kubelet's.
const FLAG_LIMIT: usize = 500;
const SIZE_LIMIT: usize = 64 << 10;

/// Values by flag, the flags with their two dashes.
pub type Flags = BTreeMap<String, String>;

/// A program that takes flags.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Component {
    /// `kubelet`
    Kubelet,
    /// `kube-apiserver`
    ApiServer,
    /// `kube-controller-manager`
    ControllerManager,
    /// `cloud-controller-manager`
    CloudControllerManager,
}

impl Component {
    /// The program's name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Kubelet => "kubelet",
            Self::ApiServer => "kube-apiserver",
            Self::ControllerManager => "kube-controller-manager",
            Self::CloudControllerManager => "cloud-controller-manager",
        }
    }
}

impl Serialize for Component {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

/// The flags that one field of the input gives a component.
#[derive(Clone)]
pub(crate) struct FlagSet {
    pub(crate) component: Component,
    pub(crate) field: String,
    pub(crate) flags: Flags,
}

impl FlagSet {
    pub(crate) fn new(component: Component, field: impl Into<String>) -> Self {
        Self {
            component,
            field: field.into(),
            flags: Flags::new(),
        }
    }

    pub(crate) fn get(&self, flag: &str) -> Option<&str> {
        self.flags.get(flag).map(String::as_str)
    }

    /// The flag as a Go boolean.
    pub(crate) fn boolean(&self, flag: &str) -> Option<bool> {
        kubemoor_model::go_bool(self.get(flag)?)
    }

    /// Sets a flag unless the user has.
    pub(crate) fn default_to(&mut self, flag: &str, value: &str) {
        let entry = self.flags.entry(flag.into());
        entry.or_insert_with(|| value.into());
    }

    /// Sets a flag whatever the user has said.
    pub(crate) fn fix(&mut self, flag: &str, value: &str, why: &str, report: &mut Report) {
        let theirs = self.flags.insert(flag.into(), value.into());
        if let Some(theirs) = theirs.filter(|theirs| theirs != value) {
            let message = format!("{}: {flag}={theirs} becomes {value}: {why}", self.field);
            report.add(NoteKind::Overridden, message);
        }
    }

    /// Drops each flag that `objection` has a reason against.
    pub(crate) fn drop_where(
        &mut self,
        report: &mut Report,
        objection: impl Fn(&str, &str) -> Option<String>,
    ) {
        self.flags.retain(|flag, value| {
            let Some(why) = objection(flag, value) else {
                return true;
            };
            report.add(NoteKind::Dropped, format!("{}: {flag}: {why}", self.field));
            false
        });
    }

    /// Takes `NAME` or `NAME=VALUE` out of a flag that holds a comma list.
    pub(crate) fn drop_item(&mut self, flag: &str, name: &str, why: &str, report: &mut Report) {
        let (named, others) = self.items_apart(flag, name);
        if named.is_empty() {
            return;
        }
        let message = format!("{}: {name} in {flag}: {why}", self.field);
        report.add(NoteKind::Dropped, message);
        match others.is_empty() {
            true => self.flags.remove(flag),
            false => self.flags.insert(flag.into(), others.join(",")),
        };
    }

    /// Puts `NAME=VALUE` into a flag that holds a comma list.
    pub(crate) fn fix_item(&mut self, flag: &str, item: &str, why: &str, report: &mut Report) {
        let (named, mut others) = self.items_apart(flag, item_name(item));
        if let Some(theirs) = named.iter().find(|theirs| *theirs != item) {
            let message = format!("{}: {theirs} in {flag} becomes {item}: {why}", self.field);
            report.add(NoteKind::Overridden, message);
        }
        others.push(item.into());
        self.flags.insert(flag.into(), others.join(","));
    }

    fn items_apart(&self, flag: &str, name: &str) -> (Vec<String>, Vec<String>) {
        let items = self.get(flag).unwrap_or_default().split(',').map(str::trim);
        items
            .filter(|item| !item.is_empty())
            .map(String::from)
            .partition(|item| item_name(item) == name)
    }
}

/// Refuses more flags, given as names and values, than any component has a use for.
pub(crate) fn check_amount<'a>(
    flags: impl ExactSizeIterator<Item = (&'a str, &'a Value)>,
) -> Result<(), String> {
    let count = flags.len();
    let size = |(name, value): (&str, &Value)| name.len() + value.as_str().map_or(0, str::len);
    if count <= FLAG_LIMIT && flags.map(size).sum::<usize>() <= SIZE_LIMIT {
        return Ok(());
    }
    Err(format!(
        "is over the limit of {FLAG_LIMIT} flags or {} KiB",
        SIZE_LIMIT >> 10
    ))
}

fn item_name(item: &str) -> &str {
    item.split('=').next().unwrap_or_default().trim()
}

/// The flag that `name`, with no dashes, stands for. Kubernetes reads `_` as `-`.
pub(crate) fn spelled(name: &str) -> Option<String> {
    let in_name = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
    let is_name = name.starts_with(|c: char| c.is_ascii_alphabetic()) && name.chars().all(in_name);
    is_name.then(|| format!("--{}", name.replace('_', "-")))
}
