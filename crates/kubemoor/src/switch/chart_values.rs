//! Values with which the chart does what the running controller does.

use std::collections::BTreeMap;

use kubemoor_model::{Cloud, CredentialSource};
use serde_json::{Map, Value, json};

use crate::{
    incumbent::{Incumbent, Origin, Store, Variable, below},
    inspection::stand_in::Adopted,
};

/// The Secret that the operator makes of what no Secret holds yet.
pub(super) const SECRET: &str = "kubemoor-credentials";
pub(super) const CONFIG_KEY: &str = "cloud-config";
const SYSTEM: &str = "kube-system";
const USUAL_LEASE: &str = "cloud-controller-manager";

/// The flags that have a value of their own in the chart, or that its pod and rights replace.
const NOT_PASSED_ON: [&str; 12] = [
    "default-to-azure",
    "cloud-provider",
    "cloud-config",
    "cloud-config-secret-name",
    "cloud-config-secret-namespace",
    "cloud-config-key",
    "cluster-name",
    "cluster-cidr",
    "configure-cloud-routes",
    "use-service-account-credentials",
    "leader-elect",
    "wait-for-rights",
];
/// Mounts in these folders hold trusted roots, which no flag names.
const TRUST_FOLDERS: [&str; 2] = ["/etc/ssl", "/etc/pki"];
/// How the keys by which a cloud gives a pod an identity begin.
const IDENTITY_KEYS: [&str; 3] = [
    "eks.amazonaws.com/",
    "azure.workload.identity/",
    "iam.gke.io/",
];

pub(super) struct ChartValues {
    pub(super) values: Value,
    pub(super) namespace: String,
    /// What must be put into [`SECRET`] first.
    pub(super) to_copy: Vec<Copied>,
    pub(super) notes: Vec<String>,
}

pub(super) enum Copied {
    /// A credential that the manifest holds as plain text.
    Variable(String),
    /// The cloud config, and the namespace of its origin.
    Config(Origin, String),
}

/// `None` for a controller with `--cloud`, which is kubemoor already.
pub(super) fn derive(
    incumbent: &Incumbent,
    account: Option<&Adopted>,
    annotations: &Value,
    image: &str,
) -> Option<ChartValues> {
    let flags = &incumbent.flags;
    let cloud = flags
        .get("cloud-provider")
        .map_or(Some(Cloud::Azure), |it| it.parse().ok());
    let cloud = cloud.filter(|_| flags.get("cloud").is_none())?;
    let namespace = match incumbent.is_hosted {
        true => SYSTEM,
        false => &incumbent.workload.name.namespace,
    };
    let mut chart = ChartValues {
        values: json!({
            "cloudProvider": flags.get("cloud-provider").unwrap_or("azure"),
            "namespace": namespace,
            "image": image_values(image),
            // Whatever initialises Nodes now goes on doing so.
            "agent": {"enabled": false},
        }),
        namespace: namespace.to_owned(),
        to_copy: Vec::new(),
        notes: Vec::new(),
    };
    let mut arguments = chart.carry_flags(incumbent);
    let mut paths = Vec::from_iter(flags.get("leader-migration-config").map(str::to_owned));
    if let Some(path) = chart.carry_config(incumbent, cloud, account) {
        arguments.push(format!("--cloud-config={path}"));
        paths.push(path);
    }
    if let Some(CredentialSource::File(path)) = account.map(|it| &it.needs.credentials) {
        paths.push(path.clone());
    }
    chart.set("extraArgs", json!(arguments));
    paths.extend(chart.carry_variables(incumbent));
    chart.carry_mounts(incumbent, &paths);
    chart.carry_identity(incumbent, annotations);
    chart.carry_placement(incumbent);
    Some(chart)
}

fn image_values(image: &str) -> Value {
    let (name, digest) = image.split_once('@').unwrap_or((image, ""));
    let tagged = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
    let (repository, tag) = tagged.unwrap_or((name, "latest"));
    json!({"repository": repository, "tag": tag, "digest": digest})
}

impl ChartValues {
    /// Sets one of the controller's values, unless `value` is empty.
    fn set(&mut self, key: &str, value: Value) {
        if ![json!(null), json!([]), json!({})].contains(&value) {
            self.values["controller"][key] = value;
        }
    }

    /// Returns the flags that the chart has no value for.
    fn carry_flags(&mut self, incumbent: &Incumbent) -> Vec<String> {
        let (flags, environment) = (incumbent.effective_flags(), &incumbent.environment);
        // The chart's own allocateNodeCIDRs would also name the allocator, which changes what
        // several flags mean. So --allocate-node-cidrs is passed on as it is.
        let passed = flags.filtered(|name| !NOT_PASSED_ON.contains(&name));
        let passed = passed
            .iter()
            .map(|(name, value)| format!("--{name}={}", environment.conceal(value)));
        let mut arguments: Vec<_> = passed.collect();
        let name = flags.get("cluster-name").unwrap_or("kubernetes");
        self.values["clusterName"] = json!(environment.conceal(name));
        let ranges = flags.get("cluster-cidr").unwrap_or_default();
        let makes_routes =
            !ranges.is_empty() && flags.is_on("configure-cloud-routes") != Some(false);
        self.values["configureCloudRoutes"] = json!(makes_routes);
        match environment.conceal(ranges) {
            plain if plain == ranges => self.values["clusterCIDR"] = json!(plain.replace(' ', "")),
            concealed => arguments.extend([
                format!("--cluster-cidr={concealed}"),
                format!("--configure-cloud-routes={makes_routes}"),
            ]),
        }
        let lease = flags
            .get("leader-elect-resource-name")
            .unwrap_or(USUAL_LEASE);
        let home = flags
            .get("leader-elect-resource-namespace")
            .unwrap_or(SYSTEM);
        if (lease, home) != (USUAL_LEASE, SYSTEM) {
            let rule = |verbs: Value| json!({"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": verbs});
            let mut named = rule(json!(["get", "update"]));
            named["resourceNames"] = json!([lease]);
            self.set("extraRules", json!([named, rule(json!(["create"]))]));
        }
        if flags.get("leader-migration-config").is_some() {
            self.notes.push("If the leader migration config names a Lease of its own, grant get and update on it in controller.extraRules.".into());
        }
        arguments
    }

    /// Returns the config's path if it stays in the pod's own volume.
    fn carry_config(
        &mut self,
        incumbent: &Incumbent,
        cloud: Cloud,
        account: Option<&Adopted>,
    ) -> Option<String> {
        let (flags, workload) = (&incumbent.flags, &incumbent.workload);
        let path = flags.get("cloud-config");
        let (origin, namespace) = match path {
            Some(path) => {
                let read = account.and_then(|it| it.origin.clone());
                (
                    read.or_else(|| workload.origins(path).pop())?,
                    &*workload.name.namespace,
                )
            }
            None if cloud == Cloud::Azure => {
                let origin = Origin::Key {
                    store: Store::Secret,
                    name: flags
                        .get("cloud-config-secret-name")
                        .unwrap_or("azure-cloud-provider")
                        .into(),
                    key: flags.get("cloud-config-key").unwrap_or(CONFIG_KEY).into(),
                };
                (
                    origin,
                    flags.get("cloud-config-secret-namespace").unwrap_or(SYSTEM),
                )
            }
            None => return None,
        };
        let is_at_hand = namespace == self.namespace && (!incumbent.is_hosted || path.is_none());
        self.values["cloudConfig"] = match origin {
            Origin::Host(path) if is_at_hand => json!({"hostPath": path}),
            Origin::Key {
                store: Store::Secret,
                name,
                key,
            } if is_at_hand => json!({"secretName": name, "secretKey": key}),
            // The chart insists on a host file or a Secret for Azure alone.
            Origin::Key { .. } if is_at_hand && cloud != Cloud::Azure => {
                return path.map(str::to_owned);
            }
            origin => {
                self.to_copy
                    .push(Copied::Config(origin, namespace.to_owned()));
                json!({"secretName": SECRET, "secretKey": CONFIG_KEY})
            }
        };
        None
    }

    /// Returns the paths that the variables name.
    fn carry_variables(&mut self, incumbent: &Incumbent) -> Vec<String> {
        let environment = &incumbent.environment;
        let is_needed = |it: &&Variable| {
            let is_address = it.name.starts_with("KUBERNETES_SERVICE_");
            it.has_effect() && !is_address || it.is_referred_to && it.is_secret()
        };
        let mut needed: Vec<_> = environment.variables.iter().filter(is_needed).collect();
        // A variable can refer only to earlier ones.
        needed.sort_by_key(|it| !it.is_secret());
        let (mut env, mut paths) = (Vec::new(), Vec::new());
        for variable in needed {
            let (name, value) = (
                &variable.name,
                variable.value.as_deref().unwrap_or_default(),
            );
            paths.extend(value.starts_with('/').then(|| value.to_owned()));
            env.push(match &variable.source {
                Some(source) => json!({"name": name, "valueFrom": source}),
                None if variable.is_secret() => {
                    self.to_copy.push(Copied::Variable(name.clone()));
                    json!({"name": name, "valueFrom": {"secretKeyRef": {"name": SECRET, "key": name}}})
                }
                None => json!({"name": name, "value": environment.conceal(value)}),
            });
        }
        self.set("env", json!(env));
        let host = environment
            .get("KUBERNETES_SERVICE_HOST")
            .filter(|it| environment.conceal(it) == *it);
        if let Some(host) = host.filter(|_| !incumbent.is_hosted) {
            let port = environment
                .get("KUBERNETES_SERVICE_PORT")
                .and_then(|it| it.parse::<u16>().ok());
            self.values["apiServer"] = json!({"host": host, "port": port.unwrap_or(443)});
        }
        paths
    }

    fn carry_mounts(&mut self, incumbent: &Incumbent, paths: &[String]) {
        let workload = &incumbent.workload;
        let all = workload
            .container
            .volume_mounts
            .iter()
            .flatten()
            .map(|it| &it.mount_path);
        let trusted = all.filter(|path| TRUST_FOLDERS.iter().any(|it| below(it, path).is_some()));
        let (mut mounts, mut volumes) = (BTreeMap::new(), BTreeMap::new());
        for (mount, volume) in paths
            .iter()
            .chain(trusted)
            .filter_map(|it| workload.mount_of(it))
        {
            let (path, name) = (&mount.mount_path, format!("old-{}", volume.name));
            let mut volume = json!(volume);
            // Other kinds are filled inside the pod, or may hold credentials in their options.
            if ["hostPath", "secret", "configMap", "projected"]
                .iter()
                .all(|it| volume.get(it).is_none())
            {
                self.notes.push(format!("The old pod has a volume at {path} that the values lack. Supply it in controller.extraVolumes."));
            } else if self.values["cloudConfig"]["hostPath"] != **path {
                let mut mount = json!(mount);
                let name = name
                    .chars()
                    .take(63)
                    .collect::<String>()
                    .trim_end_matches('-')
                    .to_owned();
                (mount["name"], volume["name"]) = (json!(name), json!(name));
                mounts.insert(path, mount);
                volumes.insert(name, volume);
            }
        }
        if !volumes.is_empty() {
            // The files may be readable only by the user that reads them now.
            let own = workload
                .container
                .security_context
                .as_ref()
                .and_then(|it| it.run_as_user);
            let user = own.or(workload
                .pod
                .security_context
                .as_ref()
                .and_then(|it| it.run_as_user));
            self.set("runAsUser", json!(user.unwrap_or(0)));
        }
        self.set("extraVolumes", volumes.into_values().collect());
        self.set("extraVolumeMounts", mounts.into_values().collect());
    }

    fn carry_identity(&mut self, incumbent: &Incumbent, annotations: &Value) {
        let of_identity = |fields: &Value| -> Map<String, Value> {
            let mut fields = fields.as_object().cloned().unwrap_or_default();
            fields.retain(|key, _| IDENTITY_KEYS.iter().any(|it| key.starts_with(it)));
            fields
        };
        let annotations = of_identity(annotations);
        if !annotations.is_empty() {
            self.notes.push(format!(
                "The cloud identity must also trust the ServiceAccount {}/kubemoor-controller.",
                self.namespace
            ));
        }
        self.set("serviceAccountAnnotations", annotations.into());
        self.set(
            "podLabels",
            of_identity(&incumbent.workload.pod_metadata()["labels"]).into(),
        );
    }

    fn carry_placement(&mut self, incumbent: &Incumbent) {
        let (workload, pod) = (&incumbent.workload, &incumbent.workload.pod);
        if incumbent.is_hosted {
            self.notes.push(
                "The chart runs in the cluster that it serves. Copy the Secrets and ConfigMaps that the values name into it, and set controller.nodeSelector if it has no control-plane Nodes.".into(),
            );
            return;
        }
        if let Some(secrets) = &pod.image_pull_secrets {
            self.values["image"]["pullSecrets"] = json!(secrets);
        }
        // A static pod is placed by its file, and the chart's default is the control plane too.
        if workload.is_static() {
            return;
        }
        // Any selector lifts the chart's own placement, which is on the control plane alone.
        let mut selector = pod.node_selector.clone().unwrap_or_default();
        selector.insert("kubernetes.io/os".into(), "linux".into());
        self.set("nodeSelector", json!(selector));
        // Affinity to other pods goes by the old pods' labels, so it is left out.
        if let Some(affinity) = pod
            .affinity
            .as_ref()
            .and_then(|it| it.node_affinity.as_ref())
        {
            self.set("affinity", json!({"nodeAffinity": affinity}));
        }
        self.set("tolerations", json!(pod.tolerations));
    }
}
