//! `kubemoor identify`: what this machine's Node gets.

use std::{collections::BTreeMap, time::Duration};

use clap::Args;
use kubemoor_metadata::{Gap, Metadata, MetadataError, NameRule, Reading, is_dns_subdomain, retry};
use kubemoor_model::{Address, Cloud, ConfigError};
use serde::Serialize;

use crate::{
    cli::metadata::MetadataFlags,
    output::{Output, table},
    runtime,
};

/// Someone is waiting for the answer.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Args)]
pub(crate) struct Identify {
    /// The Node's name, if it is known: on Azure it is also the Hostname address
    #[arg(long, value_name = "NAME", value_parser = node_name)]
    node_name: Option<String>,
    /// How the Node is named otherwise: cloud, hostname, short-hostname, instance or private-dns
    #[arg(long, value_name = "RULE", default_value = "cloud")]
    node_name_from: NameRule,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    metadata: MetadataFlags,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    cloud: &'static str,
    #[serde(rename = "providerID")]
    provider_id: String,
    node_name: String,
    instance_type: String,
    region: String,
    zone: String,
    addresses: Vec<Address>,
    labels: BTreeMap<String, String>,
}

/// A Node's name as the kubelet would spell it.
pub(super) fn node_name(text: &str) -> Result<String, String> {
    let name = text.trim().to_ascii_lowercase();
    if is_dns_subdomain(&name) {
        Ok(name)
    } else {
        Err("expected up to 253 letters, digits, dashes and dots, with a letter or digit at each end of each part".into())
    }
}

pub(super) fn check_rule(rule: NameRule, cloud: Cloud) -> Result<(), ConfigError> {
    if rule == NameRule::PrivateDns && cloud != Cloud::Aws {
        let cause = format!("private-dns is a rule for aws, and this is {cloud}");
        return Err(ConfigError::new("--node-name-from", cause));
    }
    Ok(())
}

impl Identify {
    pub(crate) fn run(self) -> anyhow::Result<()> {
        runtime::single_threaded(async {
            let report = match self.metadata.reader()? {
                Some(reader) => {
                    check_rule(self.node_name_from, reader.cloud())?;
                    retry(self.metadata.timeout_or(PATIENCE), || self.read(&reader)).await?
                }
                None => Report {
                    cloud: "none",
                    node_name: self.node_name.clone().unwrap_or_default(),
                    ..Report::default()
                },
            };
            self.output.print(&report, || report.for_people())
        })
    }

    async fn read(&self, reader: &Metadata) -> Result<Report, MetadataError> {
        let node_name = match &self.node_name {
            Some(name) => name.clone(),
            None => reader.identity().await?.node_name(self.node_name_from)?,
        };
        let Reading { machine, gaps } = reader.machine(&node_name).await?;
        for Gap { error, .. } in gaps {
            tracing::warn!(%error, "an optional item can't be read, so the report may lack an address or a label");
        }
        // Of upstream's programs, only Azure's node manager leaves out the deprecated labels.
        let labels = machine.node_labels(reader.cloud() != Cloud::Azure);
        Ok(Report {
            cloud: reader.cloud().name(),
            provider_id: machine.provider_id.to_string(),
            node_name,
            instance_type: machine.instance_type,
            region: machine.region,
            zone: machine.zone,
            addresses: machine.addresses,
            labels,
        })
    }
}

impl Report {
    fn for_people(&self) -> String {
        let facts = [
            ("Cloud", self.cloud),
            ("Provider ID", &self.provider_id),
            ("Node name", &self.node_name),
            ("Instance type", &self.instance_type),
            ("Region", &self.region),
            ("Zone", &self.zone),
        ];
        let known = facts.into_iter().filter(|(_, value)| !value.is_empty());
        let facts = known.map(|(name, value)| [name.to_owned(), value.escape_debug().to_string()]);
        let addresses = self.addresses.iter().map(|entry| {
            let kind = serde_json::to_value(&entry.kind).unwrap_or_default();
            [
                kind.as_str().unwrap_or_default().to_owned(),
                entry.address.clone(),
            ]
        });
        let labels = self.labels.iter();
        let labels = labels.map(|(key, value)| ["Label".to_owned(), format!("{key}={value}")]);
        table(facts.chain(addresses).chain(labels))
    }
}
