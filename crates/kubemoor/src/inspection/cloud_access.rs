//! What a command on an operator's machine may take from a pod in order to reach the cloud.
//!
//! It takes values: keys, secrets and IDs. It never takes a path, since that would open a local
//! file, and a credentials file can name a program to run. An endpoint needs the operator's consent.

use std::{collections::BTreeMap, time::Duration};

use kubemoor_input::env;
use kubemoor_metadata::Endpoint;
use kubemoor_model::{Cloud, ConfigNeeds, CredentialSource};
use tokio::{net::TcpStream, time::timeout};
use url::Url;

use crate::incumbent::{Blocked, Incumbent};

const CHECK: &str = "cloud access";
const METADATA_PATIENCE: Duration = Duration::from_secs(2);

/// Variables that are lent together or not at all, so that two sets of credentials never mix.
struct Set {
    cloud: Cloud,
    lent: &'static [&'static str],
    /// The operator's own variables that rule the set out.
    unless: &'static [&'static str],
    are_endpoints: bool,
}

const AZURES_OWN: [&str; 2] = ["AZURE_CLIENT_SECRET", "AZURE_FEDERATED_TOKEN_FILE"];
const SETS: [Set; 4] = [
    Set {
        cloud: Cloud::Aws,
        lent: &[
            "AWS_ACCESS_KEY_ID",
            "AWS_ACCESS_KEY",
            "AWS_SECRET_ACCESS_KEY",
            "AWS_SECRET_KEY",
            "AWS_SESSION_TOKEN",
        ],
        unless: &[
            "AWS_ACCESS_KEY_ID",
            "AWS_ACCESS_KEY",
            "AWS_SESSION_TOKEN",
            "AWS_PROFILE",
            "AWS_WEB_IDENTITY_TOKEN_FILE",
        ],
        are_endpoints: false,
    },
    Set {
        cloud: Cloud::Aws,
        lent: &[
            "AWS_ENDPOINT_URL",
            "AWS_ENDPOINT_URL_EC2",
            "AWS_ENDPOINT_URL_STS",
            "AWS_ENDPOINT_URL_ELASTIC_LOAD_BALANCING",
            "AWS_ENDPOINT_URL_ELASTIC_LOAD_BALANCING_V2",
        ],
        unless: &["AWS_ENDPOINT_URL"],
        are_endpoints: true,
    },
    Set {
        cloud: Cloud::Azure,
        lent: &["AZURE_TENANT_ID", "AZURE_CLIENT_ID", "AZURE_CLIENT_SECRET"],
        unless: &AZURES_OWN,
        are_endpoints: false,
    },
    Set {
        cloud: Cloud::Gce,
        lent: &["GOOGLE_CLOUD_UNIVERSE_DOMAIN"],
        unless: &["GOOGLE_CLOUD_UNIVERSE_DOMAIN"],
        are_endpoints: true,
    },
];

/// Lends the pod's variables to the clients of `clouds`. Returns the endpoints among them.
pub(super) fn lend(incumbent: &Incumbent, clouds: &[Cloud]) -> Vec<String> {
    let (mut lent, mut endpoints) = (BTreeMap::new(), Vec::new());
    let applies =
        |set: &&Set| clouds.contains(&set.cloud) && !set.unless.iter().any(|it| env::is_own(it));
    for set in SETS.iter().filter(applies) {
        for name in set.lent {
            let Some(value) = incumbent.environment.get(name).filter(|it| !it.is_empty()) else {
                continue;
            };
            if set.are_endpoints {
                let origin = Url::parse(&value).map(|url| url.origin().ascii_serialization());
                endpoints.push(origin.unwrap_or_else(|_| format!("the domain in {name}")));
            }
            lent.insert((*name).to_owned(), value);
        }
    }
    env::lend(lent);
    endpoints
}

/// Stops before credentials go to an address that only the cluster has named.
pub(super) fn require_trust(endpoints: &[String], is_trusted: bool) -> Result<(), Blocked> {
    if endpoints.is_empty() || is_trusted {
        return Ok(());
    }
    let detail = format!(
        "the controller's settings in the cluster send its calls to {}, and this command would send credentials there",
        endpoints.join(" and ")
    );
    Err(Blocked::new(
        CHECK,
        detail,
        "If that address is your cloud's, pass --trust-endpoints",
    ))
}

/// One account, as this command would reach it.
pub(super) struct Approach<'a> {
    pub(super) cloud: Cloud,
    pub(super) needs: &'a ConfigNeeds,
    /// The operator has given the config, and so has vouched for the files that it names.
    pub(super) is_own_config: bool,
    /// A Node tells what the config leaves to instance metadata.
    pub(super) knows_machine: bool,
    pub(super) metadata_endpoint: Option<&'a Endpoint>,
}

impl Approach<'_> {
    /// Says what the command signs in with, or why it can't.
    pub(super) async fn sign_in(&self) -> Result<&'static str, Blocked> {
        let credentials = self.credentials().await?;
        let missing = &self.needs.from_metadata;
        if credentials.is_none() {
            self.reach_metadata(
                "this machine has no cloud credentials of its own",
                self.own_credentials(),
            )
            .await?;
        } else if !missing.is_empty() && !self.knows_machine {
            let lack = format!(
                "neither the cloud config nor a Node's provider ID gives {}",
                missing.join(", ")
            );
            self.reach_metadata(
                &lack,
                "Pass --cloud-config with a copy of the config that has them",
            )
            .await?;
        }
        Ok(credentials.unwrap_or("this machine's own identity, from instance metadata"))
    }

    /// `None` stands for the machine's identity.
    async fn credentials(&self) -> Result<Option<&'static str>, Blocked> {
        const PODS: &str = "the credentials in the controller's variables";
        const OWN: &str = "your own credentials, not the controller's";
        let blocked = |detail: String| Err(Blocked::new(CHECK, detail, self.own_credentials()));
        Ok(match (self.cloud, &self.needs.credentials) {
            (Cloud::Aws, _) if env::lent("AWS_ACCESS_KEY_ID").is_some() => Some(PODS),
            (Cloud::Aws, _) => kubemoor_aws::stand_in::has_credentials()
                .await?
                .then_some(OWN),
            (Cloud::Gce, _) => kubemoor_gce::stand_in::has_credentials()?.then_some(OWN),
            _ if AZURES_OWN.iter().any(|it| env::is_own(it)) => Some(OWN),
            (_, CredentialSource::Machine) => None,
            (_, CredentialSource::File(_)) if self.is_own_config => {
                Some("the file that your cloud config names")
            }
            (_, CredentialSource::File(path)) => {
                return blocked(format!(
                    "the cloud config signs in with {path}, and a path from the cluster is not opened on this machine"
                ));
            }
            _ if env::lent("AZURE_CLIENT_SECRET").is_some() => Some(PODS),
            (_, CredentialSource::Inline) => Some("the client secret in the cloud config"),
            (_, CredentialSource::Environment) => {
                return blocked("the controller's credentials exist only inside its pod".into());
            }
        })
    }

    fn own_credentials(&self) -> &'static str {
        match self.cloud {
            Cloud::Aws => "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
            Cloud::Gce => {
                "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS"
            }
            _ => "Set AZURE_TENANT_ID, AZURE_CLIENT_ID and AZURE_CLIENT_SECRET",
        }
    }

    /// Off the cloud, the metadata address swallows packets, and each client would wait in turn.
    async fn reach_metadata(&self, lack: &str, fix: &str) -> Result<(), Blocked> {
        let address = match (self.metadata_endpoint, &self.needs.metadata_endpoint) {
            (Some(flag), _) => flag.to_string(),
            (None, Some(configured)) => configured.clone(),
            (None, None) => {
                Endpoint::usual(self.cloud, |name| std::env::var(name).ok())?.to_string()
            }
        };
        let socket = Url::parse(&address).ok();
        let socket =
            socket.and_then(|it| Some(format!("{}:{}", it.host()?, it.port_or_known_default()?)));
        let cause = match timeout(
            METADATA_PATIENCE,
            TcpStream::connect(socket.unwrap_or_default()),
        )
        .await
        {
            Ok(Ok(_)) => return Ok(()),
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("no answer in {METADATA_PATIENCE:?}"),
        };
        Err(Blocked::new(
            CHECK,
            format!("{lack}, and instance metadata at {address} is out of reach ({cause})"),
            format!("{fix}; or run this command on a control-plane machine"),
        ))
    }
}
