//! Starts that fail before the cluster is needed.

use std::path::Path;

use anyhow::Result;
use kubemoor_lab::{Port, Program};
use kubemoor_sim::{AwsCloud, Cloud, MetadataServer, Vector};

use super::{pointed_at, with_config};
use crate::kubemoor;

fn controller(folder: &Path, closed: &Port, config: &str) -> Result<Program> {
    let kubeconfig = folder.join("kubeconfig");
    let text = format!(
        "current-context: c\ncontexts: [{{name: c, context: {{cluster: c}}}}]\n\
         clusters: [{{name: c, cluster: {{server: '{}'}}}}]\n",
        closed.url("http")
    );
    std::fs::write(&kubeconfig, text)?;
    with_config(
        pointed_at(kubemoor().arg("controller"), &kubeconfig),
        folder,
        config,
    )
}

#[tokio::test]
async fn one_hop_too_far_the_message_names_the_cure() -> Result<()> {
    let (folder, closed, cloud) = (
        tempfile::tempdir()?,
        Port::reserve()?,
        AwsCloud::start().await?,
    );
    let metadata = MetadataServer::start(&Vector::of(&cloud.add_machines(1)[0])?).await?;
    metadata.limit_hops();
    let program = controller(folder.path(), &closed, &cloud.config(""))?;
    let output = program
        .env("AWS_EC2_METADATA_SERVICE_ENDPOINT", metadata.server().url())
        .output()
        .await?;
    assert_eq!(output.code, Some(1), "{}", output.stderr);
    for words in ["for lack of credentials", "hop limit", "host networking"] {
        assert!(output.stderr.contains(words), "{}", output.stderr);
    }
    assert!(cloud.server().log().calls().is_empty());
    Ok(())
}

#[tokio::test]
async fn a_bad_setting_is_named() -> Result<()> {
    let (folder, closed) = (tempfile::tempdir()?, Port::reserve()?);
    let complete = "[Global]\nZone=eu-west-1a\nVPC=vpc-1\nKubernetesClusterID=shop\n";
    let good = controller(folder.path(), &closed, complete)?
        .env("AWS_ACCESS_KEY_ID", "id")
        .env("AWS_SECRET_ACCESS_KEY", "secret");
    for (program, words) in [
        (
            controller(folder.path(), &closed, "[Global]\nNodeIPFamilies=dual")?,
            "line 2: NodeIPFamilies",
        ),
        (
            good.clone()
                .env("AWS_CA_BUNDLE", folder.path().join("kubeconfig")),
            "PEM",
        ),
        (
            good.env("AWS_ENDPOINT_URL_EC2", "ec2.example"),
            "AWS_ENDPOINT_URL_EC2",
        ),
    ] {
        let output = program.output().await?;
        assert_eq!(output.code, Some(2), "{}", output.stderr);
        assert!(output.stderr.contains(words), "{}", output.stderr);
    }
    Ok(())
}
