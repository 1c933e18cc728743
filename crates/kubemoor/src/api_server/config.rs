//! Where the API server is, and who we are to it.

use std::{env, net::IpAddr, path::Path};

use http::{HeaderValue, Uri, header::USER_AGENT};
use kube::{
    Config,
    config::{Kubeconfig, KubeconfigError},
};
use kubemoor_input::file;
use kubemoor_model::{ConfigError, decode_text, with_causes};
use kubemoor_transport::vet_roots;

use super::connections::CONNECT_TIMEOUT;

/// A client's settings, and where they came from.
#[derive(Clone)]
pub(super) struct Access {
    pub(super) origin: String,
    pub(super) config: Config,
}

impl Access {
    fn new(origin: impl Into<String>, mut config: Config) -> Self {
        // Callers retry by themselves, because they must check their permit before each try.
        config.default_retry = false;
        config.connect_timeout = Some(CONNECT_TIMEOUT);
        let agent = HeaderValue::from_static(concat!("kubemoor/", env!("CARGO_PKG_VERSION")));
        config.headers.push((USER_AGENT, agent));
        Self {
            origin: origin.into(),
            config,
        }
    }
}

/// Takes `--kubeconfig`, else `KUBECONFIG`, else the pod's service account, else the user's default.
pub(super) fn find(kubeconfig: &str, master: &str) -> Result<Access, ConfigError> {
    vet_roots()?;
    let master = parse_master(master)?;
    if !kubeconfig.is_empty() {
        return from_flag("--kubeconfig", kubeconfig, master);
    }
    if let Some(list) = env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        // As kubectl does, pass over the files of a list that don't exist.
        let files: Vec<_> = env::split_paths(&list).filter(|f| f.exists()).collect();
        return from_files(format!("KUBECONFIG={}", list.display()), &files, master);
    }
    let not_in_cluster = match in_cluster() {
        Ok(mut access) => {
            access.config.cluster_url = master.unwrap_or(access.config.cluster_url);
            return Ok(access);
        }
        Err(cause) => cause,
    };
    let default = env::home_dir().map(|home| home.join(".kube").join("config"));
    match (default.filter(|file| file.exists()), master) {
        (Some(file), master) => from_files(file.display().to_string(), &[file], master),
        (None, Some(master)) => Ok(Access::new("--master", Config::new(master))),
        (None, None) => Err(ConfigError::new(
            "--kubeconfig",
            format!(
                "is needed: there is no KUBECONFIG, no ~/.kube/config and no pod's service \
                 account ({not_in_cluster})"
            ),
        )),
    }
}

pub(super) fn in_cluster() -> Result<Access, String> {
    let config = Config::incluster().map_err(|error| with_causes(&error))?;
    Ok(Access::new("the pod's service account", config))
}

pub(super) fn from_flag(
    flag: &str,
    file: &str,
    master: Option<Uri>,
) -> Result<Access, ConfigError> {
    from_files(format!("{flag}={file}"), &[file], master)
}

fn from_files(
    origin: String,
    files: &[impl AsRef<Path>],
    master: Option<Uri>,
) -> Result<Access, ConfigError> {
    match merge(files, master) {
        Ok(config) => Ok(Access::new(origin, config)),
        Err(cause) => Err(ConfigError::new(origin, cause)),
    }
}

fn merge(files: &[impl AsRef<Path>], master: Option<Uri>) -> Result<Config, String> {
    if files.is_empty() {
        return Err("no such file".into());
    }
    let mut merged = Kubeconfig::default();
    for file in files {
        merged = merged.merge(read(file.as_ref())?).map_err(describe)?;
    }
    if let Some(master) = master {
        for cluster in merged
            .clusters
            .iter_mut()
            .flat_map(|named| &mut named.cluster)
        {
            cluster.server = Some(master.to_string());
        }
    }
    let mut clusters = merged.clusters.iter().flat_map(|named| &named.cluster);
    let names_proxy = clusters.any(|cluster| cluster.proxy_url.is_some());
    vet_named_files(&merged)?;
    let mut config = Config::try_from(merged).map_err(describe)?;
    // As in Go, the environment's proxy is not for this machine itself.
    if !names_proxy && is_loopback(&config.cluster_url) {
        config.proxy_url = None;
    }
    Ok(config)
}

fn is_loopback(url: &Uri) -> bool {
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

fn read(path: &Path) -> Result<Kubeconfig, String> {
    // The library has no limit, and panics on UTF-16 that is cut short.
    let bytes = file::read(path, file::LARGE).map_err(|error| error.to_string())?;
    decode_text(&bytes).map_err(|error| error.to_string())?;
    Kubeconfig::read_from(path).map_err(describe)
}

/// Looks at the files of the current context, which the library will read.
fn vet_named_files(all: &Kubeconfig) -> Result<(), String> {
    let is_current = |name| all.current_context.as_ref() == Some(name);
    let current = all.contexts.iter().find(|named| is_current(&named.name));
    let Some(context) = current.and_then(|named| named.context.as_ref()) else {
        return Ok(());
    };
    let mut files = Vec::new();
    let clusters = all.clusters.iter().filter(|c| c.name == context.cluster);
    for cluster in clusters.flat_map(|named| &named.cluster) {
        files.push(("certificate-authority", &cluster.certificate_authority));
    }
    let users = (all.auth_infos.iter()).filter(|user| context.user.as_ref() == Some(&user.name));
    for user in users.flat_map(|named| &named.auth_info) {
        files.push(("client-certificate", &user.client_certificate));
        files.push(("client-key", &user.client_key));
        files.push(("tokenFile", &user.token_file));
    }
    for (key, path) in files {
        let path = path.as_deref().unwrap_or_default();
        file::vet(path).map_err(|error| format!("{key} {path}: {error}"))?;
    }
    Ok(())
}

fn describe(error: KubeconfigError) -> String {
    match error {
        // The parser's own message quotes the file, credentials included.
        KubeconfigError::Parse(error) => match error.location() {
            Some(at) => format!(
                "line {}, column {}: not a valid kubeconfig",
                at.line(),
                at.column()
            ),
            None => "is not a valid kubeconfig".into(),
        },
        KubeconfigError::CurrentContextNotSet => "sets no current-context".into(),
        other => with_causes(&other),
    }
}

fn parse_master(master: &str) -> Result<Option<Uri>, ConfigError> {
    let url = match master {
        "" => return Ok(None),
        url if url.contains("://") => url.to_owned(),
        host => format!("https://{host}"),
    };
    match url.parse::<Uri>() {
        Ok(url) if matches!(url.scheme_str(), Some("http" | "https")) => Ok(Some(url)),
        _ => Err(ConfigError::new("--master", "is not an http or https URL")),
    }
}

/// The server's host and port, without any user name or password in its URL.
pub(super) fn address(config: &Config) -> String {
    let authority = config.cluster_url.authority().map_or("", |a| a.as_str());
    authority.rsplit('@').next().unwrap_or_default().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    const KUBECONFIG: &str = "
current-context: c
contexts: [{name: c, context: {cluster: k, user: u}}]
clusters: [{name: k, cluster: {server: 'https://127.0.0.1:1'}}]
users: [{name: u, user: {token: hunter2}}]
";

    fn find_in(text: &str, master: &str) -> Result<Access, ConfigError> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        find(file.path().to_str().unwrap(), master)
    }

    #[test]
    fn master_replaces_only_the_address() {
        let config = find_in(KUBECONFIG, "[::1]:2").unwrap().config;
        assert_eq!(config.cluster_url, "https://[::1]:2/");
        assert!(config.auth_info.token.is_some());
        assert!(!config.default_retry);
    }

    #[test]
    fn utf16_that_is_cut_short_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, b"\xff\xfea\0b").unwrap();
        assert!(read(file.path()).unwrap_err().contains("UTF-16"));
    }

    #[test]
    fn a_syntax_error_gives_the_line_and_no_secret() {
        let broken = KUBECONFIG.replace("hunter2}}]", "hunter2]");
        let error = find_in(&broken, "").err().unwrap().to_string();
        assert!(error.contains("line 5"), "{error}");
        assert!(!error.contains("hunter2"), "{error}");
    }
}
