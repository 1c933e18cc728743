//! What the Service controller does alike on every cloud.

mod life;
mod odd_objects;
mod several_clouds;

use anyhow::{Result, ensure};
use kube::ResourceExt;
use kubemoor_lab::{Lab, NodeFixture, eventually};
use kubemoor_sim::{Cloud, Machine, Serving};

pub(crate) const USER: &str = "controller";
const PIN: &str = "kubemoor.io/account";
pub(crate) const FLAGS: [&str; 4] = [
    "--controllers=service",
    "--configure-cloud-routes=false",
    "--leader-elect=false",
    "--secure-port=0",
];

pub(crate) fn node_of(machine: &Machine) -> NodeFixture {
    NodeFixture::new(&machine.node_name)
        .initialized()
        .provider_id(&machine.provider_id)
        .label("topology.kubernetes.io/zone", &machine.zone)
        .address("InternalIP", &machine.primary_ip.to_string())
}

/// Waits until just these ports and machines stand behind `address`.
pub(crate) async fn wait_serving(
    cloud: &dyn Cloud,
    address: &str,
    ports: &[u16],
    backends: &[&Machine],
) -> Result<()> {
    let wanted = Serving {
        ports: ports.iter().copied().collect(),
        backends: backends.iter().map(|m| m.node_name.clone()).collect(),
    };
    eventually(&format!("{wanted:?} at {address}"), async || {
        let serving = cloud.serving(address);
        ensure!(serving.as_ref() == Some(&wanted), "it is {serving:?}");
        Ok(())
    })
    .await
}

async fn event_message(lab: &Lab, service: &str, reason: &str) -> Result<String> {
    let event = lab.wait_event("Service", service, reason).await?;
    Ok(event.message.unwrap_or_default())
}

async fn pin(lab: &Lab, service: &str) -> Result<Option<String>> {
    Ok(lab.service(service).await?.annotations().get(PIN).cloned())
}
