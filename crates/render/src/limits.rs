//! Values that the program which gets them would refuse.

use std::net::IpAddr;

use kubemoor_model::{Cloud, ConfigError, labels::is_usable_value, quoted};

use crate::{
    Options,
    controller::{CLUSTER_NAME, ROUTE_PERIOD},
    flags::FlagSet,
    report::{NoteKind, Report},
};

/// Cluster API, a shell or a generator fills in a value that has one of these.
const PLACEHOLDERS: [&str; 4] = ["{{", "$", "<", "`"];
const WORD_RULE: &str = "up to 63 letters, digits, dashes, underscores and dots";

fn is_final(value: &str) -> bool {
    !value.is_empty() && !PLACEHOLDERS.iter().any(|mark| value.contains(mark))
}

fn is_domain(name: &str) -> bool {
    let is_part = |part: &str| {
        let fits = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
        !part.is_empty() && part.trim_matches('-') == part && part.chars().all(fits)
    };
    name.len() <= 253 && name.split('.').all(is_part)
}

/// Refuses a name under which no kubelet with these flags can register.
pub(crate) fn node_name(name: &str, kubelet: &FlagSet) -> Result<(), String> {
    // The kubelet lower-cases the name, and copies it into a label unless it is given that label.
    let name = name.trim().to_ascii_lowercase();
    let labels = kubelet.get("--node-labels").unwrap_or_default();
    if !is_final(&name) {
        Ok(())
    } else if !is_domain(&name) {
        Err(format!(
            "{} is not a valid node name, which has only letters, digits, dashes and dots, with a \
             letter or digit at each end of each part",
            quoted(&name)
        ))
    } else if !is_usable_value(&name) && !labels.contains("kubernetes.io/hostname=") {
        Err(format!(
            "the node name has {} characters, and a kubelet can't register with more than 63, the \
             limit of its label kubernetes.io/hostname",
            name.len()
        ))
    } else {
        Ok(())
    }
}

/// Refuses the kubelet's flags for its identity, if they would keep its Node from joining.
pub(crate) fn kubelet(set: &FlagSet) -> Result<(), ConfigError> {
    let check = |flag: &str, rule: &dyn Fn(&str) -> Result<(), String>| {
        let value = set.get(flag).filter(|value| is_final(value));
        let outcome = value.map_or(Ok(()), rule);
        outcome.map_err(|cause| ConfigError::new(&set.field, format!("{flag}: {cause}")))
    };
    check("--hostname-override", &|name| node_name(name, set))?;
    check("--node-labels", &node_labels)?;
    check("--node-ip", &node_ips)
}

fn node_labels(list: &str) -> Result<(), String> {
    for item in list.split(',').filter(|item| !item.is_empty()) {
        let Some((key, value)) = item.split_once('=') else {
            return Err("expected KEY=VALUE, with commas between".into());
        };
        let (key, value) = (key.trim(), value.trim());
        let is_key = match key.split_once('/') {
            Some((domain, name)) => is_domain(domain) && is_usable_value(name),
            None => is_usable_value(key),
        };
        if !is_key || !(value.is_empty() || is_usable_value(value)) {
            return Err(format!(
                "{}: a label's value, and its key after any domain, have {WORD_RULE}",
                quoted(key)
            ));
        }
    }
    Ok(())
}

fn node_ips(list: &str) -> Result<(), String> {
    // The kubelet passes over an item that is no IP, with a line in its log.
    let ips = list.split(',').filter_map(|ip| ip.trim().parse().ok());
    match ips.collect::<Vec<IpAddr>>()[..] {
        [] | [_] => Ok(()),
        [first, second] if first.is_ipv4() != second.is_ipv4() => Ok(()),
        _ => Err("expected one IP, or one of each family with a comma between".into()),
    }
}

/// Refuses a name that no container runtime can pull: `[HOST[:PORT]/]PATH[:TAG][@DIGEST]`.
pub fn check_image(image: &str) -> Result<(), &'static str> {
    let (name, digest) = image.split_once('@').unzip();
    let name = name.unwrap_or(image);
    let tagged = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
    let (name, tag) = tagged.unwrap_or((name, "latest"));
    let is_host = |first: &str| first.contains(['.', ':']) || first.contains(char::is_uppercase);
    let hosted = name.split_once('/').filter(|(first, _)| is_host(first));
    let (host, path) = hosted.unwrap_or(("", name));
    let made_of = |text: &str, marks: &str| {
        text.chars()
            .all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
    };
    let is_part = |part: &str| {
        let plain = |c: char| c.is_ascii_alphanumeric();
        part.starts_with(plain) && part.ends_with(plain) && made_of(part, "-_.")
    };
    let is_digest = |digest: &str| {
        digest.split_once(':').is_some_and(|(_, hex)| {
            [64, 96, 128].contains(&hex.len()) && hex.chars().all(|c| c.is_ascii_hexdigit())
        })
    };
    let is_valid = made_of(host, "-.:[]")
        && path.len() <= 255
        && !path.contains(char::is_uppercase)
        && path.split('/').all(is_part)
        && (1..=128).contains(&tag.len())
        && !tag.starts_with(['-', '.'])
        && made_of(tag, "-_.")
        && digest.is_none_or(is_digest);
    if is_valid || (!is_final(image) && !image.is_empty()) {
        return Ok(());
    }
    Err(
        "expected an image's name, such as registry.example/kubemoor:1, with a path in lower case \
         and a tag of up to 128 letters, digits, dashes, underscores and dots",
    )
}

/// Refuses a path that a pod can't mount from its machine.
pub fn check_host_path(path: &str) -> Result<(), &'static str> {
    if !path.starts_with('/') {
        Err("expected a path that starts with /")
    } else if path.split('/').any(|part| part == "..") {
        Err("a pod can't mount a path with .. in it")
    } else if path.ends_with('/') {
        Err("expected the path of a file, not of a folder")
    } else {
        Ok(())
    }
}

/// Drops what the controller took over from the `manager`'s flags and would not start with.
pub(crate) fn inherited(
    set: &mut FlagSet,
    manager: &FlagSet,
    options: &Options,
    report: &mut Report,
) {
    let is_tuning = |flag: &str| {
        [ROUTE_PERIOD, "--concurrent-service-syncs"].contains(&flag)
            || flag.starts_with("--node-cidr-mask-size")
    };
    set.drop_where(report, |flag, value| {
        let is_inherited = is_tuning(flag) && manager.get(flag) == Some(value);
        is_inherited.then(|| (options.controller_objection)(flag, value))?
    });
}

/// Warns of a cluster name that the cloud refuses in its resources' names. Those that exist go by
/// it, so it is never changed.
pub(crate) fn cluster_name(cloud: Cloud, name: &str, routes: bool, report: &mut Report) {
    let rule = match cloud {
        Cloud::Azure if !is_balancer_name(name) => {
            "Azure names load balancers after it, which leaves it 71 letters, digits, dashes, \
             underscores and dots"
        }
        Cloud::Gce if routes && !is_route_prefix(name) => {
            "GCE names routes after its first 26 characters, which must be lower-case letters, \
             digits and dashes, starting with a letter"
        }
        _ => return,
    };
    let message = format!("{CLUSTER_NAME} {} will be refused: {rule}", quoted(name));
    report.add(NoteKind::Warning, message);
}

/// An internal balancer's name ends in `-internal`, and has 80 characters at most.
fn is_balancer_name(name: &str) -> bool {
    name.len() <= 71
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn is_route_prefix(name: &str) -> bool {
    let fits = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    name.starts_with(|c: char| c.is_ascii_lowercase()) && name.chars().take(26).all(fits)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Component, Rendering, from_apimodel, from_kubeadm};

    fn joining(registration: &str) -> Result<Rendering, ConfigError> {
        let file = format!(
            "apiVersion: kubeadm.k8s.io/v1beta3\nkind: JoinConfiguration\nnodeRegistration:\n  {registration}\n"
        );
        from_kubeadm(file.as_bytes(), Cloud::Aws, &Options::default())
    }

    fn cluster(cloud: Cloud, lines: &str, options: &Options) -> Result<Rendering, ConfigError> {
        let file =
            format!("apiVersion: kubeadm.k8s.io/v1beta3\nkind: ClusterConfiguration\n{lines}\n");
        from_kubeadm(file.as_bytes(), cloud, options)
    }

    #[test]
    fn an_identity_that_the_kubelet_cannot_register_is_refused() {
        let (longest, long) = ("a".repeat(63), "a".repeat(64));
        let flag = |pair: &str| format!("kubeletExtraArgs: {{{pair}}}");
        for (registration, words) in [
            (format!("name: {long}"), "more than 63"),
            ("name: web_1".into(), "not a valid node name"),
            ("name: web.corp.".into(), "not a valid node name"),
            (flag(&format!("hostname-override: {long}")), "more than 63"),
            (flag(&format!("node-labels: 'a=b,c={long}'")), "up to 63"),
            (flag("node-ip: '10.0.0.1,10.0.0.2'"), "one of each family"),
        ] {
            let error = joining(&registration).unwrap_err().to_string();
            assert!(
                error.contains(words) && error.contains("nodeRegistration"),
                "{error}"
            );
        }
        for registration in [
            format!("name: {longest}"),
            "name: '{{ ds.meta_data.local_hostname }}'".into(),
            format!(
                "name: {long}\n  {}",
                flag("node-labels: kubernetes.io/hostname=a")
            ),
            flag(
                "hostname-override: Web-1, node-labels: 'a=, b.io/c=d', node-ip: '10.0.0.1,fd00::1'",
            ),
        ] {
            joining(&registration).unwrap();
        }
        let pool = serde_json::json!({"name": "a", "kubernetesConfig": {"kubeletConfig": {"--node-labels": "a=b c"}}});
        let model = serde_json::json!({"properties": {"agentPoolProfiles": [pool]}});
        let error = from_apimodel(model.to_string().as_bytes(), &Options::default()).unwrap_err();
        assert!(error.place.contains("agentPoolProfiles[0]"), "{error}");
    }

    #[test]
    fn an_image_is_one_that_a_runtime_can_pull() {
        let digest = format!("a/b:1@sha256:{}", "0f".repeat(32));
        for image in [
            "kubemoor",
            "localhost:5000/a_b/c:v1.2-rc_1",
            "Reg.example/a",
            &digest,
        ] {
            assert_eq!(check_image(image), Ok(()), "{image}");
        }
        for image in [
            "",
            "a b",
            "r.io/Team/a",
            "https://r.io/a",
            "a:",
            "a:1+2",
            "a@sha256:0f",
        ] {
            assert!(check_image(image).is_err(), "{image}");
        }
    }

    #[test]
    fn the_static_pod_gets_nothing_that_would_stop_it() {
        let options = Options {
            controller_objection: |_, value| (value == "0").then(|| "is no count".into()),
            ..Options::default()
        };
        let manager = |pair| format!("controllerManager: {{extraArgs: {{{pair}}}}}");
        let rendered = cluster(
            Cloud::Aws,
            &manager("concurrent-service-syncs: '0'"),
            &options,
        )
        .unwrap();
        let flag = rendered.flag(
            Component::CloudControllerManager,
            "--concurrent-service-syncs",
        );
        assert!(flag.is_none() && rendered.says(NoteKind::Dropped, "is no count"));
        for lines in [
            manager("cloud-config: /etc/../a"),
            "controlPlaneEndpoint: 'api:0'".into(),
        ] {
            assert!(cluster(Cloud::Aws, &lines, &options).is_err(), "{lines}");
        }
    }

    #[test]
    fn a_cluster_name_that_the_cloud_refuses_gets_a_warning() {
        for (cloud, name, warns) in [
            (Cloud::Gce, "prod.example", true),
            (Cloud::Gce, "prod-1", false),
            (Cloud::Azure, "admin@prod", true),
            (Cloud::Azure, "Prod.example", false),
        ] {
            let lines = format!("clusterName: {name}\nnetworking: {{podSubnet: 10.0.0.0/16}}");
            let rendered = cluster(cloud, &lines, &Options::default()).unwrap();
            assert_eq!(
                rendered.says(NoteKind::Warning, "will be refused"),
                warns,
                "{name}"
            );
        }
    }
}
