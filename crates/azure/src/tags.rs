//! The tags that the config asks for on the resources that we write.

use std::collections::BTreeMap;

use kubemoor_model::ConfigError;
use serde_json::{Map, Value};

use crate::config::Settings;

/// `tags`, `tagsMap` and `systemTags`. Azure compares tag names without case.
#[derive(Clone, Debug, Default)]
pub(crate) struct Tags {
    wanted: BTreeMap<String, String>,
    /// If there are any, a tag that is not wanted stays only if it begins with one of these.
    kept_prefixes: Vec<String>,
}

impl Tags {
    pub(crate) fn read(settings: &Settings) -> Result<Self, ConfigError> {
        let mut pairs = Vec::new();
        let list = settings.verbatim("tags")?.unwrap_or_default();
        for item in list.split(',').filter(|item| !item.trim().is_empty()) {
            match item.split('=').collect::<Vec<_>>()[..] {
                [name, value] => pairs.push((name.to_owned(), value.to_owned())),
                _ => settings.warn(
                    "tags",
                    "an item that is not NAME=VALUE is ignored; tagsMap takes any value",
                ),
            }
        }
        pairs.extend(settings.text_map("tagsMap")?);
        let mut wanted = BTreeMap::<String, String>::new();
        for (name, value) in pairs.iter().filter(|(name, _)| !name.trim().is_empty()) {
            wanted.retain(|earlier, _| !earlier.eq_ignore_ascii_case(name.trim()));
            wanted.insert(name.trim().to_owned(), tag_value(value).to_owned());
        }
        let prefixes = settings
            .text("systemTags")?
            .into_iter()
            .flat_map(|list| list.split(','));
        Ok(Self {
            wanted,
            kept_prefixes: prefixes
                .map(|prefix| prefix.trim().to_lowercase())
                .collect(),
        })
    }

    /// These tags and `more`, which win.
    pub(crate) fn with<'a>(&self, more: impl Iterator<Item = (&'a str, &'a str)>) -> Self {
        let mut tags = self.clone();
        for (name, value) in more {
            let earlier = tags
                .wanted
                .keys()
                .find(|earlier| earlier.eq_ignore_ascii_case(name));
            let spelled = earlier.map_or(name, String::as_str).to_owned();
            tags.wanted.insert(spelled, value.to_owned());
        }
        tags
    }

    /// Edits a resource's `tags`. With none wanted, it is left alone.
    pub(crate) fn apply(&self, resource: &mut Map<String, Value>) {
        if self.wanted.is_empty() {
            return;
        }
        let mut tags = resource
            .get("tags")
            .and_then(Value::as_object)
            .cloned()
            .unwrap_or_default();
        tags.retain(|name, _| self.keeps(name));
        for (name, value) in &self.wanted {
            let spelled = tags
                .keys()
                .find(|present| present.eq_ignore_ascii_case(name))
                .unwrap_or(name)
                .clone();
            let present = tags.get(&spelled).and_then(Value::as_str);
            if !present.is_some_and(|present| present.eq_ignore_ascii_case(value)) {
                tags.insert(spelled, value.as_str().into());
            }
        }
        resource.insert("tags".to_owned(), tags.into());
    }

    fn keeps(&self, name: &str) -> bool {
        self.kept_prefixes.is_empty()
            || self
                .wanted
                .keys()
                .any(|wanted| wanted.eq_ignore_ascii_case(name))
            || self
                .kept_prefixes
                .iter()
                .any(|prefix| name.to_lowercase().starts_with(prefix))
    }
}

/// A tag's value without the spaces around it. ARM reserves `Null`, so that word keeps them.
pub(crate) fn tag_value(written: &str) -> &str {
    match written.trim() {
        word if word.eq_ignore_ascii_case("null") => written,
        trimmed => trimmed,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn applied(config: Value, tags: Value) -> Value {
        let settings = Settings::parse("azure.json", config.to_string().as_bytes()).unwrap();
        let mut resource = Map::from_iter([("tags".to_owned(), tags)]);
        Tags::read(&settings).unwrap().apply(&mut resource);
        resource["tags"].take()
    }

    #[test]
    fn only_the_reserved_word_keeps_its_spaces() {
        let config =
            json!({"tags": "a= b ,y= null,z=Null ", "tagsMap": {"m": " NULL ", "n": " o "}});
        assert_eq!(
            applied(config, json!({})),
            json!({"a": "b", "y": " null", "z": "Null ", "m": " NULL ", "n": "o"})
        );
    }

    #[test]
    fn the_map_wins_and_other_tags_stay_unless_system_tags_are_set() {
        let present = json!({"TEAM": "Docks", "aks-pool": "a", "cost": "7"});
        let mut config = json!({"tags": "team=docks, env=dev", "tagsMap": {"Env": "a=b"}});
        assert_eq!(
            applied(config.clone(), present.clone()),
            json!({"TEAM": "Docks", "Env": "a=b", "aks-pool": "a", "cost": "7"})
        );
        config["systemTags"] = "AKS-".into();
        assert_eq!(
            applied(config, present.clone()),
            json!({"TEAM": "Docks", "Env": "a=b", "aks-pool": "a"})
        );
        assert_eq!(
            applied(json!({"systemTags": "aks-"}), present.clone()),
            present
        );
    }
}
