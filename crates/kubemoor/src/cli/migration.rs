//! Leader migration: which controllers wait for a Lease that kube-controller-manager may hold.

use kubemoor_input::{file, yaml};
use kubemoor_model::{ConfigError, decode_text};
use serde::Deserialize;

use super::{selection::Controller, values};

const GROUP: &str = "controllermanager.config.k8s.io";
const KIND: &str = "LeaderMigrationConfiguration";
const DEFAULT_LEASE: &str = "cloud-provider-extraction-migration";

/// What `--enable-leader-migration` asks for.
pub(crate) struct Migration {
    pub(crate) lease: String,
    /// The file's entries, if there is a file.
    leaders: Option<Vec<ControllerLeader>>,
}

/// What a controller needs in order to run here.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Gate {
    MainLease,
    BothLeases,
    /// It is another component's.
    Never,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Configuration {
    api_version: String,
    kind: String,
    leader_name: String,
    resource_lock: Option<String>,
    controller_leaders: Option<Vec<ControllerLeader>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ControllerLeader {
    name: String,
    component: String,
}

impl Migration {
    /// Reads `--leader-migration-config`. An empty `path` gives the default.
    pub(super) fn read(path: &str) -> Result<Self, ConfigError> {
        if path.is_empty() {
            return Ok(Self {
                lease: DEFAULT_LEASE.into(),
                leaders: None,
            });
        }
        let place = format!("--leader-migration-config={path}");
        let wrong = |cause: String| ConfigError::new(&place, cause);
        let bytes = file::read(path, file::SMALL).map_err(|error| wrong(error.to_string()))?;
        let text = decode_text(&bytes).map_err(|error| wrong(error.to_string()))?;
        let migration = Self::parse(&text).map_err(wrong)?;
        values::object_name(&format!("{place}: leaderName"), &migration.lease)?;
        Ok(migration)
    }

    fn parse(text: &str) -> Result<Self, String> {
        let config: Configuration = yaml::document(text).map_err(|error| {
            yaml::excess(&error).unwrap_or_else(|| format!("{error}{}", yaml::hint(text)))
        })?;
        if config.kind != KIND {
            return Err(format!("kind must be {KIND}"));
        }
        match (
            config.api_version.strip_prefix(GROUP),
            config.resource_lock.as_deref(),
        ) {
            (Some("/v1"), None) | (Some("/v1alpha1" | "/v1beta1"), Some("leases")) => {}
            (Some("/v1"), Some(_)) => return Err("v1 has no resourceLock; remove it".into()),
            (Some("/v1alpha1" | "/v1beta1"), _) => return Err("resourceLock must be leases".into()),
            _ => {
                return Err(format!(
                    "apiVersion must be {GROUP}/v1, v1beta1 or v1alpha1"
                ));
            }
        }
        if config.leader_name.is_empty() {
            return Err("leaderName must be set".into());
        }
        let leaders = config.controller_leaders.unwrap_or_default();
        let is_partial = |it: &ControllerLeader| it.name.is_empty() || it.component.is_empty();
        if let Some(index) = leaders.iter().position(is_partial) {
            return Err(format!(
                "controllerLeaders[{index}] needs a name and a component"
            ));
        }
        Ok(Self {
            lease: config.leader_name,
            leaders: Some(leaders),
        })
    }

    /// The last entry that names `controller` decides.
    pub(crate) fn gate(&self, controller: Controller) -> Gate {
        let Some(leaders) = &self.leaders else {
            return match controller.needs_migration_lease() {
                true => Gate::BothLeases,
                false => Gate::MainLease,
            };
        };
        let names_it = |leader: &&ControllerLeader| {
            // Upstream's own default spells two of the names with this suffix.
            let spellings = [&leader.name, leader.name.trim_end_matches("-controller")];
            spellings
                .iter()
                .any(|name| controller.names().contains(name))
        };
        match leaders.iter().rfind(names_it).map(|it| &*it.component) {
            None => Gate::MainLease,
            Some("*" | "cloud-controller-manager") => Gate::BothLeases,
            Some(_) => Gate::Never,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = "
kind: LeaderMigrationConfiguration
apiVersion: controllermanager.config.k8s.io/v1
leaderName: ours
controllerLeaders:
  - {name: route, component: kube-controller-manager}
  - {name: route-controller, component: '*'}
  - {name: service-lb-controller, component: kube-controller-manager}
  - {name: cloud-node, component: cloud-controller-manager}
  - {name: persistentvolume-binder, component: '*'}
";

    #[test]
    fn every_version_gates_the_controllers_that_it_names() {
        for version in [
            "/v1",
            "/v1beta1\nresourceLock: leases",
            "/v1alpha1\nresourceLock: leases",
        ] {
            let migration = Migration::parse(&FILE.replace("/v1", version)).unwrap();
            assert_eq!(migration.lease, "ours");
            assert_eq!(migration.gate(Controller::Routes), Gate::BothLeases);
            assert_eq!(migration.gate(Controller::Nodes), Gate::BothLeases);
            assert_eq!(migration.gate(Controller::Services), Gate::Never);
            assert_eq!(migration.gate(Controller::Lifecycle), Gate::MainLease);
        }
    }

    #[test]
    fn what_upstream_refuses_is_refused_by_its_key() {
        for (old, new, said) in [
            ("/v1", "/v2", "apiVersion"),
            ("/v1", "/v1\nresourceLock: leases", "resourceLock"),
            ("/v1", "/v1beta1", "resourceLock"),
            ("/v1", "/v1beta1\nresourceLock: endpoints", "resourceLock"),
            ("kind: Leader", "kind: ", "kind"),
            ("leaderName: ours", "", "leaderName"),
            ("leaderName:", "leader:", "leader"),
            ("kind: ", "kind:\u{a0}", "no-break space"),
            ("name: route, ", "", "controllerLeaders[0]"),
        ] {
            let error = Migration::parse(&FILE.replace(old, new)).err().unwrap();
            assert!(error.contains(said), "{error}");
        }
    }
}
