//! `kubemoor identify`.

use anyhow::Result;
use kubemoor_lab::Scratch;
use kubemoor_sim::{CallKind, Effect, Fault, MetadataServer, Vector};
use serde_json::Value;

use crate::kubemoor;

#[tokio::test]
async fn every_vector_gives_what_upstream_would_put_on_the_node() -> Result<()> {
    for vector in Vector::all()? {
        let service = MetadataServer::start(&vector).await?;
        service.enforce_rate_limit();
        let families = vector
            .ip_families
            .iter()
            .map(|family| format!("--ip-families={family}"));
        let program = kubemoor()
            .args(["identify", "-o", "json"])
            .args(service.flags());
        let output = program.args(families).output().await?;
        assert_eq!(
            (output.code, output.stderr.as_str()),
            (Some(0), ""),
            "{}",
            vector.node
        );

        let found: Value = serde_json::from_str(&output.stdout)?;
        assert_eq!(found["nodeName"], vector.node);
        for field in ["providerID", "instanceType", "region", "zone", "addresses"] {
            assert_eq!(
                found[field], vector.expect[field],
                "{field} of {}",
                vector.node
            );
        }
        assert_eq!(
            found["labels"]["topology.kubernetes.io/zone"],
            vector.expect["zone"]
        );
        for (key, value) in vector.expect["labels"].as_object().unwrap() {
            assert_eq!(&found["labels"][key], value, "{key} of {}", vector.node);
        }
    }
    Ok(())
}

#[tokio::test]
async fn nothing_is_dialled_unless_dmi_names_a_cloud() -> Result<()> {
    let service = MetadataServer::start(&Vector::named("gce/plain")?).await?;
    let dmi = Scratch::new()?;
    let identify = kubemoor()
        .args([
            "identify",
            "--metadata-endpoint",
            service.server().url(),
            "--dmi-dir",
        ])
        .arg(dmi.path());

    dmi.write("product_name", "PowerEdge R650\n")?;
    assert_eq!(identify.output().await?.stdout, "Cloud  none\n");
    assert_eq!(service.server().log().count(CallKind::Read), 0);

    dmi.write("product_name", "Google Compute Engine\n")?;
    let table = identify.output().await?.stdout;
    assert!(
        table.contains("gce://moor-plain/us-central1-b/moor-node-a1"),
        "{table}"
    );
    Ok(())
}

#[tokio::test]
async fn an_optional_item_that_fails_for_good_holds_up_nothing() -> Result<()> {
    let vector = Vector::named("azure/public-ip-from-load-balancer")?;
    for fault in [Fault::status(503), Fault::new(Effect::Stall)] {
        let service = MetadataServer::start(&vector).await?;
        service.server().inject(fault.on_path("loadbalancer"));
        let identify = kubemoor().arg("identify").args(service.flags());
        let report = identify.output().await?;
        assert_eq!(report.code, Some(0));
        assert!(report.stdout.contains("InternalIP") && !report.stdout.contains("ExternalIP"));
        assert!(report.stderr.contains("/metadata/loadbalancer"));

        let disk = Scratch::new()?;
        let file = disk.write("node.env", "")?;
        let step = kubemoor()
            .args(["kubelet", "--node-ip"])
            .args(service.flags());
        let step = step.arg("--env-file").arg(&file);
        assert_eq!(step.output().await?.code, Some(0));
        assert!(std::fs::read_to_string(file)?.contains("KUBEMOOR_NODE_IP=10."));
    }
    Ok(())
}
