//! From the bytes of a hand-written file to its top-level keys and values.
//!
//! No error here quotes the file, which holds secrets.

use std::fmt;

use kubemoor_input::yaml;
use kubemoor_model::{ConfigError, decode_text};
use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

const SIZE_LIMIT: usize = 1 << 20;
const NOT_AN_OBJECT: &str = "expected one JSON or YAML object of keys and values";

/// The entries of a JSON or YAML object in the order written, repeated keys included.
pub(super) fn parse(path: &str, bytes: &[u8]) -> Result<Vec<(String, Value)>, ConfigError> {
    if bytes.len() > SIZE_LIMIT {
        return Err(ConfigError::new(path, "the file is over 1 MiB"));
    }
    let text =
        decode_text(bytes).map_err(|error| ConfigError::new(path, format!("the file {error}")))?;
    let json = blank_out_extras(&text);
    if json.trim_ascii().is_empty() {
        return Err(ConfigError::new(path, "the file is empty"));
    }
    let at_line = |line: u64| format!("{path}, line {line}");
    if !json.trim_ascii().starts_with(b"{") {
        return match from_yaml(&text) {
            Ok(Entries(entries)) => Ok(entries),
            Err(error) => Err(match (error.location(), yaml::excess(&error)) {
                (_, Some(excess)) => ConfigError::new(path, excess),
                (Some(at), _) => ConfigError::new(
                    at_line(at.line()),
                    format!("bad syntax: {NOT_AN_OBJECT}{}", yaml::hint(&text)),
                ),
                (None, _) => ConfigError::new(path, NOT_AN_OBJECT),
            }),
        };
    }
    let error = match serde_json::from_slice(&json) {
        Ok(Entries(entries)) => return Ok(entries),
        Err(error) => error,
    };
    // Upstream reads every file as YAML, so single quotes and bare words work between braces.
    // But YAML also takes the debris of broken JSON for keys.
    let is_word = |key: &str| key.chars().all(|c| c.is_alphanumeric() || "_-".contains(c));
    from_yaml(&text)
        .ok()
        .map(|Entries(entries)| entries)
        .filter(|entries| entries.iter().all(|(key, _)| is_word(key)))
        .ok_or_else(|| {
            let said = error.to_string();
            let cause = said.split(" at line ").next().unwrap_or_default();
            ConfigError::new(at_line(error.line() as u64), format!("bad JSON: {cause}"))
        })
}

/// Whether the file, comments aside, begins with a brace, which then has to be closed.
pub(super) fn is_braced(bytes: &[u8]) -> bool {
    decode_text(bytes).is_ok_and(|text| blank_out_extras(&text).trim_ascii().starts_with(b"{"))
}

/// A repeated key is no error, as upstream lets the last one count.
fn from_yaml(text: &str) -> Result<Entries, Box<serde_saphyr::Error>> {
    let mut options = yaml::options();
    options.duplicate_keys = DuplicateKeyPolicy::LastWins;
    serde_saphyr::from_str_with_options(text, options).map_err(Box::new)
}

/// Replaces comments and trailing commas with spaces, so that lines keep their numbers.
fn blank_out_extras(text: &str) -> Vec<u8> {
    let mut json = Vec::with_capacity(text.len());
    let mut open_comma = None;
    let mut rest = text.as_bytes();
    while let Some(&first) = rest.first() {
        let (length, is_comment) = next_token(rest);
        let (token, after) = rest.split_at(length.min(rest.len()));
        rest = after;
        if is_comment {
            json.extend(token.iter().map(|&b| if b == b'\n' { b } else { b' ' }));
            continue;
        }
        if matches!(first, b'}' | b']')
            && let Some(comma) = open_comma.and_then(|at| json.get_mut(at))
        {
            *comma = b' ';
        }
        if !first.is_ascii_whitespace() {
            open_comma = (first == b',').then_some(json.len());
        }
        json.extend_from_slice(token);
    }
    json
}

/// The length of the string, comment or single byte that `text` begins with, and whether it is a
/// comment.
fn next_token(text: &[u8]) -> (usize, bool) {
    match text {
        [b'#', ..] | [b'/', b'/', ..] => {
            let end = text.iter().position(|&b| b == b'\n');
            (end.unwrap_or(text.len()), true)
        }
        [b'/', b'*', body @ ..] => match body.windows(2).position(|pair| pair == b"*/") {
            Some(end) => (end + 4, true),
            None => (text.len(), false),
        },
        [b'"', body @ ..] => {
            let mut escaped = false;
            let end = body.iter().position(|&b| {
                let closes = b == b'"' && !escaped;
                escaped = b == b'\\' && !escaped;
                closes
            });
            (end.map_or(text.len(), |end| end + 2), false)
        }
        _ => (1, false),
    }
}

struct Entries(Vec<(String, Value)>);

impl<'de> Deserialize<'de> for Entries {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Entries(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Entries {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(entry) = map.next_entry()? {
            self.0.push(entry);
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pasted_no_break_space_is_named() {
        let error = parse("f", "cloud:\u{a0}a\nlocation: b\n".as_bytes()).unwrap_err();
        assert!(
            error.cause.contains("line 1 has a no-break space"),
            "{error}"
        );
    }
}
