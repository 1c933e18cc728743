//! Provider IDs: the one place where they are spelled and parsed.
//!
//! The boot step, the agent and the controller all come here, so they can't disagree.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::Cloud;

/// No cloud takes a longer name. One in a filter could fail the call for other Nodes' machines too.
const LONGEST_PART: usize = 255;

/// A Node's `spec.providerID`, verbatim. It may be any text.
///
/// `==` compares bytes. To ask whether two name one machine, use [`key`](Self::key).
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ProviderId(Arc<str>);

/// The parts of an AWS provider ID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ec2Instance<'a> {
    /// The zone, which old IDs leave out.
    pub zone: Option<&'a str>,
    /// `i-…`, or `fargate-…`.
    pub id: &'a str,
}

/// The parts of an Azure provider ID, in the ID's own letter case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AzureMachine<'a> {
    /// The subscription.
    pub subscription: &'a str,
    /// The resource group.
    pub group: &'a str,
    /// The VM within the group.
    pub vm: AzureVm<'a>,
}

/// The two ways in which Azure names a VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AzureVm<'a> {
    /// A VM that is a resource of its own: standalone, or in an availability or flexible set.
    Named(&'a str),
    /// An instance of a uniform scale set.
    Uniform {
        /// The scale set.
        set: &'a str,
        /// The decimal instance ID.
        instance: &'a str,
    },
}

/// The parts of a GCE provider ID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GceInstance<'a> {
    /// The project, perhaps with a domain and a colon before it.
    pub project: &'a str,
    /// The zone.
    pub zone: &'a str,
    /// The instance's name, without any domain.
    pub name: &'a str,
}

impl ProviderId {
    /// Takes `text` as it is.
    pub fn new(text: impl Into<Arc<str>>) -> Self {
        Self(text.into())
    }

    /// The ID of an EC2 instance.
    pub fn aws(zone: &str, instance_id: &str) -> Self {
        Self::new(format!("aws:///{zone}/{instance_id}"))
    }

    /// The ID of a GCE instance.
    pub fn gce(project: &str, zone: &str, name: &str) -> Self {
        Self::new(format!("gce://{project}/{zone}/{name}"))
    }

    /// The ID of an OpenStack server. The region is empty unless its controller is regional.
    pub fn openstack(region: &str, uuid: &str) -> Self {
        Self::new(format!("openstack://{region}/{uuid}"))
    }

    /// The ID of the Azure VM with this ARM resource ID, if it is a VM's.
    ///
    /// Only the subscription and the group are lower-cased. Upstream's node manager replaces their
    /// text wherever it occurs, which disagrees with its own controller and can break the ID.
    pub fn azure(resource_id: &str) -> Option<Self> {
        let AzureMachine {
            subscription,
            group,
            vm,
        } = parse_arm_id(resource_id)?;
        let (subscription, group) = (subscription.to_lowercase(), group.to_lowercase());
        let vm = match vm {
            AzureVm::Named(name) => format!("virtualMachines/{name}"),
            AzureVm::Uniform { set, instance } => {
                format!("virtualMachineScaleSets/{set}/virtualMachines/{instance}")
            }
        };
        Some(Self::new(format!(
            "azure:///subscriptions/{subscription}/resourceGroups/{group}/providers/Microsoft.Compute/{vm}"
        )))
    }

    /// The text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Its parts, if it is an AWS ID. Old ones may lack the scheme or the zone.
    pub fn as_aws(&self) -> Option<Ec2Instance<'_>> {
        let path = match self.path_under(Cloud::Aws) {
            Some(path) => path,
            None if self.0.contains(':') => return None,
            None => &self.0,
        };
        let mut segments = path.rsplit('/').filter(|segment| !segment.is_empty());
        let id = segments.next()?;
        let zone = segments.next_back();
        let named = id
            .strip_prefix("i-")
            .or_else(|| id.strip_prefix("fargate-"))?;
        let plain = named
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
        (plain && !named.is_empty() && id.len() <= LONGEST_PART).then_some(Ec2Instance { zone, id })
    }

    /// Its parts, if it is an Azure ID in any letter case.
    pub fn as_azure(&self) -> Option<AzureMachine<'_>> {
        parse_arm_id(self.path_under(Cloud::Azure)?)
    }

    /// Its parts, if it is a GCE ID.
    pub fn as_gce(&self) -> Option<GceInstance<'_>> {
        let [project, zone, host] = segments(self.path_under(Cloud::Gce)?)?[..] else {
            return None;
        };
        let name = host.split('.').next().filter(|name| !name.is_empty())?;
        Some(GceInstance {
            project,
            zone,
            name,
        })
    }

    /// A text that is equal for all spellings of one machine's ID.
    pub fn key(&self) -> String {
        if let Some(instance) = self.as_aws() {
            format!("aws:///{}", instance.id)
        } else if let Some(GceInstance {
            project,
            zone,
            name,
        }) = self.as_gce()
        {
            format!("gce://{project}/{zone}/{name}")
        } else if let Some(id) = self.path_under(Cloud::Azure).and_then(Self::azure) {
            id.0.to_lowercase()
        } else {
            self.0.to_string()
        }
    }

    /// Whether both name one machine.
    pub fn names_same_machine(&self, other: &Self) -> bool {
        self == other || self.key() == other.key()
    }

    fn path_under(&self, cloud: Cloud) -> Option<&str> {
        let (scheme, path) = self.0.split_once("://")?;
        scheme.eq_ignore_ascii_case(cloud.name()).then_some(path)
    }
}

impl fmt::Display for ProviderId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Splits a path, refusing what could steer a URL that is built from the parts.
fn segments(path: &str) -> Option<Vec<&str>> {
    let fits = |c: char| c.is_alphanumeric() || "-_.():".contains(c);
    let sound = |segment: &&str| {
        !matches!(*segment, "" | "." | "..")
            && segment.chars().count() <= LONGEST_PART
            && segment.chars().all(fits)
    };
    let segments: Vec<_> = path.split('/').collect();
    segments.iter().all(sound).then_some(segments)
}

fn parse_arm_id(id: &str) -> Option<AzureMachine<'_>> {
    let segments = segments(id.strip_prefix('/')?)?;
    let [
        subscriptions,
        subscription,
        groups,
        group,
        providers,
        provider,
        ref rest @ ..,
    ] = segments[..]
    else {
        return None;
    };
    let is = |found: &str, wanted: &str| found.eq_ignore_ascii_case(wanted);
    if !(is(subscriptions, "subscriptions")
        && is(groups, "resourceGroups")
        && is(providers, "providers")
        && is(provider, "Microsoft.Compute"))
    {
        return None;
    }
    // The Kelvin sign's lower case is `k`, so such an ID would share another machine's key, and its
    // "not found" would be taken for that machine's.
    if rest.iter().any(|segment| segment.contains('\u{212A}')) {
        return None;
    }
    let vm = match *rest {
        [vms, name] if is(vms, "virtualMachines") => AzureVm::Named(name),
        [sets, set, vms, instance]
            if is(sets, "virtualMachineScaleSets") && is(vms, "virtualMachines") =>
        {
            // Some provisioners write the instance's name, SET_ID, in place of its ID.
            let instance = instance.rsplit('_').next().filter(|id| !id.is_empty())?;
            AzureVm::Uniform { set, instance }
        }
        _ => return None,
    };
    Some(AzureMachine {
        subscription,
        group,
        vm,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn id(text: &str) -> ProviderId {
        ProviderId::new(text)
    }

    #[test]
    fn every_old_aws_spelling_names_the_same_instance() {
        let written = ProviderId::aws("eu-west-1a", "i-0abc");
        assert_eq!(written.as_str(), "aws:///eu-west-1a/i-0abc");
        for old in [
            "aws:////i-0abc",
            "aws:///i-0abc",
            "aws://eu-west-1a/i-0abc",
            "/z/i-0abc/",
            "i-0abc",
        ] {
            assert!(written.names_same_machine(&id(old)), "{old}");
        }
    }

    #[test]
    fn another_scheme_or_a_wildcard_is_no_ec2_instance() {
        for text in [
            "metal://rack/i-7",
            "eks-hybrid:///eu-west-1/c/i-1",
            "aws:///z/i-*",
            "aws:///z/i-",
        ] {
            assert_eq!(id(text).as_aws(), None, "{text}");
        }
    }

    #[test]
    fn only_subscription_and_group_are_lower_cased() {
        let arm = "/subscriptions/AB/resourceGroups/Compute/providers/Microsoft.Compute/virtualMachines/Compute-1";
        let written = ProviderId::azure(arm).unwrap();
        assert_eq!(
            written.as_str(),
            "azure:///subscriptions/ab/resourceGroups/compute/providers/Microsoft.Compute/virtualMachines/Compute-1"
        );
        assert!(written.names_same_machine(&id(&format!("azure://{arm}").to_lowercase())));
    }

    #[test]
    fn a_uniform_instance_may_go_by_its_name() {
        let set = "azure:///subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/virtualMachineScaleSets/a_b/virtualMachines";
        assert!(id(&format!("{set}/a_b_12")).names_same_machine(&id(&format!("{set}/12"))));
        assert!(!id(&format!("{set}/1")).names_same_machine(&id(&format!("{set}/12"))));
    }

    #[test]
    fn gce_ids_keep_the_projects_domain_and_drop_the_hosts() {
        assert_eq!(
            id("gce://example.com:p/us-central1-a/vm.c.p.internal").as_gce(),
            Some(GceInstance {
                project: "example.com:p",
                zone: "us-central1-a",
                name: "vm"
            })
        );
    }

    #[test]
    fn parts_that_could_steer_a_url_are_refused() {
        for text in [
            "gce://p/../vm",
            "gce://p/z/vm?x=1",
            "gce://p/z/vm%2f",
            "gce://p//vm",
        ] {
            assert_eq!(id(text).as_gce(), None, "{text}");
        }
    }

    proptest! {
        #[test]
        fn a_key_is_its_own_key(text in "(aws|gce|azure)://[a-zA-Z0-9/_.:é-]{0,40}|\\PC{0,40}") {
            let key = id(&text).key();
            prop_assert_eq!(id(&key).key(), key);
        }
    }

    #[test]
    fn an_id_that_would_spoil_the_reads_of_others_names_no_machine() {
        let long = "a".repeat(300);
        assert_eq!(ProviderId::aws("z", &format!("i-{long}")).as_aws(), None);
        assert_eq!(ProviderId::gce("p", &long, "vm").as_gce(), None);
        let vm = |name: &str| {
            ProviderId::new(format!(
                "azure:///subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/virtualMachines/{name}"
            ))
        };
        assert!(vm("K8s").names_same_machine(&vm("k8s")));
        assert!(!vm("\u{212A}8s").names_same_machine(&vm("k8s")));
    }
}
