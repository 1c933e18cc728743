//! The plans and the writes for each recorded Service, pinned. `KUBEMOOR_RECORD=1` rewrites them.
//!
//! Each Service is built and deleted alone, since who writes what they share depends on timing.

use std::{fmt::Write as _, path::Path};

use kubemoor_model::Change;

use super::{corpus::corpus, *};

fn shown_change(change: &Change) -> String {
    let mut text = format!("{:?} {}: {}", change.action, change.resource, change.reason);
    for it in &change.differences {
        let [from, to] = [&it.from, &it.to].map(|value| value.as_deref().unwrap_or("-"));
        write!(text, "\n    {}: {from} > {to}", it.field).unwrap();
    }
    text
}

/// A write as its operation, its target and a digest of its body.
fn shown_call(call: &kubemoor_sim::Call, origin: &str) -> String {
    let body: Value = serde_json::from_slice(&call.request.body).unwrap_or_default();
    let path = call.request.path.split('?').next().unwrap();
    let target = path.split_once("/projects/").unwrap().1;
    let text = body.to_string().replace(origin, "");
    let digest = text.bytes().fold(0_u32, |sum, byte| {
        sum.wrapping_mul(31).wrapping_add(byte.into())
    });
    format!("{} projects/{target} {digest:08x}", call.operation)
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
        let line = line.replace(&service.balancer_name(), "BALANCER");
        let line = line
            .replace(CLUSTER_ID, "ID")
            .replace("projects/moor-gce/", "");
        writeln!(snapshot, "  {}", line.replace("regions/europe-west1/", "")).unwrap();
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

#[tokio::test]
async fn the_corpus_is_planned_and_written_as_pinned() {
    let mut project = Project::new().await;
    let (mut plans, mut writes) = (String::new(), String::new());
    for service in corpus(&project.gce) {
        project.put(service.clone());
        for verb in ["build", "delete"] {
            append(
                &mut plans,
                verb,
                &service,
                project.planned().await.unwrap().iter().map(shown_change),
            );
            project.writes();
            project.settle().await.unwrap();
            let (calls, origin) = (
                project.gce.server().log().calls(),
                project.gce.server().url(),
            );
            let sent = calls.iter().filter(|call| call.kind == CallKind::Write);
            append(
                &mut writes,
                verb,
                &service,
                sent.map(|call| shown_call(call, origin)),
            );
            if verb == "build" {
                project.delete(&service.subject());
            }
        }
    }
    compare("plans.txt", &plans);
    compare("writes.txt", &writes);
}
