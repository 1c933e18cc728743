use std::{collections::BTreeSet, sync::Arc, time::Duration};

use kubemoor_model::{
    Account, CheckedStep, CloudError, Detail, ErrorClass, Permit, Plan, PodRange, RouteStatus,
    Subject,
    routes::{RouteIntent, RouteNode, Target},
};
use kubemoor_sim::{CallKind, Cloud, Effect, Fault, Machine, NextHop, Placement, Pool, Response};
use serde_json::json;

use super::{connect_with, ids, start, take_reads};

/// Machine N has the pod CIDR 10.244.N.0/24, and an IPv6 one if it has such an address.
async fn intent_for(account: &Account, machines: &[Machine]) -> RouteIntent {
    let survey = account
        .machines
        .survey(&ids(machines), Detail::Addresses)
        .await;
    let node = |(number, machine): (usize, &Machine)| {
        let seen = survey
            .seen
            .iter()
            .find(|seen| seen.machine.provider_id.as_str() == machine.provider_id)
            .unwrap();
        let cidrs = [
            format!("10.244.{number}.0/24"),
            format!("fd00:10:244:{number}::/64"),
        ];
        RouteNode {
            name: machine.node_name.clone(),
            uid: number.to_string(),
            pod_cidrs: cidrs
                .iter()
                .take(1 + seen.machine.spare_ips.len())
                .map(|cidr| cidr.parse().unwrap())
                .collect(),
            target: Target::Machine(Arc::new(seen.machine.clone()), seen.power),
        }
    };
    RouteIntent {
        departed: Vec::new(),
        cluster_name: "kubernetes".to_owned(),
        cluster_cidrs: ["10.244.0.0/16", "fd00:10:244::/48"]
            .map(|cidr| cidr.parse().unwrap())
            .into(),
        nodes: machines.iter().enumerate().map(node).collect(),
    }
}

async fn plan(account: &Account, intent: &RouteIntent) -> Plan<CheckedStep, RouteStatus> {
    let routes = account.routes.clone().unwrap();
    let scope = routes.scopes_of(intent).remove(0);
    routes
        .read(&scope, intent)
        .await
        .unwrap()
        .plan(intent, &BTreeSet::new())
}

async fn apply(plan: Plan<CheckedStep, RouteStatus>) -> Result<(), CloudError> {
    plan.stages[0][0].apply(&Permit::unlimited()).await
}

async fn assert_settled(account: &Account, intent: &RouteIntent) {
    let plan = plan(account, intent).await;
    assert!(plan.stages.is_empty());
    assert!(
        plan.reports
            .values()
            .all(|status| *status == RouteStatus::Routed)
    );
}

#[tokio::test]
async fn one_write_adds_repairs_and_removes_and_keeps_all_that_is_not_ours() {
    let (cloud, account) = start().await;
    let machines = cloud.add_vms(
        &Pool {
            ipv6: true,
            ..Pool::new("node", Placement::Standalone)
        },
        11,
    );
    cloud.add_machine_route("10.244.0.0/24", "node-0").unwrap();
    cloud.add_machine_route("10.244.99.0/24", "node-1").unwrap();
    cloud.replace_machine("node-0").unwrap();
    let stranger = &cloud.add_vms(&Pool::new("stranger", Placement::Standalone), 1)[0];
    cloud
        .add_machine_route("10.245.1.0/24", &stranger.node_name)
        .unwrap();
    for destination in ["0.0.0.0/0", "10.244.200.0/24", "AzureMonitor"] {
        cloud.add_foreign_route(destination).unwrap();
    }
    cloud.edit_route_table(|table| {
        table["tags"] = json!({"owner": "network"});
        table["properties"]["futureSetting"] = json!({"on": true});
        table["properties"]["routes"][3]["properties"]["futureField"] = json!(7);
    });
    let intent = intent_for(&account, &machines).await;

    let overtaken = plan(&account, &intent).await;
    cloud.add_foreign_route("192.168.0.0/16").unwrap();
    assert_eq!(
        apply(overtaken).await.unwrap_err().class,
        ErrorClass::Conflict
    );

    let theirs = cloud.routes().split_off(2);
    cloud.server().log().reset();
    cloud.set_operation_time(Duration::from_millis(300));
    apply(plan(&account, &intent).await).await.unwrap();
    assert_settled(&account, &intent).await;
    assert_eq!(cloud.server().log().count(CallKind::Write), 1);

    let routes = cloud.routes();
    assert_eq!((routes.len(), &routes[..5]), (5 + 22, &theirs[..]));
    for name in ["node-0____102440024", "node-0____fd001024464"] {
        let route = routes
            .iter()
            .find(|route| route.raw["name"] == name)
            .unwrap();
        assert_eq!(route.next_hop, NextHop::Machine("node-0".to_owned()));
    }
    let table = cloud.route_table().unwrap();
    assert_eq!(
        (
            &table["tags"]["owner"],
            &table["properties"]["futureSetting"]["on"]
        ),
        (&json!("network"), &json!(true))
    );
}

#[tokio::test]
async fn a_missing_table_is_made_and_a_failed_or_refused_write_settles_nothing() {
    let (cloud, _) = start().await;
    let account = connect_with(&cloud, json!({"tags": "team=docks"}));
    let intent = intent_for(&account, &cloud.add_machines(3)).await;
    cloud.delete_route_table();

    cloud.cap_routes(2);
    let full = apply(plan(&account, &intent).await).await.unwrap_err();
    assert!(account.routes.as_ref().unwrap().is_full(&full), "{full}");

    cloud.cap_routes(3);
    cloud.fail_next_operation("InternalServerError");
    let failed = apply(plan(&account, &intent).await).await.unwrap_err();
    assert_eq!(failed.class, ErrorClass::OutcomeUnknown);
    let again = plan(&account, &intent).await;
    assert!(
        again
            .reports
            .values()
            .all(|status| matches!(status, RouteStatus::Waiting(_)))
    );

    apply(again).await.unwrap();
    assert_settled(&account, &intent).await;
    assert_eq!(cloud.routes().len(), 3);
    assert_eq!(
        cloud.route_table().unwrap()["tags"],
        json!({"team": "docks"})
    );
}

#[tokio::test]
async fn a_write_is_followed_to_its_end_however_azure_reports_progress() {
    let (cloud, account) = start().await;
    let intent = intent_for(&account, &cloud.add_machines(1)).await;
    let plan = plan(&account, &intent).await;
    let server = cloud.server();
    let write = async |replies: Vec<Response>| {
        server.log().reset();
        let calls = replies.len();
        replies
            .into_iter()
            .for_each(|reply| server.inject(Fault::respond(reply).times(1)));
        let outcome = plan.stages[0][0].apply(&Permit::unlimited()).await;
        assert_eq!(server.log().calls().len(), calls);
        outcome.map_err(|error| error.class)
    };
    let state =
        |state: &str| Response::json(200, &json!({"properties": {"provisioningState": state}}));
    let accepted = |header, origin: &str| {
        Response::empty(202).with_header(header, format!("{origin}/progress"))
    };
    let (by_location, by_operation) = (
        accepted("location", server.url()),
        accepted("azure-asyncoperation", server.url()),
    );
    let ended = |status: &str, code: &str| {
        Response::json(200, &json!({"status": status, "error": {"code": code}}))
    };

    assert_eq!(write(vec![state("Succeeded")]).await, Ok(()));
    assert_eq!(
        write(vec![
            state("Updating"),
            state("Updating"),
            state("Succeeded")
        ])
        .await,
        Ok(())
    );
    assert_eq!(
        write(vec![state("Updating"), state("Failed")]).await,
        Err(ErrorClass::OutcomeUnknown)
    );
    assert_eq!(
        write(vec![
            by_location.clone(),
            Response::empty(202),
            Response::empty(200)
        ])
        .await,
        Ok(())
    );
    assert_eq!(
        write(vec![by_location, Response::empty(400)]).await,
        Err(ErrorClass::Invalid)
    );
    assert_eq!(
        write(vec![by_operation.clone(), ended("Failed", "RouteConflict")]).await,
        Err(ErrorClass::Invalid)
    );
    assert_eq!(
        write(vec![by_operation.clone(), ended("Canceled", "Canceled")]).await,
        Err(ErrorClass::Conflict)
    );
    assert_eq!(
        write(vec![by_operation, Response::empty(404)]).await,
        Err(ErrorClass::OutcomeUnknown)
    );
    assert_eq!(
        write(vec![Response::empty(500)]).await,
        Err(ErrorClass::OutcomeUnknown)
    );
    // A link to another host is not followed: the table itself is asked.
    let elsewhere = accepted("azure-asyncoperation", "https://127.0.0.1:1");
    assert_eq!(write(vec![elsewhere, state("Succeeded")]).await, Ok(()));

    server.inject(Fault::new(Effect::LoseReply).times(1));
    assert_eq!(
        apply(plan).await.unwrap_err().class,
        ErrorClass::OutcomeUnknown
    );
    assert_settled(&account, &intent).await;
}

#[tokio::test]
async fn a_name_that_someone_else_uses_holds_up_no_other_route() {
    let (cloud, account) = start().await;
    let machines = cloud.add_vms(&Pool::new("node", Placement::Standalone), 2);
    cloud.add_foreign_route("192.168.0.0/16").unwrap();
    cloud.edit_route_table(|table| {
        table["properties"]["routes"][0]["name"] = json!("NODE-0____102440024")
    });
    let plan = plan(&account, &intent_for(&account, &machines).await).await;
    assert!(matches!(
        plan.reports[&Subject::Node("node-0".to_owned())],
        RouteStatus::Refused(_)
    ));
    apply(plan).await.unwrap();
    let destinations: Vec<_> = cloud
        .routes()
        .into_iter()
        .map(|route| route.destination)
        .collect();
    assert_eq!(destinations, ["192.168.0.0/16", "10.244.1.0/24"]);
}

#[tokio::test]
async fn a_node_takes_over_neither_an_appliances_route_nor_the_subnet() {
    let (cloud, account) = start().await;
    let machines = cloud.add_vms(&Pool::new("node", Placement::Standalone), 3);
    cloud.add_machine_route("10.244.0.0/24", "node-2").unwrap();
    cloud.edit_route_table(|table| table["properties"]["routes"][0]["name"] = json!("firewall"));
    let mut intent = intent_for(&account, &machines[..2]).await;
    let std::net::IpAddr::V4(ip) = machines[1].primary_ip else {
        panic!("the primary address is IPv4");
    };
    let [a, b, c, _] = ip.octets();
    intent.nodes[1].pod_cidrs = vec![format!("{a}.{b}.{c}.240/28").parse().unwrap()];
    let plan = plan(&account, &intent).await;
    assert!(plan.stages.is_empty());
    for (status, cause) in plan.reports.values().zip(["firewall", "own network"]) {
        assert!(
            matches!(status, RouteStatus::Refused(why) if why.contains(cause)),
            "{status:?}"
        );
    }
}

#[tokio::test]
async fn pod_cidr_sizes_come_from_the_tags_of_each_kind_of_set() {
    let (cloud, account) = start().await;
    let add = |name, placement, tag: &str, value: &str| {
        let tags = vec![(format!("kubernetesNodeCIDRMask{tag}"), value.to_owned())];
        cloud.add_vms(
            &Pool {
                tags,
                ..Pool::new(name, placement)
            },
            5,
        )
    };
    let machines = [
        add("set", Placement::Uniform, "IPV4", "26"),
        add("flex", Placement::Flexible, "IPV6", "80"),
        add("avail", Placement::AvailabilitySet, "IPv4", "25"),
        add("plain", Placement::Standalone, "IPV4", "20"),
        add("typo", Placement::Uniform, "IPV4", "2x"),
    ];
    let answers = account
        .pod_ranges
        .unwrap()
        .read(&ids(&machines.concat()))
        .await;
    let sized = |v4, v6| Ok(PodRange::Sized { v4, v6 });
    let firsts: Vec<_> = answers.iter().step_by(5).cloned().collect();
    assert_eq!(
        firsts[..4],
        [
            sized(Some(26), None),
            sized(None, Some(80)),
            sized(Some(25), None),
            sized(None, None)
        ]
    );
    assert!(
        firsts[4]
            .as_ref()
            .unwrap_err()
            .message
            .contains("kubernetesNodeCIDRMaskIPV4 of typo")
    );
    assert_eq!(take_reads(&cloud), 3);
}
