//! Test vectors: one machine's metadata, and what its Node must get.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value;

use super::Flavor;

/// One machine.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Vector {
    /// Its Node's name.
    pub node: String,
    /// Texts or JSON documents by path.
    pub metadata: BTreeMap<String, Value>,
    /// The value of `--ip-families` that `expect` assumes.
    #[serde(default)]
    pub ip_families: Vec<String>,
    /// Its Node's `providerID`, `instanceType`, `region`, `zone`, `addresses` and some `labels`.
    #[serde(default)]
    pub expect: Value,
}

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("vectors")
}

impl Vector {
    /// Reads a vector's file.
    pub fn load(path: &Path) -> Result<Self> {
        let read = || Ok::<_, anyhow::Error>(serde_json::from_slice(&std::fs::read(path)?)?);
        read().with_context(|| format!("cannot read the vector {}", path.display()))
    }

    /// One of the project's own, such as `aws/plain`.
    pub fn named(name: &str) -> Result<Self> {
        Self::load(&folder().join(format!("{name}.json")))
    }

    /// All of the project's own.
    pub fn all() -> Result<Vec<Self>> {
        let mut vectors = Vec::new();
        for cloud in std::fs::read_dir(folder())? {
            for file in std::fs::read_dir(cloud?.path())? {
                vectors.push(Self::load(&file?.path())?);
            }
        }
        Ok(vectors)
    }

    /// The cloud, which the paths give away.
    pub fn flavor(&self) -> Flavor {
        let has = |root| self.metadata.keys().any(|path| path.starts_with(root));
        if has("/openstack/") {
            Flavor::OpenStack
        } else if has("/computeMetadata/") {
            Flavor::Gce
        } else if has("/metadata/") {
            Flavor::Azure
        } else {
            Flavor::Aws
        }
    }
}
