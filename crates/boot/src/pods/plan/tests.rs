use std::io::Write;

use base64::{Engine, prelude::BASE64_STANDARD};
use flate2::{Compression, write::GzEncoder};
use serde_json::{Value, json};

use super::*;

fn pod(name: &str) -> String {
    format!(
        "apiVersion: v1\nkind: Pod\nmetadata:\n  name: {name}\nspec:\n  containers:\n  \
         - name: main\n    image: busybox\n    args:\n    - |\n      one\n      two\n"
    )
}

fn names(data: impl AsRef<[u8]>) -> Vec<String> {
    from_user_data(data.as_ref()).unwrap().into_keys().collect()
}

fn refusal(data: impl AsRef<[u8]>) -> String {
    from_user_data(data.as_ref()).unwrap_err()
}

fn gzip(data: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(data).unwrap();
    encoder.finish().unwrap()
}

fn archive(parts: &[(&str, &str)]) -> String {
    let mut text =
        "MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary=\"B\"\n\n".to_owned();
    for (kind, body) in parts {
        text += &format!("--B\nContent-Type: {kind}\n\n{body}\n");
    }
    text + "--B--\n"
}

#[test]
fn a_manifest_as_people_save_it_gives_the_same_files() {
    let clean = format!("{}---\n{}", pod("a"), pod("b"));
    let wanted = from_manifest(clean.clone()).unwrap();
    assert_eq!(wanted.len(), 2);
    let messy = format!(
        "\u{feff}# pods\n---\n---\n{}---\n# none\n---\n{}...\n",
        pod("b"),
        pod("a")
    );
    let items: Vec<Value> = wanted
        .values()
        .map(|pod| serde_json::from_str(pod).unwrap())
        .collect();
    let bare = items
        .iter()
        .map(|pod| json!({"spec": pod["spec"], "metadata": pod["metadata"]}));
    let list = json!({"apiVersion": "v1", "kind": "PodList", "items": Vec::from_iter(bare)});
    let utf16 = format!("\u{feff}{clean}");
    let ours = "application/x-kubernetes-pod";
    let mime = archive(&[
        ("text/cloud-config", &pod("c")),
        (ours, &pod("a")),
        (ours, &pod("b")),
    ]);
    for saved in [
        messy.replace('\n', "\r\n").into_bytes(),
        format!("{list:#}").replace("  ", "\t").into_bytes(),
        utf16.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        format!("\u{feff}{}---\n\u{feff}{}", pod("a"), pod("b")).into_bytes(),
        mime.replace(ours, "text/plain").into_bytes(),
        gzip(clean.as_bytes()),
        gzip(mime.as_bytes()),
        mime.replace('\n', "\r\n").into_bytes(),
    ] {
        assert_eq!(
            from_user_data(&saved).as_ref(),
            Ok(&wanted),
            "{}",
            saved.escape_ascii()
        );
    }
}

#[test]
fn values_mean_what_they_mean_to_kubernetes_and_unknown_fields_pass() {
    let text = pod("a")
        + "    resources: {limits: {cpu: 1}}\n  future: {mode: 0644, a: yes, b: 'yes', c: '010', 8: x, d: 80.0, e: 0.5}\n";
    let file = from_manifest(text).unwrap().pop_first().unwrap().1;
    let written: Value = serde_json::from_str(&file).unwrap();
    let future =
        json!({"mode": 420, "a": true, "b": "yes", "c": "010", "8": "x", "d": 80, "e": 0.5});
    assert_eq!(written["spec"]["future"], future);
}

#[test]
fn a_comment_at_the_top_is_a_comment() {
    for comment in [
        "#cloud-agent",
        "#cloud-configured by hand",
        "#includes a sidecar",
        "#include the sidecar",
        "#ps1 runner",
        "# cloud-config",
        "## templates",
    ] {
        let data = format!("{comment}\n{}", pod("a"));
        assert_eq!(names(&data), ["kubemoor-default_a.yaml"], "{comment}");
        assert!(refusal(data + "  oops: [\n").contains("not valid YAML"));
    }
}

#[test]
fn a_pod_is_never_passed_over_in_silence() {
    let wide = |unit: fn(u16) -> [u8; 2]| pod("a").encode_utf16().flat_map(unit).collect();
    let listed = format!("- {}", pod("a").replace('\n', "\n  "));
    for (data, wanted) in [
        (
            format!("#cloud-config\n{}", pod("a")).into_bytes(),
            "remove that line",
        ),
        (
            format!("#! ours\n---\n{}", pod("a")).into_bytes(),
            "remove that line",
        ),
        (
            [b"# caf\xe9\n", pod("a").as_bytes()].concat(),
            "not valid UTF-8 text (line 1)",
        ),
        (wide(u16::to_le_bytes), "save it as UTF-8"),
        (wide(u16::to_be_bytes), "save it as UTF-8"),
        (BASE64_STANDARD.encode(pod("a")).into_bytes(), "base64"),
        (
            archive(&[("text/cloud-config", &pod("a"))]).into_bytes(),
            "give it the type",
        ),
        (
            pod("a").replace(": ", ":\u{a0}").into_bytes(),
            "line 1 has a no-break space",
        ),
        (listed.into_bytes(), "expected Pod"),
        ((pod("a") + &pod("b")).into_bytes(), "between Pods"),
    ] {
        let said = refusal(data);
        assert!(said.contains(wanted), "{wanted}: {said}");
    }
}

#[test]
fn whatever_the_kubelet_runs_is_accepted() {
    for metadata in [
        "annotations: {a: , b: '', c: ~, Example.IO/d: 2020-01-01, e: inf, f: nan}",
        "labels: {a: , b: ''}",
        "labels:\n  annotations:\n  creationTimestamp: null\n  namespace:",
        "labels: {a: one, a: two}",
    ] {
        assert_eq!(names(pod(&format!("a\n  {metadata}"))).len(), 1);
    }
    for rest in [
        "    command: [a, ~]\n    env: [{name: A, value: }]\n    resources:\n    ports:\n",
        "    resources: {limits: {cpu: 0.5, memory: 1e9}, requests: {cpu: }}\n",
        "    ports: [{containerPort: 80.0, name: web-1, hostPort: 0}]\n",
        "  nodeSelector: {a: }\n  volumes: [{name: v, emptyDir: , secret: }]\nstatus: {}\n",
        "  serviceAccountName: ''\n  imagePullSecrets: []\n  ephemeralContainers: []\n",
    ] {
        assert_eq!(names(pod("a") + rest).len(), 1);
    }
    let escaped = r#"{"apiVersion":"v1","kind":"Pod","metadata":{"name":"a","annotations":{"a":"\ud83d\ude00\/"}},
        "spec":{"containers":[{"name":"a","image":"a"}]}}"#;
    assert_eq!(names(escaped).len(), 1);
    assert!(is_ours(&names(pod("a-"))[0]));
    assert_eq!(names(pod(&"a".repeat(251))).len(), 1);
}

#[test]
fn other_programs_user_data_means_no_pods() {
    for data in [
        String::new(),
        format!("#!/bin/sh\ncat <<EOF\n{}EOF\n", pod("a")),
        format!("#!/bin/sh\n{{\ncat <<EOF\n---\n{}EOF\n}}\n", pod("a")),
        format!("#Cloud-Boothook\ncat <<EOF\n{}EOF\n", pod("a")),
        format!("<powershell>\n@'\n{}'@\n</powershell>", pod("a")),
        archive(&[(
            "text/plain",
            &format!("#!/bin/sh\ncat <<EOF\n{}EOF", pod("a")),
        )]),
        "#cloud-config\nwrite_files:\n- content: 'kind: Pod'\n".into(),
        "apiVersion: node.eks.aws/v1alpha1\nkind: NodeConfig\n".into(),
        r#"{"ignition": {"version": "3.4.0"}}"#.into(),
        "[settings.kubernetes]\ncluster-name = \"a\"\n".into(),
        archive(&[("text/x-shellscript", "#!/bin/sh")]),
    ] {
        assert_eq!(names(&data), [""; 0], "{data}");
    }
    assert_eq!(names([0xc3, 0x28, 0, 1]), [""; 0]);
}

#[test]
fn a_refusal_says_what_and_where() {
    let with = |more: &str| pod("a") + more;
    let cut = archive(&[("application/x-kubernetes-pod", &pod("a"))]).replace("--B--", "");
    for (data, wanted) in [
        (
            with("  serviceAccountName: x\n"),
            "Pod default/a: spec.serviceAccountName: ",
        ),
        (
            with("  imagePullSecrets: [{name: x}]\n"),
            "spec.imagePullSecrets[0]: ",
        ),
        (
            with("  volumes: [{name: v, configMap: {name: x}}]\n"),
            "spec.volumes[0].configMap: ",
        ),
        (
            with("    envFrom: [{secretRef: {name: x}}]\n"),
            "spec.containers[0].envFrom[0].secretRef: ",
        ),
        (
            with("    env: [{name: PIN, value: 4711}]\n"),
            "spec.containers[0].env[0].value: expected a string",
        ),
        (
            with("    volumeMounts: [{name: v, mountPath: /v}]\n"),
            "no such volume",
        ),
        (
            with("---\n") + &pod("a\n  namespace: default"),
            "document 2: Pod default/a is defined twice",
        ),
        (with("  oops: [4711\n"), "line "),
        (pod(&"a".repeat(252)), "may have 253"),
        (pod("a\n  labels: {pin: '4711 '}"), "metadata.labels.pin: "),
        (pod("a\n  annotations: {a b: '4711'}"), "the key \"a b\""),
        (
            with("  volumes: [{name: my_data}]\n"),
            "spec.volumes[0].name: ",
        ),
        (with("    ports: [{containerPort: 70000}]\n"), "1 to 65535"),
        (
            with("    ports: [{containerPort: 1, name: prometheus-metrics}]\n"),
            "up to 15",
        ),
        (pod("../a"), "not a valid Pod name"),
        (pod("a\n  namespace: a.b"), "not a valid namespace"),
        (
            pod("a").replace("kind: Pod", "kind: Service"),
            "not \"Service\"",
        ),
        (pod("a").replace("image", "imagine"), "needs an image"),
        (cut, "closing boundary"),
        ("// ours\n{\"kind\":\"Pod\"}".into(), "document 1: kind"),
    ] {
        let said = refusal(data);
        assert!(said.contains(wanted) && !said.contains("4711"), "{said}");
    }
    let zipped = gzip(pod("a").as_bytes());
    assert!(refusal(&zipped[..zipped.len() - 9]).contains("gzip"));
}

#[test]
fn input_past_a_limit_is_refused() {
    let mut laughs = pod("a") + "x0: &x0 [a, a, a, a, a, a, a, a]\n";
    for level in 1..10 {
        laughs += &format!(
            "x{level}: &x{level} [{}]\n",
            format!("*x{},", level - 1).repeat(8)
        );
    }
    let wide = format!(
        "{}x: &x {}\nz: [{}]\n",
        pod("a"),
        "a".repeat(50_000),
        "*x,".repeat(200)
    );
    let deep = format!("{}x: {}{}\n", pod("a"), "[".repeat(40), "]".repeat(40));
    let many: String = (0..=POD_LIMIT)
        .map(|n| pod(&format!("p{n}")) + "---\n")
        .collect();
    for text in [laughs, wide, deep, many] {
        assert!(refusal(&text).contains("limit"), "{}", refusal(&text));
    }
    assert!(refusal(gzip(&vec![b' '; 2 << 20])).contains("limit"));
}

#[test]
fn each_pod_has_a_file_that_is_known_as_ours() {
    assert_eq!(names(pod("web")), ["kubemoor-default_web.yaml"]);
    assert_ne!(file_name("a-b", "c"), file_name("a", "b-c"));
    let longest = file_name(&"n".repeat(63), &"a.".repeat(127)[..253]);
    assert!(longest.len() <= 255 && is_ours(&longest), "{longest}");
    assert!(!is_ours("kubemoor-controller.yaml") && !is_ours("kube-system_etcd.yaml"));
}
