//! Annotations' values, by upstream's grammar.

use std::collections::BTreeMap;

use kubemoor_model::{
    quoted,
    services::{BackendNode, Service},
};

pub(crate) const PREFIX: &str = "service.beta.kubernetes.io/aws-load-balancer-";

pub(in crate::balancer) type Pairs = BTreeMap<String, String>;

/// A Service's annotations, by what follows the prefix.
#[derive(Clone, Copy)]
pub(in crate::balancer) struct Annotations<'a>(pub(in crate::balancer) &'a Service);

impl<'a> Annotations<'a> {
    pub(in crate::balancer) fn get(self, name: &str) -> Option<&'a str> {
        self.0.annotation(&format!("{PREFIX}{name}"))
    }

    /// An empty value counts as none.
    pub(in crate::balancer) fn text(self, name: &str) -> Option<&'a str> {
        self.get(name).filter(|value| !value.is_empty())
    }

    pub(in crate::balancer) fn refusal(self, name: &str, cause: &str) -> String {
        format!(
            "{PREFIX}{name}: {} {cause}",
            quoted(self.get(name).unwrap_or_default())
        )
    }

    pub(in crate::balancer) fn flag(self, name: &str) -> Result<bool, String> {
        match self.text(name) {
            Some("1" | "t" | "T" | "true" | "True" | "TRUE") => Ok(true),
            None | Some("0" | "f" | "F" | "false" | "False" | "FALSE") => Ok(false),
            Some(_) => Err(self.refusal(name, "must be true or false")),
        }
    }

    pub(in crate::balancer) fn number(self, name: &str, least: u16) -> Result<Option<u16>, String> {
        let parse = |text: &str| {
            let number = text.parse().ok().filter(|number| *number >= least);
            number.ok_or_else(|| {
                self.refusal(name, &format!("must be a number from {least} to 65535"))
            })
        };
        self.text(name).map(parse).transpose()
    }

    pub(in crate::balancer) fn list(self, name: &str) -> Vec<String> {
        let items = self.get(name).unwrap_or_default().split(',').map(str::trim);
        items
            .filter(|item| !item.is_empty())
            .map(str::to_owned)
            .collect()
    }

    /// `a=1,b=,c`. What follows a second `=` is dropped, as it is in what upstream built.
    pub(in crate::balancer) fn pairs(self, name: &str) -> Pairs {
        let pair = |item: &String| {
            let mut parts = item.split('=');
            let key = parts.next().filter(|key| !key.is_empty())?;
            Some((key.to_owned(), parts.next().unwrap_or_default().to_owned()))
        };
        self.list(name).iter().filter_map(pair).collect()
    }

    pub(in crate::balancer) fn asks_for_network(self) -> bool {
        self.get("type") == Some("nlb")
    }

    /// The certificate for a port, whose name is compared as given.
    pub(in crate::balancer) fn certificate(self, port: u16, name: &str) -> Option<&'a str> {
        let chosen = |item: &str| {
            item.parse()
                .map_or(item == name, |n: i64| n == i64::from(port))
        };
        let covered = match self.text("ssl-ports") {
            None | Some("*") => true,
            Some(items) => items.split(',').any(chosen),
        };
        self.text("ssl-cert").filter(|_| covered)
    }
}

/// Whether `node` has all `labels`. An empty value asks only for the key.
pub(in crate::balancer) fn selects(labels: &Pairs, node: &BackendNode) -> bool {
    labels.iter().all(|(key, wanted)| {
        node.labels
            .get(key)
            .is_some_and(|value| wanted.is_empty() || value == wanted)
    })
}
