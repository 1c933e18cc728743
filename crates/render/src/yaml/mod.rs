//! Reading a stream of YAML documents, and changing it in place.

mod edit;
#[cfg(test)]
mod tests;
mod tree;
mod write;

use kubemoor_input::yaml;
use kubemoor_model::ConfigError;
use serde_json::Value;

use self::{
    edit::Editor,
    tree::{Node, Shape},
};

/// A change under an anchor shows through its aliases, which a later pass spells out.
const PASSES: usize = 8;

pub(crate) struct Stream {
    /// With LF line ends, and one at its end.
    text: String,
    crlf: bool,
    roots: Vec<Node>,
    /// The values of the documents that are mappings.
    pub(crate) documents: Vec<Value>,
}

impl Stream {
    pub(crate) fn parse(original: &str) -> Result<Self, ConfigError> {
        let mut text = original.replace("\r\n", "\n").replace('\r', "\n");
        if !text.ends_with('\n') {
            text.push('\n');
        }
        let mut roots = tree::documents(&text)
            .map_err(|error| ConfigError::new(error.place, error.cause + &yaml::hint(&text)))?;
        roots.retain(|root| matches!(root.shape, Shape::Mapping(_)));
        let documents = serde_saphyr::from_multiple_with_options(&text, yaml::options());
        let mut documents: Vec<Value> = documents.map_err(|error| {
            // The parser's own message quotes the file, which may hold secrets.
            let line = error.location().map_or(1, |place| place.line());
            let other = || "has a repeated key, or something that JSON cannot say".into();
            ConfigError::new(
                format!("line {line}"),
                yaml::excess(&error).unwrap_or_else(other),
            )
        })?;
        documents.retain(Value::is_object);
        Ok(Self {
            text,
            crlf: original.contains("\r\n"),
            roots,
            documents,
        })
    }

    /// The text with `wanted` as its documents. Those beyond its own are added at the end.
    ///
    /// A text is returned only once it has been read back and found to say just that.
    pub(crate) fn rewritten(mut self, wanted: &[Value]) -> Result<String, ConfigError> {
        let crlf = self.crlf;
        for _ in 0..PASSES {
            if self.documents == wanted {
                return Ok(if crlf {
                    self.text.replace('\n', "\r\n")
                } else {
                    self.text
                });
            }
            let mut editor = Editor::new(&self.text);
            for ((root, old), new) in self.roots.iter().zip(&self.documents).zip(wanted) {
                editor.change(root, old, new);
            }
            let mut text = editor.finish();
            for added in wanted.iter().skip(self.documents.len()) {
                // A separator that is already there would leave an empty document.
                if !text.trim_end().ends_with("\n---") {
                    text.push_str("---\n");
                }
                text.push_str(&document(added));
            }
            match Self::parse(&text) {
                Ok(next) => self = next,
                Err(_) => break,
            }
        }
        let cause = "cannot be changed in place: write out the aliases of what has to change";
        Err(ConfigError::new("YAML", cause))
    }
}

/// New documents, one after the other.
pub fn stream(documents: &[Value]) -> String {
    let documents: Vec<_> = documents.iter().map(document).collect();
    documents.join("---\n")
}

fn document(value: &Value) -> String {
    write::block(value).join("\n") + "\n"
}
