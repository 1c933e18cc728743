//! What AWS does to a controller.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kubemoor_lab::ServiceFixture;
use kubemoor_sim::{
    AwsCloud, Balancing, CallKind, Cloud, Effect, Fault, Filtering, Request, Response, Trouble,
};
use serde_json::{Value, json};

use super::any_cloud;

type Stage<'a> = super::Stage<'a, AwsCloud>;

cases!(AwsCloud:
    any_cloud::a_restarted_machine_loses_its_taints,
    any_cloud::a_service_that_was_never_built_can_be_deleted,
    listings_are_three_seconds_old,
    an_instance_runs_only_after_its_node_has_joined,
    a_full_group_meets_a_new_node_port,
    a_listener_reads_back_otherwise,
    a_classic_twin_has_leaked,
    another_controllers_service_has_the_finalizer,
    one_instance_is_stopped,
    one_running_instance_is_refused,
    the_only_subnet_is_replaced,
    a_subnet_with_a_lower_id_is_tagged,
    the_log_bucket_is_denied,
);

const PREFIX: &str = "service.beta.kubernetes.io/aws-load-balancer-";
const CLIENT: [u8; 4] = [100, 2, 0, 1];
const PLAIN_SUBNET: &str = "subnet-00000000000000002";

fn service(name: &str, annotations: &[(&str, &str)]) -> ServiceFixture {
    (annotations.iter()).fold(ServiceFixture::new(name), |service, (key, value)| {
        service.annotation(&format!("{PREFIX}{key}"), value)
    })
}

fn network(name: &str) -> ServiceFixture {
    service(name, &[("type", "nlb")])
}

impl Stage<'_> {
    async fn start_with_nodes(&mut self) -> Result<()> {
        self.join(&self.cloud.add_machines(2)).await?;
        self.start("service", &[])
    }

    /// An error unless a client gets through to the Service, which has this many backends.
    async fn carries(&self, name: &str, backends: usize) -> Result<()> {
        let address = self.address(name).await?;
        let serving = self.cloud.serving(&address).context("it is not built")?;
        ensure!(serving.backends.len() == backends, "it has {serving:?}");
        ensure!(self.cloud.admits(CLIENT.into(), &address, 80), "it is shut");
        Ok(())
    }

    async fn has_no_warning(&self, name: &str) -> Result<()> {
        let said = self.warnings("Service", name).await?;
        ensure!(said.is_empty(), "it has {said:?}");
        Ok(())
    }

    async fn annotate(&self, name: &str, key: &str, value: &str) -> Result<()> {
        let patch = json!({"metadata": {"annotations": {format!("{PREFIX}{key}"): value}}});
        self.lab.edit_service(name, patch).await.map(drop)
    }

    /// The balancer at `address`.
    fn balancer(&self, address: &str) -> Value {
        let mut all = self.cloud.balancer_resources().into_values();
        all.find(|it| it["DNSName"] == address).unwrap_or_default()
    }
}

async fn listings_are_three_seconds_old(stage: &mut Stage<'_>) -> Result<()> {
    stage.cloud.set_listing_lag(Duration::from_secs(3));
    stage.start_with_nodes().await?;
    let names = ["classic", "network"];
    for (name, service) in names
        .into_iter()
        .zip([service(names[0], &[]), network(names[1])])
    {
        stage.lab.create_service(service).await?;
        let point = format!("a new {name} Service is served");
        stage
            .soon(&point, async || stage.carries(name, 2).await)
            .await;
    }
    let log = stage.cloud.server().log();
    let is_calm = async || {
        for name in names {
            stage.has_no_warning(name).await?;
        }
        // The balancer's own group, and on the Nodes its rule, the clients' and path MTU's.
        let counts = ["CreateSecurityGroup", "AuthorizeSecurityGroupIngress"];
        let counts = counts.map(|it| log.count_of(it));
        ensure!(counts == [1, 4], "the calls are {:?}", log.summary());
        Ok(())
    };
    let point = "there is no Warning, and nothing is made twice";
    stage
        .throughout(point, Duration::from_secs(4), is_calm)
        .await;
    Ok(())
}

async fn an_instance_runs_only_after_its_node_has_joined(stage: &mut Stage<'_>) -> Result<()> {
    stage.start_with_nodes().await?;
    stage.serve(network("web")).await?;
    let (late, log) = (stage.cloud.add_machines(1), stage.cloud.server().log());
    let name = &late[0].node_name;
    stage.cloud.edit_instance(name, |it| it.state = "pending")?;
    log.reset();
    stage.join(&late).await?;
    // Only the Service controller reads subnets, and it does so after a change of Nodes.
    kubemoor_lab::until("a listing", || log.count_of("DescribeSubnets") > 0).await?;
    let point = "a starting instance earns no Warning";
    let is_calm = async || stage.has_no_warning("web").await;
    stage
        .throughout(point, Duration::from_secs(1), is_calm)
        .await;
    stage.cloud.start_machine(name)?;
    let has_joined = async || stage.carries("web", 3).await;
    stage.soon("it joins once it runs", has_joined).await;
    Ok(())
}

async fn a_full_group_meets_a_new_node_port(stage: &mut Stage<'_>) -> Result<()> {
    stage.start_with_nodes().await?;
    let ranges = Vec::from_iter((0..20).map(|n| format!("100.{}.0.0/24", 2 * n)));
    let ranges = Vec::from_iter(ranges.iter().map(String::as_str));
    stage.serve(network("web").source_ranges(&ranges)).await?;
    let ports = json!({"spec": {"ports": [{"port": 80, "nodePort": 30010}]}});
    stage.lab.edit_service("web", ports).await?;
    let has_moved = async || {
        let state = stage.cloud.balancer_resources();
        let groups = state.iter().filter(|it| it.0.starts_with("target-group/"));
        let ports = Vec::from_iter(groups.map(|it| &it.1["Port"]));
        ensure!(ports == ["30010"], "its target groups have {ports:?}");
        stage.carries("web", 2).await
    };
    stage.soon("clients reach the new port", has_moved).await;
    let is_calm = async || stage.has_no_warning("web").await;
    stage
        .throughout("there is no Warning", Duration::ZERO, is_calm)
        .await;
    Ok(())
}

fn misread(_: &Request, mut response: Response) -> Response {
    let text = String::from_utf8_lossy(&response.body);
    response.body = text
        .replace("certificate/written", "certificate/read")
        .into();
    response
}

async fn a_listener_reads_back_otherwise(stage: &mut Stage<'_>) -> Result<()> {
    let fault = Fault::new(Effect::Rewrite(misread)).on_operation("DescribeLoadBalancers");
    stage.cloud.server().inject(fault);
    stage.start_with_nodes().await?;
    let certificate = "arn:aws:acm:eu-west-1:111122223333:certificate/written";
    let web = service("web", &[("ssl-cert", certificate)]);
    stage.lab.create_service(web).await?;
    stage
        .soon("it is served", async || stage.carries("web", 2).await)
        .await;
    let is_told = async || stage.warns("Service", "web", "listener 80").await;
    stage.soon("the listener is named", is_told).await;
    let is_left = async || {
        let count = (stage.cloud.server().log()).count_of("DeleteLoadBalancerListeners");
        ensure!(count <= 1, "it was deleted {count} times");
        stage.carries("web", 2).await
    };
    stage
        .throughout("it is deleted at most once", Duration::ZERO, is_left)
        .await;
    Ok(())
}

async fn a_classic_twin_has_leaked(stage: &mut Stage<'_>) -> Result<()> {
    stage.start_with_nodes().await?;
    let address = stage.serve(network("web")).await?;
    let mut twin = stage.balancer(&stage.serve(service("model", &[])).await?);
    let name = stage.balancer(&address)["LoadBalancerName"].clone();
    let key = format!("classic/{}", name.as_str().context("it has no name")?);
    (twin["LoadBalancerName"], twin["DNSName"]) = (name, "twin.elb.amazonaws.com".into());
    let mut state = stage.cloud.balancer_resources();
    state.insert(key.clone(), twin);
    stage.cloud.set_balancer_resources(state);

    let ports = json!({"spec": {"ports": [{"port": 81}]}});
    stage.lab.edit_service("web", ports).await?;
    let is_served = async || {
        ensure!(stage.address("web").await? == address, "it has moved");
        ensure!(
            stage.cloud.admits(CLIENT.into(), &address, 81),
            "it is shut"
        );
        Ok(())
    };
    stage
        .soon("the Network balancer follows an edit", is_served)
        .await;
    stage.lab.delete_service("web").await?;
    stage.lab.wait_service_deleted("web").await?;
    let is_gone = async || {
        ensure!(
            !stage.cloud.balancer_resources().contains_key(&key),
            "it stays"
        );
        Ok(())
    };
    stage
        .throughout("the twin goes with the Service", Duration::ZERO, is_gone)
        .await;
    Ok(())
}

async fn another_controllers_service_has_the_finalizer(stage: &mut Stage<'_>) -> Result<()> {
    stage.start_with_nodes().await?;
    stage.serve(service("first", &[])).await?;
    stage.cloud.set_trouble(Trouble::Denied);
    let theirs = service("theirs", &[("type", "external")]);
    stage.lab.create_service(theirs).await?;
    let finalizers = ["service.kubernetes.io/load-balancer-cleanup"];
    let patch = json!({"metadata": {"finalizers": finalizers}});
    stage.lab.edit_service("theirs", patch).await?;
    stage.lab.delete_service("theirs").await?;
    let is_gone = async || {
        let found = stage.lab.services("default").get_opt("theirs").await?;
        ensure!(found.is_none(), "it is held");
        Ok(())
    };
    stage.soon("it goes without any right", is_gone).await;
    Ok(())
}

async fn one_instance_is_stopped(stage: &mut Stage<'_>) -> Result<()> {
    let stopped = stage.cloud.add_machines(1);
    let name = &stopped[0].node_name;
    stage.cloud.stop_machine(name)?;
    stage.join(&stopped).await?;
    stage.start_with_nodes().await?;
    stage.lab.create_service(service("web", &[])).await?;
    let is_served = async || stage.carries("web", 2).await;
    stage
        .soon("a Classic balancer gets the others", is_served)
        .await;
    let is_told = async || stage.warns("Service", "web", name).await;
    stage.soon("the Node is named", is_told).await;
    Ok(())
}

async fn one_running_instance_is_refused(stage: &mut Stage<'_>) -> Result<()> {
    let odd = stage.cloud.add_machines(1);
    let name = &odd[0].node_name;
    (stage.cloud).edit_instance(name, |it| it.instance_type = "m1.large".into())?;
    stage.join(&odd).await?;
    stage.start_with_nodes().await?;
    stage.lab.create_service(network("web")).await?;
    let is_served = async || stage.carries("web", 2).await;
    stage
        .soon("a Network balancer gets the others", is_served)
        .await;
    let is_told = async || {
        stage.warns("Service", "web", name).await?;
        stage.warns("Service", "web", "InvalidTarget").await
    };
    stage
        .soon("the Node is named with ELB's code", is_told)
        .await;
    Ok(())
}

async fn the_only_subnet_is_replaced(stage: &mut Stage<'_>) -> Result<()> {
    stage.start_with_nodes().await?;
    let address = stage
        .serve(service("web", &[("subnets", "public-b")]))
        .await?;
    stage.annotate("web", "subnets", "public-plain").await?;
    let has_moved = async || {
        let subnets = &stage.balancer(&address)["Subnets"];
        ensure!(*subnets == json!([PLAIN_SUBNET]), "it has {subnets}");
        Ok(())
    };
    stage
        .soon("the balancer moves within its zone", has_moved)
        .await;
    Ok(())
}

async fn a_subnet_with_a_lower_id_is_tagged(stage: &mut Stage<'_>) -> Result<()> {
    stage.start_with_nodes().await?;
    let address = stage.serve(service("web", &[])).await?;
    let (before, log) = (stage.balancer(&address), stage.cloud.server().log());
    (stage.cloud).set_subnet_role("public-plain", "kubernetes.io/role/elb");
    log.reset();
    stage
        .annotate("web", "connection-idle-timeout", "99")
        .await?;
    kubemoor_lab::until("a write", || log.count(CallKind::Write) > 0).await?;
    let stays = async || {
        let subnets = &stage.balancer(&address)["Subnets"];
        ensure!(*subnets == before["Subnets"], "it has {subnets}");
        Ok(())
    };
    stage
        .throughout("the balancer stays", Duration::from_secs(1), stays)
        .await;
    Ok(())
}

async fn the_log_bucket_is_denied(stage: &mut Stage<'_>) -> Result<()> {
    stage.start_with_nodes().await?;
    let log = [
        ("access-log-enabled", "true"),
        ("access-log-s3-bucket-name", "denied"),
    ];
    stage.lab.create_service(service("web", &log)).await?;
    stage
        .soon("it is served", async || stage.carries("web", 2).await)
        .await;
    let is_told = async || {
        stage
            .warns("Service", "web", "InvalidConfigurationRequest")
            .await
    };
    stage.soon("it has ELB's code", is_told).await;
    Ok(())
}
