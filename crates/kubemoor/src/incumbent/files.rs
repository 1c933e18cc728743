//! What lies behind a path in a container.

use std::fmt;

use k8s_openapi::api::core::v1::{KeyToPath, Volume, VolumeMount};

use super::{
    cluster::{Reader, Store},
    workload::Workload,
};

/// Where a container's file comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    Key {
        store: Store,
        name: String,
        key: String,
    },
    /// This path on the pod's machine.
    Host(String),
    /// Its image, or a volume that is filled while it runs.
    Pod,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Key { store, name, key } => write!(f, "the key {key} of {} {name}", store.kind()),
            Self::Host(path) => write!(f, "the file {path} of the controller's machine"),
            Self::Pod => f.write_str("a file that exists only inside the pod"),
        }
    }
}

/// The rest of `path`, if it is `folder` or lies in it.
pub(crate) fn below<'a>(folder: &str, path: &'a str) -> Option<&'a str> {
    match path.strip_prefix(folder.trim_end_matches('/'))? {
        "" => Some(""),
        rest => rest.strip_prefix('/'),
    }
}

fn join(folder: &str, rest: &str) -> String {
    match (folder, rest) {
        ("", only) | (only, "") => only.to_owned(),
        _ => format!("{}/{rest}", folder.trim_end_matches('/')),
    }
}

impl Workload {
    /// The innermost mount that holds `path`, and its volume.
    pub(crate) fn mount_of(&self, path: &str) -> Option<(&VolumeMount, &Volume)> {
        let mounts = self.container.volume_mounts.iter().flatten();
        let holding = mounts.filter(|it| below(&it.mount_path, path).is_some());
        let mount = holding.max_by_key(|it| it.mount_path.len())?;
        let mut volumes = self.pod.volumes.iter().flatten();
        Some((mount, volumes.find(|it| it.name == mount.name)?))
    }

    /// Where `path` may come from. A projected volume that lists no keys gives several answers.
    pub(crate) fn origins(&self, path: &str) -> Vec<Origin> {
        let Some((mount, volume)) = self.mount_of(path) else {
            return vec![Origin::Pod];
        };
        let rest = below(&mount.mount_path, path).unwrap_or_default();
        let inner = join(mount.sub_path.as_deref().unwrap_or_default(), rest);
        let key = |store, name: &str, items: &Option<Vec<KeyToPath>>| {
            let key = match items.as_deref() {
                None | Some([]) => inner.clone(),
                Some(items) => items.iter().find(|it| it.path == inner)?.key.clone(),
            };
            let name = name.to_owned();
            Some(Origin::Key { store, name, key })
        };
        let mut origins = vec![
            (volume.host_path.as_ref()).map(|it| Origin::Host(join(&it.path, &inner))),
            (volume.secret.as_ref())
                .and_then(|it| key(Store::Secret, it.secret_name.as_ref()?, &it.items)),
            (volume.config_map.as_ref()).and_then(|it| key(Store::ConfigMap, &it.name, &it.items)),
        ];
        for source in volume
            .projected
            .iter()
            .flat_map(|it| it.sources.iter().flatten())
        {
            origins.extend([
                (source.secret.as_ref()).and_then(|it| key(Store::Secret, &it.name, &it.items)),
                (source.config_map.as_ref())
                    .and_then(|it| key(Store::ConfigMap, &it.name, &it.items)),
            ]);
        }
        let mut origins: Vec<_> = origins.into_iter().flatten().collect();
        if origins.is_empty() {
            origins.push(Origin::Pod);
        }
        origins
    }

    /// The file at `path`, if the cluster holds it. No local file is ever opened for a pod's path.
    pub(crate) async fn read_file(
        &self,
        reader: &Reader,
        path: &str,
    ) -> Result<(Origin, Vec<u8>), String> {
        let mut failure = String::new();
        for origin in self.origins(path) {
            let Origin::Key { store, name, key } = &origin else {
                return Err(format!(
                    "{path} is {origin}, which the API server cannot give"
                ));
            };
            let data = reader.data(*store, &self.name.namespace, name).await;
            match data.and_then(|mut it| it.remove(key).ok_or_else(|| "it has no such key".into()))
            {
                Ok(bytes) => return Ok((origin, bytes)),
                Err(cause) => {
                    failure = format!("{path} is {origin}, which cannot be read: {cause}")
                }
            }
        }
        Err(failure)
    }
}
