//! Services that fail, stall or answer with something else.

use std::time::Duration;

use anyhow::Result;
use kubemoor_metadata::{NameRule, retry};
use kubemoor_sim::{CallKind, Effect, Fault, Response};

use crate::serve_named;

const PATIENCE: Duration = Duration::from_secs(120);

/// Whichever of its calls is hit, a read fails or has a gap, and names the URL.
#[tokio::test]
async fn no_failed_call_passes_for_an_absent_value() -> Result<()> {
    let page = Response::new(200, "text/html", "<!DOCTYPE html><title>Sign in</title>");
    let faults = [
        (Fault::status(500), "500"),
        (Fault::status(302), "302"),
        (Fault::respond(page), "HTML"),
        (Fault::respond(Response::text(200, "a\nB=c")), "not"),
        (
            Fault::respond(Response::text(200, "a".repeat(2 << 20))),
            "limit",
        ),
        (Fault::new(Effect::CutBody), "cut off"),
        (Fault::status(200), "empty"),
    ];
    for vector in ["aws/dual-stack", "azure/dual-stack", "gce/dual-stack"] {
        let (service, reader) = serve_named(vector).await?;
        reader.machine("n").await?;
        let calls = service.server().log().calls();
        let reads = calls.iter().filter(|call| call.kind == CallKind::Read);
        for (index, call) in reads.enumerate() {
            for (fault, cause) in &faults {
                let path = &call.request.path;
                // Each of AWS's other items may be empty.
                let essential = ["instance-id", "instance-type", "availability-zone", "macs/"];
                let may_be_empty = !essential.iter().any(|item| path.ends_with(item));
                if *cause == "empty" && vector.starts_with("aws") && may_be_empty {
                    continue;
                }
                let (service, reader) = serve_named(vector).await?;
                service
                    .server()
                    .inject(fault.clone().on_kind(CallKind::Read).after(index).times(1));
                let error = match reader.machine_again("n").await {
                    Ok(mut reading) => reading.gaps.pop().expect(path).error.to_string(),
                    Err(error) => error.to_string(),
                };
                let url = format!("{}{path}", service.server().url());
                assert!(
                    error.contains(&url) && error.contains(cause),
                    "{cause}: {error}"
                );
            }
        }
    }
    Ok(())
}

const MACS: &str = "/latest/meta-data/network/interfaces/macs";

#[tokio::test]
async fn interfaces_with_no_address_change_nothing() -> Result<()> {
    for vector in [
        "aws/plain",
        "aws/dual-stack",
        "aws/ipv6-only",
        "aws/several-nics",
    ] {
        let (service, reader) = serve_named(vector).await?;
        let without = reader.machine("n").await?;
        for (mac, item, text) in [
            ("e1", "device-number", "0"),
            ("e1", "network-card", "1"),
            ("e2", "device-number", "1"),
            ("e2", "network-card", ""),
            ("e2", "local-ipv4s", ""),
            ("e2", "ipv6s", "\n"),
            ("e3", "interface-id", "eni-0e3"),
        ] {
            service.set(&format!("{MACS}/00:00:00:00:00:{mac}/{item}"), text);
        }
        assert_eq!(reader.machine("n").await?, without, "{vector}");
    }
    Ok(())
}

#[tokio::test]
async fn an_instance_with_no_address_at_all_fails_the_read() -> Result<()> {
    let (service, reader) = serve_named("aws/gap-in-device-numbers").await?;
    for mac in ["01", "02"] {
        service.remove(&format!("{MACS}/02:00:00:00:00:{mac}/local-ipv4s"));
    }
    let primary = reader.machine("n").await?.machine.addresses.remove(0);
    assert_eq!(primary.address, "10.8.1.20");
    service.remove("/latest/meta-data/local-ipv4");
    let error = reader.machine("n").await.unwrap_err().to_string();
    assert!(
        error.contains("no network interface has an address"),
        "{error}"
    );
    Ok(())
}

#[tokio::test]
async fn an_optional_item_may_be_absent_empty_or_failing() -> Result<()> {
    let cases = [
        ("aws/plain", "public-ipv4"),
        ("aws/plain", "public-hostname"),
        ("aws/plain", "local-hostname"),
        ("aws/plain", "availability-zone-id"),
        ("azure/public-ip-from-load-balancer", "loadbalancer"),
        ("openstack/plain", "local-ipv4"),
    ];
    for (vector, item) in cases {
        let (service, reader) = serve_named(vector).await?;
        let whole = reader.machine("n").await?.machine;
        for status in [404, 200, 503] {
            service.server().clear_faults();
            service.server().inject(Fault::status(status).on_path(item));
            let reading = reader.machine_again("n").await?;
            assert_eq!(reading.machine.provider_id, whole.provider_id);
            assert_ne!(reading.machine, whole, "{item}");
            if status == 503 {
                assert!(reading.gaps[0].error.to_string().contains(item));
                let kept = reading.keeping(&whole.addresses).addresses;
                assert_eq!(kept.len(), whole.addresses.len(), "{item}");
                assert!(kept.iter().all(|kept| whole.addresses.contains(kept)));
            }
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_host_name_that_fails_holds_up_only_the_rules_that_need_it() -> Result<()> {
    for vector in ["aws/plain", "gce/plain"] {
        let (service, reader) = serve_named(vector).await?;
        service
            .server()
            .inject(Fault::status(503).on_path("hostname"));
        let identity = reader.identity().await?;
        identity.node_name(NameRule::Instance)?;
        let error = identity.node_name(NameRule::Hostname).unwrap_err();
        assert!(error.to_string().contains("503"), "{error}");
    }
    Ok(())
}

#[tokio::test]
async fn azure_is_retried_within_its_rate_limit() -> Result<()> {
    let (service, reader) = serve_named("azure/dual-stack").await?;
    for status in [410, 429, 503] {
        service
            .server()
            .inject(Fault::status(status).on_path("instance").times(1));
    }
    let reading = retry(PATIENCE, || reader.machine_again("n")).await?;
    assert_eq!(reading.machine.addresses.len(), 5);
    assert_eq!(service.server().log().count(CallKind::Read), 5);

    // Load only makes this slower, and so can't fail it.
    let began = std::time::Instant::now();
    for _ in 0..3 {
        reader.machine("n").await?;
    }
    assert!(began.elapsed() >= Duration::from_secs(1));
    Ok(())
}

#[tokio::test]
async fn a_stall_ends_at_the_deadline_and_a_refusal_at_once() -> Result<()> {
    let (service, reader) = serve_named("gce/plain").await?;
    service.server().inject(Fault::status(403).times(1));
    assert!(retry(PATIENCE, || reader.identity()).await.is_err());

    service.server().inject(Fault::new(Effect::Stall));
    let error = retry(Duration::from_millis(300), || reader.identity()).await;
    let error = error.unwrap_err().to_string();
    assert!(
        error.contains("project-id") && error.contains("gave up after 300ms"),
        "{error}"
    );
    Ok(())
}

#[tokio::test]
async fn a_hop_limit_is_named_and_not_waited_out() -> Result<()> {
    let (service, reader) = serve_named("aws/plain").await?;
    service.limit_hops();
    let error = retry(PATIENCE, || reader.identity())
        .await
        .unwrap_err()
        .to_string();
    assert!(
        error.contains("hop limit") && error.contains("host networking"),
        "{error}"
    );
    assert_eq!(service.server().log().count(CallKind::SignIn), 4);
    Ok(())
}
