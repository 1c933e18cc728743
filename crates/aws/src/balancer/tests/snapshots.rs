//! The plans and the writes for each recorded Service, pinned. `KUBEMOOR_RECORD=1` rewrites them.
//!
//! Each Service is built and deleted alone, since who writes a shared rule depends on timing.

use std::{fmt::Write as _, path::Path};

use aws_lc_rs::digest::{SHA256, digest};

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

fn shown_change(change: &Change) -> String {
    let mut text = format!("{:?} {}: {}", change.action, change.resource, change.reason);
    for it in &change.differences {
        let [from, to] = [&it.from, &it.to].map(|value| value.as_deref().unwrap_or("-"));
        write!(text, "\n    {}: {from} > {to}", it.field).unwrap();
    }
    text
}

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

fn append(
    snapshot: &mut String,
    verb: &str,
    service: &Service,
    lines: impl Iterator<Item = String>,
) {
    let mut lines: Vec<_> = lines.collect();
    lines.sort();
    writeln!(snapshot, "{verb} {}", service.subject()).unwrap();
    for line in lines {
        writeln!(
            snapshot,
            "  {}",
            line.replace(&service.balancer_name(), "BALANCER")
        )
        .unwrap();
    }
}

fn compare(name: &str, actual: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("fixtures/snapshots")
        .join(name);
    if std::env::var_os("KUBEMOOR_RECORD").is_some() {
        std::fs::write(&path, actual).unwrap();
    }
    let pinned = std::fs::read_to_string(path).unwrap();
    for (line, (actual, pinned)) in (1..).zip(actual.lines().zip(pinned.lines())) {
        assert_eq!(actual, pinned, "{name}:{line}");
    }
    assert_eq!(actual.lines().count(), pinned.lines().count(), "{name}");
}

async fn check(name: &str, corpus: Corpus) {
    let mut rig = corpus.start().await;
    let (mut plans, mut writes) = (String::new(), String::new());
    for service in corpus.services() {
        for (verb, leaving) in [("build", false), ("delete", true)] {
            match leaving {
                true => rig.put_leaving(&service),
                false => rig.put(service.clone()),
            }
            let changes = rig.planned().await.unwrap();
            assert!(changes.iter().all(|it| it.subject == service.subject()));
            append(&mut plans, verb, &service, changes.iter().map(shown_change));
            rig.writes();
            rig.settle().await.unwrap();
            let calls = rig.cloud.server().log().calls();
            let sent = calls.iter().filter(|call| call.kind == CallKind::Write);
            append(&mut writes, verb, &service, sent.map(shown_call));
        }
    }
    compare(&format!("{name}-plans.txt"), &plans);
    compare(&format!("{name}-writes.txt"), &writes);
}

#[tokio::test]
async fn the_default_corpus_is_planned_and_written_as_pinned() {
    check("default", corpus::DEFAULT).await;
}

#[tokio::test]
async fn the_shared_corpus_is_planned_and_written_as_pinned() {
    check("shared", corpus::SHARED).await;
}
