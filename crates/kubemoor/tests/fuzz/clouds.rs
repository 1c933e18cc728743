//! Accounts on the simulated clouds, and what a cluster wants of them.

use std::{collections::BTreeMap, fs, sync::Arc};

use anyhow::Result;
use kubemoor_model::{
    Account, ConnectError, ProviderId,
    services::{BackendNode, Protocol, Service, ServiceIntent, ServicePort, Wanted},
};
use kubemoor_sim::{Cloud, Machine, start_cloud};
use kubemoor_transport::CallMetrics;

use crate::harness::folder;

/// Opens an account, whose metadata service is at `metadata` whatever `config` says.
pub(crate) async fn connect(
    provider: &str,
    config: &[u8],
    metadata: &str,
) -> Result<Account, ConnectError> {
    let metrics = CallMetrics::register(&mut Default::default(), provider.parse().unwrap());
    let path = "cloud.conf";
    match provider {
        "aws" => {
            let options = kubemoor_aws::Options {
                config: Some(kubemoor_aws::ConfigFile {
                    path,
                    bytes: config,
                }),
                allow_untagged_cloud: false,
                metadata_endpoint: Some(metadata),
                is_one_of_several: false,
                metrics,
            };
            kubemoor_aws::connect(options).await
        }
        "azure" => {
            let options = kubemoor_azure::Options {
                config_path: path.into(),
                config: config.into(),
                metadata_endpoint: Some(metadata.into()),
                metrics,
            };
            kubemoor_azure::connect(options).await
        }
        _ => {
            let (path, bytes) = (path.into(), config.into());
            let options = kubemoor_gce::Options {
                config: Some(kubemoor_gce::ConfigFile { path, bytes }),
                metadata_endpoint: Some(metadata.parse().unwrap()),
                metrics,
            };
            kubemoor_gce::connect(options).await
        }
    }
}

/// Gives `SSL_CERT_FILE` a root, without which no client is built.
pub(crate) fn trust(pem: Option<&str>) -> Result<()> {
    let any = || rcgen::generate_simple_self_signed([]).map(|made| made.cert.pem());
    let pem = pem.map(str::to_owned).map_or_else(any, Ok)?;
    Ok(fs::write(folder().join("ca.pem"), pem)?)
}

/// A new cloud with three machines.
pub(crate) struct Rig {
    pub(crate) cloud: Box<dyn Cloud>,
    pub(crate) account: Account,
    pub(crate) machines: Vec<Machine>,
}

impl Rig {
    pub(crate) async fn start(provider: &str) -> Result<Self> {
        let cloud = start_cloud(provider).await?;
        trust(cloud.server().ca_pem())?;
        let path = cloud.controller_setup(&folder())?.config;
        let account = connect(provider, &fs::read(path)?, cloud.server().url()).await?;
        Ok(Self {
            machines: cloud.add_machines(3),
            account,
            cloud,
        })
    }

    pub(crate) fn ids(&self) -> Vec<ProviderId> {
        let id = |machine: &Machine| ProviderId::new(machine.provider_id.as_str());
        self.machines.iter().map(id).collect()
    }

    pub(crate) fn intent(&self, service: Service, leaving: bool) -> ServiceIntent {
        let node = |(machine, id): (&Machine, _)| BackendNode {
            name: machine.node_name.as_str().into(),
            provider_id: Some(id),
            labels: [
                ("pool", "edge"),
                ("topology.kubernetes.io/zone", &machine.zone),
            ]
            .into_iter()
            .collect(),
            internal_ips: vec![machine.primary_ip],
            exclusion: None,
        };
        let wanted = Wanted {
            service: Arc::new(service),
            leaving,
            revision: leaving.into(),
            parsed: (),
        };
        ServiceIntent {
            cluster_name: "kubernetes".into(),
            cluster_id: "5f1e0c2d9a7b3e41".into(),
            services: Arc::new([(wanted.service.subject(), wanted)].into()),
            nodes: self.machines.iter().zip(self.ids()).map(node).collect(),
            ..ServiceIntent::default()
        }
    }
}

/// A Service with the ports 80 and 443, and the finalizers that GCE wants before it builds.
pub(crate) fn service(annotations: BTreeMap<String, String>) -> Service {
    let port = |(name, port): (&str, u16)| ServicePort {
        name: name.into(),
        protocol: Protocol::Tcp,
        port,
        node_port: Some(30000 + port),
        app_protocol: None,
    };
    let is_internal = annotations.values().any(|value| value == "Internal");
    let kind = if is_internal { "ilb" } else { "netlb" };
    Service {
        namespace: "shop".into(),
        name: "web".into(),
        uid: "3f2a9c1e-7b4d-4e8a-9c55-0d1e2f3a4b5c".into(),
        finalizers: vec![format!("gke.networking.io/l4-{kind}-v1")],
        ports: [("http", 80), ("https", 443)].map(port).into(),
        annotations,
        ..Service::default()
    }
}
