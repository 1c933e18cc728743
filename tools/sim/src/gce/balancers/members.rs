//! Which instances a target pool or an instance group takes.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{Edit, admit::without_empty_fields, items, path_of, store::MEMBERS, text};
use crate::gce::{REGION, operations::Failure, world::World};

const MEMBERS_IN_A_CALL: usize = 1000;
const MEMBERS_IN_A_GROUP: usize = 1000;

impl Edit {
    pub(super) fn change_members(
        &self,
        world: &World,
        mut holder: Value,
    ) -> Result<Value, Failure> {
        let named = items(&self.body, "instances").map(|it| self.expand(text(it, "instance")));
        let named = Vec::from_iter(named);
        if named.is_empty() || named.len() > MEMBERS_IN_A_CALL {
            return Err(Failure::invalid("instances"));
        }
        let mut members = BTreeSet::from_iter(world.balancers.members(&self.path));
        let (zone, adds) = (zone_of(&self.path), self.verb.starts_with("add"));
        for link in &named {
            let path = path_of(link);
            // Only a pool names instances that are gone, and lets them be removed.
            if (adds || zone.is_some()) && !world.has_instance(link) {
                return Err(Failure::missing(path));
            }
            if adds {
                world.temper.require_use(path)?;
            }
            let is_news = match adds {
                true => members.insert(link),
                false => members.remove(link.as_str()),
            };
            match zone {
                Some(zone) if !path.starts_with(zone) => return Err(Failure::invalid("instances")),
                Some(_) if !is_news => {
                    let (code, how) = match adds {
                        true => ("MEMBER_ALREADY_EXISTS", "already"),
                        false => ("MEMBER_NOT_FOUND", "not"),
                    };
                    let message = format!("'{path}' is {how} a member of '{}'.", self.path);
                    return Err(Failure::new(400, code, message));
                }
                _ => {}
            }
        }
        if adds && zone.is_some() {
            self.admit_to_group(world, &named, members.len())?;
        }
        holder[MEMBERS] = json!(members);
        Ok(without_empty_fields(holder))
    }

    fn admit_to_group(&self, world: &World, new: &[String], size: usize) -> Result<(), Failure> {
        if size > MEMBERS_IN_A_GROUP {
            return Err(Failure::invalid("instances"));
        }
        let mut expected = world.subnet_of_group(&self.path);
        for instance in new.iter().filter_map(|link| world.instance_at(link)) {
            let subnet = instance.subnet_link();
            let expected = expected.get_or_insert_with(|| subnet.clone());
            if subnet != *expected {
                let message = format!(
                    "Resource '{}' is expected to be in the subnetwork '{}' but is in the \
                     subnetwork '{}'.",
                    path_of(&instance.link()),
                    path_of(expected),
                    path_of(&subnet)
                );
                return Err(Failure::new(400, "WRONG_SUBNETWORK", message));
            }
        }
        let balanced = world.balanced_groups("");
        match balanced.contains(self.path.as_str()) {
            true => world.require_one_group(&self.path, new.iter().map(String::as_str), &balanced),
            false => Ok(()),
        }
    }

    /// A group becomes a load-balanced one when a backend service names it.
    pub(super) fn admit_groups(&self, world: &World, service: &Value) -> Result<(), Failure> {
        let mut balanced = world.balanced_groups(&self.path);
        balanced.extend(groups_of(service));
        groups_of(service).try_for_each(|group| {
            world.require_one_group(group, world.balancers.members(group), &balanced)
        })
    }
}

impl World {
    /// The link to the subnet that a group's members are in.
    pub(super) fn subnet_of_group(&self, path: &str) -> Option<String> {
        let mut members = self.balancers.members(path);
        Some(
            members
                .find_map(|link| self.instance_at(link))?
                .subnet_link(),
        )
    }

    /// The groups that any backend service but the one at `except` leads to.
    fn balanced_groups(&self, except: &str) -> BTreeSet<&str> {
        let project = self.layout.project;
        let collection = format!("projects/{project}/regions/{REGION}/backendServices");
        let services = self.balancers.inside(&collection);
        let others = services.filter(|(path, _)| *path != except);
        others.flat_map(|(_, service)| groups_of(service)).collect()
    }

    fn require_one_group<'a>(
        &self,
        group: &str,
        mut members: impl Iterator<Item = &'a str>,
        balanced: &BTreeSet<&str>,
    ) -> Result<(), Failure> {
        let rivals = (balanced.iter()).filter(|it| **it != group && zone_of(it) == zone_of(group));
        let taken = BTreeSet::from_iter(rivals.flat_map(|it| self.balancers.members(it)));
        members
            .find(|it| taken.contains(it))
            .map_or(Ok(()), |link| {
                let message = format!(
                    "Validation failed for instance '{}': instance may belong to at most one \
                 load-balanced instance group.",
                    path_of(link)
                );
                Err(Failure::new(
                    400,
                    "INSTANCE_IN_MULTIPLE_LOAD_BALANCED_IGS",
                    message,
                ))
            })
    }
}

fn groups_of(service: &Value) -> impl Iterator<Item = &str> {
    items(service, "backends").map(|backend| path_of(text(backend, "group")))
}

/// The path of a group's zone. A pool has none.
fn zone_of(path: &str) -> Option<&str> {
    Some(path.split_once("/instanceGroups/")?.0)
}
