use kubemoor_model::{Detail, ProviderId, Verdict};
use kubemoor_sim::{CallKind, Cloud, Fault, Placement, Pool, Response, Trouble};
use serde_json::json;

use super::{connect_with, ids, start, take_reads};

fn words(verdicts: Vec<Verdict>) -> Vec<&'static str> {
    let word = |verdict| match verdict {
        Verdict::Running => "running",
        Verdict::Stopped => "stopped",
        Verdict::Gone(_) => "gone",
        Verdict::Unknown(_) => "unknown",
    };
    verdicts.into_iter().map(word).collect()
}

#[tokio::test]
async fn a_direct_read_decides_whatever_listings_show() {
    let (cloud, account) = start().await;
    for (name, placement) in [
        ("plain", Placement::Standalone),
        ("flex", Placement::Flexible),
        ("set", Placement::Uniform),
    ] {
        cloud.set_stale_listings(true);
        let machines = cloud.add_vms(&Pool::new(name, placement), 4);
        cloud.delete_machine(&machines[0].node_name).unwrap();
        cloud.stop_machine(&machines[1].node_name).unwrap();
        cloud
            .set_vm_state(&machines[2].node_name, "Deleting", "running")
            .unwrap();
        assert!(
            account
                .machines
                .survey(&ids(&machines), Detail::Power)
                .await
                .seen
                .iter()
                .all(|seen| !ids(&machines).contains(&seen.machine.provider_id))
        );
        assert_eq!(
            words(account.machines.verify(&ids(&machines)).await),
            ["gone", "stopped", "gone", "running"]
        );
    }
}

#[tokio::test]
async fn a_vanished_set_or_group_is_asked_about_once() {
    let (cloud, account) = start().await;
    let set = Pool::new("set", Placement::Uniform);
    let in_set = cloud.add_vms(&set, 30);
    let in_group = cloud.add_vms(
        &Pool {
            group: "annex".to_owned(),
            ..Pool::new("plain", Placement::Standalone)
        },
        30,
    );
    cloud.delete_pool(&set);
    cloud.delete_group("annex");
    let verdicts = account
        .machines
        .verify(&ids(&[in_set, in_group].concat()))
        .await;
    assert!(
        matches!(&verdicts[59], Verdict::Gone(evidence) if evidence.statement.contains("ResourceGroupNotFound"))
    );
    assert_eq!(words(verdicts), ["gone"; 60]);
    assert_eq!(take_reads(&cloud), 2);
    account.machines.probe().await.unwrap();
}

#[tokio::test]
async fn no_error_becomes_gone() {
    let (cloud, account) = start().await;
    let machines = cloud.add_machines(1);
    cloud.delete_machine(&machines[0].node_name).unwrap();
    let wanted = ids(&machines);
    let coded = |status, code: &str| {
        Response::json(status, &json!({"error": {"code": code, "message": "no"}}))
    };
    for reply in [
        coded(404, "SubscriptionNotFound"),
        coded(404, "SomethingNew"),
        coded(403, "ResourceNotFound"),
        coded(400, "NotFound"),
        Response::new(404, "text/html", "<h1>NotFound</h1>"),
        Response::empty(404),
        Response::empty(302).with_header("location", "/"),
    ] {
        cloud
            .server()
            .inject(Fault::respond(reply.clone()).on_kind(CallKind::Read));
        assert_eq!(
            words(account.machines.verify(&wanted).await),
            ["unknown"],
            "{reply:?}"
        );
        assert_eq!(
            account
                .machines
                .survey(&wanted, Detail::Power)
                .await
                .failed
                .len(),
            1
        );
        cloud.server().clear_faults();
    }
    for step in ["GetEndpoints", "GetToken"] {
        cloud.server().inject(
            Fault::respond(coded(404, "ResourceNotFound"))
                .on_operation(step)
                .times(1),
        );
        assert_eq!(
            words(
                connect_with(&cloud, json!({}))
                    .machines
                    .verify(&wanted)
                    .await
            ),
            ["unknown"]
        );
    }
    let flexible_member = ProviderId::new(format!("{}4be19c", wanted[0]));
    assert_eq!(
        words(
            account
                .machines
                .verify(&[flexible_member, wanted[0].clone()])
                .await
        ),
        ["unknown", "gone"]
    );

    assert!(
        connect_with(&cloud, json!({"resourceGroup": "mistyped"}))
            .machines
            .probe()
            .await
            .is_err()
    );
    cloud.set_trouble(Trouble::WrongAccount);
    assert!(account.machines.probe().await.is_err());
}

#[tokio::test]
async fn a_vm_whose_bucket_is_spent_holds_up_no_other() {
    let (cloud, account) = start().await;
    let both = ids(&cloud.add_machines(2));
    let mut reads = 0;
    let error = loop {
        reads += 1;
        if let Verdict::Unknown(error) = account.machines.verify(&both[..1]).await.remove(0) {
            break error;
        }
        assert!(reads < 100, "the bucket never empties");
    };
    assert!(
        reads > 36 && error.class == kubemoor_model::ErrorClass::Busy,
        "{reads} {error}"
    );
    assert!(matches!(
        account.machines.verify(&both).await[1],
        Verdict::Running
    ));
}
