//! The plans and the writes for each recorded Service, pinned. `KUBEMOOR_RECORD=1` rewrites them.
//!
//! Each Service is built and deleted alone, since who writes a shared rule depends on timing.

use std::convert::identity;

use aws_lc_rs::digest::{SHA256, digest};
use kubemoor_rig::Snapshot;

use super::{corpus::Corpus, *};

/// The parameters that say what a call is aimed at, the most specific first.
const TARGETS: [&str; 8] = [
    "ListenerArn",
    "TargetGroupArn",
    "LoadBalancerArn",
    "LoadBalancerName",
    "LoadBalancerNames.member.1",
    "GroupId",
    "GroupName",
    "Name",
];

/// A write as its action, its target and a digest of all its parameters.
fn shown_call(call: &kubemoor_sim::Call) -> String {
    let form: BTreeMap<_, _> = form_urlencoded::parse(&call.request.body).collect();
    let target = TARGETS.iter().find_map(|name| form.get(*name)).unwrap();
    let body = digest(&SHA256, format!("{form:?}").as_bytes());
    format!(
        "{} {} {}",
        call.operation,
        target.rsplit(':').next().unwrap(),
        hex::encode(&body.as_ref()[..4])
    )
}

async fn check(name: &str, corpus: Corpus) {
    let mut rig = corpus.start().await;
    let (mut plans, mut writes) = (Snapshot::default(), Snapshot::default());
    for service in corpus.services() {
        for (verb, leaving) in [("build", false), ("delete", true)] {
            match leaving {
                true => rig.put_leaving(&service),
                false => rig.put(service.clone()),
            }
            let changes = rig.planned().await.unwrap();
            assert!(changes.iter().all(|it| it.subject == service.subject()));
            plans.add(verb, &service, changes.iter().map(Snapshot::show), identity);
            rig.writes();
            rig.settle().await.unwrap();
            let calls = rig.cloud.server().log().calls();
            let sent = calls.iter().filter(|call| call.kind == CallKind::Write);
            writes.add(verb, &service, sent.map(shown_call), identity);
        }
    }
    for (snapshot, kind) in [(plans, "plans"), (writes, "writes")] {
        let name = format!("{name}-{kind}.txt");
        (snapshot.assert_pinned(env!("CARGO_MANIFEST_DIR"), &name)).unwrap();
    }
}

#[tokio::test]
async fn the_default_corpus_is_planned_and_written_as_pinned() {
    check("default", corpus::DEFAULT).await;
}

#[tokio::test]
async fn the_shared_corpus_is_planned_and_written_as_pinned() {
    check("shared", corpus::SHARED).await;
}
