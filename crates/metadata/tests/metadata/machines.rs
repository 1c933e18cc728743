//! Healthy services. `identify`'s tests go through every vector.

use std::{net::IpAddr, time::Duration};

use anyhow::Result;
use kubemoor_metadata::NameRule;
use kubemoor_sim::{CallKind, Machine, Vector};

use crate::{serve, serve_named};

#[tokio::test]
async fn azures_other_private_ips_are_spare() -> Result<()> {
    let (_service, reader) = serve_named("azure/two-nics").await?;
    let spare: [IpAddr; 2] = ["10.2.0.5".parse()?, "10.3.0.4".parse()?];
    assert_eq!(reader.machine("n").await?.machine.spare_ips, spare);
    Ok(())
}

#[tokio::test]
async fn each_rule_gives_its_name() -> Result<()> {
    let (_service, reader) = serve_named("aws/custom-dhcp-domain").await?;
    let identity = reader.identity().await?;
    for (rule, name) in [
        (NameRule::Hostname, "ip-10-0-2-34.corp.example.com"),
        (NameRule::ShortHostname, "ip-10-0-2-34"),
        (NameRule::Instance, "i-0e7ced0f897120a31"),
        (
            NameRule::PrivateDns,
            "ip-10-0-2-34.eu-central-1.compute.internal",
        ),
    ] {
        assert_eq!(identity.node_name(rule)?, name);
    }
    Ok(())
}

#[tokio::test]
async fn one_token_serves_until_it_is_refused() -> Result<()> {
    let (service, reader) = serve_named("aws/plain").await?;
    let first = reader.machine("n").await?;
    let patience = Duration::from_secs(60);
    assert_eq!(
        reader
            .read("/latest/meta-data/no-such-item", patience)
            .await?,
        None
    );
    assert_eq!(service.server().log().count(CallKind::SignIn), 1);
    service.expire_tokens();
    assert_eq!(reader.machine("n").await?, first);
    assert_eq!(service.server().log().count(CallKind::SignIn), 2);
    Ok(())
}

#[tokio::test]
async fn a_simulated_clouds_machine_reads_back() -> Result<()> {
    let set =
        "subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/virtualMachineScaleSets/a";
    for (id, zone) in [
        ("aws:///eu-west-1a/i-0abc".to_owned(), "eu-west-1a"),
        (format!("azure:///{set}/virtualMachines/3"), "westus2-1"),
        ("gce://p/us-east4-a/node-1".to_owned(), "us-east4-a"),
    ] {
        let described = Machine {
            node_name: "node-1".into(),
            provider_id: id.clone(),
            primary_ip: "10.0.0.9".parse()?,
            zone: zone.into(),
            instance_type: "large".into(),
        };
        let (_service, reader) = serve(&Vector::of(&described)?).await?;
        let machine = reader.machine("node-1").await?.machine;
        assert_eq!((machine.provider_id.as_str(), &*machine.zone), (&*id, zone));
        assert_eq!(
            reader.identity().await?.node_name(NameRule::Cloud)?,
            "node-1"
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_name_that_no_kubelet_can_register_is_replaced_or_refused() -> Result<()> {
    let (service, reader) = serve_named("aws/custom-dhcp-domain").await?;
    let private = "ip-10-0-2-34.eu-central-1.compute.internal";
    let of_length = |length: usize| format!("ip-10-0-2-34.{}", "d".repeat(length - 13));
    for (hostname, name, objection) in [
        (of_length(63).to_uppercase() + ".", &*of_length(63), None),
        (of_length(64), private, Some("more than 63")),
        (
            "ip-10-0-2-34.my_corp".into(),
            private,
            Some("letters, digits"),
        ),
    ] {
        service.set("/latest/meta-data/local-hostname", hostname);
        let identity = reader.identity().await?;
        assert_eq!(identity.node_name(NameRule::Cloud)?, name);
        let by_hostname = identity.node_name(NameRule::Hostname);
        match objection {
            Some(words) => assert!(by_hostname.unwrap_err().to_string().contains(words)),
            None => assert_eq!(by_hostname?, name),
        }
    }

    let (service, reader) = serve_named("azure/availability-set").await?;
    service.set("/metadata/instance/compute/name", "v".repeat(64));
    service.set("/metadata/instance/compute/osProfile/computerName", "Short");
    let identity = reader.identity().await?;
    assert_eq!(identity.node_name(NameRule::Cloud)?, "short");
    assert!(identity.node_name(NameRule::Instance).is_err());

    let (service, reader) = serve_named("openstack/plain").await?;
    service.set("/openstack/latest/meta_data.json/name", "Web 1");
    service.set(
        "/openstack/latest/meta_data.json/hostname",
        "web-1.novalocal",
    );
    assert_eq!(
        reader.identity().await?.node_name(NameRule::Cloud)?,
        "web-1"
    );
    Ok(())
}
