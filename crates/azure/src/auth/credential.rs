//! Which credential the config and the environment choose.

use kubemoor_model::ConfigError;
use secrecy::{ExposeSecret, SecretString};

use super::certificate::Certificate;
use crate::{
    arm::is_name,
    config::{Environment, Settings, read_token_file},
};

/// The tenant that stands for Active Directory Federation Services.
pub(super) const ADFS: &str = "adfs";

pub(crate) enum Credential {
    /// The VM's own identity, or the user-assigned one with this client or resource ID.
    ManagedIdentity(Option<String>),
    Application(Application),
}

#[derive(Clone)]
pub(crate) struct Application {
    pub(crate) tenant: String,
    pub(crate) client_id: String,
    pub(crate) proof: Proof,
}

/// How an application proves itself. Files are read at each sign-in, as they rotate.
#[derive(Clone)]
pub(crate) enum Proof {
    FederatedToken {
        path: String,
    },
    Secret(SecretString),
    /// A service account's token, as the kubelet hands it over.
    Assertion(SecretString),
    Certificate {
        path: String,
        password: SecretString,
    },
}

impl Credential {
    /// Each key that upstream would act on and we can't, with the cause.
    pub(crate) fn unsupported(
        settings: &Settings,
        env: Environment<'_>,
    ) -> Result<Vec<(&'static str, &'static str)>, ConfigError> {
        let (mut refused, data_plane) = (Vec::new(), "aadMSIDataPlaneIdentityPath");
        // Workload identity comes first, and upstream then ignores that key.
        if federated_token_file(settings, env)?.is_some() {
            return Ok(refused);
        }
        let has_other = settings.flag("useManagedIdentityExtension")?
            || env("AZURE_CLIENT_SECRET").is_some()
            || settings.has("aadClientSecret")
            || settings.has("aadClientCertPath");
        if settings.has(data_plane) && !has_other {
            let cause = "this credential is not supported; use workload identity, a managed identity, a client secret or a certificate";
            refused.push((data_plane, cause));
        }
        Ok(refused)
    }

    pub(crate) fn managed_identity(
        settings: &Settings,
        env: Environment<'_>,
    ) -> Result<Self, ConfigError> {
        refuse_other_identity_services(env)?;
        let identity = settings.text("userAssignedIdentityID")?;
        Ok(Self::ManagedIdentity(identity.map(str::to_owned)))
    }

    pub(crate) fn read(settings: &Settings, env: Environment<'_>) -> Result<Self, ConfigError> {
        let proof = if let Some(path) = federated_token_file(settings, env)? {
            Proof::FederatedToken { path }
        } else if settings.flag("useManagedIdentityExtension")? && !has_operators_secret() {
            return Self::managed_identity(settings, env);
        } else if let Some(secret) = env("AZURE_CLIENT_SECRET") {
            Proof::Secret(secret.into())
        } else if let Some(secret) = settings.verbatim("aadClientSecret")? {
            Proof::Secret(secret.into())
        } else if let Some(path) = settings.text("aadClientCertPath")? {
            let password = SecretString::from(
                settings
                    .verbatim("aadClientCertPassword")?
                    .unwrap_or_default(),
            );
            Certificate::load(path, password.expose_secret())
                .map_err(|cause| settings.error("aadClientCertPath", cause))?;
            Proof::Certificate {
                path: path.to_owned(),
                password,
            }
        } else {
            let cause = "no credential is set; set this key, aadClientCertPath, useManagedIdentityExtension or useFederatedWorkloadIdentityExtension";
            return Err(settings.error("aadClientSecret", cause));
        };
        let uses_adfs = settings
            .text("identitySystem")?
            .is_some_and(|system| system.eq_ignore_ascii_case(ADFS));
        let tenant = if uses_adfs {
            ADFS.to_owned()
        } else {
            identifier(settings, "tenantId", env, "AZURE_TENANT_ID")?
        };
        if !is_name(&tenant) {
            return Err(settings.error("tenantId", "expected a tenant's ID or domain name"));
        }
        let client_id = identifier(settings, "aadClientId", env, "AZURE_CLIENT_ID")?;
        Ok(Self::Application(Application {
            tenant,
            client_id,
            proof,
        }))
    }
}

/// A pod's managed or workload identity can't be had off its machine, so whoever runs a command
/// in its stead may bring a secret.
fn has_operators_secret() -> bool {
    kubemoor_input::env::overrides_pod("AZURE_CLIENT_SECRET")
}

/// Upstream's SDK takes these to mean Azure Arc, App Service or the like, and not a VM's identity.
fn refuse_other_identity_services(env: Environment<'_>) -> Result<(), ConfigError> {
    let has_partner = env("IDENTITY_HEADER")
        .or_else(|| env("IMDS_ENDPOINT"))
        .is_some();
    let variable = match (env("IDENTITY_ENDPOINT"), env("MSI_ENDPOINT")) {
        (Some(_), _) if has_partner => "IDENTITY_ENDPOINT",
        (_, Some(_)) => "MSI_ENDPOINT",
        _ => return Ok(()),
    };
    let cause = "only a VM's managed identity is supported; unset it, or use another credential";
    Err(ConfigError::new(variable, cause))
}

fn identifier(
    settings: &Settings,
    key: &str,
    env: Environment<'_>,
    variable: &str,
) -> Result<String, ConfigError> {
    match env(variable) {
        Some(value) => Ok(value.trim().to_owned()),
        None => settings.text(key)?.map(str::to_owned).ok_or_else(|| {
            settings.error(
                key,
                format!("the credential needs it, and {variable} is not set either"),
            )
        }),
    }
}

fn federated_token_file(
    settings: &Settings,
    env: Environment<'_>,
) -> Result<Option<String>, ConfigError> {
    const KEY: &str = "aadFederatedTokenFile";
    const VARIABLE: &str = "AZURE_FEDERATED_TOKEN_FILE";
    if let Some(path) = env(VARIABLE) {
        read_token_file(&path).map_err(|cause| ConfigError::new(VARIABLE, cause))?;
        return Ok(Some(path));
    }
    if !settings.flag("useFederatedWorkloadIdentityExtension")? || has_operators_secret() {
        return Ok(None);
    }
    let path = identifier(settings, KEY, env, VARIABLE)?;
    read_token_file(&path).map_err(|cause| settings.error(KEY, cause))?;
    Ok(Some(path))
}
