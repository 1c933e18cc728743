//! Connecting, and the tokens that need no environment variable.

use std::time::Duration;

use kubemoor_model::{ConnectError, Verdict};
use kubemoor_sim::{
    CallKind, Cloud, Effect, Fault,
    gce::{Gce, SECRET},
};

use crate::{account, calls, connect_to, ids};

#[tokio::test]
async fn asks_metadata_only_for_what_the_config_leaves_out() {
    let gce = Gce::start().await.unwrap();
    let account = account(&gce, "local-zone =").await;
    assert_eq!(account.name, "GCE project moor-gce in europe-west1");
    assert_eq!(gce.server().log().calls().len(), 1);

    gce.server().inject(Fault::status(404));
    let failure = connect_to(&gce, gce.config() + "project-id =").await.err();
    assert!(matches!(failure, Some(ConnectError::Cloud(e)) if e.message.contains("project-id")));
}

#[tokio::test]
async fn one_token_serves_all_calls_until_it_is_rejected_or_old() {
    let gce = Gce::start().await.unwrap();
    let vms = ids(&gce.add_machines(10));
    let machines = account(&gce, "").await.machines;
    let all_running = vec![Verdict::Running; 10];
    assert_eq!(machines.verify(&vms).await, all_running);
    assert_eq!(calls(&gce, "metadata.token"), 1);

    gce.revoke_tokens();
    assert_eq!(machines.verify(&vms).await, all_running);
    assert_eq!(calls(&gce, "metadata.token"), 2);

    gce.set_token_lifetime(Duration::from_secs(1));
    gce.revoke_tokens();
    let _ = machines.probe().await;
    gce.set_token_lifetime(Duration::from_secs(3600));
    tokio::time::sleep(Duration::from_secs(1)).await;
    gce.server().log().reset();
    assert_eq!(machines.verify(&vms).await, all_running);
    assert_eq!(gce.server().log().count(CallKind::Read), 10);
}

#[tokio::test]
async fn a_slow_metadata_server_is_waited_for() {
    let gce = Gce::start().await.unwrap();
    let slow = Fault::new(Effect::Delay(Duration::from_millis(2700)));
    gce.server().inject(slow.on_kind(CallKind::SignIn));
    assert_eq!(account(&gce, "").await.machines.probe().await, Ok(None));
}

#[tokio::test]
async fn a_missing_service_account_is_no_missing_instance() {
    let gce = Gce::start().await.unwrap();
    let vms = ids(&gce.add_machines(1));
    gce.server()
        .inject(Fault::status(404).on_kind(CallKind::SignIn));
    let verdicts = account(&gce, "").await.machines.verify(&vms).await;
    assert!(matches!(&verdicts[0], Verdict::Unknown(e) if e.message.contains("service account")));
}

#[tokio::test]
async fn trades_the_vms_token_at_token_url() {
    let gce = Gce::start().await.unwrap();
    let url = format!("token-url = {}/token-url\n", gce.server().url());
    let account_with = async |body| account(&gce, &format!("{url}token-body = {body}")).await;
    let machines = account_with(SECRET).await.machines;
    assert_eq!(machines.probe().await, Ok(None));
    gce.revoke_tokens();
    assert_eq!(machines.probe().await, Ok(None));
    assert_eq!(calls(&gce, "token-url"), 2);

    let refusal = account_with("hunter2").await.machines.probe().await;
    let message = refusal.unwrap_err().message;
    assert!(message.contains("token-url") && !message.contains("hunter2"));
}
