//! `kubemoor kubelet`: the boot step.

use std::path::PathBuf;

use clap::{ArgGroup, Args};
use kubemoor_boot::BootStep;
use kubemoor_metadata::NameRule;
use kubemoor_model::ConfigError;

use super::identify::{check_rule, node_name};
use crate::{
    cli::metadata::{BOOT_PATIENCE, MetadataFlags},
    runtime,
};

#[derive(Args)]
#[command(group(ArgGroup::new("files").required(true).multiple(true)))]
pub(crate) struct Kubelet {
    /// The environment file that gets KUBELET_PROVIDERID and KUBELET_NODE_NAME
    #[arg(long, value_name = "FILE", group = "files")]
    env_file: Option<PathBuf>,
    /// The kubelet's --config-dir, which gets 50-kubemoor.conf
    #[arg(long, value_name = "DIR", group = "files")]
    config_dir: Option<PathBuf>,
    /// How a machine with no name yet is named: cloud, hostname, short-hostname, instance or
    /// private-dns
    #[arg(long, value_name = "RULE", default_value = "cloud")]
    node_name_from: NameRule,
    /// The node name, even if the file has another
    #[arg(long, value_name = "NAME", value_parser = node_name, requires = "env_file")]
    node_name: Option<String>,
    /// Write KUBEMOOR_NODE_IP too. A kubelet that is given it hides the Node's other internal IPs
    #[arg(long)]
    node_ip: bool,
    /// The kubelet's client certificate: stop if the node name is not the one in it
    #[arg(long, value_name = "FILE", requires = "env_file")]
    kubelet_cert: Option<PathBuf>,
    /// An environment file whose --hostname-override outranks ours, such as kubeadm-flags.env;
    /// may be repeated
    #[arg(long, value_name = "FILE", requires = "kubelet_cert")]
    kubelet_flags_file: Vec<PathBuf>,
    /// The kubelet's systemd drop-ins, where older OpenShift releases left the node name
    #[arg(long, value_name = "DIR", requires = "env_file")]
    unit_drop_in_dir: Option<PathBuf>,
    #[command(flatten)]
    metadata: MetadataFlags,
}

impl Kubelet {
    pub(crate) fn run(self) -> anyhow::Result<()> {
        if self.node_ip && self.env_file.is_none() {
            let cause = "needs --env-file, as the kubelet's configuration has no such field";
            return Err(ConfigError::new("--node-ip", cause).into());
        }
        let step = BootStep {
            env_file: self.env_file,
            config_dir: self.config_dir,
            node_name: self.node_name,
            name_rule: self.node_name_from,
            node_ip: self.node_ip,
            ip_families: self.metadata.ip_families.clone(),
            drop_in_dir: self.unit_drop_in_dir,
            kubelet_cert: self.kubelet_cert,
            kubelet_flag_files: self.kubelet_flags_file,
            patience: self.metadata.timeout_or(BOOT_PATIENCE),
        };
        runtime::single_threaded(async {
            let reader = self.metadata.reader()?;
            if let Some(reader) = &reader {
                check_rule(step.name_rule, reader.cloud())?;
            }
            Ok(step.run(reader.as_ref()).await?)
        })
    }
}
