//! What a service answered, and the checks that it passes before we believe it.

use std::net::IpAddr;

use kubemoor_model::{IpFamily, NotText, decode_text, quoted};
use serde::de::DeserializeOwned;

use crate::{MetadataError, Result, error::Outlook};

const WORD_LIMIT: usize = 253;

/// A body, and the URL or file that it came from.
pub(crate) struct Value {
    pub(crate) place: String,
    pub(crate) etag: Option<String>,
    pub(crate) body: Vec<u8>,
    /// User data need not be text, so this fails only for those who ask for it.
    text: Result<String, NotText>,
    /// A service may fill in while a machine boots, but a config drive never changes.
    is_file: bool,
}

impl Value {
    pub(crate) fn reply(url: String, etag: Option<String>, body: Vec<u8>) -> Self {
        Self {
            place: url,
            etag,
            text: decode_text(&body).map(Into::into),
            body,
            is_file: false,
        }
    }

    pub(crate) fn file(path: String, body: Vec<u8>) -> Self {
        Self {
            is_file: true,
            ..Self::reply(path, None, body)
        }
    }

    pub(crate) fn error(&self, cause: impl Into<String>) -> MetadataError {
        let outlook = match self.is_file {
            true => Outlook::Lasting,
            false => Outlook::Passing,
        };
        MetadataError::new(&self.place, cause).with_outlook(outlook)
    }

    /// Says something of the body as a whole.
    fn fault(&self, predicate: impl std::fmt::Display) -> MetadataError {
        let subject = if self.is_file { "file" } else { "reply" };
        self.error(format!("the {subject} {predicate}"))
    }

    /// Says that `text`, the body or a part of it, is not `what`.
    pub(crate) fn is_not(&self, text: &str, what: &str) -> MetadataError {
        self.error(format!("{} is not {what}", quoted(text)))
    }

    pub(crate) fn text(&self) -> Result<&str> {
        let text = self.text.as_deref().map_err(|error| self.fault(error))?;
        Ok(text.trim())
    }

    pub(crate) fn filled_text(&self) -> Result<&str> {
        match self.text()? {
            "" => Err(self.fault("is empty")),
            text => Ok(text),
        }
    }

    /// The body, if it is one plain word.
    pub(crate) fn word(&self, what: &str) -> Result<&str> {
        self.word_in(self.filled_text()?, what)
    }

    /// `text`, if it is fit to be part of an ID, a label or a host name.
    pub(crate) fn word_in<'a>(&self, text: &'a str, what: &str) -> Result<&'a str> {
        let fits = |c: char| c.is_ascii_alphanumeric() || "-_.:".contains(c);
        let starts_well = text.starts_with(|c: char| c.is_ascii_alphanumeric());
        if starts_well && text.len() <= WORD_LIMIT && text.chars().all(fits) {
            Ok(text)
        } else {
            Err(self.is_not(text, what))
        }
    }

    pub(crate) fn ip_in(&self, text: &str, family: IpFamily) -> Result<IpAddr> {
        let parsed = text.parse().ok().filter(|ip| IpFamily::of(*ip) == family);
        parsed.ok_or_else(|| self.is_not(text, &format!("an {family} address")))
    }

    /// One address a line.
    pub(crate) fn ips(&self, family: IpFamily) -> Result<Vec<IpAddr>> {
        let words = self.text()?.split_whitespace();
        words.map(|word| self.ip_in(word, family)).collect()
    }

    pub(crate) fn raw_json(&self) -> Result<serde_json::Value> {
        serde_json::from_str(self.filled_text()?)
            .map_err(|error| self.fault(format!("is not valid JSON: {error}")))
    }

    /// The body as JSON. Keys match in any case, as in Go, so `T` names its fields in lower case.
    pub(crate) fn json<T: DeserializeOwned>(&self) -> Result<T> {
        serde_path_to_error::deserialize(fold_keys(self.raw_json()?)).map_err(|error| {
            let cause: String = error.to_string().chars().take(200).collect();
            self.fault(format!("is not the expected document: {cause}"))
        })
    }
}

/// Lower-cases keys, and drops those whose value is null.
fn fold_keys(value: serde_json::Value) -> serde_json::Value {
    match value {
        serde_json::Value::Object(fields) => fields
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| (key.to_ascii_lowercase(), fold_keys(value)))
            .collect(),
        serde_json::Value::Array(items) => items.into_iter().map(fold_keys).collect(),
        other => other,
    }
}
