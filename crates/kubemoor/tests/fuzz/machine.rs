//! What a machine reads at boot: its environment file, its user data and its metadata.

use std::{collections::BTreeMap, fs, io::Write, path::Path, time::Duration};

use anyhow::Result;
use flate2::{Compression, write::GzEncoder};
use k8s_openapi::api::core::v1::Pod;
use kubemoor_boot::{BootStep, StaticPods};
use kubemoor_metadata::{Metadata, MetadataError, is_dns_subdomain};
use kubemoor_model::IpFamily;
use kubemoor_sim::{Flavor, MetadataServer, Vector};
use serde_json::{Value, json};

use crate::{
    harness::{Fuzzer, check_refusal, folder},
    mutate::Format::{Json, Lines, Word},
    replies,
};

const PATIENCE: Duration = Duration::from_secs(2);

const ENVIRONMENT: &str = "# Shared with others
KUBELET_PROVIDERID=metal://rack/7
EXTRA=\"--a=1
 --b='2'\"
KUBELET_NODE_NAME='old.corp'
LONG=a \\
b
KUBEMOOR_NODE_IP=10.0.0.1
";

const POD: &str = "apiVersion: v1
kind: Pod
metadata:
  name: web
  namespace: edge
  labels: &labels {app: web}
  annotations: *labels
spec:
  volumes:
    - name: data
      hostPath: {path: /data}
  containers:
    - name: main
      image: busybox
      ports: [{containerPort: 80}]
      resources: {limits: {cpu: 1, memory: 1Gi}}
      volumeMounts: [{name: data, mountPath: /data}]
      args:
        - |
          one
";

const POD_LIST: &str = r#"{"apiVersion": "v1", "kind": "PodList", "items": [
  {"metadata": {"name": "a"}, "spec": {"containers": [{"name": "a", "image": "a"}]}},
  {"metadata": {"name": "b"}, "spec": {"containers": [{"name": "b", "image": "b",
    "env": [{"name": "A", "value": "1"}]}]}}
]}"#;

fn reader(vector: &Vector, service: &MetadataServer) -> Result<Metadata> {
    let cloud = vector.flavor().provider().parse().unwrap();
    let endpoint = service.server().url().parse().unwrap();
    Ok(Metadata::new(
        cloud,
        Some(endpoint),
        &[IpFamily::V4, IpFamily::V6],
    )?)
}

pub(crate) async fn env_file(fuzzer: &mut Fuzzer) -> Result<()> {
    let path = folder().join("kubelet.env");
    let step = BootStep {
        kubelet_flag_files: Vec::new(),
        env_file: Some(path.clone()),
        config_dir: None,
        node_name: None,
        name_rule: "cloud".parse().unwrap(),
        node_ip: false,
        ip_families: Vec::new(),
        drop_in_dir: None,
        kubelet_cert: None,
        patience: PATIENCE,
    };
    let run = async |input: &[u8]| {
        fs::write(&path, input).unwrap();
        if let Err(error) = step.run(None).await {
            assert_eq!(fs::read(&path).unwrap(), input, "a refusal wrote");
            return Err(error.to_string());
        }
        let first = fs::read(&path).unwrap().escape_ascii().to_string();
        step.run(None).await.unwrap();
        let second = fs::read(&path).unwrap().escape_ascii().to_string();
        assert_eq!(first, second, "a second boot changes it");
        Ok(())
    };
    fuzzer.feed(&[(Lines, ENVIRONMENT)], run).await
}

fn contents(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let paths = fs::read_dir(folder).into_iter().flatten();
    let paths = paths.map(|entry| entry.unwrap().path());
    let read = paths.map(|path| (path.display().to_string(), fs::read(path).unwrap()));
    read.collect()
}

/// The kubelet takes a null for any type, which the typed Pod doesn't.
fn drop_nulls(value: &mut Value) {
    let is_kept = |inner: &mut Value| {
        drop_nulls(inner);
        !inner.is_null()
    };
    match value {
        Value::Object(fields) => fields.retain(|_, field| is_kept(field)),
        Value::Array(items) => items.retain_mut(is_kept),
        _ => {}
    }
}

pub(crate) async fn user_data(fuzzer: &mut Fuzzer) -> Result<()> {
    let archive = format!(
        "Content-Type: multipart/mixed; boundary=\"B\"\n\n--B\nContent-Type: text/x-shellscript\n\
         Content-Transfer-Encoding: base64\n\nIyEvYmluL3NoCg==\n\
         --B\nContent-Type: application/x-kubernetes-pod\n\n{POD}--B--\n"
    );
    let mut zipped = GzEncoder::new(Vec::new(), Compression::fast());
    zipped.write_all(archive.as_bytes())?;
    let samples = [
        (Lines, POD.into()),
        (Lines, format!("{POD}---\n{POD_LIST}").into_bytes()),
        (Json, POD_LIST.into()),
        (Lines, archive.into_bytes()),
        (Word, zipped.finish()?),
    ];
    let vector = Vector::named("aws/plain")?;
    let service = MetadataServer::start(&vector).await?;
    let pods = StaticPods {
        metadata: reader(&vector, &service)?,
        key: String::new(),
        folder: folder().join("manifests"),
    };
    let apply = async |input: &[u8]| {
        service.server().log().reset();
        service.set_user_data(input);
        let before = contents(&pods.folder);
        if let Err(error) = pods.once(PATIENCE).await {
            assert!(contents(&pods.folder) == before, "a refusal wrote");
            return Err(error.to_string());
        }
        for file in contents(&pods.folder).values() {
            let mut pod = serde_json::from_slice(file).unwrap();
            drop_nulls(&mut pod);
            let pod: Pod = serde_json::from_value(pod).unwrap();
            assert!(!pod.spec.unwrap().containers.is_empty());
        }
        Ok(())
    };
    fuzzer.feed(&samples, apply).await
}

fn announce(vector: &Vector, service: &MetadataServer) {
    match vector.flavor() {
        Flavor::Aws => service.set(
            "/latest/meta-data/events/maintenance/scheduled",
            json!([{"Code": "system-reboot", "State": "active", "NotBefore": "1 Jan 2027"}]),
        ),
        Flavor::Azure => service.set(
            "/metadata/scheduledevents",
            json!({"Events": [{"EventType": "Freeze", "Resources": ["pool1-vmss_10"]}]}),
        ),
        Flavor::Gce | Flavor::OpenStack => {}
    }
}

pub(crate) async fn metadata(fuzzer: &mut Fuzzer) -> Result<()> {
    let mut vectors = Vector::all()?;
    vectors.sort_by_key(|vector| (vector.node.clone(), vector.expect.to_string()));
    let is_word = |text: &str| text.len() < 1500 && text.chars().all(|c| c.is_ascii_graphic());
    let refusal = |error: MetadataError| check_refusal(&error.to_string());
    while let Some(mut rng) = fuzzer.next_case() {
        let vector = &vectors[rng.usize(..vectors.len())];
        let service = MetadataServer::start(vector).await?;
        announce(vector, &service);
        let reader = reader(vector, &service)?;
        let odds = if vector.flavor() == Flavor::Aws {
            10
        } else {
            3
        };
        replies::damage(service.server(), rng, odds);
        if let Ok(identity) = reader.identity().await.map_err(refusal) {
            // These go into the kubelet's environment file.
            assert!(
                !identity
                    .provider_id
                    .as_str()
                    .contains(['\n', '"', '\\', ' '])
            );
            for rule in ["cloud", "hostname", "short-hostname", "instance"] {
                let name = identity.node_name(rule.parse().unwrap()).map_err(refusal);
                assert!(name.iter().all(|name| is_dns_subdomain(name)), "{name:?}");
            }
        }
        let _ = reader.notices().await.map_err(refusal);
        let _ = reader.user_data().await.map_err(refusal);
        let machine = reader.machine_again(&vector.node).await.map(|reading| {
            reading.gaps.into_iter().for_each(|gap| refusal(gap.error));
            let machine = reading.machine;
            let mut addresses = machine.addresses.iter();
            assert!(
                addresses.all(|address| is_word(&address.address)),
                "{machine:?}"
            );
        });
        fuzzer.conclude(machine.map_err(|error| error.to_string()));
        fuzzer.inputs += replies::damaged();
    }
    Ok(())
}
