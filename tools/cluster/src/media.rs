//! What machines are installed from: Kubernetes' programs and images, and kubemoor's packages.
//! Every machine sees the folder, read-only, at the same path.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use kubemoor_lab::{Image, Tools};

use crate::plan::Plan;

pub(crate) const FOLDER: &str = "/run/media";
/// The repository of Kubernetes' images. No such name resolves.
pub(crate) const REPOSITORY: &str = "kubemoor.test";
/// Holds `/echo` and `/busybox`. It is the sandbox's image too.
pub(crate) const ECHO_IMAGE: &str = "kubemoor.test/echo:1";
pub(crate) const UPSTREAM_IMAGE: &str = "kubemoor.test/upstream:1";
/// The checkout's packages, and those of `--previous`.
pub(crate) const CURRENT: &str = "/run/media/current";
pub(crate) const PREVIOUS: &str = "/run/media/previous";

/// The versions that the images' tags have.
pub(crate) struct Versions {
    pub(crate) kubernetes: String,
    pub(crate) etcd: String,
}

/// Fills the folder.
pub(crate) async fn prepare(plan: &Plan) -> Result<Versions> {
    let folder = Path::new(FOLDER);
    for part in ["bin", "images", "control-plane-images"] {
        fs::create_dir_all(folder.join(part))?;
    }
    let packing = match &plan.packages {
        Some(packages) => copy_files(packages, CURRENT).map(|()| None)?,
        None => Some(tokio::task::spawn_blocking(pack)),
    };
    if let Some(previous) = &plan.previous {
        copy_files(previous, PREVIOUS)?;
    }
    let helm = plan.chart.then_some("helm");
    for name in ["kubeadm", "kubectl", "kubelet"].into_iter().chain(helm) {
        fs::copy(Tools::require(name).await?, folder.join("bin").join(name))?;
    }
    for (number, image) in plan.images.iter().enumerate() {
        fs::copy(image, folder.join(format!("images/{number}.tar")))
            .with_context(|| format!("--image {}", image.display()))?;
    }
    let versions = add_images(plan).await?;
    if let Some(packing) = packing {
        packing.await??;
    }
    Ok(versions)
}

async fn add_images(plan: &Plan) -> Result<Versions> {
    let save = |file: &str, name: &str, image: Image| {
        anyhow::Ok(fs::write(
            format!("{FOLDER}/{file}.tar"),
            image.archive(name)?,
        )?)
    };
    let with_program = async |name: &str| {
        let source = Tools::require(name).await?;
        Image::default().program(format!("/usr/local/bin/{name}"), &source)
    };
    let versions = Versions {
        kubernetes: version_of(&Tools::require("kubelet").await?)?,
        etcd: format!("{}-0", version_of(&Tools::require("etcd").await?)?),
    };
    for (name, tag) in [
        ("etcd", &versions.etcd),
        ("kube-apiserver", &versions.kubernetes),
        ("kube-controller-manager", &versions.kubernetes),
        ("kube-scheduler", &versions.kubernetes),
    ] {
        let file = format!("control-plane-images/{name}");
        save(
            &file,
            &format!("{REPOSITORY}/{name}:{tag}"),
            with_program(name).await?,
        )?;
    }
    let proxy = with_netfilter_tools(with_program("kube-proxy").await?)?;
    let proxy_name = format!("{REPOSITORY}/kube-proxy:{}", versions.kubernetes);
    save("images/kube-proxy", &proxy_name, proxy)?;
    let echo = Image::of_busybox(Path::new("/bin/busybox"));
    save(
        "images/echo",
        ECHO_IMAGE,
        echo.program("/echo", &beside_us("kubemoor-echo")?)?,
    )?;
    let needs_upstream = |name: &String| name == "takeover" || name == "migrate";
    if plan.upstream || plan.check.iter().any(needs_upstream) {
        let path = "/usr/local/bin/cloud-controller-manager";
        let upstream = Image::default().program(path, &Tools::upstream(&plan.cloud)?)?;
        save("control-plane-images/upstream", UPSTREAM_IMAGE, upstream)?;
    }
    Ok(versions)
}

/// Adds what kube-proxy runs.
fn with_netfilter_tools(mut image: Image) -> Result<Image> {
    let extensions = format!("/usr/lib/{}-linux-gnu/xtables", std::env::consts::ARCH);
    let extensions = fs::read_dir(&extensions).context(extensions)?;
    let extensions = extensions.flatten().map(|entry| entry.path());
    let tools = ["nft", "conntrack", "xtables-nft-multi"];
    let tools = tools.map(|name| Path::new("/usr/sbin").join(name));
    for path in extensions.chain(tools) {
        image = image.program(&path, &path)?;
    }
    for family in ["iptables", "ip6tables"] {
        for action in ["", "-save", "-restore"] {
            image = image.link(&format!("/usr/sbin/{family}{action}"), "xtables-nft-multi");
        }
    }
    Ok(image)
}

/// Packs the debug binary that cargo put beside this program. Its symbols are half of its size.
fn pack() -> Result<()> {
    let stripped = Path::new(FOLDER).join("kubemoor");
    let mut strip = Command::new("strip");
    strip.arg("-o").arg(&stripped).arg(beside_us("kubemoor")?);
    ensure!(strip.status()?.success(), "strip failed");
    kubemoor_package::Release::for_tests(&stripped, "kubemoor:checkout")?
        .pack(Path::new(CURRENT))?;
    Ok(fs::remove_file(stripped)?)
}

fn beside_us(name: &str) -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name(name))
}

fn copy_files(from: &Path, to: &str) -> Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from).with_context(|| from.display().to_string())? {
        let entry = entry?;
        fs::copy(entry.path(), Path::new(to).join(entry.file_name()))?;
    }
    Ok(())
}

/// The last word of the first line of `--version`.
fn version_of(program: &Path) -> Result<String> {
    let output = String::from_utf8(Command::new(program).arg("--version").output()?.stdout)?;
    let version = output
        .lines()
        .next()
        .and_then(|line| line.rsplit(' ').next());
    let version = version.with_context(|| format!("{} names no version", program.display()))?;
    Ok(version.to_owned())
}
