//! The formats, with a small program in kubemoor's place. The real one runs in the kubelet test.
#![cfg(all(test, target_os = "linux"))]

use std::{fs, path::Path, process::Command};

use anyhow::{Result, ensure};
use kubemoor_package::{Architecture, Binary, DEFAULT_IMAGE, Release, components};
use serde_json::Value;

fn shell(folder: &Path, script: &str) -> Result<String> {
    let output = Command::new("sh")
        .args(["-ec", script])
        .current_dir(folder)
        .output()?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}

#[test]
fn the_usual_tools_read_every_package() -> Result<()> {
    let (first, second) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let release = || Release::for_tests(Path::new("/bin/sh"), DEFAULT_IMAGE);
    let packages = release()?.pack(first.path())?;
    let again = release()?.pack(second.path())?;
    assert_eq!(fs::read(packages.checksums)?, fs::read(again.checksums)?);
    let run = |script: &str| shell(first.path(), script);
    assert_eq!(run("sha256sum --check SHA256SUMS")?.lines().count(), 7);

    let unit = run("tar -xf *.tar.gz; cat kubemoor-*/systemd/kubemoor-kubelet.service")?;
    assert!(unit.contains("ExecStart=/usr/local/bin/kubemoor"));
    run("ar x *.deb; tar -xf data.tar.gz; tar -xf control.tar.gz")?;
    assert!(run("cat control")?.contains("Depends: libc6 (>= 2."));
    let unit = run("cat usr/lib/systemd/system/kubemoor-kubelet.service")?;
    assert!(unit.contains("ExecStart=/usr/bin/kubemoor"));
    assert!(!run("ls usr/lib/systemd/system")?.contains("kubelet.service.d"));
    for folder in ["kubemoor-*/credential-providers", "usr/libexec/kubemoor"] {
        for name in [
            "ecr-credential-provider",
            "acr-credential-provider",
            "auth-provider-gcp",
        ] {
            assert_eq!(
                run(&format!("{folder}/{name} -c 'echo it runs'"))?,
                "it runs\n"
            );
        }
    }

    let index: Value = serde_json::from_str(&run("tar -xf *64.oci.tar; cat index.json")?)?;
    let blob = |descriptor: &Value| {
        descriptor["digest"]
            .as_str()
            .unwrap()
            .replace("sha256:", "blobs/sha256/")
    };
    let read = |descriptor: &Value| -> Result<Value> {
        Ok(serde_json::from_slice(&fs::read(
            first.path().join(blob(descriptor)),
        )?)?)
    };
    let manifest = read(&index["manifests"][0])?;
    let config = read(&manifest["config"])?;
    assert_eq!(config["config"]["Entrypoint"][0], "kubemoor-entrypoint");
    let layer = blob(&manifest["layers"][0]);
    let roots = run(&format!(
        "tar -xOf {layer} etc/ssl/certs/ca-certificates.crt"
    ))?;
    assert!(roots.matches("BEGIN CERTIFICATE").count() > 100);
    let files = run(&format!("tar -tf {layer}"))?;
    assert!(files.contains("libc.so.6") && !files.contains("bash"));
    assert!(files.contains("usr/local/bin/health-probe-proxy"));

    let index: Value = serde_json::from_str(&run("tar -xf *-shell.oci.tar; cat index.json")?)?;
    let layers = &read(&index["manifests"][0])?["layers"];
    assert_eq!(layers[0], manifest["layers"][0]);
    assert!(run(&format!("tar -tf {}", blob(&layers[1])))?.contains("bin/bash"));
    Ok(())
}

#[test]
fn a_static_program_takes_no_library_into_the_images_and_the_chart_names_them() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let run = |script: &str| shell(folder.path(), script);
    run("echo 'int main(void) { return 0; }' | cc -x c -static -o static -")?;
    let program = || Binary::read(&folder.path().join("static"));
    let release = Release {
        image_binary: program()?.into(),
        bash: Some(program()?),
        ..Release::for_tests(
            Path::new("/bin/sh"),
            "registry.test:5000/team/kubemoor:next",
        )?
    };
    release.pack(folder.path())?;

    let layers = "tar -xf *-shell.oci.tar; for blob in blobs/*/*; do tar -tzf $blob || true; done";
    let files = run(layers)?;
    assert!(files.contains("usr/local/bin/kubemoor\n") && files.contains("bin/bash\n"));
    assert!(files.contains("usr/share/doc/kubemoor/THIRD-PARTY-LICENSES"));
    assert!(!files.contains(".so"), "{files}");
    let values = run("tar -xOf *.tgz kubemoor/values.yaml")?;
    assert!(values.contains("  repository: registry.test:5000/team/kubemoor\n"));
    assert!(values.contains("  tag: \"next\"\n"));
    Ok(())
}

#[test]
fn the_sbom_and_the_licences_list_what_ships_and_nothing_else() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let release = Release {
        components: components(
            || Command::new(env!("CARGO")),
            Architecture::native().unwrap(),
        )?,
        bash: None,
        ..Release::for_tests(Path::new("/bin/sh"), DEFAULT_IMAGE)?
    };
    let packages = release.pack(folder.path())?;
    assert_eq!(packages.shell_image, None);

    let sbom: Value = serde_json::from_slice(&fs::read(packages.sbom)?)?;
    let listed = sbom["components"].as_array().unwrap();
    let find = |name: &str| listed.iter().find(|it| it["name"] == name);
    for name in ["tokio", "aws-lc-sys", "rust-std", "glibc"] {
        assert!(find(name).is_some(), "{name} is missing");
    }
    // A test's dependency, a tool's, a macro, and a crate of our own.
    for name in ["proptest", "tar", "serde_derive", "kubemoor-model"] {
        assert_eq!(find(name), None);
    }
    assert_eq!(find("tokio").unwrap()["licenses"][0]["expression"], "MIT");

    let licences = fs::read_to_string(packages.licences)?;
    assert!(licences.contains("Copyright (c) Tokio Contributors"));
    for script in [
        "tar -xOf *.tar.gz --wildcards '*/THIRD-PARTY-LICENSES'",
        "ar p *.deb data.tar.gz | tar -xzO usr/share/doc/kubemoor/THIRD-PARTY-LICENSES",
    ] {
        assert!(shell(folder.path(), script)? == licences, "{script}");
    }
    Ok(())
}

#[test]
fn a_file_that_is_no_program_is_refused() {
    let error = Binary::read(Path::new("Cargo.toml")).err().unwrap();
    assert_eq!(format!("{error:#}"), "Cargo.toml: is not a Linux program");
}
