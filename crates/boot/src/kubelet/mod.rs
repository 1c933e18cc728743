//! The boot step: the kubelet's provider ID, node name and node IP.

mod adoption;
mod env_file;
mod naming;

use std::{
    net::IpAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use kubemoor_metadata::{
    Metadata, MetadataError, NODE_NAME_LIMIT, NameRule, is_dns_subdomain, retry,
};
use kubemoor_model::{AddressKind, IpFamily, Machine, NotText, ProviderId, decode_text};

use crate::{
    BootError,
    files::{self, Drafts, Readers},
};
use env_file::EnvFile;
use naming::{Naming, Remembered};

const PROVIDER_ID: &str = "KUBELET_PROVIDERID";
const NODE_NAME: &str = "KUBELET_NODE_NAME";
/// Not `KUBELET_NODE_IP`, which other tools write: we remove this one when it isn't asked for.
const NODE_IP: &str = "KUBEMOOR_NODE_IP";
const DROP_IN: &str = "50-kubemoor.conf";

/// What `kubemoor kubelet` was asked to do.
pub struct BootStep {
    /// The environment file to keep.
    pub env_file: Option<PathBuf>,
    /// The kubelet's `--config-dir`.
    pub config_dir: Option<PathBuf>,
    /// The node name, whatever the disk or metadata say.
    pub node_name: Option<String>,
    /// How a machine with no name yet is named.
    pub name_rule: NameRule,
    /// Whether to write the node IP.
    pub node_ip: bool,
    /// The node IP's families, in order. None means that of the first internal IP.
    pub ip_families: Vec<IpFamily>,
    /// Where OpenShift's older kubelet drop-ins may be.
    pub drop_in_dir: Option<PathBuf>,
    /// The kubelet's client certificate, whose name the node name must not contradict.
    pub kubelet_cert: Option<PathBuf>,
    /// Environment files with flags that outrank ours on the kubelet's command line, in order.
    pub kubelet_flag_files: Vec<PathBuf>,
    /// How long to keep asking metadata.
    pub patience: Duration,
}

/// What goes into the files. Each text has been checked to be one plain word, or is empty.
#[derive(Default)]
struct Settings {
    provider_id: Option<ProviderId>,
    node_name: String,
    /// What the rule gives, whether or not that is the node name.
    name_by_rule: Option<String>,
    node_ip: Option<String>,
}

/// The node name that the boot step left in `env_file`, if it left one.
pub fn stored_node_name(env_file: &Path) -> Result<Option<String>, BootError> {
    let (content, _) = read_env_file(env_file)?;
    let name = parse(env_file, &content)?.get(NODE_NAME);
    let name = name.map(|name| name.to_ascii_lowercase());
    Ok(name.filter(|name| is_dns_subdomain(name)))
}

impl BootStep {
    /// Writes the files for the machine that `metadata` describes, or for one on no cloud.
    pub async fn run(&self, metadata: Option<&Metadata>) -> Result<(), BootError> {
        let disk = self.remembered()?;
        let (mut settings, machine) = match metadata {
            Some(metadata) => retry(self.patience, || self.ask(metadata, &disk)).await?,
            None => (self.on_no_cloud(&disk), None),
        };
        if let Some(machine) = machine {
            settings.node_ip = Some(self.node_ip_of(&machine)?);
        }
        let id = settings.provider_id.as_ref();
        let naming = naming::decide(&disk, id);
        if let Some(name) = self.correction_by_certificate(&settings, &naming)? {
            tracing::warn!(
                "the node name is {name}, as in the kubelet's certificate, and not {}",
                settings.node_name
            );
            settings.node_name = name;
        }
        if naming == Naming::Cloned {
            tracing::warn!(
                was = disk.provider_id,
                "this disk comes from another machine, whose identity is dropped"
            );
        }
        self.check_length(&settings.node_name, &disk)?;
        let changed = self.write(&settings)?;
        tracing::info!(
            provider_id = id.map_or("", ProviderId::as_str),
            node_name = settings.node_name,
            files_changed = changed,
            "the kubelet's identity is in place"
        );
        Ok(())
    }

    fn remembered(&self) -> Result<Remembered, BootError> {
        let Some(path) = &self.env_file else {
            return Ok(Remembered::default());
        };
        let (content, undecodable) = read_env_file(path)?;
        if let Some(error) = undecodable {
            tracing::warn!(
                "{} {error}. Its other lines are kept as they are",
                path.display()
            );
        }
        let file = parse(path, &content)?;
        let (id, name) = (file.get(PROVIDER_ID), file.get(NODE_NAME));
        let older = match &self.drop_in_dir {
            Some(folder) if name.is_none() => adoption::from_drop_ins(folder)?,
            _ => Remembered::default(),
        };
        Ok(Remembered {
            provider_id: id.unwrap_or(older.provider_id),
            node_name: name.unwrap_or(older.node_name),
        })
    }

    /// The name that metadata has no say in, if there is one.
    fn settled_name(&self, disk: &Remembered, id: Option<&ProviderId>) -> Option<String> {
        self.node_name.clone().or(match naming::decide(disk, id) {
            Naming::Keep(name) => Some(name.to_owned()),
            Naming::Cloned | Naming::First => None,
        })
    }

    fn on_no_cloud(&self, disk: &Remembered) -> Settings {
        Settings {
            node_name: self.settled_name(disk, None).unwrap_or_default(),
            ..Settings::default()
        }
    }

    async fn ask(
        &self,
        metadata: &Metadata,
        disk: &Remembered,
    ) -> Result<(Settings, Option<Machine>), MetadataError> {
        let identity = metadata.identity().await?;
        let by_rule = identity.node_name(self.name_rule);
        let name_by_rule = by_rule.as_ref().ok().cloned();
        let node_name = match self.settled_name(disk, Some(&identity.provider_id)) {
            Some(name) => {
                if let Some(other) = by_rule
                    .ok()
                    .filter(|other| !other.eq_ignore_ascii_case(&name))
                {
                    tracing::info!(
                        "the node name is {name}, though metadata would make it {other}; \
                         --node-name renames a machine that has not joined a cluster"
                    );
                }
                name
            }
            // A drop-in can't name the Node.
            None if self.env_file.is_none() => String::new(),
            None => by_rule?,
        };
        let machine = match self.node_ip {
            true => Some(with_internal_ips(metadata, &node_name).await?),
            false => None,
        };
        let settings = Settings {
            provider_id: Some(identity.provider_id),
            node_name,
            name_by_rule,
            node_ip: None,
        };
        Ok((settings, machine))
    }

    fn node_ip_of(&self, machine: &Machine) -> Result<String, BootError> {
        let lacks = |what: String| BootError::Invalid {
            place: "--node-ip".into(),
            cause: format!("metadata lists no internal {what}; see --ip-families"),
        };
        let mut ips = Vec::new();
        for family in &self.ip_families {
            let ip = machine
                .internal_ip(*family)
                .ok_or_else(|| lacks(format!("{family} address")))?;
            if !ips.contains(&ip) {
                ips.push(ip);
            }
        }
        if ips.is_empty() {
            let any = machine
                .internal_ip(IpFamily::V4)
                .or(machine.internal_ip(IpFamily::V6));
            ips.push(any.ok_or_else(|| lacks("IP".into()))?);
        }
        if let Some(ip) = ips.iter().find(|ip| !kubelet_takes(**ip)) {
            return Err(BootError::Invalid {
                place: "--node-ip".into(),
                cause: format!(
                    "metadata gives {ip}, and a kubelet takes no loopback, link-local, multicast \
                     or unspecified address"
                ),
            });
        }
        Ok(Vec::from_iter(ips.iter().map(IpAddr::to_string)).join(","))
    }

    /// A new name must fit the kubelet's label. One that is in use stays, since the kubelet may be
    /// given another value for that label, and its Node must then not be renamed.
    fn check_length(&self, name: &str, disk: &Remembered) -> Result<(), BootError> {
        if name.len() <= NODE_NAME_LIMIT {
            return Ok(());
        }
        let cause = format!(
            "{name} has {} characters, and a kubelet can't register with more than \
             {NODE_NAME_LIMIT}, the limit of its label kubernetes.io/hostname",
            name.len()
        );
        let certified = self.kubelet_cert.as_deref().map(adoption::certified_name);
        let is_in_use = disk.node_name.eq_ignore_ascii_case(name)
            || certified.transpose()?.flatten().as_deref() == Some(name);
        if !is_in_use {
            let place = "--node-name".into();
            return Err(BootError::Invalid { place, cause });
        }
        tracing::warn!(
            "the node name stays, but {cause}. If this machine has no Node, give it a shorter \
             --node-name and remove the kubelet's credentials"
        );
        Ok(())
    }

    /// A kubelet under another name than its certificate's is locked out of its cluster. So that
    /// name replaces ours if the operator asks for it anywhere, and otherwise the step stops.
    fn correction_by_certificate(
        &self,
        settings: &Settings,
        naming: &Naming,
    ) -> Result<Option<String>, BootError> {
        let name = &settings.node_name;
        let Some(path) = self.kubelet_cert.as_ref().filter(|_| !name.is_empty()) else {
            return Ok(None);
        };
        let certified = adoption::certified_name(path)?;
        let Some(certified) = certified.filter(|other| !other.eq_ignore_ascii_case(name)) else {
            return Ok(None);
        };
        let rejoin = "remove the kubelet's credentials, as `kubeadm reset` does, run this step \
                      again, and give kubeadm";
        let fix = if *naming == Naming::Cloned {
            format!("This disk comes from another machine: {rejoin} --node-name={name}")
        } else {
            let by_flag = adoption::overriding_name(&self.kubelet_flag_files)?;
            let by_rule = settings.name_by_rule.as_ref();
            let mut wishes = by_flag
                .iter()
                .chain(by_rule.filter(|_| self.node_name.is_none()));
            if wishes.any(|wish| wish.eq_ignore_ascii_case(&certified)) {
                return Ok(Some(certified));
            }
            format!(
                "To keep the certificate's name, give this step --node-name={}, or a rule in \
                 --node-name-from that yields it. To change it, {rejoin} --node-name={name}",
                certified.escape_debug()
            )
        };
        Err(BootError::Invalid {
            place: path.display().to_string(),
            cause: format!(
                "the kubelet's certificate is for {certified:?}, but its node name would be \
                 {name:?}. {fix}"
            ),
        })
    }

    fn write(&self, settings: &Settings) -> Result<usize, BootError> {
        let id = settings.provider_id.as_ref().map_or("", ProviderId::as_str);
        let mut drafts = Drafts::default();
        if let Some(path) = &self.env_file {
            // Read afresh: others may have added lines while we waited for metadata.
            let (content, _) = read_env_file(path)?;
            let content = parse(path, &content)?.with(&[
                (PROVIDER_ID, Some(id)),
                (NODE_NAME, Some(&settings.node_name)),
                (NODE_IP, settings.node_ip.as_deref()),
            ]);
            // If it is a link, it stays one.
            let target = path.canonicalize().unwrap_or_else(|_| path.clone());
            drafts.add(&target, &content, Readers::Everyone)?;
        }
        if let Some(folder) = &self.config_dir {
            drafts.add(
                &folder.join(DROP_IN),
                drop_in(id).as_bytes(),
                Readers::Everyone,
            )?;
        }
        Ok(drafts.publish()?.len())
    }
}

/// The machine. Its internal IPs are not optional here, as they are for OpenStack's `identify`.
async fn with_internal_ips(metadata: &Metadata, name: &str) -> Result<Machine, MetadataError> {
    let reading = metadata.machine(name).await?;
    let mut gaps = reading.gaps.into_iter();
    match gaps.find(|gap| gap.addresses.contains(&AddressKind::InternalIp)) {
        Some(gap) => Err(gap.error),
        None => Ok(reading.machine),
    }
}

fn kubelet_takes(ip: IpAddr) -> bool {
    let is_link_local = match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    };
    !(is_link_local || ip.is_loopback() || ip.is_multicast() || ip.is_unspecified())
}

/// The file in UTF-8, or else as it is and with the cause. systemd reads past a comment in another
/// encoding, so one must not keep the kubelet from starting.
fn read_env_file(path: &Path) -> Result<(Vec<u8>, Option<NotText>), BootError> {
    let content = files::read(path)?;
    Ok(match decode_text(&content) {
        Ok(text) => (text.as_bytes().to_vec(), None),
        Err(error) => (content, Some(error)),
    })
}

fn parse<'a>(path: &Path, content: &'a [u8]) -> Result<EnvFile<'a>, BootError> {
    EnvFile::parse(content).map_err(|cause| BootError::Invalid {
        place: path.display().to_string(),
        cause,
    })
}

fn drop_in(provider_id: &str) -> String {
    format!(
        "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\nproviderID: {}\n",
        serde_json::Value::from(provider_id)
    )
}
