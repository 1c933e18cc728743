//! Surveys, searches and verdicts.

use std::time::Duration;

use kubemoor_metadata::Metadata;
use kubemoor_model::{
    Claim, Detail, ErrorClass, IpFamily, Machine, NameQuery, ProviderId, Verdict,
};
use kubemoor_sim::{
    CallKind, Cloud, Effect, Fault, MetadataServer, Response, Trouble, Vector,
    gce::{Gce, PROJECT_NUMBER, ZONES},
};

use crate::{account, calls, ids};

fn queries<'a>(names: impl IntoIterator<Item = &'a str>) -> Vec<NameQuery> {
    let query = |name: &str| NameQuery {
        node_name: name.to_owned(),
        group_hint: None,
    };
    names.into_iter().map(query).collect()
}

#[tokio::test]
async fn claims_only_its_project_and_region() {
    let gce = Gce::start().await.unwrap();
    let machines = account(&gce, "").await.machines;
    let claim = |id| machines.claim(&ProviderId::new(id));
    assert_eq!(claim("gce://moor-gce/europe-west1-d/vm.corp"), Claim::Ours);
    for foreign in [
        "gce://other/europe-west1-b/vm",
        "gce://moor-gce/europe-west10-b/vm",
        "gce://moor-gce/europe-west1-b/VM_1",
        "metal://r1/7",
    ] {
        assert!(matches!(claim(foreign), Claim::Foreign(_)), "{foreign}");
    }
    assert!(gce.server().log().calls().is_empty());
}

#[tokio::test]
async fn a_project_number_is_resolved_on_first_use() {
    let gce = Gce::start().await.unwrap();
    let vms = ids(&gce.add_machines(1));
    let config = format!("project-id = {PROJECT_NUMBER}");
    let machines = account(&gce, &config).await.machines;
    let foreign = ProviderId::gce("other", ZONES[0], "vm");
    assert_eq!(machines.claim(&foreign), Claim::Possible);
    let verdicts = machines.verify(&[vms[0].clone(), foreign.clone()]).await;
    assert!(matches!(
        verdicts[..],
        [Verdict::Running, Verdict::Unknown(_)]
    ));
    assert!(matches!(machines.claim(&foreign), Claim::Foreign(_)));
    assert_eq!(machines.claim(&vms[0]), Claim::Ours);
    assert_eq!(calls(&gce, "projects.get"), 1);
}

#[tokio::test]
async fn reads_a_few_directly_and_lists_many() {
    let gce = Gce::start().await.unwrap();
    let vms = gce.add_machines(1600);
    let machines = account(&gce, "").await.machines;

    let survey = machines.survey(&ids(&vms[..2]), Detail::Identity).await;
    assert_eq!((survey.seen.len(), calls(&gce, "instances.get")), (2, 2));
    let (seen, vm) = (&survey.seen[1], &vms[1]);
    assert_eq!(seen.machine.provider_id.as_str(), vm.provider_id);
    assert_eq!(seen.machine.internal_ip(IpFamily::V4), Some(vm.primary_ip));
    assert_eq!(seen.machine.instance_type, vm.instance_type);
    assert_eq!(seen.machine.zone, vm.zone);
    assert_eq!(seen.machine.region, "europe-west1");
    assert!(seen.created.is_some() && seen.incarnation.is_some());

    gce.server().log().reset();
    let survey = machines.survey(&ids(&vms[..9]), Detail::Identity).await;
    assert_eq!((survey.seen.len(), survey.failed.len()), (1600, 0));
    assert!(survey.seen.contains(seen));
    assert_eq!(gce.server().log().count(CallKind::Read), 6);

    // A refresh passes over the rest of a large project.
    let survey = machines.survey(&ids(&vms[..9]), Detail::Addresses).await;
    assert_eq!(survey.seen.len(), 10);
    let scattered: Vec<_> = ids(&vms).into_iter().step_by(100).collect();
    let survey = machines.survey(&scattered, Detail::Power).await;
    assert_eq!(survey.seen.len(), scattered.len());

    let broken_page = Fault::new(Effect::CutBody).on_path("europe-west1-c/instances?");
    gce.server().inject(broken_page.after(1));
    let survey = machines.survey(&ids(&vms[..9]), Detail::Identity).await;
    let failed: Vec<_> = survey.failed.into_iter().map(|(id, _)| id).collect();
    assert_eq!(failed, ids(&[1, 4, 7].map(|n| vms[n].clone())));
}

#[tokio::test]
async fn does_without_the_right_to_list() {
    let gce = Gce::start().await.unwrap();
    let vms = ids(&gce.add_machines(9));
    let machines = account(&gce, "").await.machines;
    gce.server()
        .inject(Fault::status(403).on_operation("instances.list"));
    assert_eq!(machines.survey(&vms, Detail::Identity).await.seen.len(), 9);
    assert_eq!(machines.probe().await, Ok(None));
}

#[tokio::test]
async fn searches_the_region_by_name() {
    let gce = Gce::start().await.unwrap();
    let worker = gce.add_instance("worker-2", ZONES[1]);
    let twins = [ZONES[0], ZONES[2]].map(|zone| gce.add_instance("twin", zone));
    gce.set_listing_lag(Duration::from_secs(3600));
    let names = queries(["worker-2.c.moor.internal", "nobody", "9-lives", "twin"]);

    let single_zone = account(&gce, "multizone = false").await.machines;
    let found = single_zone.search(&names).await.matches;
    let [worker, twin] = [&worker, &twins[0]].map(|vm| Ok(Some(ProviderId::new(&*vm.provider_id))));
    assert_eq!(found, [worker, Ok(None), Ok(None), twin.clone()]);

    let multizone = account(&gce, "").await.machines;
    assert!(multizone.search(&names).await.matches[3].is_err());

    gce.server()
        .inject(Fault::status(403).on_operation("zones.list"));
    let blind = account(&gce, "").await.machines;
    let found = blind.search(&names).await.matches;
    assert!(found[0].as_ref().unwrap_err().message.contains("multizone"));
    assert_eq!(found[3], twin);
}

#[tokio::test]
async fn a_large_search_lists_and_still_finds_newcomers() {
    let gce = Gce::start().await.unwrap();
    let vms = gce.add_machines(30);
    let machines = account(&gce, "").await.machines;
    let names = queries(vms.iter().map(|vm| vm.node_name.as_str()));
    let search = machines.search(&names[..10]).await;
    assert_eq!((search.seen.len(), calls(&gce, "instances.list")), (30, 3));

    let late = gce.add_instance("late", ZONES[2]);
    let names = [&names[10..], &queries(["late"])].concat();
    let expected = ids(&[&vms[10..], &[late]].concat());
    let expected: Vec<_> = expected.into_iter().map(|id| Ok(Some(id))).collect();
    assert_eq!(machines.search(&names).await.matches, expected);
}

#[tokio::test]
async fn only_the_instances_own_404_means_gone() {
    let gce = Gce::start().await.unwrap();
    let vms = gce.add_machines(4);
    gce.stop_machine(&vms[1].node_name).unwrap();
    (gce.edit_instance(&vms[2].node_name, |vm| vm.status = "SUSPENDED")).unwrap();
    gce.delete_machine(&vms[3].node_name).unwrap();
    let machines = account(&gce, "").await.machines;
    let mut asked = ids(&vms);
    asked.push(ProviderId::gce("moor-gce", "europe-west1-z", "vm"));
    assert!(matches!(
        &machines.verify(&asked).await[..],
        [Verdict::Running, Verdict::Stopped, Verdict::Stopped, Verdict::Gone(evidence), Verdict::Unknown(_)]
            if evidence.statement.contains(&vms[3].node_name)
    ));

    let deleted = &asked[3..4];
    let class = async || match machines.verify(deleted).await.remove(0) {
        Verdict::Unknown(error) => error.class,
        other => panic!("{other:?}"),
    };
    for (trouble, expected) in [
        (Trouble::WrongAccount, ErrorClass::NotFound),
        (Trouble::Denied, ErrorClass::Denied),
        (Trouble::Down, ErrorClass::Transient),
        (Trouble::Throttled, ErrorClass::Throttled),
    ] {
        gce.set_trouble(trouble);
        let (class, probe) = tokio::join!(class(), machines.probe());
        assert_eq!((class, probe.unwrap_err().class), (expected, expected));
    }
    gce.heal();
    let page = format!("<p>No /instances/{} here", vms[3].node_name);
    let page = Response::new(404, "text/html", page);
    gce.server().inject(Fault::respond(page).times(1));
    assert_eq!(class().await, ErrorClass::NotFound);
    gce.server()
        .inject(Fault::respond(Response::text(200, "{}")));
    assert_eq!(class().await, ErrorClass::Transient);
}

#[tokio::test]
async fn metadata_and_the_api_agree_on_a_machine() {
    let gce = Gce::start().await.unwrap();
    let vms = gce.add_machines(1);
    let machines = account(&gce, "").await.machines;
    let survey = machines.survey(&ids(&vms), Detail::Identity).await;

    let server = MetadataServer::start(&Vector::of(&vms[0]).unwrap())
        .await
        .unwrap();
    let endpoint = Some(server.server().url().parse().unwrap());
    let metadata = Metadata::new(kubemoor_model::Cloud::Gce, endpoint, &[]).unwrap();
    let from_metadata = metadata.machine(&vms[0].node_name).await.unwrap().machine;
    let identity = |machine: &Machine| {
        let primary = machine.addresses.first().cloned();
        (
            machine.provider_id.clone(),
            machine.node_labels(true),
            primary,
        )
    };
    assert_eq!(identity(&from_metadata), identity(&survey.seen[0].machine));
}
