//! A Node speaks only for its own machine.

use super::*;

#[tokio::test]
async fn an_address_that_a_node_only_claims_is_neither_opened_nor_altered() {
    for corpus in [&BY_INTERFACE, &BY_ADDRESS] {
        let mut azure = AzureRig::start(corpus).await;
        let twin = azure.add_twin();
        let outsider = azure.cloud.add_machines(1).remove(0);
        azure.want("web", &format!("TCP/80 {TO_NODES}"));
        azure.want("db", &format!("TCP/5432 internal range=10.1.0.0/16 {DENY}"));
        azure.settle().await;
        let (database, theirs) = (azure.ingress("db").remove(0), azure.cloud.belongings());
        let count = |azure: &AzureRig, address: &str| {
            azure
                .security_rules()
                .matches(&format!("\"{address}\""))
                .count()
        };
        for address in [twin, database.clone(), outsider.primary_ip.to_string()] {
            let entries = count(&azure, &address);
            for liar in [0, 2] {
                let truth = azure.intent.nodes.to_vec();
                for nodes in [None, Some(truth)] {
                    azure.edit_nodes(|all| match nodes {
                        None => all[liar].internal_ips = vec![address.parse().unwrap()],
                        Some(truth) => *all = truth,
                    });
                    azure.settle().await;
                    azure.assert_all_served();
                    assert_eq!(count(&azure, &address), entries, "{address}");
                    assert!(!azure.backends("web").contains(&outsider.node_name));
                }
            }
        }
        assert_eq!(azure.backends("web").len(), 4);
        assert!(!azure.cloud.admits(INSIDER, &database, 5432));
        assert_eq!(azure.cloud.belongings(), theirs);
    }
}

#[tokio::test]
async fn a_stale_node_keeps_no_live_machine_out() {
    for corpus in [&BY_INTERFACE, &BY_ADDRESS] {
        let mut azure = AzureRig::start(corpus).await;
        let stale = |name: &str, live: &BackendNode| BackendNode {
            name: name.into(),
            exclusion: Some(Exclusion::Labelled),
            ..live.clone()
        };
        azure.edit_nodes(|nodes| nodes.insert(0, stale("a-stale", &nodes[2])));
        azure.want("web", &format!("TCP/80 {TO_NODES}"));
        azure.settle().await;
        assert_eq!(azure.backends("web").len(), 4);
        azure.edit_nodes(|nodes| nodes.push(stale("z-stale", &nodes[1])));
        azure.settle().await;
        assert_eq!(azure.applied, []);
        azure.edit_nodes(|nodes| nodes.retain(|node| node.exclusion.is_none()));
        azure.settle().await;
        assert_eq!(azure.applied, []);
    }
}
