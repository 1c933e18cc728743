//! The container images: one with the program alone, and one with a shell too.

use std::fs;

use anyhow::{Context, Result, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::json;

use crate::{
    DESCRIPTION, THIRD_PARTY, VERSION,
    archive::{Archive, gzip},
    binary::Binary,
    licence, sha256,
};

const OCI: &str = "application/vnd.oci.image";
const PROGRAM: &str = "/usr/local/bin/kubemoor";
const ENTRY_POINT: &str = "kubemoor-entrypoint";
const ROOTS: &str = "etc/ssl/certs/ca-certificates.crt";
/// OpenShift mounts the cluster's trusted CAs over this file's folder.
const RED_HAT_ROOTS: &str = "etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem";

/// The names of upstream's programs. Each is a link in each of [`FOLDERS`], as in the Dockerfile.
const NAMES: [&str; 8] = [
    "cloud-controller-manager",
    "aws-cloud-controller-manager",
    "azure-cloud-controller-manager",
    "gcp-cloud-controller-manager",
    "cloud-node-manager",
    "azure-cloud-node-manager",
    "health-probe-proxy",
    "go-runner",
];
/// Where the builds by Docker, Bazel, ko and the distributions put those programs.
const FOLDERS: [&str; 5] = ["", "bin/", "ko-app/", "usr/bin/", "usr/local/bin/"];

/// A compressed layer, and the digest of its tar file.
pub(crate) struct Layer {
    compressed: Vec<u8>,
    diff_id: String,
}

impl Layer {
    /// The program, its links, the CA roots and, unless it is static, its libraries.
    pub(crate) fn base(binary: &Binary, licences: &str) -> Result<Self> {
        let mut layer = Archive::new(binary.time);
        layer.program(PROGRAM.trim_start_matches('/'), &binary.content)?;
        layer.link(&format!("usr/local/bin/{ENTRY_POINT}"), PROGRAM)?;
        for folder in FOLDERS {
            for name in NAMES {
                layer.link(&format!("{folder}{name}"), PROGRAM)?;
            }
        }
        add_libraries(&mut layer, libraries(binary)?)?;
        add_terms(&mut layer, &["libc6", "libgcc-s1"])?;
        layer.file("usr/share/doc/kubemoor/copyright", &licence()?)?;
        layer.file(
            &format!("usr/share/doc/kubemoor/{THIRD_PARTY}"),
            licences.as_bytes(),
        )?;
        layer.file(ROOTS, roots().as_bytes())?;
        layer.file("etc/nsswitch.conf", b"hosts: files dns\n")?;
        Self::of(layer)
    }

    /// What OpenShift's manifests need on top of that: bash, and Red Hat's CA path.
    pub(crate) fn shell(binary: &Binary, bash: &Binary) -> Result<Self> {
        ensure!(
            bash.architecture == binary.architecture,
            "bash is for {}, and kubemoor for {}",
            bash.architecture,
            binary.architecture
        );
        let (mut needed, present) = (libraries(bash)?.to_vec(), libraries(binary)?);
        needed.retain(|path| !present.contains(path));
        let mut layer = Archive::new(binary.time);
        layer.program("bin/bash", &bash.content)?;
        for link in ["bin/sh", "usr/bin/bash", "usr/bin/sh"] {
            layer.link(link, "/bin/bash")?;
        }
        add_libraries(&mut layer, &needed)?;
        add_terms(&mut layer, &["bash", "libtinfo6"])?;
        layer.file(RED_HAT_ROOTS, roots().as_bytes())?;
        layer.link(ROOTS, &format!("/{RED_HAT_ROOTS}"))?;
        Self::of(layer)
    }

    fn of(archive: Archive) -> Result<Self> {
        let tar = archive.finish()?;
        Ok(Self {
            compressed: gzip(&tar)?,
            diff_id: format!("sha256:{}", sha256(&tar)),
        })
    }
}

fn libraries(binary: &Binary) -> Result<&[String]> {
    binary.libraries.as_deref().with_context(|| {
        let architecture = binary.architecture;
        format!("a program for {architecture} must be static to go into an image on this machine")
    })
}

fn add_libraries(layer: &mut Archive, paths: &[String]) -> Result<()> {
    for path in paths {
        let content = fs::read(path).with_context(|| path.clone())?;
        layer.program(path.trim_start_matches('/'), &content)?;
    }
    Ok(())
}

/// Adds the terms of these packages, where a Debian or Ubuntu machine keeps them.
fn add_terms(layer: &mut Archive, packages: &[&str]) -> Result<()> {
    for package in packages {
        let path = format!("usr/share/doc/{package}/copyright");
        if let Ok(terms) = fs::read(format!("/{path}")) {
            layer.file(&path, &terms)?;
        }
    }
    Ok(())
}

/// The name of the image with a shell, which is that of the other with `-shell` after its tag.
pub fn shell_image_name(name: &str) -> String {
    format!("{}-shell", in_full(name).0)
}

pub(crate) fn pack(binary: &Binary, name: &str, layers: &[&Layer]) -> Result<Vec<u8>> {
    let (name, tag) = in_full(name);
    let architecture = binary.architecture.to_string();
    let diff_ids: Vec<_> = layers.iter().map(|layer| &layer.diff_id).collect();
    // No user is set, as upstream's manifests count on root to read the machine's cloud config.
    let config = json!({
        "architecture": architecture,
        "os": "linux",
        "config": {
            "Entrypoint": [ENTRY_POINT],
            "Env": ["PATH=/usr/local/bin:/usr/bin:/bin"],
            "Labels": {
                "org.opencontainers.image.description": DESCRIPTION,
                "org.opencontainers.image.licenses": env!("CARGO_PKG_LICENSE"),
                "org.opencontainers.image.title": "kubemoor",
                "org.opencontainers.image.version": VERSION,
            },
        },
        "rootfs": {"type": "layers", "diff_ids": diff_ids},
    });

    let mut archive = Archive::new(binary.time);
    let mut add_blob = |kind: &str, content: &[u8]| {
        let sum = sha256(content);
        let (path, digest) = (format!("blobs/sha256/{sum}"), format!("sha256:{sum}"));
        archive.file(&path, content)?;
        let kind = format!("{OCI}.{kind}");
        anyhow::Ok((
            path,
            json!({"mediaType": kind, "digest": digest, "size": content.len()}),
        ))
    };
    let (layer_paths, layers): (Vec<_>, Vec<_>) = layers
        .iter()
        .map(|layer| add_blob("layer.v1.tar+gzip", &layer.compressed))
        .collect::<Result<_>>()?;
    let (config_path, config) = add_blob("config.v1+json", config.to_string().as_bytes())?;
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": format!("{OCI}.manifest.v1+json"),
        "config": config,
        "layers": layers,
    });
    let (_, mut manifest) = add_blob("manifest.v1+json", manifest.to_string().as_bytes())?;
    manifest["platform"] = json!({"architecture": architecture, "os": "linux"});
    manifest["annotations"] =
        json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": tag});

    let index_type = format!("{OCI}.index.v1+json");
    let index = json!({"schemaVersion": 2, "mediaType": index_type, "manifests": [manifest]});
    let for_docker = json!([{"Config": config_path, "RepoTags": [name], "Layers": layer_paths}]);
    archive.file("oci-layout", br#"{"imageLayoutVersion":"1.0.0"}"#)?;
    archive.file("index.json", index.to_string().as_bytes())?;
    archive.file("manifest.json", for_docker.to_string().as_bytes())?;
    archive.finish()
}

/// Mozilla's roots. The build machine's own may include private ones.
fn roots() -> String {
    let mut pem = String::new();
    for certificate in webpki_root_certs::TLS_SERVER_ROOT_CERTS {
        pem.push_str("-----BEGIN CERTIFICATE-----\n");
        for line in certificate.chunks(48) {
            pem.push_str(&(STANDARD.encode(line) + "\n"));
        }
        pem.push_str("-----END CERTIFICATE-----\n");
    }
    pem
}

/// An image's repository and tag. A name without a tag gets the version.
pub fn tagged(name: &str) -> (&str, &str) {
    match name.rsplit_once(':') {
        Some((repository, tag)) if !tag.contains('/') => (repository, tag),
        _ => (name, VERSION),
    }
}

/// The name as a kubelet asks its runtime for it, and the tag alone.
fn in_full(name: &str) -> (String, &str) {
    let (repository, tag) = tagged(name);
    let registry = match repository.split_once('/') {
        None => "docker.io/library/",
        Some((host, _)) if host.contains(['.', ':']) || host == "localhost" => "",
        Some(_) => "docker.io/",
    };
    (format!("{registry}{repository}:{tag}"), tag)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_name_is_completed() {
        assert_eq!(in_full("a:1").0, "docker.io/library/a:1");
        assert_eq!(in_full("team/a:1").0, "docker.io/team/a:1");
        assert_eq!(in_full("host:5000/a").0, format!("host:5000/a:{VERSION}"));
        assert_eq!(shell_image_name("host.test/a:1"), "host.test/a:1-shell");
    }

    #[test]
    fn the_dockerfile_makes_the_same_links() {
        let dockerfile = include_str!("../../../Dockerfile");
        let words: Vec<_> = dockerfile.split([' ', '\n', ';', '"']).collect();
        let folders = FOLDERS.map(|folder| format!("./{folder}"));
        let folders = folders.iter().map(String::as_str);
        for word in folders.chain(NAMES).chain([ENTRY_POINT]) {
            assert!(words.contains(&word), "{word}");
        }
        assert!(dockerfile.contains(RED_HAT_ROOTS));
    }
}
