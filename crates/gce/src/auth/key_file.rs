//! The file of Application Default Credentials: a key, a user's login or a federation's settings.
//!
//! Google's library turns it into tokens. It isn't left to find the file, because where there is
//! none it would ask a metadata server that we can't point elsewhere, and through a proxy.

use std::{
    env,
    path::{Path, PathBuf},
    time::Duration,
};

use google_cloud_auth::credentials::{
    CacheableResource, Credentials, external_account, external_account_authorized_user,
    impersonated,
    service_account::{self, AccessSpecifier},
    user_account,
};
use kubemoor_input::file;
use kubemoor_model::{CloudError, ConfigError, ErrorClass, decode_text, excerpt, with_causes};
use parking_lot::Mutex;
use serde_json::Value;

use super::Token;

const SCOPES: [&str; 1] = ["https://www.googleapis.com/auth/cloud-platform"];
const SIGN_IN_TIMEOUT: Duration = Duration::from_secs(60);
/// The library renews on its own and tells no expiry, so it is asked again this soon.
const RECHECK: Duration = Duration::from_secs(2);

pub(crate) struct KeyFile {
    path: PathBuf,
    /// The domain of a sovereign cloud, if the file names one.
    pub(crate) universe: Option<String>,
    /// Empty after a failure, which the library would repeat for ever.
    loaded: Mutex<Option<Loaded>>,
}

/// The file's content, and what the library made of it.
struct Loaded {
    json: Value,
    credentials: Credentials,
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
        let loaded = read(&path).and_then(Loaded::new);
        let loaded = loaded.map_err(|cause| ConfigError::new(path.display().to_string(), cause))?;
        Ok(Self {
            path,
            universe: loaded.json["universe_domain"].as_str().map(str::to_owned),
            loaded: Mutex::new(Some(loaded)),
        })
    }

    pub(super) async fn fetch(&self) -> Result<Token, CloudError> {
        let failure = |class, cause: &str| {
            CloudError::new(
                class,
                format!("{}: {}", self.path.display(), excerpt(cause)),
            )
        };
        let loaded = (self.current()).map_err(|cause| failure(ErrorClass::Denied, &cause))?;
        let headers = loaded.credentials.headers(http::Extensions::new());
        let (class, cause) = match tokio::time::timeout(loaded.timeout(), headers).await {
            Ok(Ok(CacheableResource::New { data, .. })) => {
                *self.loaded.lock() = Some(loaded);
                return Ok(Token::new(data, RECHECK, super::RENEWAL_MARGIN));
            }
            Ok(Err(error)) if error.is_transient() => (ErrorClass::Transient, with_causes(&error)),
            Ok(Err(error)) => (ErrorClass::Denied, with_causes(&error)),
            _ => (ErrorClass::Transient, "no answer".to_owned()),
        };
        Err(failure(class, &cause))
    }

    /// What the file holds now. While it is half written, the last content that worked serves.
    fn current(&self) -> Result<Loaded, String> {
        let old = self.loaded.lock().take();
        match (read(&self.path), old) {
            (Ok(json), Some(old)) if json == old.json => Ok(old),
            (read, old) => read.and_then(Loaded::new).or_else(|cause| old.ok_or(cause)),
        }
    }

    pub(super) fn forget(&self) {
        *self.loaded.lock() = None;
    }
}

impl Loaded {
    fn new(json: Value) -> Result<Self, String> {
        let credentials = build(json.clone())?;
        Ok(Self { json, credentials })
    }

    /// The library sets no deadline on its calls. A federation's executable brings its own.
    fn timeout(&self) -> Duration {
        let own = self.json["credential_source"]["executable"]["timeout_millis"].as_u64();
        SIGN_IN_TIMEOUT + Duration::from_millis(own.unwrap_or_default())
    }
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
    let is_odd = |value: &Value| value.is_null() || value.is_number() || value.is_boolean();
    let mut fields = json.as_object().into_iter().flatten();
    let odd_field = fields.find(|(_, value)| is_odd(value));
    let hint = odd_field.map(|(name, _)| format!("; {name} is not text"));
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
        cause if cause.contains("invalid ") => format!(
            "a field holds the wrong kind of value{}",
            hint.unwrap_or_default()
        ),
        cause => cause,
    })
}

#[cfg(test)]
mod tests {
    use kubemoor_lab::Scratch;
    use kubemoor_sim::{
        Cloud, Effect, Fault,
        gce::{Gce, SECRET},
    };
    use serde_json::json;

    use super::*;

    fn login(gce: &Gce) -> String {
        let login = json!({
            "type": "authorized_user",
            "client_id": "id",
            "client_secret": "secret",
            "refresh_token": SECRET,
            "token_uri": format!("{}/oauth/token", gce.server().url()),
        });
        login.to_string()
    }

    #[tokio::test]
    async fn a_renewed_file_is_used_at_once_and_a_half_written_one_is_not() {
        let [old, new] = [Gce::start().await.unwrap(), Gce::start().await.unwrap()];
        let folder = Scratch::new().unwrap();
        let file = KeyFile::open(folder.write("key.json", login(&old)).unwrap()).unwrap();
        for text in [login(&old), String::new(), login(&new), login(&new)] {
            folder.write("key.json", text).unwrap();
            assert!(file.fetch().await.is_ok());
        }
        assert_eq!(
            [old, new].map(|gce| gce.server().log().calls().len()),
            [1, 1]
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_token_endpoint_that_never_answers_is_given_up_on() {
        let (gce, folder) = (Gce::start().await.unwrap(), Scratch::new().unwrap());
        gce.server().inject(Fault::new(Effect::Stall));
        let file = KeyFile::open(folder.write("key.json", login(&gce)).unwrap()).unwrap();
        let error = file.fetch().await.err().unwrap();
        assert!(error.message.ends_with("no answer"), "{error}");
    }
}
