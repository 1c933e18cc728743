//! The plans and the writes for each recorded Service, pinned. `KUBEMOOR_RECORD=1` rewrites them.
//!
//! Each Service is built and deleted alone, since who writes what they share depends on timing.

use kubemoor_rig::Snapshot;

use super::{corpus::corpus, *};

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

fn shorten(line: String) -> String {
    (line.replace(CLUSTER_ID, "ID"))
        .replace("projects/moor-gce/", "")
        .replace("regions/europe-west1/", "")
}

#[tokio::test]
async fn the_corpus_is_planned_and_written_as_pinned() {
    let mut project = Project::new().await;
    let (mut plans, mut writes) = (Snapshot::default(), Snapshot::default());
    for service in corpus(&project.gce) {
        project.put(service.clone());
        for verb in ["build", "delete"] {
            let changes = project.planned().await.unwrap();
            plans.add(verb, &service, changes.iter().map(Snapshot::show), shorten);
            project.writes();
            project.settle().await.unwrap();
            let (calls, origin) = (
                project.gce.server().log().calls(),
                project.gce.server().url(),
            );
            let sent = calls.iter().filter(|call| call.kind == CallKind::Write);
            let sent = sent.map(|call| shown_call(call, origin));
            writes.add(verb, &service, sent, shorten);
            if verb == "build" {
                project.delete(&service.subject());
            }
        }
    }
    for (snapshot, name) in [(plans, "plans.txt"), (writes, "writes.txt")] {
        (snapshot.assert_pinned(env!("CARGO_MANIFEST_DIR"), name)).unwrap();
    }
}
