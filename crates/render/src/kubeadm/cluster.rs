//! What a kubeadm file says about its cluster.

use kubemoor_model::{Cloud, ConfigError};

use super::documents::Document;
use crate::{
    Endpoint, Version,
    endpoint::KUBEADM_PORT,
    flags::FlagSet,
    limits,
    network::{ALLOCATE, Allocator, CLUSTER_CIDR, Network, ROUTES, asks_cloud, parse_cidrs},
    report::{NoteKind, Report},
    switch::{CLOUD_CONFIG, CLOUD_PROVIDER},
};

pub(super) fn version(cluster: &Document) -> Result<Option<Version>, ConfigError> {
    let path = ["kubernetesVersion"];
    let Some(text) = cluster.text(&path)? else {
        return Ok(None);
    };
    // kubeadm takes labels too: stable, latest-1, ci/latest-1.34.
    let label = text.rsplit('/').next().unwrap_or_default();
    let channel = label
        .strip_prefix("stable")
        .or(label.strip_prefix("latest"));
    let number = match channel {
        Some("" | "-1") => return Ok(None),
        Some(rest) => rest.trim_start_matches('-'),
        None => label,
    };
    let version = number
        .parse()
        .map_err(|cause| cluster.wrong(&path, cause))?;
    if version < Version::FIRST_EXTERNAL {
        let cause = format!(
            "an external controller needs {} or later",
            Version::FIRST_EXTERNAL
        );
        return Err(cluster.wrong(&path, cause));
    }
    Ok(Some(version))
}

/// Refuses a file that was written for another cloud.
pub(super) fn check_provider(set: &FlagSet, cloud: Cloud) -> Result<(), ConfigError> {
    match set.get(CLOUD_PROVIDER) {
        Some(name) if !["", "external", cloud.name()].contains(&name) => Err(ConfigError::new(
            &set.field,
            format!("cloud-provider names another cloud than --cloud-provider {cloud}"),
        )),
        _ => Ok(()),
    }
}

/// Refuses a name, labels or IPs with which the document's kubelet could not register.
pub(super) fn check_identity(document: &Document, kubelet: &FlagSet) -> Result<(), ConfigError> {
    let path = ["nodeRegistration", "name"];
    let name = document.get(&path)?.as_str().unwrap_or_default();
    limits::node_name(name, kubelet).map_err(|cause| document.wrong(&path, cause))?;
    limits::kubelet(kubelet)
}

/// The path that the first of `sets` to have one gives.
pub(super) fn cloud_config(sets: &[&FlagSet]) -> Result<Option<String>, ConfigError> {
    for set in sets {
        match set.get(CLOUD_CONFIG) {
            None | Some("") => {}
            Some(path) => {
                let wrong = |cause| ConfigError::new(&set.field, format!("cloud-config: {cause}"));
                limits::check_host_path(path).map_err(wrong)?;
                return Ok(Some(path.into()));
            }
        }
    }
    Ok(None)
}

/// Reads only what the switch leaves in the file, so that a second run decides the same.
pub(super) fn network(
    cluster: &Document,
    manager: &FlagSet,
    report: &mut Report,
) -> Result<Network, ConfigError> {
    let path = ["networking", "podSubnet"];
    let subnet = cluster.text(&path)?;
    let cidrs = match (manager.get(CLUSTER_CIDR).filter(|c| !c.is_empty()), subnet) {
        (Some(list), _) => parse_cidrs(&format!("{}: cluster-cidr", manager.field), list)?,
        (None, Some(list)) => parse_cidrs(&cluster.field(&path), list)?,
        (None, None) => Vec::new(),
    };
    let boolean = |flag: &str| match (manager.get(flag), manager.boolean(flag)) {
        (Some(_), None) => {
            let cause = format!("{}: expected true or false", flag.trim_start_matches('-'));
            Err(ConfigError::new(&manager.field, cause))
        }
        (_, value) => Ok(value),
    };
    let allocator = if asks_cloud(manager)? {
        Allocator::CloudController
    } else if boolean(ALLOCATE)?.unwrap_or(subnet.is_some()) {
        Allocator::ControllerManager
    } else {
        Allocator::Nobody
    };
    let can_route = allocator != Allocator::Nobody && !cidrs.is_empty();
    let routes = boolean(ROUTES)?.unwrap_or_else(|| {
        if can_route {
            let message = format!(
                "the controller makes a cloud route for each Node's pod CIDR. If the network \
                 plug-in needs none, set configure-cloud-routes to \"false\" in {}",
                manager.field
            );
            report.add(NoteKind::Assumed, message);
        }
        true
    });
    Ok(Network {
        cidrs,
        allocator,
        routes: routes && can_route,
    })
}

/// The address that kubeadm gives the kubelets, if the file says what that is.
pub(super) fn api_server(
    cluster: &Document,
    init: Option<&Document>,
) -> Result<Option<Endpoint>, ConfigError> {
    let mut port = KUBEADM_PORT;
    let mut places = vec![(cluster, &["controlPlaneEndpoint"][..])];
    if let Some(init) = init {
        let path = ["localAPIEndpoint", "bindPort"];
        let given = init.get(&path)?;
        if !given.is_null() && *given != 0 {
            let number = given.as_u64().and_then(|number| number.try_into().ok());
            port = number.ok_or_else(|| init.wrong(&path, "expected a port number"))?;
        }
        places.push((init, &["localAPIEndpoint", "advertiseAddress"]));
    }
    for (document, path) in places {
        match document.text(path)? {
            None | Some("0.0.0.0" | "::") => {}
            Some(text) => {
                let endpoint = Endpoint::parse(text, port);
                return endpoint
                    .map(Some)
                    .map_err(|cause| document.wrong(path, cause));
            }
        }
    }
    Ok(None)
}
