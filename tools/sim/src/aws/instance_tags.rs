//! `CreateTags` and `DeleteTags` on instances. A call changes all that it names, or none.

use std::collections::BTreeMap;

use super::instances::find;
use super::query::{Outcome, Params, Refusal, element};
use super::world::World;

const MOST_TAGS: usize = 50;

type Tags = BTreeMap<String, String>;

pub(super) fn create(world: &mut World, params: Params) -> Outcome {
    edit(world, params, |tags, key, value| {
        tags.insert(key.to_owned(), value.unwrap_or_default().to_owned());
    })
}

/// A tag that is named with a value goes only if it has that value.
pub(super) fn delete(world: &mut World, params: Params) -> Outcome {
    edit(world, params, |tags, key, value| {
        tags.retain(|k, v| k != key || value.is_some_and(|value| value != v));
    })
}

fn edit(
    world: &mut World,
    mut params: Params,
    change: impl Fn(&mut Tags, &str, Option<&str>),
) -> Outcome {
    let ids = params.list("ResourceId");
    let named: Vec<_> = (1..)
        .map_while(|n| {
            let key = params.optional(&format!("Tag.{n}.Key"))?;
            Some((key, params.optional(&format!("Tag.{n}.Value"))))
        })
        .collect();
    params.finish()?;
    if ids.is_empty() || named.is_empty() {
        let message = "The request must contain resources and tags";
        return Err(Refusal::bad("MissingParameter", message));
    }
    let mut edited = Vec::new();
    for id in ids {
        let mut tags = find(world, &id)?.tags.clone();
        for (key, value) in &named {
            change(&mut tags, key, value.as_deref());
        }
        if tags.keys().filter(|key| !key.starts_with("aws:")).count() > MOST_TAGS {
            let message = "The maximum number of Tags for a resource has been reached.";
            return Err(Refusal::bad("TagLimitExceeded", message));
        }
        edited.push((id, tags));
    }
    for (id, tags) in edited {
        world.instances.entry(id).and_modify(|it| it.tags = tags);
    }
    Ok(element("return", true))
}
