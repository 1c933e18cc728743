//! Where the API server's address and our credentials come from.

use std::{
    env, fmt,
    net::IpAddr,
    path::{Path, PathBuf},
};

use http::Uri;
use kube::Config;
use kubemoor_model::{ConfigError, with_causes};
use kubemoor_transport::vet_roots;

use super::kubeconfig::{self, Access};

const POD_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// A place that can be read again, for when credentials are renewed.
pub(super) struct Origin {
    name: String,
    kind: Kind,
    master: Option<Uri>,
}

enum Kind {
    Kubeconfigs(Vec<PathBuf>),
    Pod(Uri),
    /// `--master` alone.
    Address,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl Origin {
    /// Takes `--kubeconfig`, else `KUBECONFIG`, else the pod's service account, else the user's default.
    pub(super) fn find(kubeconfig: &str, master: &str) -> Result<Self, ConfigError> {
        vet_roots()?;
        let master = (!master.is_empty()).then(|| kubeconfig::parse_server(master));
        let master = master
            .transpose()
            .map_err(|cause| ConfigError::new("--master", cause))?;
        let (name, kind) = if !kubeconfig.is_empty() {
            let origin = Self::from_flag("--kubeconfig", kubeconfig);
            (origin.name, origin.kind)
        } else if let Some(list) = env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
            // As kubectl does, pass over the files of a list that don't exist.
            let files = env::split_paths(&list).filter(|f| f.exists()).collect();
            (
                format!("KUBECONFIG={}", list.display()),
                Kind::Kubeconfigs(files),
            )
        } else {
            let default = env::home_dir().map(|home| home.join(".kube").join("config"));
            match (Self::in_cluster(), default.filter(|file| file.exists())) {
                (Ok(origin), _) => (origin.name, origin.kind),
                (_, Some(file)) => (file.display().to_string(), Kind::Kubeconfigs(vec![file])),
                _ if master.is_some() => ("--master".into(), Kind::Address),
                (Err(not_in_cluster), None) => {
                    let cause = format!(
                        "is needed: there is no KUBECONFIG, no ~/.kube/config and no pod's service \
                         account ({not_in_cluster})"
                    );
                    return Err(ConfigError::new("--kubeconfig", cause));
                }
            }
        };
        Ok(Self { name, kind, master })
    }

    pub(super) fn in_cluster() -> Result<Self, String> {
        let config = Config::incluster().map_err(|error| with_causes(&error))?;
        Ok(Self {
            name: "the pod's service account".into(),
            kind: Kind::Pod(config.cluster_url),
            master: None,
        })
    }

    pub(super) fn from_flag(flag: &str, file: &str) -> Self {
        Self {
            name: format!("{flag}={file}"),
            kind: Kind::Kubeconfigs(vec![file.into()]),
            master: None,
        }
    }

    /// What the files say now.
    pub(super) fn read(&self) -> Result<Access, String> {
        let master = self.master.clone();
        match &self.kind {
            Kind::Kubeconfigs(files) => kubeconfig::read(files, master),
            Kind::Address => Ok(Access::new(master.unwrap_or_default())),
            Kind::Pod(server) => {
                let mut access = Access::new(master.unwrap_or_else(|| server.clone()));
                let folder = Path::new(POD_ACCOUNT);
                access.authority = Some(access.read_named("the CA", &folder.join("ca.crt"))?);
                access.read_token("the token", &folder.join("token"))?;
                // No proxy outside the cluster can reach the `kubernetes` Service's own address.
                let host = access.server.host().unwrap_or_default();
                access.is_direct = self.master.is_none()
                    && host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
                Ok(access)
            }
        }
    }
}

/// The server's host and port, without any user name or password in its URL.
pub(super) fn address(server: &Uri) -> String {
    let authority = server.authority().map_or("", |a| a.as_str());
    authority.rsplit('@').next().unwrap_or_default().to_owned()
}
