//! The reasons for and against a switch.

use kubemoor_controllers::inspect::{Check, Health, Preview, Takeover};
use kubemoor_model::{Cloud, CredentialSource, some_of};
use serde_json::Value;

use crate::{
    clouds::Connector,
    incumbent::{Incumbent, Kind, Workload},
    inspection::stand_in::Adopted,
};

pub(super) const CHANGES: &str = "changes";
pub(super) const UNSUPPORTED: &str = "not supported";
pub(super) const REFUSED: &str = "refused";
const METADATA: &str = "metadata";

/// The variables by which a pod has other credentials than its machine's.
const CREDENTIAL_VARIABLES: [&str; 8] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_CONFIG_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "AZURE_CLIENT_SECRET",
    "AZURE_FEDERATED_TOKEN_FILE",
];

fn warning(check: &str, detail: impl Into<String>, fix: impl Into<String>) -> Check {
    Check::not_ok(Health::Warning, check, detail, fix)
}

fn failure(check: &str, detail: impl Into<String>, fix: impl Into<String>) -> Check {
    Check::not_ok(Health::Failed, check, detail, fix)
}

/// What the manifest alone shows.
pub(super) fn of_manifest(incumbent: &Incumbent) -> Vec<Check> {
    let Incumbent {
        workload,
        environment,
        flags,
        ..
    } = incumbent;
    let kind = if workload.is_static() {
        ", a static pod,"
    } else {
        ""
    };
    let words: Vec<_> = incumbent
        .effective_flags()
        // The program's name implies this one.
        .filtered(|name| name != "default-to-azure")
        .words()
        .map(|it| environment.conceal(&it))
        .collect();
    let mut checks = vec![
        Check::ok(
            "controller",
            format!("{incumbent}{kind} runs {}", workload.image()),
        ),
        Check::ok("flags", words.join(" ")),
    ];
    let refused = incumbent.unsupported.refused();
    checks.extend(refused.map(|error| {
        failure(
            REFUSED,
            format!("the flag {error}"),
            "Remove that flag from the manifest, if you can do without it",
        )
    }));
    checks.extend(of_image_swap(workload));
    if !incumbent.unlike.is_empty() {
        let detail = format!(
            "{} has another image or other flags than {incumbent}",
            some_of(&incumbent.unlike)
        );
        checks.push(warning(
            "controller",
            detail,
            "Run migrate with --from for each of them too",
        ));
    }
    if !environment.unread.is_empty() {
        let detail = format!(
            "cannot read {}, so some variables are unknown",
            some_of(&environment.unread)
        );
        checks.push(failure(
            "variables",
            detail,
            "Use a kubeconfig that may read them",
        ));
    }
    if flags.is_on("leader-elect") == Some(false) {
        checks.push(warning(
            "leader election",
            "it is off, so nothing keeps the old and the new controller from working at once",
            "Stop the old pod before the new one starts",
        ));
    }
    checks
}

/// What stands in the way of changing only the image.
pub(super) fn of_image_swap(workload: &Workload) -> Vec<Check> {
    let name = &workload.name;
    let mut checks = Vec::new();
    if !workload.launch.lacking.is_empty() {
        checks.push(failure(
            "command",
            format!(
                "{name} starts {}, which kubemoor's image doesn't have",
                some_of(&workload.launch.lacking)
            ),
            "Have the manifest start the program by its plain name, with no wrapper from the image",
        ));
    }
    if let Some(manager) = manager_of(&workload.object).filter(|_| !workload.is_static()) {
        let detail = format!("{name} is managed by {manager}, which may undo a patch");
        checks.push(warning(
            "owner",
            detail,
            format!("Set the image where {manager} reads it"),
        ));
    }
    if name.kind == Kind::DaemonSet
        && workload.object["spec"]["updateStrategy"]["type"] == "OnDelete"
    {
        let detail = format!("{name} replaces a pod only when it is deleted");
        checks.push(warning(
            "rollout",
            detail,
            "After each patch, delete its pods one at a time",
        ));
    }
    checks
}

fn manager_of(object: &Value) -> Option<&str> {
    let metadata = &object["metadata"];
    let labels = &metadata["labels"];
    let is_openshifts = metadata["namespace"]
        .as_str()
        .is_some_and(|it| it.starts_with("openshift-"));
    (metadata["ownerReferences"][0]["kind"].as_str())
        .or(is_openshifts.then_some("OpenShift's operator"))
        .or(labels.get("gardener.cloud/role").map(|_| "Gardener"))
        .or(labels["app.kubernetes.io/managed-by"].as_str())
        .or(labels
            .get("addonmanager.kubernetes.io/mode")
            .map(|_| "the add-on manager"))
}

/// What the plan shows. With `accepts_changes`, a difference from upstream only warns.
pub(super) fn of_takeover(takeover: &Takeover, accepts_changes: bool) -> Vec<Check> {
    let preview = &takeover.preview;
    let mut checks = takeover.reads.clone();
    checks.push(pod_cidrs(takeover));
    checks.extend(refusals(preview));
    // An obstacle by itself takes nothing away that works now.
    let as_warning = |check: &Check| Check {
        status: Health::Warning,
        ..check.clone()
    };
    checks.extend(takeover.obstacles.iter().map(as_warning));
    let status = if accepts_changes {
        Health::Warning
    } else {
        Health::Failed
    };
    let fix = |first: &str| match accepts_changes {
        true => first.to_owned(),
        false => format!("{first}, or pass --accept-changes"),
    };
    let unsupported = preview.unsupported.iter();
    checks.extend(unsupported.map(|it| Check::not_ok(status, UNSUPPORTED, it, fix("Remove it"))));
    let mut subjects: Vec<_> = preview
        .changes
        .iter()
        .map(|it| it.change.subject.to_string())
        .collect();
    subjects.dedup();
    if !subjects.is_empty() {
        let destructive = preview.changes.iter().filter(|it| it.destructive).count();
        let detail = format!(
            "the plan has {} ({destructive} destructive), for {}",
            preview.changes.len(),
            some_of(&subjects)
        );
        let first =
            "Read them above, and let the old controller finish or undo what was edited by hand";
        checks.push(Check::not_ok(status, CHANGES, detail, fix(first)));
    } else if preview.unknown.is_empty() {
        checks.push(Check::ok(CHANGES, "kubemoor would change nothing"));
    }
    checks
}

fn refusals(preview: &Preview) -> impl Iterator<Item = Check> {
    preview.refused.iter().map(|subject| {
        let causes = preview.obstacles.iter().filter(|it| it.subject == *subject);
        let causes: Vec<_> = causes.map(|it| it.message.as_str()).collect();
        let detail = format!(
            "{subject} has an address, but kubemoor would refuse it: {}",
            causes.join("; ")
        );
        failure(
            REFUSED,
            detail,
            "Change the Service as the cause says before you switch",
        )
    })
}

/// kubemoor reads the flags for pod CIDRs as each cloud's own controller does, and the patch and the
/// chart's values keep those flags. So it allocates exactly where that one did.
fn pod_cidrs(takeover: &Takeover) -> Check {
    let who = |controller| takeover.allocators.describe(controller);
    let mut check = takeover.pod_cidrs.clone();
    let change = format!(
        "before, {}; after, {}",
        who("the old controller"),
        who("kubemoor")
    );
    check.detail = format!("{change} ({})", check.detail);
    check
}

/// Whether the controller's pod can reach instance metadata, if it has to.
pub(super) async fn of_metadata(
    incumbent: &Incumbent,
    account: &Adopted,
    connector: &Connector,
    annotations: &Value,
) -> Check {
    let has_variables = CREDENTIAL_VARIABLES
        .iter()
        .any(|it| incumbent.environment.has(it))
        || annotations.get("eks.amazonaws.com/role-arn").is_some()
        || annotations
            .get("azure.workload.identity/client-id")
            .is_some();
    let mut needed = account.needs.from_metadata.clone();
    match account.needs.credentials {
        CredentialSource::Machine => needed.push("credentials"),
        CredentialSource::Environment if !has_variables => needed.push("credentials"),
        _ => {}
    }
    let cloud = account.setting.cloud;
    let disabled = incumbent.environment.get("AWS_EC2_METADATA_DISABLED");
    let reach = match cloud {
        _ if needed.is_empty() => Reach::Unneeded,
        Cloud::Aws if disabled.is_some_and(|it| it.eq_ignore_ascii_case("true")) => Reach::Disabled,
        _ if incumbent.is_hosted => Reach::OtherCluster,
        _ if incumbent.workload.pod.host_network == Some(true) => Reach::HostNetwork,
        Cloud::Aws => {
            let machines = incumbent.machines().await;
            let ids: Vec<_> = machines
                .iter()
                .filter_map(|(_, id)| Some(id.as_aws()?.id))
                .collect();
            Reach::Hops(connector.lowest_hop_limit(&account.setting, &ids).await)
        }
        _ => Reach::PodNetwork,
    };
    judge_reach(&needed.join(", "), reach)
}

/// How a pod stands to instance metadata.
enum Reach {
    Unneeded,
    Disabled,
    OtherCluster,
    HostNetwork,
    PodNetwork,
    /// From the pod network on AWS, with the lowest hop limit of the pods' instances.
    Hops(Option<u8>),
}

fn judge_reach(needed: &str, reach: Reach) -> Check {
    const SUPPLY: &str = "supply what is lacking in the cloud config and the pod's variables";
    let said = |rest: &str| format!("kubemoor takes {needed} from instance metadata, {rest}");
    let one_hop =
        format!("Set hostNetwork: true, raise the instances' metadata hop limit to 2, or {SUPPLY}");
    match reach {
        Reach::Unneeded => Check::ok(
            METADATA,
            "the controller needs nothing from instance metadata",
        ),
        Reach::HostNetwork => Check::ok(METADATA, said("and the pod has the host's network")),
        Reach::PodNetwork => Check::ok(
            METADATA,
            said("through the pod network, as the old controller does"),
        ),
        Reach::Hops(Some(hops @ 2..)) => Check::ok(
            METADATA,
            said(&format!("and a hop limit of {hops} lets the pod reach it")),
        ),
        // Go's SDK falls back on IMDSv1, so the old controller may work where ours would not.
        Reach::Hops(Some(_)) => failure(
            METADATA,
            said("but the instance keeps IMDSv2 from the pod network"),
            one_hop,
        ),
        Reach::Hops(None) => failure(
            METADATA,
            said("but the pod has no host network, and its instance's hop limit could not be read"),
            one_hop,
        ),
        Reach::Disabled => failure(
            METADATA,
            said("but the pod has AWS_EC2_METADATA_DISABLED"),
            format!("Remove that variable, or {SUPPLY}"),
        ),
        Reach::OtherCluster => warning(
            METADATA,
            said("which for this pod describes a machine of the hosting cluster"),
            format!("Unless both clusters share an account and a network, {SUPPLY}"),
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_hop_limit_above_one_lets_a_pod_through() {
        let status = |hops| judge_reach("Region", Reach::Hops(hops)).status;
        assert_eq!([None, Some(0), Some(1)].map(status), [Health::Failed; 3]);
        assert_eq!([Some(2), Some(64)].map(status), [Health::Ok; 2]);
    }
}
