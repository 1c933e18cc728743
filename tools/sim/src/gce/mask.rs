//! Partial responses: the `fields` parameter.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
};

use serde_json::Value;

use super::errors::{Answer, error};

/// The chosen fields. An empty mask chooses everything.
#[derive(Default, Hash)]
pub(super) struct Mask(BTreeMap<String, Mask>);

static EVERYTHING: Mask = Mask(BTreeMap::new());

impl Mask {
    /// Reads a selection such as `a,b/c,d(e,f)`, which `schema`, spelled alike, must cover.
    pub(super) fn parse(fields: Option<&str>, schema: &str) -> Answer<Self> {
        let Some(fields) = fields else {
            return Ok(Self::default());
        };
        let whole = |text| {
            let mut mask = Self::default();
            mask.read_list(text)?.is_empty().then_some(mask)
        };
        match whole(fields).zip(whole(schema)) {
            Some((mask, schema)) if mask.fits(&schema) => Ok(mask),
            _ => {
                let message = format!("Invalid field selection {fields}");
                Err(error(400, "invalidParameter", &message))
            }
        }
    }

    /// The mask for the inside of `field`, if that is chosen.
    pub(super) fn within(&self, field: &str) -> Option<&Self> {
        match self.0.is_empty() {
            true => Some(&EVERYTHING),
            false => self.0.get(field),
        }
    }

    /// A number that is equal for equal masks.
    pub(super) fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        hasher.finish()
    }

    pub(super) fn apply(&self, value: &mut Value) {
        match value {
            _ if self.0.is_empty() => {}
            Value::Array(items) => items.iter_mut().for_each(|item| self.apply(item)),
            Value::Object(fields) => fields.retain(|name, inner| {
                let chosen = self.0.get(name);
                chosen.map(|mask| mask.apply(inner)).is_some()
            }),
            _ => {}
        }
    }

    fn fits(&self, schema: &Self) -> bool {
        (self.0.iter()).all(|(name, inner)| schema.0.get(name).is_some_and(|s| inner.fits(s)))
    }

    /// Both readers return the text that is left.
    fn read_list<'a>(&mut self, text: &'a str) -> Option<&'a str> {
        let mut rest = self.read_field(text)?;
        while let Some(next) = rest.strip_prefix(',') {
            rest = self.read_field(next)?;
        }
        Some(rest)
    }

    fn read_field<'a>(&mut self, text: &'a str) -> Option<&'a str> {
        let end = text.find([',', '/', '(', ')']).unwrap_or(text.len());
        let (name, rest) = text.split_at(end);
        let inner = self.0.entry(name.to_owned()).or_default();
        if let Some(path) = rest.strip_prefix('/') {
            inner.read_field(path)
        } else if let Some(list) = rest.strip_prefix('(') {
            inner.read_list(list)?.strip_prefix(')')
        } else {
            Some(rest)
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn keeps_what_is_chosen_and_refuses_what_is_unknown() {
        let parse = |fields| Mask::parse(Some(fields), "a,b(c,d),e");
        let mut value = json!({"a": 1, "b": [{"c": 2, "d": 3}], "e": 4});
        parse("a,b/c").unwrap().apply(&mut value);
        assert_eq!(value, json!({"a": 1, "b": [{"c": 2}]}));
        for wrong in ["x", "b(x)", "a(c)", "b(c", "a,", ""] {
            assert!(parse(wrong).is_err(), "{wrong}");
        }
    }
}
