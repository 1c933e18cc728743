//! The clouds' replies: each provider does all that it can do while the simulator's are damaged.

use std::{cell::RefCell, collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use fastrand::Rng;
use kubemoor_model::{
    AnyReconciler, Cloud, Detail, Intent, NameQuery, Permit, Power, Verdict,
    routes::{RouteIntent, RouteNode, Target},
};
use kubemoor_sim::{Effect, Fault, Request, Response, Server};
use tokio::time::{sleep, timeout};

use crate::{
    clouds::{Rig, service},
    harness::{Fuzzer, Reception, check_refusal, record},
    mutate::{Format, mutate, pick},
};

const ROUNDS: usize = 12;
/// On the paused clock. A damaged reply may ask for a longer wait than is worth sitting out.
const PATIENCE: Duration = Duration::from_secs(90);

/// What makes a Service internal on AWS, Azure and GCE, and on AWS also a Network Load Balancer.
const OTHER_KIND: [(&str, &str); 3] = [
    ("service.beta.kubernetes.io/aws-load-balancer-type", "nlb"),
    (
        "service.beta.kubernetes.io/azure-load-balancer-internal",
        "true",
    ),
    ("networking.gke.io/load-balancer-type", "Internal"),
];

struct Damage {
    rng: Rng,
    odds: u32,
    count: usize,
}

thread_local! {
    static DAMAGE: RefCell<Option<Damage>> = const { RefCell::new(None) };
}

/// Damages one in `odds` of the server's replies from now on.
pub(crate) fn damage(server: &Server, rng: Rng, odds: u32) {
    DAMAGE.set(Some(Damage {
        rng,
        odds,
        count: 0,
    }));
    server.inject(Fault::new(Effect::Rewrite(rewrite)));
}

/// Ends the damage, and says how many replies it met.
pub(crate) fn damaged() -> usize {
    DAMAGE.take().map_or(0, |damage| damage.count)
}

fn rewrite(request: &Request, mut reply: Response) -> Response {
    // A damaged address would lead the provider away from the simulator.
    let body = String::from_utf8_lossy(&reply.body);
    let marks = ["nextLink", "loginEndpoint", "token_endpoint"];
    if marks.iter().any(|mark| body.contains(mark)) {
        return reply;
    }
    DAMAGE.with_borrow_mut(|damage| {
        let Some(Damage { rng, odds, count }) = damage else {
            return reply;
        };
        if rng.u32(..*odds) > 0 {
            return reply;
        }
        *count += 1;
        if rng.u8(..12) == 0 {
            let waits = [
                "0",
                "2",
                "-1",
                "18446744073709551615",
                "Fri, 31 Dec 9999 23:59:59 GMT",
            ];
            reply.status = pick(rng, &[200, 202, 400, 401, 403, 409, 412, 429, 500, 503]);
            reply = reply.with_header("retry-after", pick(rng, &waits));
        } else {
            reply.body = mutate(rng, Format::guess(&reply.body), &reply.body).into();
        }
        let call = format!("{} {}: {}", request.method, request.path, reply.status);
        record(&call, &reply.body);
        reply
    })
}

pub(crate) async fn api(fuzzer: &mut Fuzzer, provider: &str) -> Result<()> {
    let rig = Rig::start(provider).await?;
    let undamaged = exercise(&rig, false).await?;
    assert_eq!(undamaged, Ok(()), "it fails with no damage");
    while let Some(mut rng) = fuzzer.next_case() {
        let rig = Rig::start(provider).await?;
        let (odds, other_kind) = (pick(&mut rng, &[2, 4, 8]), rng.bool());
        damage(rig.cloud.server(), rng, odds);
        fuzzer.conclude(exercise(&rig, other_kind).await?);
        fuzzer.inputs += damaged();
    }
    Ok(())
}

async fn exercise(rig: &Rig, other_kind: bool) -> Result<Reception> {
    let routes = rig.account.routes.as_ref().context("no routes")?;
    let balancers = rig.account.balancers.as_ref().context("no balancers")?;
    let nodes = timeout(PATIENCE, machines(rig)).await.unwrap_or_default();
    let mut receptions = Vec::new();
    for nodes in [nodes, Vec::new()] {
        let intent = RouteIntent {
            departed: Vec::new(),
            cluster_name: "kubernetes".into(),
            cluster_cidrs: vec!["10.244.0.0/16".parse()?],
            nodes,
        };
        receptions.push(settle(routes, &intent).await);
    }
    let annotations = OTHER_KIND.iter().filter(|_| other_kind);
    let service = service(
        annotations
            .map(|(k, v)| (k.to_string(), v.to_string()))
            .collect(),
    );
    for leaving in [false, true] {
        let intent = rig.intent(service.clone(), leaving);
        receptions.push(settle(&balancers.reconciler, &intent).await);
        if let Ok(Err(error)) = timeout(PATIENCE, balancers.provider.leftovers(&intent)).await {
            check_refusal(&error.message);
        }
    }
    Ok(receptions.into_iter().collect())
}

/// Asks all that can be asked about the machines, and returns the Nodes of those that were seen.
async fn machines(rig: &Rig) -> Vec<RouteNode> {
    let (account, ids) = (&rig.account, rig.ids());
    if let Err(error) = account.machines.probe().await {
        check_refusal(&error.message);
    }
    let verdicts = account.machines.verify(&ids).await;
    assert_eq!(verdicts.len(), ids.len());
    // On AWS, a well-formed listing without the instance does say that it is gone.
    let is_gone = |verdict: &Verdict| matches!(verdict, Verdict::Gone(_));
    assert!(
        account.cloud == Cloud::Aws || !verdicts.iter().any(is_gone),
        "{verdicts:?}"
    );

    let query = |machine: &kubemoor_sim::Machine| NameQuery {
        node_name: machine.node_name.clone(),
        group_hint: None,
    };
    let queries: Vec<_> = rig.machines.iter().map(query).collect();
    assert_eq!(
        account.machines.search(&queries).await.matches.len(),
        ids.len()
    );
    if let Some(ranges) = &account.pod_ranges {
        assert_eq!(ranges.read(&ids).await.len(), ids.len());
    }
    account.machines.survey(&ids[..1], Detail::Identity).await;
    let survey = account.machines.survey(&ids, Detail::Identity).await;
    (survey.failed.iter()).for_each(|(_, error)| check_refusal(&error.message));
    let node = |(n, id): (usize, _)| {
        let seen = survey
            .seen
            .iter()
            .find(|seen| seen.machine.provider_id == id)?;
        Some(RouteNode {
            name: rig.machines[n].node_name.clone(),
            uid: format!("0000000{n}-7b4d-4e8a-9c55-0d1e2f3a4b5c"),
            pod_cidrs: vec![format!("10.244.{n}.0/24").parse().unwrap()],
            target: Target::Machine(Arc::new(seen.machine.clone()), Power::Running),
        })
    };
    ids.iter().cloned().enumerate().filter_map(node).collect()
}

/// Reads, plans and applies as a worker does, until nothing is left to do or the rounds run out.
async fn settle<I: Intent>(reconciler: &Arc<dyn AnyReconciler<I>>, intent: &I) -> Reception {
    let round = async || {
        let mut is_done = true;
        for scope in reconciler.scopes_of(intent) {
            let observation = reconciler.clone().read(&scope, intent).await?;
            let plan = observation.plan(intent, &BTreeSet::new());
            for step in plan.stages.first().into_iter().flatten() {
                is_done = false;
                step.apply(&Permit::unlimited()).await?;
            }
        }
        Ok::<_, kubemoor_model::CloudError>(is_done)
    };
    for _ in 0..ROUNDS {
        match timeout(PATIENCE, round()).await {
            Ok(Ok(true)) => return Ok(()),
            Ok(Ok(false)) => {}
            Ok(Err(error)) => check_refusal(&error.message),
            Err(_) => break,
        }
        // Reads lag, and what was just let go is in use for a moment.
        sleep(Duration::from_secs(1)).await;
    }
    Err("it did not settle".into())
}
