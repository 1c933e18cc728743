//! The simulated clouds of a run, and how a controller signs in to them.

use std::{env, fs::File, io::Write, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use kubemoor_sim::{
    AwsCloud, AzureCloud, CallKind, Cloud, Estate, Filtering, Listen, Machine, Neighbour,
    Operation, Placement, Pool, Request, Response, Server, Service, gce::Gce,
};
use serde_json::json;

use super::Pace;
use crate::{script::FRIEND, users::network_of};

/// Names the loopback port on which a run serves AWS credentials. A process can't safely change
/// its own environment, so the campaign sets this, and `SSL_CERT_FILE`, before the run begins.
pub(crate) const CREDENTIALS_VARIABLE: &str = "AWS_CONTAINER_CREDENTIALS_FULL_URI";

const WRITE_TIME: Duration = Duration::from_millis(300);
const OPERATION_TIME: Duration = Duration::from_millis(1500);
/// What a round takes beyond its write: the read before it, and learning that it has ended.
const ROUND_OVERHEAD: Duration = Duration::from_secs(1);

pub(crate) trait Simulated: Cloud + Neighbour + Filtering {
    fn add_machine(&self) -> Option<Machine> {
        self.add_machines(1).pop()
    }

    /// The `--node-ip` of a machine's kubelet, where it needs one to be dual-stack.
    fn node_ip(&self, _: &Machine) -> Option<String> {
        None
    }
}

impl Simulated for AwsCloud {}

impl Simulated for Gce {}

/// Only Azure's load balancers take IPv6, and their backends need addresses for it.
impl Simulated for AzureCloud {
    fn add_machine(&self) -> Option<Machine> {
        let mut pool = Pool::new("pool0-vmss", Placement::Uniform);
        pool.ipv6 = true;
        self.add_vms(&pool, 1).pop()
    }

    fn node_ip(&self, machine: &Machine) -> Option<String> {
        let metadata = self.instance_metadata(&machine.node_name).ok()?;
        let ipv6 = metadata.pointer("/network/interface/0/ipv6/ipAddress/0/privateIpAddress");
        Some(format!("{},{}", machine.primary_ip, ipv6?.as_str()?))
    }
}

pub(crate) struct Account {
    pub(crate) cloud: Arc<dyn Simulated>,
    pub(crate) estate: Estate,
    /// How long a round of writes takes. It is not paced, since the controller's pauses are not.
    pub(crate) round: Duration,
    _credentials: Option<Server>,
}

impl Account {
    pub(crate) fn add_machine(&self) -> Result<Machine> {
        self.cloud.add_machine().context("no machine was added")
    }
}

/// Creates the file that `SSL_CERT_FILE` names, with a root that signs nothing: a client won't start
/// with none. Outside a campaign the variable may name the machine's own roots, so the file must be new.
pub(crate) fn create_roots() -> Result<File> {
    let path = env::var("SSL_CERT_FILE")?;
    let roots = File::create_new(&path);
    let mut roots =
        roots.with_context(|| format!("cannot create {path}, which SSL_CERT_FILE names"))?;
    roots.write_all(
        rcgen::generate_simple_self_signed([])?
            .cert
            .pem()
            .as_bytes(),
    )?;
    Ok(roots)
}

/// Starts the clouds, and gives the flags that point a controller at them.
pub(super) async fn start(
    providers: &[&str],
    pace: Pace,
    folder: &Path,
    mut roots: &File,
) -> Result<(Vec<Account>, Vec<String>)> {
    let (mut accounts, mut flags) = (Vec::new(), Vec::new());
    let friends = network_of(&FRIEND).parse()?;
    for provider in providers {
        let (mut credentials, mut round) = (None, ROUND_OVERHEAD + WRITE_TIME + OPERATION_TIME);
        let estate;
        let cloud: Arc<dyn Simulated> = match *provider {
            "azure" => {
                let azure = AzureCloud::start().await?;
                estate = azure.settle(friends)?;
                azure.set_operation_time(pace.of(OPERATION_TIME));
                let ca = azure.server().ca_pem().context("Azure has no CA")?;
                roots.write_all(ca.as_bytes())?;
                Arc::new(azure)
            }
            "aws" => {
                let aws = Arc::new(AwsCloud::start().await?);
                // A script's Services need raised quotas. A group can take no more rules than these.
                aws.set_rule_limit(1000);
                aws.set_classic_limit(50);
                aws.set_listing_lag(pace.of(Duration::from_secs(3)));
                aws.set_release_time(pace.of(Duration::from_secs(5)));
                (estate, round) = (aws.settle(friends)?, ROUND_OVERHEAD + WRITE_TIME);
                credentials = Some(Sessions::serve(aws.clone()).await?);
                aws
            }
            _ => {
                let gce = Gce::start().await?;
                estate = gce.settle(friends)?;
                gce.set_operation_time(pace.of(OPERATION_TIME));
                gce.set_release_lag(pace.of(OPERATION_TIME / 2));
                flags.push(format!("--metadata-endpoint={}", gce.server().url()));
                Arc::new(gce)
            }
        };
        cloud.server().keep_answers();
        (cloud.server()).set_latency(Duration::ZERO, pace.of(WRITE_TIME));
        let config = cloud.controller_setup(folder)?.config;
        flags.push(format!("--cloud={provider}={}", config.display()));
        accounts.push(Account {
            cloud,
            estate,
            round,
            _credentials: credentials,
        });
    }
    Ok((accounts, flags))
}

/// A container's credential endpoint. Unlike a fixed key, what it gives out can expire.
struct Sessions(Arc<AwsCloud>);

impl Sessions {
    async fn serve(aws: Arc<AwsCloud>) -> Result<Server> {
        let url: hyper::Uri = env::var(CREDENTIALS_VARIABLE)?.parse()?;
        let port = url.port_u16().context("the credentials' URL has no port")?;
        Server::start(Listen::HTTP.on_port(port), Arc::new(Self(aws))).await
    }
}

impl Service for Sessions {
    fn operation(&self, _: &Request) -> Operation {
        Operation::new(CallKind::SignIn, "credentials")
    }

    async fn handle(&self, _: Request) -> Response {
        let key = self.0.issue_session();
        let (token, end) = key.session.unzip();
        let body = json!({
            "AccessKeyId": key.id, "SecretAccessKey": key.secret, "Token": token, "Expiration": end,
        });
        Response::json(200, &body)
    }
}
