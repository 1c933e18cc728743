//! The metadata services refuse what the real ones refuse.

use anyhow::Result;
use kubemoor_sim::{MetadataServer, Vector};

async fn status(service: &MetadataServer, target: &str, header: (&str, &str)) -> Result<u16> {
    let client = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .build()?;
    let (method, path) = target.split_once(' ').unwrap_or_default();
    let request = client.request(method.parse()?, format!("{}{path}", service.server().url()));
    Ok(request
        .header(header.0, header.1)
        .send()
        .await?
        .status()
        .as_u16())
}

#[tokio::test]
async fn aws_demands_a_token() -> Result<()> {
    let service = MetadataServer::start(&Vector::named("aws/plain")?).await?;
    let ttl = "x-aws-ec2-metadata-token-ttl-seconds";
    for (target, header, wanted) in [
        ("PUT /latest/api/token", (ttl, "60"), 200),
        ("PUT /latest/api/token", (ttl, "21601"), 400),
        ("PUT /2022-09-24/api/token", (ttl, "60"), 403),
        (
            "GET /latest/meta-data/mac",
            ("x-aws-ec2-metadata-token", "guess"),
            401,
        ),
    ] {
        assert_eq!(status(&service, target, header).await?, wanted, "{target}");
    }
    Ok(())
}

#[tokio::test]
async fn azure_demands_its_header_a_version_and_a_format() -> Result<()> {
    let service = MetadataServer::start(&Vector::named("azure/vmss-flex")?).await?;
    service.grant_identity("secret");
    for (query, marked, wanted) in [
        ("instance?api-version=2021-10-01", "true", 200),
        ("instance?api-version=2021-10-01", "no", 400),
        ("instance", "true", 400),
        ("instance/compute/zone?api-version=2021-10-01", "true", 400),
        ("loadbalancer?api-version=2020-10-01", "true", 404),
        ("identity/oauth2/token?api-version=2018-02-01", "true", 400),
        (
            "identity/oauth2/token?api-version=2018-02-01&resource=r",
            "true",
            200,
        ),
    ] {
        let target = format!("GET /metadata/{query}");
        assert_eq!(
            status(&service, &target, ("metadata", marked)).await?,
            wanted,
            "{query}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn gce_demands_its_header_and_waits_only_on_what_exists() -> Result<()> {
    let service = MetadataServer::start(&Vector::named("gce/plain")?).await?;
    service.grant_identity("secret");
    for (query, flavor, wanted) in [
        ("machine-type", "Google", 200),
        ("machine-type", "none", 403),
        ("service-accounts/default/token", "Google", 200),
        ("attributes/?wait_for_change=true", "Google", 400),
        (
            "attributes/?wait_for_change=true&recursive=true&last_etag=0",
            "Google",
            200,
        ),
        ("attributes/unset?wait_for_change=true", "Google", 404),
    ] {
        let target = format!("GET /computeMetadata/v1/instance/{query}");
        assert_eq!(
            status(&service, &target, ("metadata-flavor", flavor)).await?,
            wanted,
            "{query}"
        );
    }
    Ok(())
}
