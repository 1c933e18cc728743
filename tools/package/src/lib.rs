//! Packs a built kubemoor as images, a tarball, a Debian package and a chart, with no Docker daemon.
//!
//! The same programs and `SOURCE_DATE_EPOCH` give the same bytes.

mod architecture;
mod archive;
mod binary;
mod components;
mod deb;
mod image;
mod notices;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    rc::Rc,
};

use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest::{SHA256, digest};
pub use kubemoor_render::DEFAULT_IMAGE;

pub use self::{
    architecture::Architecture,
    binary::Binary,
    components::{Component, components},
    image::{shell_image_name, tagged},
};
use self::{
    archive::{Archive, gzip},
    image::Layer,
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The names under which a kubelet starts the credential provider.
const PLUGINS: [&str; 3] = [
    "ecr-credential-provider",
    "acr-credential-provider",
    "auth-provider-gcp",
];
const DESCRIPTION: &str = "Ties Kubernetes nodes to the cloud they run on";
const THIRD_PARTY: &str = "THIRD-PARTY-LICENSES";

/// What goes into the packages of one architecture.
pub struct Release {
    /// The program for the tarball and the Debian package.
    pub binary: Rc<Binary>,
    /// The program for the images. One that isn't static takes this machine's libraries along.
    pub image_binary: Rc<Binary>,
    /// The shell for the second image, which is left out without one.
    pub bash: Option<Binary>,
    /// The image's name, which also becomes the chart's default.
    pub image_name: String,
    /// What the SBOM and the third-party licences list.
    pub components: Vec<Component>,
}

/// The files that were written.
pub struct Packages {
    /// An OCI image layout in a tar file, which `docker load` takes too.
    pub image: PathBuf,
    /// The same with bash, under the name that [`shell_image_name`] gives.
    pub shell_image: Option<PathBuf>,
    /// The binary, its names as a credential provider, and the systemd units.
    pub tarball: PathBuf,
    /// The same as a Debian package.
    pub deb: PathBuf,
    /// The Helm chart.
    pub chart: PathBuf,
    /// The software bill of materials.
    pub sbom: PathBuf,
    /// The third-party licences, which each image and package holds too.
    pub licences: PathBuf,
    /// The others' SHA-256 sums, for `sha256sum --check`.
    pub checksums: PathBuf,
}

impl Release {
    /// A release for tests, of one program of any kind, with this machine's bash and no components.
    pub fn for_tests(binary: &Path, image_name: &str) -> Result<Self> {
        let binary = Rc::new(Binary::read(binary)?);
        Ok(Self {
            image_binary: binary.clone(),
            binary,
            bash: Some(Binary::read(Path::new("/bin/bash"))?),
            image_name: image_name.into(),
            components: Vec::new(),
        })
    }

    /// Writes every package into `folder`.
    pub fn pack(&self, folder: &Path) -> Result<Packages> {
        let architecture = self.binary.architecture;
        let stem = format!("kubemoor-{VERSION}-linux-{architecture}");
        let licences = notices::licences(&self.components);
        let (image, shell_image) = self.images()?;
        fs::create_dir_all(folder).with_context(|| folder.display().to_string())?;
        let mut sums = String::new();
        let write = |name: &str, content: &[u8]| {
            let path = folder.join(name);
            fs::write(&path, content).with_context(|| path.display().to_string())?;
            anyhow::Ok(path)
        };
        let mut publish = |name: String, content: Vec<u8>| {
            sums.push_str(&format!("{}  {name}\n", sha256(&content)));
            write(&name, &content)
        };
        Ok(Packages {
            image: publish(format!("{stem}.oci.tar"), image)?,
            shell_image: shell_image
                .map(|image| publish(format!("{stem}-shell.oci.tar"), image))
                .transpose()?,
            tarball: publish(format!("{stem}.tar.gz"), self.tarball(&stem, &licences)?)?,
            deb: publish(
                format!("kubemoor_{VERSION}_{architecture}.deb"),
                deb::pack(&self.binary, &licences)?,
            )?,
            chart: publish(format!("kubemoor-{VERSION}.tgz"), self.chart()?)?,
            sbom: publish(
                format!("{stem}.cdx.json"),
                notices::sbom(&self.components, architecture).into(),
            )?,
            licences: publish(format!("{stem}-licenses.txt"), licences.into())?,
            checksums: write("SHA256SUMS", sums.as_bytes())?,
        })
    }

    /// Only the images of [`Self::pack`]: the plain one, and the one with a shell.
    pub fn images(&self) -> Result<(Vec<u8>, Option<Vec<u8>>)> {
        let (binary, name) = (&*self.image_binary, &self.image_name);
        let base = Layer::base(binary, &notices::licences(&self.components))?;
        let with_shell = self.bash.as_ref().map(|bash| {
            let layers = [&base, &Layer::shell(binary, bash)?];
            image::pack(binary, &shell_image_name(name), &layers)
        });
        Ok((
            image::pack(binary, name, &[&base])?,
            with_shell.transpose()?,
        ))
    }

    fn tarball(&self, stem: &str, licences: &str) -> Result<Vec<u8>> {
        let mut archive = Archive::new(self.binary.time);
        archive.program(&format!("{stem}/kubemoor"), &self.binary.content)?;
        for name in PLUGINS {
            let link = format!("{stem}/credential-providers/{name}");
            archive.link(&link, "../kubemoor")?;
        }
        archive.file(&format!("{stem}/LICENSE"), &licence()?)?;
        archive.file(&format!("{stem}/{THIRD_PARTY}"), licences.as_bytes())?;
        for (name, content) in files_under("deploy/systemd")? {
            archive.file(&format!("{stem}/systemd/{name}"), &content)?;
        }
        gzip(&archive.finish()?)
    }

    fn chart(&self) -> Result<Vec<u8>> {
        let mut archive = Archive::new(self.binary.time);
        for (name, mut content) in files_under("deploy/chart")? {
            if name == "values.yaml" {
                content = with_image(String::from_utf8(content)?, &self.image_name)?.into();
            }
            archive.file(&format!("kubemoor/{name}"), &content)?;
        }
        gzip(&archive.finish()?)
    }
}

/// The chart's values with another default image. The text is edited, so that its comments stay.
fn with_image(values: String, image_name: &str) -> Result<String> {
    let (repository, tag) = tagged(image_name);
    let lines = |repository: &str, tag: &str| {
        format!(
            "  repository: {repository}\n  # The default is the chart's appVersion.\n  tag: \"{tag}\"\n"
        )
    };
    let unset = lines("kubemoor", "");
    ensure!(values.contains(&unset), "values.yaml lacks:\n{unset}");
    let tag = if tag == VERSION { "" } else { tag };
    Ok(values.replacen(&unset, &lines(repository, tag), 1))
}

/// Runs a tool in the C locale, and gives what it prints.
fn output_of(command: &mut Command) -> Result<String> {
    let name = command.get_program().display().to_string();
    let output = command.env("LC_ALL", "C").output();
    let output = output.with_context(|| format!("cannot start {name}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{name} failed: {complaint}");
    Ok(String::from_utf8(output.stdout)?)
}

fn sha256(content: &[u8]) -> String {
    hex::encode(digest(&SHA256, content))
}

fn in_checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../..")
        .join(path)
}

fn licence() -> Result<Vec<u8>> {
    fs::read(in_checkout("LICENSE")).context("LICENSE")
}

/// The files in a folder of the checkout and below, by their paths from there, in order.
fn files_under(folder: &str) -> Result<Vec<(String, Vec<u8>)>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(in_checkout(folder)).context(folder.to_owned())? {
        let entry = entry?;
        let name = entry.file_name().display().to_string();
        if entry.path().is_dir() {
            let below = files_under(&format!("{folder}/{name}"))?.into_iter();
            files.extend(below.map(|(path, content)| (format!("{name}/{path}"), content)));
        } else {
            files.push((name, fs::read(entry.path())?));
        }
    }
    files.sort();
    Ok(files)
}
