//! Reading kubeconfigs, and every file that they name, as client-go does.

use std::path::{Path, PathBuf};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::Uri;
use kube::config::{AuthInfo, Cluster, ExecAuthCluster, Kubeconfig, KubeconfigError};
use kubemoor_input::{file, yaml};
use kubemoor_model::{decode_text, with_causes};
use secrecy::ExposeSecret;
use serde_json::Value;

/// All that a client needs, with no file left to read. It holds secrets, so it is not `Debug`.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Access {
    pub(super) server: Uri,
    pub(super) server_name: Option<String>,
    pub(super) is_insecure: bool,
    pub(super) proxy: Option<String>,
    /// Whether the proxy variables don't apply.
    pub(super) is_direct: bool,
    /// The CA's certificates, as PEM.
    pub(super) authority: Option<String>,
    pub(super) identity: Identity,
    /// The user's `exec` and its impersonation, as JSON, since the library's types can't be compared.
    pub(super) user: Value,
    /// The files that were read.
    pub(super) files: Vec<PathBuf>,
}

/// Who we are to the API server.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Identity {
    /// The value of the `Authorization` header.
    pub(super) authorization: Option<String>,
    pub(super) certificate: Option<String>,
    pub(super) key: Option<String>,
}

pub(super) fn read(files: &[PathBuf], master: Option<Uri>) -> Result<Access, String> {
    if files.is_empty() {
        return Err("no such file".into());
    }
    let mut all = Kubeconfig::default();
    for file in files {
        all = all.merge(parse(file)?).map_err(describe)?;
    }
    let current = given(&all.current_context).ok_or("sets no current-context")?;
    let context = all.contexts.iter().find(|named| named.name == current);
    let context = context.and_then(|named| named.context.as_ref());
    let context =
        context.ok_or_else(|| format!("has no context {current}, which is its current-context"))?;
    let cluster = all
        .clusters
        .iter()
        .find(|named| named.name == context.cluster);
    let cluster = cluster.and_then(|named| named.cluster.as_ref());
    let cluster = cluster.ok_or_else(|| {
        format!(
            "has no cluster {}, which its context names",
            context.cluster
        )
    })?;
    let user = (all.auth_infos.iter()).find(|named| context.user.as_ref() == Some(&named.name));
    let user = user.and_then(|named| named.auth_info.clone());

    let mut access = Access::new(match master {
        Some(master) => master,
        None => parse_server(given(&cluster.server).ok_or("its cluster has no server")?)
            .map_err(|cause| format!("server {cause}"))?,
    });
    access.files = files.to_vec();
    access.take_cluster(cluster)?;
    access.take_user(user.unwrap_or_default(), cluster)?;
    Ok(access)
}

impl Access {
    pub(super) fn new(server: Uri) -> Self {
        Self {
            server,
            ..Self::default()
        }
    }

    fn take_cluster(&mut self, cluster: &Cluster) -> Result<(), String> {
        self.server_name = given(&cluster.tls_server_name).map(str::to_owned);
        self.is_insecure = cluster.insecure_skip_tls_verify.unwrap_or(false);
        self.proxy = given(&cluster.proxy_url).map(str::to_owned);
        let data = given(&cluster.certificate_authority_data);
        self.authority = self.pem(
            "certificate-authority",
            data,
            &cluster.certificate_authority,
        )?;
        Ok(())
    }

    fn take_user(&mut self, user: AuthInfo, cluster: &Cluster) -> Result<(), String> {
        let data = given(&user.client_certificate_data);
        self.identity.certificate =
            self.pem("client-certificate", data, &user.client_certificate)?;
        let data = user.client_key_data.as_ref().map(|key| key.expose_secret());
        self.identity.key = self.pem("client-key", data, &user.client_key)?;

        let mut token = user.token.as_ref().map(|token| token.expose_secret());
        if let Some(provider) = &user.auth_provider {
            let id_token = provider
                .config
                .get("id-token")
                .filter(|_| provider.name == "oidc");
            let unknown = || {
                format!(
                    "auth-provider {} is not supported; use an exec plugin",
                    provider.name
                )
            };
            token = Some(id_token.ok_or_else(unknown)?);
        }
        let token = token.map(str::trim).filter(|token| !token.is_empty());
        self.identity.authorization = token.map(|token| format!("Bearer {token}"));
        if let Some(path) = given(&user.token_file) {
            // The file wins, and a token beside it is for when the file can't be read.
            self.read_token("tokenFile", path.as_ref())
                .or_else(|cause| token.map(drop).ok_or(cause))?;
        }
        if let (Some(name), Some(password)) = (given(&user.username), &user.password) {
            let pair = BASE64_STANDARD.encode(format!("{name}:{}", password.expose_secret()));
            self.identity.authorization = Some(format!("Basic {pair}"));
        }

        let mut exec = user.exec.filter(|_| self.identity.authorization.is_none());
        if let Some(exec) = exec.as_mut().filter(|exec| exec.provide_cluster_info) {
            exec.cluster = Some(ExecAuthCluster::try_from(cluster).map_err(describe)?);
        }
        let rest = AuthInfo {
            exec,
            impersonate: user.impersonate,
            impersonate_uid: user.impersonate_uid,
            impersonate_groups: user.impersonate_groups,
            impersonate_user_extra: user.impersonate_user_extra,
            ..AuthInfo::default()
        };
        self.user = serde_json::to_value(rest).map_err(|error| error.to_string())?;
        Ok(())
    }

    /// The text of `KEY-data`, else of the file that `KEY` names.
    fn pem(
        &mut self,
        key: &str,
        data: Option<&str>,
        path: &Option<String>,
    ) -> Result<Option<String>, String> {
        let Some(data) = data.filter(|data| !data.is_empty()) else {
            let text = given(path).map(|path| self.read_named(key, path.as_ref()));
            return text.transpose();
        };
        let bytes = BASE64_STANDARD.decode(data.split_whitespace().collect::<String>());
        let bytes = bytes.map_err(|_| format!("{key}-data is not base64"))?;
        let text = decode_text(&bytes).map_err(|error| format!("{key}-data {error}"))?;
        Ok(Some(text.into_owned()))
    }

    pub(super) fn read_token(&mut self, key: &str, path: &Path) -> Result<(), String> {
        match self.read_named(key, path)?.trim() {
            "" => return Err(format!("{key} {}: is empty", path.display())),
            token => self.identity.authorization = Some(format!("Bearer {token}")),
        }
        Ok(())
    }

    pub(super) fn read_named(&mut self, key: &str, path: &Path) -> Result<String, String> {
        self.files.push(path.into());
        read_text(path).map_err(|cause| format!("{key} {}: {cause}", path.display()))
    }
}

fn given(value: &Option<String>) -> Option<&str> {
    value.as_deref().filter(|value| !value.is_empty())
}

fn read_text(path: &Path) -> Result<String, String> {
    let bytes = file::read(path, file::LARGE).map_err(|error| error.to_string())?;
    let text = decode_text(&bytes).map_err(|error| error.to_string())?;
    Ok(text.into_owned())
}

/// One file, with the paths in it taken as relative to its folder.
fn parse(path: &Path) -> Result<Kubeconfig, String> {
    let text = read_text(path)?;
    let mut config =
        Kubeconfig::from_yaml(&text).map_err(|error| describe(error) + &yaml::hint(&text))?;
    let clusters = config
        .clusters
        .iter_mut()
        .flat_map(|named| &mut named.cluster);
    let mut paths: Vec<_> = clusters.map(|it| &mut it.certificate_authority).collect();
    for user in config
        .auth_infos
        .iter_mut()
        .flat_map(|named| &mut named.auth_info)
    {
        paths.extend([
            &mut user.client_certificate,
            &mut user.client_key,
            &mut user.token_file,
        ]);
        // A command without a separator is looked for in `PATH`.
        let command = user.exec.as_mut().map(|exec| &mut exec.command);
        paths.extend(command.filter(|it| it.iter().any(|it| it.contains(std::path::is_separator))));
    }
    let folder = path.parent().unwrap_or(path);
    for named in paths.into_iter().flatten().filter(|it| !it.is_empty()) {
        *named = folder.join(&named).display().to_string();
    }
    Ok(config)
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
        other => with_causes(&other),
    }
}

pub(super) fn parse_server(server: &str) -> Result<Uri, &'static str> {
    let url = match server.contains("://") {
        true => server.parse::<Uri>(),
        false => format!("https://{server}").parse(),
    };
    let is_http = |url: &Uri| matches!(url.scheme_str(), Some("http" | "https"));
    url.ok()
        .filter(is_http)
        .ok_or("is not an http or https URL")
}

#[cfg(test)]
mod tests {
    use super::*;

    const KUBECONFIG: &str = "
current-context: c
contexts: [{name: c, context: {cluster: k, user: u}}]
clusters: [{name: k, cluster: {server: 'https://127.0.0.1:1', certificate-authority: ca.pem}}]
users: [{name: u, user: {token: hunter2, tokenFile: token}}]
";

    fn read_saved(
        text: &str,
        save: fn(&str) -> Vec<u8>,
        master: Option<Uri>,
    ) -> Result<Access, String> {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in [("config", text), ("ca.pem", "PEM\n"), ("token", "new\n")] {
            std::fs::write(folder.path().join(name), save(text)).unwrap();
        }
        read(&[folder.path().join("config")], master)
    }

    #[test]
    fn files_are_read_however_they_were_saved() {
        let forms: [fn(&str) -> Vec<u8>; 3] = [
            |text| text.into(),
            |text| format!("\u{feff}{}", text.replace('\n', "\r\n")).into(),
            |text| {
                format!("\u{feff}{text}")
                    .encode_utf16()
                    .flat_map(u16::to_le_bytes)
                    .collect()
            },
        ];
        for save in forms {
            let access = read_saved(KUBECONFIG, save, parse_server("[::1]:2").ok()).unwrap();
            assert_eq!(access.server, "https://[::1]:2/");
            assert_eq!(access.authority.unwrap().trim_end(), "PEM");
            assert_eq!(access.identity.authorization.unwrap(), "Bearer new");
        }
    }

    #[test]
    fn an_error_gives_the_cause_and_no_secret() {
        let error = read_saved("", |_| b"\xff\xfea\0b".into(), None)
            .err()
            .unwrap();
        assert!(error.contains("UTF-16"), "{error}");
        let broken = KUBECONFIG.replace("token}}]", "token]");
        let error = read_saved(&broken, |text| text.into(), None).err().unwrap();
        assert!(
            error.contains("line 5") && !error.contains("hunter2"),
            "{error}"
        );
        let pasted = KUBECONFIG.replacen(": ", ":\u{a0}", 1);
        let error = read_saved(&pasted, |text| text.into(), None).err().unwrap();
        assert!(error.contains("no-break space"), "{error}");
    }
}
