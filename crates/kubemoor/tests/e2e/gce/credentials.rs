//! Application Default Credentials, which only the environment can select.

use std::fs;

use anyhow::Result;
use kubemoor_lab::{Lab, NodeFixture, Rights};
use kubemoor_sim::{
    Cloud,
    gce::{Gce, SECRET},
};
use serde_json::json;

use super::on_gce;
use crate::kubemoor;

#[tokio::test]
async fn each_kind_of_credentials_file_signs_in() -> Result<()> {
    let (lab, gce) = (Lab::start().await?, Gce::start().await?);
    let user = lab.user("controller", Rights::controller("gce")).await?;
    let [config, file, subject] = ["adc.conf", "adc.json", "jwt"].map(|f| lab.folder().join(f));
    fs::write(&config, gce.config() + "token-url = nil\n")?;
    fs::write(&subject, SECRET)?;
    let without_file = on_gce(kubemoor().arg("controller"), &gce, &user, lab.folder())?
        .arg("--cloud-config")
        .arg(&config);
    let with_file = (without_file.clone()).env("GOOGLE_APPLICATION_CREDENTIALS", &file);
    let joins = async || {
        let name = gce.add_machines(1).remove(0).node_name;
        lab.create_node(NodeFixture::new(&name)).await?;
        lab.wait_initialized(&name).await
    };

    let token_url = format!("{}/oauth/token", gce.server().url());
    let login = json!({
        "type": "authorized_user",
        "client_id": "id",
        "client_secret": "secret",
        "refresh_token": SECRET,
        "token_uri": token_url,
    });
    let federation = json!({
        "type": "external_account",
        "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/p/providers/k",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": token_url,
        "credential_source": {"file": subject},
    });
    for credentials in [gce.service_account_key()?, login, federation] {
        fs::write(&file, format!("\u{feff}{credentials:#}"))?;
        let controller = with_file.spawn()?;
        joins().await?;
        gce.revoke_tokens();
        joins().await?;
        assert!(!controller.terminate().await?.stderr.contains(SECRET));
    }
    assert_eq!(gce.server().log().count_of("metadata.token"), 0);

    let wrong = json!({"type": "authorized_user", "client_id": 8675309});
    fs::write(&file, wrong.to_string())?;
    let refusal = with_file.output().await?;
    assert_eq!(refusal.code, Some(2), "{}", refusal.stderr);
    assert!(refusal.stderr.contains("adc.json") && !refusal.stderr.contains("8675309"));
    assert!(refusal.stderr.contains("client_id is not text"));

    let _controller = without_file.spawn()?;
    joins().await?;
    assert_eq!(gce.server().log().count_of("metadata.token"), 1);
    Ok(())
}
