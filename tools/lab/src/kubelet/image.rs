//! A container image made on the spot, since the lab reaches no registry.

use anyhow::Result;
use aws_lc_rs::digest::{SHA256, digest};
use serde_json::json;

/// An archive, as `docker save` makes them, of an image that holds only `/busybox`, and sleeps.
pub(super) fn archive(name: &str, busybox: &[u8]) -> Result<Vec<u8>> {
    let layer = tar(&[("busybox", busybox)])?;
    let layer_id = format!("sha256:{}", hex::encode(digest(&SHA256, &layer)));
    let architecture = match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    let config = json!({
        "architecture": architecture,
        "os": "linux",
        "config": {"Cmd": ["/busybox", "sleep", "86400"]},
        "rootfs": {"type": "layers", "diff_ids": [layer_id]},
    });
    let manifest = json!([{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]);
    tar(&[
        ("layer.tar", &layer),
        ("config.json", config.to_string().as_bytes()),
        ("manifest.json", manifest.to_string().as_bytes()),
    ])
}

fn tar(files: &[(&str, &[u8])]) -> Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, content) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(0o755);
        archive.append_data(&mut header, name, *content)?;
    }
    Ok(archive.into_inner()?)
}
