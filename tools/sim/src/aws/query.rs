//! The Query protocol: parameters in, XML out.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt::Display;
use std::ops::RangeInclusive;

use regex::Regex;

const MOST_FILTER_VALUES: usize = 200;

/// The content of a reply's root element, or an error.
pub(super) type Outcome<T = String> = Result<T, Refusal>;

/// One of AWS's errors.
pub(super) struct Refusal {
    pub(super) status: u16,
    pub(super) code: &'static str,
    pub(super) message: String,
}

impl Refusal {
    pub(super) fn new(status: u16, code: &'static str, message: impl Into<String>) -> Self {
        Self {
            status,
            code,
            message: message.into(),
        }
    }

    pub(super) fn bad(code: &'static str, message: impl Into<String>) -> Self {
        Self::new(400, code, message)
    }
}

/// A request's parameters. An action takes those it knows, and then must [`finish`](Self::finish).
pub(super) struct Params(HashMap<String, String>);

impl Params {
    pub(super) fn parse(body: &[u8]) -> Self {
        Self(form_urlencoded::parse(body).into_owned().collect())
    }

    pub(super) fn optional(&mut self, name: &str) -> Option<String> {
        self.0.remove(name)
    }

    pub(super) fn required(&mut self, name: &str) -> Outcome {
        let missing = || {
            Refusal::bad(
                "MissingParameter",
                format!("The request must contain the parameter {name}"),
            )
        };
        self.optional(name).ok_or_else(missing)
    }

    /// `name.1`, `name.2` and so on. After a gap the rest count as unknown.
    pub(super) fn list(&mut self, name: &str) -> Vec<String> {
        (1..)
            .map_while(|n| self.optional(&format!("{name}.{n}")))
            .collect()
    }

    /// The filters, each of which must have one of the `known` names.
    pub(super) fn filters(&mut self, known: &[&str]) -> Outcome<Vec<Filter>> {
        let (mut filters, mut total) = (Vec::new(), 0);
        while let Some(name) = self.optional(&format!("Filter.{}.Name", filters.len() + 1)) {
            let values = self.list(&format!("Filter.{}.Value", filters.len() + 1));
            if !known.contains(&name.as_str()) || values.is_empty() {
                return Err(Refusal::bad(
                    "InvalidParameterValue",
                    format!("The filter '{name}' is invalid"),
                ));
            }
            total += values.len();
            filters.push(Filter::new(name, values));
        }
        if total > MOST_FILTER_VALUES {
            let message = format!(
                "The maximum number of filter values specified on a single call is {MOST_FILTER_VALUES}"
            );
            return Err(Refusal::bad("FilterLimitExceeded", message));
        }
        Ok(filters)
    }

    /// `MaxResults`, which must be in `allowed` and can't go with IDs.
    pub(super) fn page_size(
        &mut self,
        allowed: RangeInclusive<usize>,
        ids: &[String],
    ) -> Outcome<Option<usize>> {
        let Some(text) = self.optional("MaxResults") else {
            return Ok(None);
        };
        if !ids.is_empty() {
            return Err(Refusal::bad(
                "InvalidParameterCombination",
                "IDs cannot be used with the parameter maxResults",
            ));
        }
        let size = text.parse().ok().filter(|size| allowed.contains(size));
        let invalid = || {
            Refusal::bad(
                "InvalidParameterValue",
                format!("Value ({text}) for parameter maxResults is invalid"),
            )
        };
        size.map(Some).ok_or_else(invalid)
    }

    /// The key after which this page begins, or nothing.
    pub(super) fn page_start(&mut self) -> Outcome {
        let Some(token) = self.optional("NextToken") else {
            return Ok(String::new());
        };
        // The `+/=` shows whether a client encodes the token.
        let key = token.strip_prefix("after+/=").map(str::to_owned);
        key.ok_or_else(|| Refusal::bad("InvalidPaginationToken", "The token is not valid"))
    }

    pub(super) fn into_pairs(self) -> HashMap<String, String> {
        self.0
    }

    pub(super) fn finish(self) -> Outcome<()> {
        match self.0.into_keys().min() {
            Some(name) => Err(Refusal::bad(
                "UnknownParameter",
                format!("The parameter {name} is not recognized"),
            )),
            None => Ok(()),
        }
    }
}

pub(super) struct Filter {
    pub(super) name: String,
    pub(super) literals: HashSet<String>,
    pub(super) patterns: Vec<Regex>,
}

impl Filter {
    fn new(name: String, values: Vec<String>) -> Self {
        let (wild, literals): (Vec<_>, Vec<_>) = values
            .into_iter()
            .partition(|value| value.contains(['*', '?', '\\']));
        let patterns = wild
            .iter()
            .filter_map(|value| wildcard_pattern(value))
            .collect();
        Self {
            name,
            literals: literals.into_iter().collect(),
            patterns,
        }
    }

    pub(super) fn passes(&self, value: &str) -> bool {
        self.literals.contains(value) || self.patterns.iter().any(|pattern| pattern.is_match(value))
    }
}

fn wildcard_pattern(value: &str) -> Option<Regex> {
    let (mut pattern, mut chars) = (String::new(), value.chars());
    while let Some(next) = chars.next() {
        pattern += &match next {
            '*' => ".*".to_owned(),
            '?' => ".?".to_owned(),
            '\\' => regex::escape(&chars.next()?.to_string()),
            other => regex::escape(&other.to_string()),
        };
    }
    Regex::new(&format!("^{pattern}$")).ok()
}

/// One page of `items`, which are in the order of their keys, and a token if more follow.
pub(super) fn page<'a, T>(
    name: &str,
    mut items: impl Iterator<Item = (&'a String, T)>,
    size: Option<usize>,
    render: impl Fn(T) -> String,
) -> String {
    let mut last = "";
    let shown = items
        .by_ref()
        .take(size.unwrap_or(usize::MAX))
        .map(|(key, item)| {
            last = key;
            render(item)
        });
    let mut xml = set(name, shown);
    if items.next().is_some() {
        xml += &element("nextToken", next_token(last));
    }
    xml
}

pub(super) fn next_token(last: &str) -> String {
    format!("after+/={last}")
}

pub(super) fn element(name: &str, text: impl Display) -> String {
    let mut text = text.to_string();
    if text.bytes().any(|byte| matches!(byte, b'&' | b'<')) {
        text = text.replace('&', "&amp;").replace('<', "&lt;");
    }
    format!("<{name}>{text}</{name}>")
}

/// A list whose items are XML already.
pub(super) fn set(name: &str, items: impl IntoIterator<Item = String>) -> String {
    let mut xml = format!("<{name}>");
    for item in items {
        xml.extend(["<item>", &item, "</item>"]);
    }
    xml.extend(["</", name, ">"]);
    xml
}

pub(super) fn tag_set(tags: &BTreeMap<String, String>) -> String {
    set(
        "tagSet",
        tags.iter()
            .map(|(key, value)| element("key", key) + &element("value", value)),
    )
}
