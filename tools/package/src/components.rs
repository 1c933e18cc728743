//! Finds out what others' code is linked into the program.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::{Architecture, output_of};

/// The files of a crate that hold its terms start with one of these, in any case.
const TERMS: [&str; 5] = ["licen", "unlicen", "copying", "copyright", "notice"];

/// A library that is part of the program.
#[derive(Clone, Debug)]
pub struct Component {
    /// Its name.
    pub name: String,
    /// Its version.
    pub version: String,
    /// Its licence, as an SPDX expression.
    pub licence: String,
    /// Its package URL.
    pub purl: String,
    /// Its licence and notice files. Some crates are published without any.
    pub terms: Vec<String>,
    /// Whom its manifest credits, and where its source is.
    pub credits: Vec<String>,
}

#[derive(Deserialize)]
struct Metadata {
    packages: Vec<Package>,
}

#[derive(Deserialize)]
struct Package {
    name: String,
    version: String,
    /// The workspace's own crates have none.
    source: Option<String>,
    license: Option<String>,
    authors: Vec<String>,
    repository: Option<String>,
    manifest_path: PathBuf,
}

/// The crates in the program for `architecture`, then Rust's standard library and glibc.
pub fn components(
    cargo: impl Fn() -> Command,
    architecture: Architecture,
) -> Result<Vec<Component>> {
    let target = architecture.target();
    // The metadata has the whole workspace's dependencies. Only the tree knows which ones ship.
    let tree = "tree --locked --package kubemoor --edges normal,no-proc-macro --prefix none";
    let tree = output_of(cargo().args(tree.split(' ')).args(["--target", &target]))?;
    let linked: BTreeSet<_> = (tree.lines())
        .filter_map(|line| line.split_once(" v"))
        .filter_map(|(name, rest)| Some((name, rest.split(' ').next()?)))
        .collect();
    let metadata = "metadata --locked --format-version 1 --filter-platform";
    let metadata = output_of(cargo().args(metadata.split(' ')).arg(&target))?;
    let Metadata { packages } = serde_json::from_str(&metadata).context("cargo's metadata")?;
    let crates = packages.iter().filter(|package| {
        package.source.is_some() && linked.contains(&(&package.name, &package.version))
    });
    let runtime = [standard_library(), glibc(architecture)];
    crates.map(of_crate).chain(runtime).collect()
}

fn of_crate(package: &Package) -> Result<Component> {
    let Package { name, version, .. } = package;
    let licence = package.license.as_ref();
    let licence = licence.with_context(|| format!("the crate {name} names no licence"))?;
    let folder = package.manifest_path.parent().context("no folder")?;
    Ok(Component {
        name: name.clone(),
        version: version.clone(),
        // Older manifests write a slash for a choice.
        licence: licence.replace('/', " OR "),
        purl: format!("pkg:cargo/{name}@{}", version.replace('+', "%2B")),
        terms: terms_in(folder).with_context(|| folder.display().to_string())?,
        credits: (package.authors.iter().chain(&package.repository).cloned()).collect(),
    })
}

fn terms_in(folder: &Path) -> Result<Vec<String>> {
    let mut files = BTreeSet::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().display().to_string().to_lowercase();
        if entry.path().is_file() && TERMS.iter().any(|start| name.starts_with(start)) {
            files.insert(entry.path());
        }
    }
    let read = |path| Ok(String::from_utf8_lossy(&fs::read(path)?).trim().to_owned());
    files.into_iter().map(read).collect()
}

fn standard_library() -> Result<Component> {
    let said = output_of(Command::new("rustc").arg("--version"))?;
    let version = said.split(' ').nth(1).context("rustc gave no version")?;
    let source = "https://github.com/rust-lang/rust";
    Ok(runtime("rust-std", version, "MIT OR Apache-2.0", source))
}

/// The C compiler knows which glibc it links with, also when it builds for another processor.
fn glibc(architecture: Architecture) -> Result<Component> {
    let mut compiler = Command::new(architecture.c_compiler());
    let macros = compiler.args(["-E", "-dM", "-include", "features.h", "-"]);
    let macros = output_of(macros.stdin(Stdio::null()))?;
    let minor = (macros.lines()).find_map(|line| line.strip_prefix("#define __GLIBC_MINOR__ "));
    let version = format!("2.{}", minor.context("the C library is not glibc")?);
    let source = "https://www.gnu.org/software/libc/";
    Ok(runtime("glibc", &version, "LGPL-2.1-or-later", source))
}

fn runtime(name: &str, version: &str, licence: &str, source: &str) -> Component {
    Component {
        name: name.into(),
        version: version.into(),
        licence: licence.into(),
        purl: format!("pkg:generic/{name}@{version}"),
        terms: Vec::new(),
        credits: vec![source.into()],
    }
}
