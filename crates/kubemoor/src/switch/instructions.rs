//! The files of `--out`: the patches, the chart's values, and the commands for both ways and back.

use std::fmt::Write;

use kubemoor_render::{DEFAULT_IMAGE, to_yaml};
use serde_json::{Value, json};

use super::chart_values::{CONFIG_KEY, ChartValues, Copied, SECRET};
use crate::incumbent::{Kind, Origin, Store, Workload};

/// How the name of each patch for the way back ends.
pub(crate) const ROLLBACK: &str = "rollback.yaml";
const MANIFESTS: &str = r#""${MANIFESTS:-/etc/kubernetes/manifests}""#;
/// No Node has this label, so a DaemonSet that asks for it has no pods.
const PARKING_LABEL: &str = "kubemoor.io/parked";

pub(super) struct Instructions<'a> {
    pub(super) controller: &'a Workload,
    pub(super) node_managers: &'a [Workload],
    pub(super) nodes: &'a [String],
    pub(super) chart: Option<ChartValues>,
    pub(super) image: &'a str,
    /// The kubeconfigs that the operator named: of the cluster that is served, and of the one
    /// that the controller runs in.
    pub(super) served: Option<String>,
    pub(super) home: Option<String>,
}

/// `word` as a shell takes it literally. One with a NUL could name nothing.
fn quoted(word: &str) -> String {
    shlex::try_quote(word).unwrap_or("''".into()).into_owned()
}

fn tool(name: &str, kubeconfig: Option<&String>) -> String {
    match kubeconfig {
        Some(file) => format!("{name} --kubeconfig {}", quoted(file)),
        None => name.to_owned(),
    }
}

fn object(workload: &Workload) -> String {
    let name = &workload.name;
    format!("-n {} {}/{}", name.namespace, name.kind.word(), name.name)
}

/// The image that can run a workload's command.
pub(super) fn image_for(workload: &Workload, image: &str) -> String {
    let has_tag = image
        .rsplit('/')
        .next()
        .is_some_and(|it| it.contains(':') && !it.contains('@'));
    match workload.launch.uses_shell && has_tag && !image.ends_with("-shell") {
        true => format!("{image}-shell"),
        false => image.to_owned(),
    }
}

fn patch(workload: &Workload, image: &str) -> String {
    let pod = json!({"spec": {"containers": [{"name": workload.container.name, "image": image}]}});
    to_yaml(&[match workload.name.kind {
        Kind::Pod => pod,
        _ => json!({"spec": {"template": pod}}),
    }])
}

fn section(page: &mut String, heading: &str, text: &str, commands: &[String]) {
    // Writing to a String cannot fail.
    let _ = write!(
        page,
        "\n## {heading}\n\n{text}\n\n```sh\n{}\n```\n",
        commands.join("\n")
    );
}

impl Instructions<'_> {
    /// Each file's name and text.
    pub(super) fn files(&self, verdict: &str) -> Vec<(String, String)> {
        let mut files = Vec::new();
        let (mut forth, mut back) = (Vec::new(), Vec::new());
        let managers = self
            .node_managers
            .iter()
            .map(|it| (it, format!("{}-", it.name.name), &self.served));
        let own = (self.controller, String::new(), &self.home);
        for (workload, prefix, kubeconfig) in [own].into_iter().chain(managers) {
            let (old, new) = (workload.image(), image_for(workload, self.image));
            for (commands, name, from, to) in [
                (&mut forth, "patch.yaml", old, &*new),
                (&mut back, ROLLBACK, &new, old),
            ] {
                let file = format!("{prefix}{name}");
                commands.push(apply(workload, kubeconfig.as_ref(), &file, from));
                files.push((file, patch(workload, to)));
            }
        }
        let mut page = format!(
            "# Switching {} to kubemoor\n\n{verdict}\n\nRun the commands in this folder. \
             Either switch the image or install the chart, and not both.\n",
            self.controller.name
        );
        if self.image == DEFAULT_IMAGE {
            let _ = writeln!(
                page,
                "\nThe image is `{}`. Pass `--image` if your Nodes know it by another name.",
                self.image
            );
        }
        if self.controller.is_static() {
            let _ = writeln!(
                page,
                "\nThe controller is a static pod. Run the commands that touch its manifest as root on each of its \
                 machines in turn: {}. Set `MANIFESTS` if the kubelet reads another folder.",
                self.nodes.join(", ")
            );
        }
        section(
            &mut page,
            "Switch the image",
            "The flags, the config and the rights stay as they are.",
            &forth,
        );
        section(
            &mut page,
            "Switch the image back",
            "This restores the image that ran when these files were written.",
            &back,
        );
        if let Some(chart) = &self.chart {
            files.push((
                "values.yaml".into(),
                to_yaml(std::slice::from_ref::<Value>(&chart.values)),
            ));
            self.describe_chart(&mut page, chart);
        }
        files.push(("README.md".into(), page));
        files
    }

    fn describe_chart(&self, page: &mut String, chart: &ChartValues) {
        let (helm, namespace) = (tool("helm", self.served.as_ref()), &chart.namespace);
        let mut text =
            "Set `CHART` to the chart's folder, archive or address. The new controller waits for \
                        the Lease, and the last command stops the old one."
                .to_owned();
        let (stop, start) = self.stop_and_start();
        let mut forth = Vec::new();
        let mut back = vec![start, format!("{helm} uninstall kubemoor -n {namespace}")];
        if !chart.to_copy.is_empty() {
            text += " The first command copies credentials into a Secret, without showing them.";
            let kubectl = tool("kubectl", self.served.as_ref());
            let entries = chart
                .to_copy
                .iter()
                .map(|it| format!(" \\\n  {}", self.entry(it, &mut text)));
            forth.push(format!(
                "{kubectl} -n {namespace} create secret generic {SECRET}{}",
                entries.collect::<String>()
            ));
            back.push(format!("{kubectl} -n {namespace} delete secret {SECRET}"));
        }
        forth.push(format!(
            "{helm} install kubemoor \"$CHART\" -n {namespace} -f values.yaml --wait"
        ));
        forth.push(stop);
        if !chart.notes.is_empty() {
            text += "\n";
            text.extend(chart.notes.iter().map(|note| format!("\n- {note}")));
        }
        // The old controller must not stop if the new one has not come up.
        section(page, "Install the chart", &text, &[forth.join(" &&\n")]);
        section(
            page,
            "Go back from the chart",
            "This starts the old controller, and then removes kubemoor.",
            &[back.join(" &&\n")],
        );
    }

    /// The flag of `kubectl create secret` that supplies one key. `text` gets what it needs said.
    fn entry(&self, copied: &Copied, text: &mut String) -> String {
        let get = format!("{} get", tool("kubectl", self.home.as_ref()));
        let literal =
            |key: &str, command: String| format!("--from-literal={}=\"$({command})\"", quoted(key));
        let path = |path: String| quoted(&format!("jsonpath={{{path}}}"));
        match copied {
            Copied::Variable(name) => {
                let workload = self.controller;
                let pod = if workload.name.kind == Kind::Pod {
                    ""
                } else {
                    ".spec.template"
                };
                let container = &workload.container.name;
                let path = path(format!(
                    "{pod}.spec.containers[?(@.name==\"{container}\")].env[?(@.name==\"{name}\")].value"
                ));
                literal(name, format!("{get} {} -o {path}", object(workload)))
            }
            Copied::Config(Origin::Key { store, name, key }, namespace) => {
                let path = path(format!(".data.{}", key.replace('.', "\\.")));
                let decode = if *store == Store::Secret {
                    " | base64 -d"
                } else {
                    ""
                };
                let (namespace, kind, name) = (quoted(namespace), store.kind(), quoted(name));
                literal(
                    CONFIG_KEY,
                    format!("{get} -n {namespace} {kind}/{name} -o {path}{decode}"),
                )
            }
            Copied::Config(..) => {
                *text += " Set `CLOUD_CONFIG` to the path of your copy of the cloud config.";
                format!("--from-file={CONFIG_KEY}=\"$CLOUD_CONFIG\"")
            }
        }
    }

    /// The commands that stop the old controller without deleting it, and start it again.
    fn stop_and_start(&self) -> (String, String) {
        let workload = self.controller;
        let (kubectl, object) = (tool("kubectl", self.home.as_ref()), object(workload));
        match workload.name.kind {
            Kind::Deployment => {
                let scale = |count| format!("{kubectl} scale {object} --replicas={count}");
                let replicas = workload.object["spec"]["replicas"].as_u64();
                (scale(0), scale(replicas.unwrap_or(1).max(1)))
            }
            Kind::DaemonSet => {
                let select = |value: Value| {
                    let patch = json!({"spec": {"template": {"spec": {"nodeSelector": {PARKING_LABEL: value}}}}});
                    format!("{kubectl} patch {object} -p '{patch}'")
                };
                (select(json!("true")), select(Value::Null))
            }
            // The kubelet passes over a file whose name begins with a dot.
            Kind::Pod => (
                format!(
                    "{} &&\nmv \"$manifest\" {MANIFESTS}/\".parked-${{manifest##*/}}\"",
                    find_manifest(workload.image())
                ),
                format!(
                    "parked=$(ls {MANIFESTS}/.parked-*) &&\nmv \"$parked\" {MANIFESTS}/\"${{parked##*/.parked-}}\""
                ),
            ),
        }
    }
}

fn find_manifest(image: &str) -> String {
    format!("manifest=$(grep -lF -- {} {MANIFESTS}/*)", quoted(image))
}

/// The command that applies the patch in `file` to a workload that has the image `from`.
fn apply(workload: &Workload, kubeconfig: Option<&String>, file: &str, from: &str) -> String {
    if !workload.is_static() {
        return format!(
            "{} patch {} --patch-file {file}",
            tool("kubectl", kubeconfig),
            object(workload)
        );
    }
    // The kubelet must never see half a file, and the manifest may hold credentials.
    format!(
        "{} &&\n(umask 077 && kubectl patch --local -f \"$manifest\" --patch-file {file} -o yaml > {MANIFESTS}/.patched) &&\n\
         mv {MANIFESTS}/.patched \"$manifest\"",
        find_manifest(from)
    )
}
