//! The flags that say which clouds there are, and where their configs are.

use clap::Args;
use kube::Api;
use kubemoor_metadata::Endpoint;
use kubemoor_model::{Cloud, ConfigError, Permit};

use super::{
    Connector, Reloading, Setting,
    source::{SecretKey, Source},
};
use crate::{api_server::ApiServer, cli::values};

const DEFAULT_SECRET: &str = "azure-cloud-provider";

#[derive(Args)]
#[command(next_help_heading = "Clouds")]
pub(crate) struct CloudFlags {
    /// aws, azure or gce
    #[arg(long, value_name = "PROVIDER", default_value = "")]
    cloud_provider: String,

    /// The cloud's config: azure.json, or AWS's or GCE's INI file
    #[arg(long, value_name = "FILE", default_value = "")]
    cloud_config: String,

    /// One of several clouds or accounts, after that of the two flags above; repeat it
    #[arg(long, value_name = "PROVIDER=FILE")]
    cloud: Vec<String>,

    /// Implied by the names of Azure's program.
    #[arg(long, hide = true)]
    default_to_azure: bool,

    /// The cluster's name, which is part of the names of cloud resources
    #[arg(long, value_name = "NAME", default_value = "kubernetes")]
    pub(crate) cluster_name: String,

    /// On AWS, run even with no cluster ID
    #[arg(long)]
    allow_untagged_cloud: bool,

    /// Scheme, host and port that replace those of the instance metadata service
    #[arg(long, value_name = "URL")]
    metadata_endpoint: Option<Endpoint>,

    /// Reload a changed config [default: only JSON]; with no --cloud-config, true reads azure.json from a Secret
    #[arg(long, value_name = "BOOL", value_parser = values::boolean)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    enable_dynamic_reloading: Option<bool>,

    /// The Secret that holds azure.json [default: azure-cloud-provider]
    #[arg(long, value_name = "NAME", default_value = "")]
    cloud_config_secret_name: String,

    /// The namespace of the Secret that holds azure.json
    #[arg(long, value_name = "NAMESPACE", default_value = "kube-system")]
    cloud_config_secret_namespace: String,

    /// The key under which that Secret holds azure.json
    #[arg(long, value_name = "KEY", default_value = "cloud-config")]
    cloud_config_key: String,
}

impl CloudFlags {
    pub(crate) fn connector(&self) -> Connector {
        Connector {
            allow_untagged_cloud: self.allow_untagged_cloud,
            metadata_endpoint: self.metadata_endpoint.clone(),
            stands_in: false,
            machine: None,
        }
    }

    /// The accounts that the flags ask for: that of upstream's flags, then each `--cloud`.
    pub(crate) fn settings(&self, api_server: &ApiServer) -> Result<Vec<Setting>, ConfigError> {
        let single = [
            &self.cloud_provider,
            &self.cloud_config,
            &self.cloud_config_secret_name,
        ];
        let mut settings = Vec::new();
        if self.cloud.is_empty() || single.iter().any(|value| !value.is_empty()) {
            settings.push(self.single(api_server)?);
        }
        for value in &self.cloud {
            settings.push(one_of_several(value)?);
        }
        let clouds: Vec<_> = settings.iter().map(|setting| setting.cloud).collect();
        for setting in &mut settings {
            setting.has_siblings = clouds.iter().filter(|it| **it == setting.cloud).count() > 1;
            setting.reloading = Reloading::of_flag(self.enable_dynamic_reloading);
        }
        Ok(settings)
    }

    fn single(&self, api_server: &ApiServer) -> Result<Setting, ConfigError> {
        let flag = "--cloud-provider";
        let cloud = match self.cloud_provider.as_str() {
            "" if self.default_to_azure => Cloud::Azure,
            "" => return Err(ConfigError::new(flag, "is needed: aws, azure or gce")),
            name => provider(flag, name)?,
        };
        let names_secret = !self.cloud_config_secret_name.is_empty();
        if names_secret && cloud != Cloud::Azure {
            return Err(ConfigError::new(
                "--cloud-config-secret-name",
                "is for Azure only",
            ));
        }
        if !self.cloud_config.is_empty() {
            if names_secret {
                tracing::warn!(
                    "--cloud-config is given, so --cloud-config-secret-name is not read"
                );
            }
        } else if cloud == Cloud::Azure
            && (names_secret || self.enable_dynamic_reloading == Some(true))
        {
            return Ok(Setting::new(cloud, self.secret(api_server)?));
        }
        Setting::from_file("--cloud-config", cloud, &self.cloud_config)
    }

    fn secret(&self, api_server: &ApiServer) -> Result<Source, ConfigError> {
        let namespace = self.cloud_config_secret_namespace.clone();
        let name = match self.cloud_config_secret_name.as_str() {
            "" => DEFAULT_SECRET,
            name => name,
        };
        values::object_name("--cloud-config-secret-namespace", &namespace)?;
        values::object_name("--cloud-config-secret-name", name)?;
        Ok(Source::Secret(Box::new(SecretKey {
            secrets: Api::namespaced(api_server.client(&Permit::unlimited())?, &namespace),
            namespace,
            name: name.into(),
            key: self.cloud_config_key.clone(),
        })))
    }
}

fn one_of_several(value: &str) -> Result<Setting, ConfigError> {
    let flag = format!("--cloud {value}");
    let Some((name, file)) = value.split_once('=') else {
        return Err(ConfigError::new(flag, "expected PROVIDER=FILE"));
    };
    Setting::from_file(&flag, provider(&flag, name)?, file)
}

fn provider(flag: &str, name: &str) -> Result<Cloud, ConfigError> {
    let hint = match (name, name.parse()) {
        (_, Ok(cloud @ (Cloud::Aws | Cloud::Azure | Cloud::Gce))) => return Ok(cloud),
        ("gcp" | "google", _) => "; Google's cloud is called gce",
        ("external", _) => "; external is for the kubelet and kube-controller-manager",
        _ => "",
    };
    Err(ConfigError::new(
        flag,
        format!("{name:?} is not aws, azure or gce{hint}"),
    ))
}
