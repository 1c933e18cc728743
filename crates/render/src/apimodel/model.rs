//! The part of an apimodel that concerns the cloud provider.

use kubemoor_model::ConfigError;
use serde_json::Value;

use super::{field::Field, network};
use crate::{
    Component, Options, Version, check_image, controller,
    flags::FlagSet,
    network::Network,
    report::{NoteKind, Report},
    switch,
};

const POOL_LIMIT: usize = 250;
const AZURE_REMOVED: Version = Version(30);
const AZURE_STACK_NEEDS_EXTERNAL: Version = Version(21);

pub(super) struct Model {
    pub(super) version: Version,
    pub(super) external: bool,
    pub(super) cluster_name: String,
    pub(super) network: Network,
    pub(super) custom_image: Option<String>,
    pub(super) instance_metadata: bool,
    pub(super) custom_cloud: bool,
    pub(super) has_windows: bool,
    pub(super) kubelet: FlagSet,
    pub(super) api_server: FlagSet,
    pub(super) manager: FlagSet,
    pub(super) controller: FlagSet,
    /// The kubelet flags that a pool has of its own, by the pool's name.
    pub(super) pools: Vec<(String, FlagSet)>,
}

impl Model {
    pub(super) fn read(
        input: &Value,
        options: &Options,
        report: &mut Report,
    ) -> Result<Self, ConfigError> {
        let properties = Field::root(input).get("properties")?;
        if properties.is_absent() {
            return Err(properties.wrong("is missing, so this is not an apimodel"));
        }
        let profile = properties.get("orchestratorProfile")?;
        let kind = profile.get("orchestratorType")?;
        if kind
            .text()?
            .is_some_and(|kind| !kind.eq_ignore_ascii_case("kubernetes"))
        {
            return Err(kind.wrong("expected Kubernetes"));
        }
        let config = profile.get("kubernetesConfig")?;
        let version = Version::choose(version(&profile)?, options.kubernetes_version, report);
        let external = is_external(&config, version)?;
        let custom_cloud = !properties.get("customCloudProfile")?.is_absent();
        if custom_cloud && !external && version >= AZURE_STACK_NEEDS_EXTERNAL {
            let message = format!(
                "Azure Stack Hub needs useCloudControllerManager from {AZURE_STACK_NEEDS_EXTERNAL} on"
            );
            report.add(NoteKind::Warning, message);
        }

        let master = properties.get("masterProfile")?;
        let agent_pools = properties.get("agentPoolProfiles")?.items(POOL_LIMIT)?;
        let mut has_windows = false;
        for pool in &agent_pools {
            let system = pool.get("osType")?.text()?;
            has_windows |= system.is_some_and(|system| system.eq_ignore_ascii_case("windows"));
        }
        let flags = |key, component| config.get(key)?.flags(component);
        Ok(Self {
            version,
            external,
            cluster_name: cluster_name(&master, options, report)?,
            network: network::read(&config, &properties.get("featureFlags")?, version)?,
            custom_image: custom_image(&config, version)?,
            instance_metadata: config.get("useInstanceMetadata")?.boolean()? != Some(false),
            custom_cloud,
            has_windows,
            kubelet: flags("kubeletConfig", Component::Kubelet)?,
            api_server: flags("apiServerConfig", Component::ApiServer)?,
            manager: flags("controllerManagerConfig", Component::ControllerManager)?,
            controller: flags(
                "cloudControllerManagerConfig",
                Component::CloudControllerManager,
            )?,
            pools: pools(&master, &agent_pools)?,
        })
    }
}

fn version(profile: &Field) -> Result<Option<Version>, ConfigError> {
    let parse = |field: &Field| {
        let version = field.text()?.map(str::parse::<Version>).transpose();
        version.map_err(|cause| field.wrong(cause))
    };
    let full = profile.get("orchestratorVersion")?;
    match (parse(&profile.get("orchestratorRelease")?)?, parse(&full)?) {
        (Some(release), Some(version)) if release != version => Err(full.wrong(format!(
            "is a version of {version}, but orchestratorRelease is {release}"
        ))),
        (release, version) => Ok(release.or(version)),
    }
}

fn is_external(config: &Field, version: Version) -> Result<bool, ConfigError> {
    let field = config.get("useCloudControllerManager")?;
    match field.boolean()? {
        Some(true) if version < Version::FIRST_EXTERNAL => Err(too_old(&field, version)),
        Some(false) if version >= AZURE_REMOVED => Err(field.wrong(format!(
            "cannot be false for Kubernetes {version}: the in-tree Azure provider is gone from \
             {AZURE_REMOVED} on"
        ))),
        Some(choice) => Ok(choice),
        None => Ok(version >= switch::GATED),
    }
}

fn too_old(field: &Field, version: Version) -> ConfigError {
    let first = Version::FIRST_EXTERNAL;
    field.wrong(format!("needs Kubernetes {first} or later, not {version}"))
}

fn custom_image(config: &Field, version: Version) -> Result<Option<String>, ConfigError> {
    let field = config.get("customCcmImage")?;
    match field.text()? {
        Some(_) if version < Version::FIRST_EXTERNAL => Err(too_old(&field, version)),
        Some(image) => {
            check_image(image).map_err(|cause| field.wrong(cause))?;
            Ok(Some(image.into()))
        }
        None => Ok(None),
    }
}

fn cluster_name(
    master: &Field,
    options: &Options,
    report: &mut Report,
) -> Result<String, ConfigError> {
    let field = master.get("dnsPrefix")?;
    let prefix = field.text()?;
    if prefix.is_some_and(|prefix| !is_dns_prefix(prefix)) {
        return Err(field.wrong(
            "expected 3 to 45 letters, digits and hyphens, from a letter to a letter or digit",
        ));
    }
    let option = options.cluster_name.as_deref();
    Ok(controller::cluster_name(
        &field.path,
        prefix,
        option,
        report,
    ))
}

fn is_dns_prefix(text: &str) -> bool {
    (3..=45).contains(&text.len())
        && text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
        && !text.ends_with('-')
}

fn pools(master: &Field, agent_pools: &[Field]) -> Result<Vec<(String, FlagSet)>, ConfigError> {
    let own_flags = |profile: &Field| {
        let field = profile.get("kubernetesConfig")?.get("kubeletConfig")?;
        field.flags(Component::Kubelet)
    };
    // No pool can have this name, as the generator allows no capitals.
    let mut pools = vec![("masterProfile".to_owned(), own_flags(master)?)];
    for pool in agent_pools {
        let field = pool.get("name")?;
        let name = field.text()?.unwrap_or(&pool.path);
        if pools.iter().any(|(other, _)| other == name) {
            return Err(field.wrong("is also the name of another pool"));
        }
        pools.push((name.to_owned(), own_flags(pool)?));
    }
    pools.retain(|(_, set)| !set.flags.is_empty());
    Ok(pools)
}
