//! A write for a load balancer as data, so that a plan can hold it.

use std::collections::BTreeMap;

/// Which of three APIs takes a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Api {
    Ec2,
    Classic,
    Network,
}

/// An action and its parameters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Request {
    pub(super) api: Api,
    pub(crate) action: &'static str,
    pub(super) parameters: Vec<(String, String)>,
}

impl Api {
    pub(crate) fn write(self, action: &'static str) -> Request {
        Request {
            api: self,
            action,
            parameters: Vec::new(),
        }
    }
}

impl Request {
    /// The value of a parameter, which is empty if it is absent.
    pub(crate) fn value(&self, name: &str) -> &str {
        let found = self.parameters.iter().find(|(key, _)| key == name);
        found.map_or("", |(_, value)| value)
    }

    /// The values of `field` in the members of a list, in order.
    pub(crate) fn members(&self, field: &str) -> impl Iterator<Item = &str> {
        let found = (self.parameters.iter()).filter(move |(key, _)| key.ends_with(field));
        found.map(|(_, value)| value.as_str())
    }

    pub(crate) fn with(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        self.parameters.push((name.into(), value.to_string()));
        self
    }

    /// Adds each field that has a value, with `prefix` before its name.
    pub(crate) fn with_fields<'a>(
        self,
        prefix: &str,
        fields: impl IntoIterator<Item = (&'a str, String)>,
    ) -> Self {
        let given = fields.into_iter().filter(|(_, value)| !value.is_empty());
        given.fold(self, |write, (name, value)| {
            write.with(format!("{prefix}{name}"), value)
        })
    }

    /// Adds a list of values, each followed by `field` in its name.
    pub(crate) fn with_members(
        self,
        name: &str,
        field: &str,
        values: impl IntoIterator<Item = impl ToString>,
    ) -> Self {
        (1..).zip(values).fold(self, |write, (n, value)| {
            write.with(format!("{name}.member.{n}{field}"), value)
        })
    }

    /// Adds `list.1.Key`, `list.1.Value` and so on.
    pub(crate) fn with_pairs(self, list: &str, pairs: &BTreeMap<String, String>) -> Self {
        (1..).zip(pairs).fold(self, |write, (n, (key, value))| {
            write
                .with(format!("{list}.{n}.Key"), key)
                .with(format!("{list}.{n}.Value"), value)
        })
    }
}
