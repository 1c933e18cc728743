//! What GCE asks of an internal load balancer's subnet and instance groups.

use kubemoor_model::services::Exclusion;

use super::*;

const NO_SUBNET: &str = "subnetwork-name = \"\"";

impl Project {
    /// Adds a Node whose name comes first, in the zone that has two others.
    fn add_odd_node(&mut self, name: &str, subnet: &'static str) -> String {
        let name = format!("moor-gce-node-0-{name}");
        let machine = self.gce.add_instance(&name, "europe-west1-b");
        (self.gce.edit_instance(&name, |it| it.subnet = subnet)).unwrap();
        self.edit_nodes(|nodes| nodes.insert(0, node(&machine)));
        name
    }

    fn backends(&self, ip: &str) -> BTreeSet<String> {
        self.gce.serving(ip).unwrap().backends
    }

    fn usual_nodes(&self) -> BTreeSet<String> {
        BTreeSet::from_iter(self.machines.iter().map(|it| it.node_name.clone()))
    }

    fn is_told(&self, service: &Service, words: &[&str]) -> bool {
        let mut events = self.reports[&service.subject()].events.iter();
        events.any(|event| words.iter().all(|it| event.message.contains(it)))
    }

    async fn assert_at_rest(&mut self) {
        self.writes();
        self.settle().await.unwrap();
        assert_eq!(self.writes(), 0);
    }
}

#[tokio::test]
async fn a_node_in_another_subnet_is_named_and_the_others_join() {
    for config in ["", NO_SUBNET] {
        let mut project = Project::on(Gce::start().await.unwrap(), config).await;
        let odd = project.add_odd_node("a", "balancers");
        let ip = project.serve(&internal(1)).await;
        assert_eq!(project.backends(&ip), project.usual_nodes());
        assert!(project.is_told(&internal(1), &[&odd, "subnet balancers"]));
        assert!(project.errors.is_empty(), "{:?}", project.errors);

        let usual = project.add_odd_node("b", "nodes");
        let public = project.serve(&service(2)).await;
        assert!(project.backends(&ip).contains(&usual));
        assert!(project.backends(&public).contains(&odd));
        project.assert_at_rest().await;
    }
}

#[tokio::test]
async fn a_group_keeps_its_subnet_until_its_last_member_leaves() {
    let mut project = Project::new().await;
    let ip = project.serve(&internal(1)).await;
    let newcomers = ["a", "b", "c"].map(|name| project.add_odd_node(name, "balancers"));
    project.assert_at_rest().await;

    project.edit_nodes(|nodes| {
        (nodes[3..].iter_mut()).for_each(|it| it.exclusion = Some(Exclusion::Labelled));
    });
    project.settle().await.unwrap();
    assert_eq!(project.backends(&ip), newcomers.into());
}

#[tokio::test]
async fn a_node_in_anothers_balanced_group_is_named_and_the_others_join() {
    let mut project = Project::new().await;
    // GCE objects to these two only when the backend service is made.
    let mut odd = Vec::from(["a", "b"].map(|name| project.add_odd_node(name, "nodes")));
    for name in &odd {
        project.gce.balance_elsewhere(name, name).unwrap();
    }
    project.put(internal(2));
    let ip = project.serve(&internal(1)).await;
    assert_eq!(project.backends(&ip), project.usual_nodes());

    odd.push(project.add_odd_node("c", "nodes"));
    project.gce.balance_elsewhere(&odd[2], "third").unwrap();
    let usual = project.add_odd_node("d", "nodes");
    project.settle().await.unwrap();
    assert_eq!(
        project.backends(&ip),
        &project.usual_nodes() | &[usual].into()
    );
    for (name, service) in odd.iter().zip([internal(1), internal(2), internal(1)]) {
        assert!(project.is_told(&service, &[name, "instanceInMultipleLoadBalancedIgs"]));
    }
    project.assert_at_rest().await;
}

#[tokio::test]
async fn a_node_moves_to_a_group_with_the_configured_prefix() {
    let config = "external-instance-groups-prefix = shop";
    let mut project = Project::on(Gce::start().await.unwrap(), config).await;
    let [master, other] = [0, 3].map(|index| project.machines[index].node_name.clone());
    project.gce.balance_elsewhere(&master, "shop-a").unwrap();
    let ip = project.serve(&internal(1)).await;
    assert_eq!(project.backends(&ip), project.usual_nodes());

    // The group can be a backend only once its member has left the cluster's own.
    let zone = "projects/moor-gce/zones/europe-west1-b";
    let member = link(&format!("{zone}/instances/{other}"));
    let group = serde_json::json!({"name": "shop-b", "instances": [member]});
    (project.gce).set_resource(&format!("{zone}/instanceGroups/shop-b"), Some(group));
    project.settle().await.unwrap();
    assert_eq!(project.backends(&ip), project.usual_nodes());
    assert!(project.errors.is_empty() && project.events().is_empty());
}

#[tokio::test]
async fn a_custom_network_without_a_configured_subnet_uses_that_of_most_nodes() {
    let mut project = Project::on(Gce::start().await.unwrap(), NO_SUBNET).await;
    project.add_odd_node("a", "balancers");
    let ip = project.serve(&internal(1)).await;
    assert!(ip.starts_with("10.132."));

    // An address stays where it is when the Nodes move, and a reservation names its own subnet.
    project.edit_nodes(|nodes| nodes.truncate(1));
    let edited = with_ports(internal(1), Protocol::Tcp, &[81]);
    assert_eq!(project.serve(&edited).await, ip);
    assert!(project.serve(&internal(2)).await.starts_with("10.10."));
    reserve(&project.gce, "10.132.7.7");
    let pinned = with_ip(internal(2), "10.132.7.7");
    assert_eq!(project.serve(&pinned).await, "10.132.7.7");
}

#[tokio::test]
async fn an_internal_ip_is_shared_only_with_the_purpose_for_that() {
    let mut project = Project::new().await;
    reserve(&project.gce, "10.132.7.7");
    let on = |number| {
        let pinned = with_ip(internal(number), "10.132.7.7");
        with_ports(pinned, Protocol::Tcp, &[number])
    };
    // Each finds the IP free, so it is GCE that refuses the second.
    project.put(on(1));
    project.put(on(2));
    project.settle().await.unwrap();
    let [refusal] = &project.refusals()[..] else {
        unreachable!("{:?}", project.reports)
    };
    assert!(refusal.contains("SHARED_LOADBALANCER_VIP"));

    project.edit(&format!("{REGION}/addresses/user-10-132-7-7"), |address| {
        address["purpose"] = "SHARED_LOADBALANCER_VIP".into();
    });
    project.settle().await.unwrap();
    assert_eq!(
        project.gce.serving("10.132.7.7").unwrap().ports,
        [1, 2].into()
    );
}
