//! The INI dialect of AWS's and GCE's cloud configs, as Go's gcfg reads it.
//!
//! Names of sections and keys ignore case; those of subsections don't. A repeated section goes on
//! where it left off. Errors and warnings give the file and line, and never quote a value.

mod syntax;
#[cfg(test)]
mod tests;

use std::{borrow::Cow, collections::BTreeMap, str::FromStr};

use syntax::{Block, Entry};

use crate::{ConfigError, decode_text, nearest};

/// The largest file, in bytes.
pub const SIZE_LIMIT: usize = 1 << 20;

/// Another kind of file would otherwise fill the log.
const WARNING_LIMIT: usize = 50;

/// A parsed file. It has no `Debug`, as values may be secrets.
pub struct File {
    path: String,
    blocks: Vec<Block>,
}

/// A section that a program reads, for [`File::warnings`].
#[derive(Clone, Copy)]
pub struct Known<'a> {
    /// Its name.
    pub section: &'a str,
    /// Whether it is written with a subsection, as in `[ServiceOverride "1"]`.
    pub has_subsections: bool,
    /// Its keys.
    pub keys: &'a [&'a str],
}

impl File {
    /// Parses `bytes`. `path` is only for messages.
    pub fn parse(path: &str, bytes: &[u8]) -> Result<Self, ConfigError> {
        let text = decode(path, bytes)?;
        let blocks = syntax::parse(&text)
            .map_err(|(line, cause)| ConfigError::new(place(path, line), cause))?;
        Ok(Self {
            path: path.to_owned(),
            blocks,
        })
    }

    /// Whether the file has no key at all.
    pub fn is_empty(&self) -> bool {
        self.blocks.iter().all(|block| block.entries.is_empty())
    }

    /// The section `[name]`, which is empty if the file lacks it.
    pub fn section(&self, name: &str) -> Section<'_> {
        let blocks = self.named(name).filter(|block| block.subsection.is_none());
        Section {
            path: &self.path,
            blocks: blocks.collect(),
        }
    }

    /// Each `[name "subsection"]`, sorted by the subsection's name.
    ///
    /// As in gcfg, a plain `[name]` is the subsection whose name is empty.
    pub fn subsections(&self, name: &str) -> Vec<(&str, Section<'_>)> {
        let mut found = BTreeMap::<_, Vec<_>>::new();
        for block in self.named(name) {
            let subsection = block.subsection.as_deref().unwrap_or_default();
            found.entry(subsection).or_default().push(block);
        }
        let path = &self.path;
        found
            .into_iter()
            .map(|(subsection, blocks)| (subsection, Section { path, blocks }))
            .collect()
    }

    /// A line for each section and key that `known` leaves out, with the nearest known name.
    /// Only the first 50 are given.
    pub fn warnings(&self, known: &[Known<'_>]) -> Vec<String> {
        let mut warnings = Vec::new();
        let warning = |line, what: String, suggestion: Option<&str>| {
            let hint = suggestion.map(|name| format!("; did you mean {name}?"));
            let (place, hint) = (place(&self.path, line), hint.unwrap_or_default());
            format!("{place}: {what:.100} is ignored{hint}")
        };
        for block in &self.blocks {
            if warnings.len() >= WARNING_LIMIT {
                break;
            }
            let name = &block.name;
            let Some(spec) = known.iter().find(|k| k.section.eq_ignore_ascii_case(name)) else {
                let suggestion = nearest(name, known.iter().map(|k| k.section));
                warnings.push(warning(
                    block.line,
                    format!("unknown section [{name}]"),
                    suggestion,
                ));
                continue;
            };
            if block.subsection.is_some() && !spec.has_subsections {
                warnings.push(warning(
                    block.line,
                    format!("a subsection of [{name}]"),
                    None,
                ));
                continue;
            }
            for Entry { key, value, line } in &block.entries {
                let is_known = spec.keys.iter().any(|k| k.eq_ignore_ascii_case(key));
                if is_known || warnings.len() >= WARNING_LIMIT {
                    continue;
                }
                let suggestion = nearest(key, spec.keys.iter().copied());
                // A secret that wrapped onto a line of its own reads as a key with no real value.
                let assigned = value.iter().any(|v| v.contains(char::is_alphanumeric));
                warnings.push(match assigned || suggestion.is_some() {
                    true => warning(*line, format!("unknown key {key}"), suggestion),
                    false => warning(*line, "an unknown key with no value".to_owned(), None),
                });
            }
        }
        warnings
    }

    fn named(&self, name: &str) -> impl Iterator<Item = &Block> {
        let named = move |block: &&Block| block.name.eq_ignore_ascii_case(name);
        self.blocks.iter().filter(named)
    }
}

/// The entries of one section. Where a key that is no list repeats, the last one counts.
pub struct Section<'a> {
    path: &'a str,
    blocks: Vec<&'a Block>,
}

impl<'a> Section<'a> {
    /// A text. An empty one counts as absent, as it does in Go.
    pub fn text(&self, key: &str) -> Result<Option<&'a str>, ConfigError> {
        match self.entries(key).last().map(|entry| entry.value.as_deref()) {
            Some(None) => Err(self.error(key, "needs = and a value")),
            value => Ok(value.flatten().filter(|text| !text.is_empty())),
        }
    }

    /// The values of a repeated key. Commas don't split them, and a bare key starts afresh.
    pub fn list(&self, key: &str) -> Vec<&'a str> {
        let mut values = Vec::new();
        for entry in self.entries(key) {
            match &entry.value {
                Some(value) => values.push(value.as_str()),
                None => values.clear(),
            }
        }
        values
    }

    /// A switch: off if absent, on if bare.
    pub fn boolean(&self, key: &str) -> Result<bool, ConfigError> {
        let Some(entry) = self.entries(key).last() else {
            return Ok(false);
        };
        match entry.value.as_deref().map(str::to_lowercase).as_deref() {
            None | Some("true" | "yes" | "on" | "1") => Ok(true),
            Some("false" | "no" | "off" | "0") => Ok(false),
            Some(_) => Err(self.error(key, "must be true or false")),
        }
    }

    /// A number, or anything else that parses. `expected` ends the sentence "must be …".
    pub fn parsed<T: FromStr>(&self, key: &str, expected: &str) -> Result<Option<T>, ConfigError> {
        let parsed = self.text(key)?.map(|text| text.trim().parse()).transpose();
        parsed.map_err(|_| self.error(key, format!("must be {expected}")))
    }

    /// An error about `key`, placed at its line, or at the section's if the key is absent.
    pub fn error(&self, key: &str, cause: impl Into<String>) -> ConfigError {
        let line = self.entries(key).last().map(|entry| entry.line);
        let place = match line.or(self.blocks.first().map(|block| block.line)) {
            Some(line) => place(self.path, line),
            None => self.path.to_owned(),
        };
        ConfigError::new(format!("{place}: {key}"), cause)
    }

    fn entries(&self, key: &str) -> impl Iterator<Item = &'a Entry> {
        let all = self.blocks.iter().flat_map(|block| &block.entries);
        all.filter(move |entry| entry.key.eq_ignore_ascii_case(key))
    }
}

fn place(path: &str, line: usize) -> String {
    format!("{path}, line {line}")
}

fn decode<'a>(path: &str, bytes: &'a [u8]) -> Result<Cow<'a, str>, ConfigError> {
    if bytes.len() > SIZE_LIMIT {
        let cause = format!("is over the limit of {SIZE_LIMIT} bytes");
        return Err(ConfigError::new(path, cause));
    }
    let text = decode_text(bytes).map_err(|error| ConfigError::new(path, error.to_string()))?;
    // The first line, perhaps a comment, would swallow the whole file.
    if !text.contains('\n') && text.trim_end().contains('\r') {
        return Err(ConfigError::new(
            path,
            "its lines end in CR; save it with LF or CRLF",
        ));
    }
    match text.split_once('\0') {
        Some((before, _)) => Err(ConfigError::new(
            place(path, before.matches('\n').count() + 1),
            "holds a NUL byte; save the file as UTF-8",
        )),
        None => Ok(text),
    }
}
