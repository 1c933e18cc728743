//! YAML, whose aliases let a few lines stand for gigabytes.

use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_saphyr::{Error, Options};

/// The deepest nesting.
pub const DEPTH_LIMIT: usize = 32;
/// Both count what aliases expand to.
const NODE_LIMIT: usize = 100_000;
const TEXT_LIMIT: usize = 4 << 20;

/// The parser's options, with our limits.
pub fn options() -> Options {
    serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_depth: DEPTH_LIMIT,
            max_nodes: NODE_LIMIT,
            max_total_scalar_bytes: TEXT_LIMIT,
            enforce_alias_anchor_ratio: false,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: NODE_LIMIT },
        // Or it would refuse more than 32 lines of comments below a key.
        emit_comments: false,
        // A snippet would copy the text, and any secret in it, into the log.
        with_snippet: false,
    }
}

/// Reads one document.
pub fn document<T: DeserializeOwned>(text: &str) -> Result<T, Box<Error>> {
    serde_saphyr::from_str_with_options(text, options()).map_err(Box::new)
}

/// Words for `error` that quote nothing, if a limit is its cause.
pub fn excess(error: &Error) -> Option<String> {
    // An error within an alias is wrapped, so its kind shows only in its text.
    let said = error.to_string();
    let marks = ["budget", "limit", "too many"];
    marks.iter().any(|mark| said.contains(mark)).then(limits)
}

/// The likely cause of a syntax error in text that was copied from a web page, or else nothing.
pub fn hint(text: &str) -> String {
    let line = text.lines().position(|line| line.contains('\u{a0}'));
    let words = |index| {
        format!(
            "; line {} has a no-break space, which is no space in YAML",
            index + 1
        )
    };
    line.map(words).unwrap_or_default()
}

fn limits() -> String {
    format!(
        "it is over a limit: {DEPTH_LIMIT} levels, 1024 documents, and with aliases expanded \
         {NODE_LIMIT} nodes and {} MiB of text",
        TEXT_LIMIT >> 20
    )
}

/// Holds several texts that make up one input to the limits of one.
#[derive(Default)]
pub struct Tally {
    nodes: usize,
    bytes: usize,
}

impl Tally {
    /// Counts `value` in, and fails if that is too much.
    pub fn add(&mut self, value: &Value) -> Result<(), String> {
        self.nodes += 1;
        match value {
            Value::String(text) => self.bytes += text.len(),
            Value::Array(items) => items.iter().try_for_each(|item| self.add(item))?,
            Value::Object(fields) => {
                for (key, field) in fields {
                    (self.nodes, self.bytes) = (self.nodes + 1, self.bytes + key.len());
                    self.add(field)?;
                }
            }
            _ => {}
        }
        match self.nodes <= NODE_LIMIT && self.bytes <= TEXT_LIMIT {
            true => Ok(()),
            false => Err(limits()),
        }
    }
}
