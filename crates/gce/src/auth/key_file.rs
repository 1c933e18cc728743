//! The file of Application Default Credentials: a key, a user's login or a federation's settings.
//!
//! Google's library turns it into tokens. It isn't left to find the file, because where there is
//! none it would ask a metadata server that we can't point elsewhere, and through a proxy.

use std::{
    env,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use google_cloud_auth::credentials::{
    CacheableResource, Credentials, external_account, external_account_authorized_user,
    impersonated,
    service_account::{self, AccessSpecifier},
    user_account,
};
use kubemoor_input::file;
use kubemoor_model::{CloudError, ConfigError, ErrorClass, decode_text, with_causes};
use serde_json::Value;

use super::Token;
use crate::api::excerpt;

const SCOPES: [&str; 1] = ["https://www.googleapis.com/auth/cloud-platform"];
const SIGN_IN_TIMEOUT: Duration = Duration::from_secs(30);
/// The library renews on its own and tells no expiry, so it is asked again this soon.
const RECHECK: Duration = Duration::from_secs(2);

pub(crate) struct KeyFile {
    path: PathBuf,
    /// The domain of a sovereign cloud, if the file names one.
    pub(crate) universe: Option<String>,
    /// Empty after a failure, which the library would repeat for ever. The file is then read
    /// again, so a rotated key needs no restart.
    loaded: Mutex<Option<Credentials>>,
}

impl KeyFile {
    /// The file that `GOOGLE_APPLICATION_CREDENTIALS` names, or else gcloud's if there is one.
    pub(crate) fn find() -> Result<Option<Self>, ConfigError> {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
        let gcloud = || {
            let folder = match cfg!(windows) {
                true => PathBuf::from(variable("APPDATA")?),
                false => Path::new(&variable("HOME")?).join(".config"),
            };
            Some(folder.join("gcloud/application_default_credentials.json"))
        };
        let named = variable("GOOGLE_APPLICATION_CREDENTIALS").map(PathBuf::from);
        let path = named.or_else(|| gcloud().filter(|path| path.exists()));
        path.map(Self::open).transpose()
    }

    pub(crate) fn open(path: PathBuf) -> Result<Self, ConfigError> {
        let (credentials, universe) = load(&path)?;
        Ok(Self {
            path,
            universe,
            loaded: Mutex::new(Some(credentials)),
        })
    }

    pub(super) async fn fetch(&self) -> Result<Token, CloudError> {
        let denied = |cause| CloudError::new(ErrorClass::Denied, cause);
        let loaded = self.loaded().take();
        let credentials = match loaded {
            Some(credentials) => credentials,
            None => load(&self.path).map_err(|e| denied(e.to_string()))?.0,
        };
        let headers = credentials.headers(http::Extensions::new());
        let (class, cause) = match tokio::time::timeout(SIGN_IN_TIMEOUT, headers).await {
            Ok(Ok(CacheableResource::New { data, .. })) => {
                *self.loaded() = Some(credentials);
                return Ok(Token::new(data, RECHECK));
            }
            Ok(Err(error)) if error.is_transient() => (ErrorClass::Transient, with_causes(&error)),
            Ok(Err(error)) => (ErrorClass::Denied, with_causes(&error)),
            _ => (ErrorClass::Transient, "no answer".to_owned()),
        };
        let (path, cause) = (self.path.display(), excerpt(&cause));
        Err(CloudError::new(class, format!("{path}: {cause}")))
    }

    pub(super) fn forget(&self) {
        *self.loaded() = None;
    }

    fn loaded(&self) -> MutexGuard<'_, Option<Credentials>> {
        self.loaded.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn load(path: &Path) -> Result<(Credentials, Option<String>), ConfigError> {
    let loaded = read(path).and_then(|json| {
        let universe = json.get("universe_domain").and_then(Value::as_str);
        let universe = universe.map(str::to_owned);
        Ok((build(json)?, universe))
    });
    loaded.map_err(|cause| ConfigError::new(path.display().to_string(), cause))
}

fn read(path: &Path) -> Result<Value, String> {
    let bytes = file::read(path, file::SMALL)
        .map_err(|error| format!("the credentials can't be read: {error}"))?;
    let text = decode_text(&bytes).map_err(|error| format!("the credentials file {error}"))?;
    let json: Value = serde_json::from_str(&text)
        .map_err(|error| format!("the credentials are not JSON: {error}"))?;
    if let Some(token) = json["credential_source"]["file"].as_str() {
        file::vet(token).map_err(|error| format!("credential_source.file {token}: {error}"))?;
    }
    Ok(json)
}

fn build(json: Value) -> Result<Credentials, String> {
    let built = match json.get("type").and_then(Value::as_str) {
        Some("service_account") => service_account::Builder::new(json)
            .with_access_specifier(AccessSpecifier::from_scopes(SCOPES))
            .build(),
        Some("authorized_user") => user_account::Builder::new(json).build(),
        Some("external_account") => external_account::Builder::new(json)
            .with_scopes(SCOPES)
            .build(),
        Some("external_account_authorized_user") => {
            external_account_authorized_user::Builder::new(json).build()
        }
        Some("impersonated_service_account") => {
            impersonated::Builder::new(json).with_scopes(SCOPES).build()
        }
        _ => {
            return Err(
                "type must be service_account, authorized_user, external_account, \
                        external_account_authorized_user or impersonated_service_account"
                    .to_owned(),
            );
        }
    };
    built.map_err(|error| match error.to_string() {
        // The parser's messages about a wrong type or value quote that value.
        cause if cause.contains("invalid ") => "a field holds the wrong kind of value".to_owned(),
        cause => cause,
    })
}
