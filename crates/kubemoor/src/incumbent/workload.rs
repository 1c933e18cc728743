//! The Deployment, DaemonSet or pod that runs a controller, and how it is found.

use std::{fmt, str::FromStr};

use k8s_openapi::api::core::v1::{Container, PodSpec};
use kubemoor_model::some_of;
use serde::Deserialize;
use serde_json::Value;

use super::{
    Blocked,
    cluster::Reader,
    command_line::{Launch, Role},
};
use crate::cli::values;

const CHECK: &str = "controller";
const SYSTEM: &str = "kube-system";
const MIRROR: &str = "kubernetes.io/config.mirror";
/// One of these is in the name or image of a controller that has no command of its own.
const TELLING_NAMES: [&str; 3] = ["cloud-controller", "cloud-provider", "cloud-node"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Deployment,
    DaemonSet,
    Pod,
}

impl Kind {
    pub(crate) fn word(self) -> &'static str {
        match self {
            Self::Deployment => "deployment",
            Self::DaemonSet => "daemonset",
            Self::Pod => "pod",
        }
    }

    fn collection(self, namespace: Option<&str>) -> String {
        let group = if self == Self::Pod {
            "api"
        } else {
            "apis/apps"
        };
        let within = namespace.map(|it| format!("/namespaces/{it}"));
        format!("/{group}/v1{}/{}s", within.unwrap_or_default(), self.word())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Name {
    pub(crate) kind: Kind,
    pub(crate) namespace: String,
    pub(crate) name: String,
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.kind.word(), self.namespace, self.name)
    }
}

/// The value of `--from`: a workload, or `None` for the one that can be found.
#[derive(Clone, Debug, Default)]
pub(crate) struct Wanted(Option<Name>);

impl FromStr for Wanted {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const FORMS: &str = "expected auto, KIND/NAME or KIND/NAMESPACE/NAME, where KIND is \
                             deployment, daemonset or pod";
        let (kind, namespace, name) = match text.split('/').collect::<Vec<_>>()[..] {
            ["auto"] => return Ok(Self(None)),
            [kind, name] => (kind, SYSTEM, name),
            [kind, namespace, name] => (kind, namespace, name),
            _ => return Err(FORMS.into()),
        };
        let kind = match kind.to_lowercase().trim_end_matches(".apps") {
            "deployment" | "deployments" | "deploy" => Kind::Deployment,
            "daemonset" | "daemonsets" | "ds" => Kind::DaemonSet,
            "pod" | "pods" | "po" => Kind::Pod,
            _ => return Err(FORMS.into()),
        };
        for part in [namespace, name] {
            values::object_name("", part).map_err(|error| error.cause)?;
        }
        Ok(Self(Some(Name {
            kind,
            namespace: namespace.into(),
            name: name.into(),
        })))
    }
}

pub(crate) struct Workload {
    pub(crate) name: Name,
    pub(crate) object: Value,
    pub(crate) pod: PodSpec,
    pub(crate) container: Container,
    /// Its command line, with no variable expanded.
    pub(crate) launch: Launch,
}

impl Workload {
    fn read(kind: Kind, object: &Value) -> Option<Self> {
        let spec = match kind {
            Kind::Pod => &object["spec"],
            _ => &object["spec"]["template"]["spec"],
        };
        let pod = PodSpec::deserialize(spec).ok()?;
        let launches =
            (pod.containers.iter()).filter_map(|it| Some((it, Launch::of(it, &|_| None)?)));
        let (container, launch) = launches.min_by_key(|(container, launch)| {
            (
                launch.is_implied,
                !names_cloud(launch),
                !is_telling(container),
            )
        })?;
        let text = |key: &str| object["metadata"][key].as_str().map(str::to_owned);
        Some(Self {
            name: Name {
                kind,
                namespace: text("namespace")?,
                name: text("name")?,
            },
            container: container.clone(),
            launch,
            object: object.clone(),
            pod,
        })
    }

    pub(crate) fn is_static(&self) -> bool {
        self.object["metadata"]["annotations"].get(MIRROR).is_some()
    }

    pub(crate) fn image(&self) -> &str {
        self.container.image.as_deref().unwrap_or_default()
    }

    /// The labels and annotations of its pods.
    pub(crate) fn pod_metadata(&self) -> &Value {
        match self.name.kind {
            Kind::Pod => &self.object["metadata"],
            _ => &self.object["spec"]["template"]["metadata"],
        }
    }

    /// A static pod's name without that of its Node.
    fn manifest_name(&self) -> Option<&str> {
        let node = self.pod.node_name.as_ref().filter(|_| self.is_static())?;
        self.name.name.strip_suffix(&format!("-{node}"))
    }

    /// Whether a search should take it for one of the three clouds' programs, at work.
    fn is_candidate(&self) -> bool {
        let launch = &self.launch;
        let is_recognised = match launch.role {
            _ if !launch.is_implied => true,
            Role::Controller => names_cloud(launch) && is_telling(&self.container),
            Role::NodeManager => is_telling(&self.container),
        };
        let line = launch.words.join(" ").replace('=', " ").replace('_', "-");
        let provider = line.rsplit_once("--cloud-provider ");
        let provider = provider.and_then(|(_, rest)| rest.split(' ').next());
        let is_ours = |it: &str| ["aws", "azure", "gce", ""].contains(&it) || it.contains('$');
        // A DaemonSet's status says nothing until its controller has seen it.
        let status = &self.object["status"];
        let is_idle = self.object["spec"]["replicas"] == 0
            || status["desiredNumberScheduled"] == 0 && !status["observedGeneration"].is_null()
            || launch.words.iter().any(|it| it == "--dry-run");
        is_recognised && provider.is_none_or(is_ours) && !is_idle
    }

    /// The Nodes that its pods are on, as far as they can be seen.
    async fn nodes(&self, reader: &Reader) -> Vec<String> {
        let labels = self.object["spec"]["selector"]["matchLabels"].as_object();
        let Some(labels) = labels else {
            return self.pod.node_name.iter().cloned().collect();
        };
        let terms = labels
            .iter()
            .filter_map(|(key, value)| Some(format!("{key}={}", value.as_str()?)));
        let selector = terms.collect::<Vec<_>>().join(",");
        let pods = Kind::Pod.collection(Some(&self.name.namespace));
        let node = |pod: &Value| pod["spec"]["nodeName"].as_str().map(str::to_owned);
        reader
            .list(&pods, &selector, node)
            .await
            .unwrap_or_default()
    }
}

fn names_cloud(launch: &Launch) -> bool {
    launch.words.iter().any(|word| word.starts_with("--cloud"))
}

fn is_telling(container: &Container) -> bool {
    let names = format!(
        "{} {}",
        container.name,
        container.image.as_deref().unwrap_or_default()
    );
    TELLING_NAMES.iter().any(|it| names.contains(it))
}

/// A controller, and what belongs with it.
pub(crate) struct Found {
    pub(crate) workload: Workload,
    /// The Nodes that it runs on.
    pub(crate) nodes: Vec<String>,
    /// The other machines' copies of a static pod whose command or image is not this one's.
    pub(crate) unlike: Vec<String>,
}

pub(super) async fn find(reader: &Reader, wanted: &Wanted) -> Result<Found, Blocked> {
    let (workload, others) = match &wanted.0 {
        Some(name) => {
            let workload = named(reader, name).await?;
            let others = match workload.is_static() {
                true => candidates(reader, Kind::Pod, Some(&name.namespace)).await?,
                false => Vec::new(),
            };
            (workload, others)
        }
        None => the_only(reader).await?,
    };
    let mut nodes = workload.nodes(reader).await;
    let mut unlike = Vec::new();
    for copy in others.iter().filter(|it| is_copy(it, &workload)) {
        nodes.extend(copy.pod.node_name.clone());
        if copy.launch.words != workload.launch.words || copy.image() != workload.image() {
            unlike.push(copy.name.to_string());
        }
    }
    Ok(Found {
        workload,
        nodes,
        unlike,
    })
}

/// The DaemonSets of Azure's node manager, apart from the one for Windows.
pub(super) async fn node_managers(reader: &Reader) -> Result<Vec<Workload>, Blocked> {
    let mut found = candidates(reader, Kind::DaemonSet, None).await?;
    found.retain(|it| {
        let system = it
            .pod
            .node_selector
            .as_ref()
            .and_then(|it| it.get("kubernetes.io/os"));
        it.launch.role == Role::NodeManager && system.is_none_or(|it| it != "windows")
    });
    Ok(found)
}

fn is_copy(other: &Workload, of: &Workload) -> bool {
    other.name != of.name
        && of
            .manifest_name()
            .is_some_and(|it| other.manifest_name() == Some(it))
}

async fn named(reader: &Reader, name: &Name) -> Result<Workload, Blocked> {
    let blocked = |detail: String| {
        let fix = "Name the controller's Deployment, DaemonSet or static pod with --from KIND/NAMESPACE/NAME";
        Blocked::new(CHECK, detail, fix)
    };
    let collection = name.kind.collection(Some(&name.namespace));
    let object = reader.get(&collection, &name.name).await;
    let object = object.map_err(|cause| blocked(format!("cannot read {name}: {cause}")))?;
    let workload = Workload::read(name.kind, &object);
    let workload = workload.filter(|it| !it.launch.is_implied || it.launch.words.len() > 1);
    let workload = workload.ok_or_else(|| blocked(format!("{name} runs no cloud controller")))?;
    if workload.launch.role == Role::NodeManager {
        return Err(blocked(format!(
            "{name} runs Azure's node manager, not a controller"
        )));
    }
    if name.kind == Kind::Pod && !workload.is_static() {
        return Err(blocked(format!("{name} is not a static pod")));
    }
    Ok(workload)
}

async fn candidates(
    reader: &Reader,
    kind: Kind,
    namespace: Option<&str>,
) -> Result<Vec<Workload>, Blocked> {
    let keep = |object: &Value| {
        Workload::read(kind, object)
            .filter(|it| it.is_candidate() && (kind != Kind::Pod || it.is_static()))
    };
    let listed = reader.list(&kind.collection(namespace), "", keep).await;
    listed.map_err(|cause| {
        let detail = format!("cannot list the {}s: {cause}", kind.word());
        let fix = "Check the kubeconfig and its rights, or name the controller with --from";
        Blocked::new(CHECK, detail, fix)
    })
}

/// The one controller in the cluster, and its copies if it is a static pod.
async fn the_only(reader: &Reader) -> Result<(Workload, Vec<Workload>), Blocked> {
    let (deployments, daemon_sets, pods) = tokio::try_join!(
        candidates(reader, Kind::Deployment, None),
        candidates(reader, Kind::DaemonSet, None),
        candidates(reader, Kind::Pod, Some(SYSTEM)),
    )?;
    let all = [deployments, daemon_sets, pods].into_iter().flatten();
    let mut all = all.filter(|it| it.launch.role == Role::Controller);
    let Some(first) = all.next() else {
        return Err(Blocked::new(
            CHECK,
            "no Deployment, DaemonSet or static pod runs a cloud controller for AWS, Azure or GCE",
            "Name it with --from KIND/NAMESPACE/NAME, and add --from-kubeconfig if it runs in another cluster",
        ));
    };
    let rest: Vec<_> = all.collect();
    if rest.iter().all(|it| is_copy(it, &first)) {
        return Ok((first, rest));
    }
    let names: Vec<_> = rest
        .iter()
        .chain([&first])
        .map(|it| it.name.to_string())
        .collect();
    let detail = format!("there are several cloud controllers: {}", some_of(&names));
    Err(Blocked::new(CHECK, detail, "Name one of them with --from"))
}
