//! Which of upstream's programs the `--peer` paths name.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

/// Upstream's programs, told apart by their files' names.
pub(crate) struct Peers(Vec<PathBuf>);

impl Peers {
    /// The files among `paths`, and the managers and plug-ins in the folders among them.
    pub(crate) fn find(paths: &[PathBuf]) -> Result<Self> {
        let mut found = Vec::new();
        for path in paths {
            let flag = || format!("--peer {}", path.display());
            let path = std::path::absolute(path).with_context(flag)?;
            if path.is_file() {
                found.push(path);
                continue;
            }
            let before = found.len();
            for entry in path.read_dir().with_context(flag)? {
                let file = entry?.path();
                if file.is_file() && (name(&file).contains("-manager") || is_plugin(&file)) {
                    found.push(file);
                }
            }
            ensure!(
                found.len() > before,
                "{} has no file named *-manager* or *-provider*",
                flag()
            );
        }
        found.sort();
        Ok(Self(found))
    }

    pub(crate) fn node_manager(&self) -> Option<&Path> {
        self.0.iter().map(|it| &**it).find(|it| is_node_manager(it))
    }

    pub(crate) fn plugin(&self, cloud: &str) -> Option<&Path> {
        let fits = |it: &&Path| is_plugin(it) && provider(it) == cloud;
        self.0.iter().map(|it| &**it).find(fits)
    }

    pub(crate) fn controller(&self, cloud: &str) -> Option<&Path> {
        let fits = |it: &&Path| !is_node_manager(it) && !is_plugin(it) && provider(it) == cloud;
        self.0.iter().map(|it| &**it).find(fits)
    }
}

fn is_plugin(program: &Path) -> bool {
    name(program).contains("-provider") && !name(program).contains("-manager")
}

fn is_node_manager(program: &Path) -> bool {
    name(program).contains("node-manager")
}

/// The cloud of a controller or plug-in. Azure's is the one that ships with a plain name.
fn provider(program: &Path) -> &'static str {
    let name = name(program);
    if name.contains("aws") || name.contains("ecr") {
        "aws"
    } else if name.contains("gcp") || name.contains("gce") {
        "gce"
    } else {
        "azure"
    }
}

fn name(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .to_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_gives_each_program_by_its_name() {
        let folder = kubemoor_lab::Scratch::new().unwrap();
        let paths = [folder.path().to_owned()];
        assert!(Peers::find(&paths).is_err());
        let [agent, azure, gce] = [
            "azure-cloud-node-manager",
            "cloud-controller-manager",
            "gcp-cloud-controller-manager",
        ]
        .map(|name| folder.write(name, "").unwrap());
        let peers = Peers::find(&paths).unwrap();
        assert_eq!(peers.node_manager(), Some(&*agent));
        assert_eq!(
            ["azure", "aws", "gce"].map(|cloud| peers.controller(cloud)),
            [Some(&*azure), None, Some(&*gce)]
        );
        assert!(Peers::find(&[folder.path().join("missing")]).is_err());
    }
}
