//! The provider against the simulator.
//!
//! These are not integration tests because `connect` takes its credentials from the environment,
//! which a test can't set. The end-to-end tests cover that part.

mod labels;
mod machines;
mod routes;

use std::sync::Arc;

use aws_credential_types::{Credentials, provider::SharedCredentialsProvider};
use aws_types::SdkConfig;
use kubemoor_model::{Account, Cloud, ProviderId};
use kubemoor_sim::{AwsCloud, AwsKey, Machine};
use kubemoor_transport::{CallMetrics, Caller, metadata_client};

use crate::{
    api::{Ec2, Elb, Endpoint, QueryClient, Service, Sts},
    auth::Keyring,
    balancer::AwsBalancers,
    cluster::{Clues, ClusterFinder},
    config::Config,
    connect::assemble,
    region::Region,
};

/// `more` goes into the config's `[Global]`.
pub(crate) fn account(cloud: &AwsCloud, more: &str) -> Account {
    account_with(cloud, more, AwsKey::permanent(), |_| {})
}

fn account_with(
    cloud: &AwsCloud,
    more: &str,
    key: AwsKey,
    edit: impl FnOnce(&mut Clues),
) -> Account {
    let (config, region, mut clues, ec2, elb, sts) = parts(cloud, more, key);
    edit(&mut clues);
    assemble(config, region, clues, ec2, elb, sts)
}

/// The provider of load balancers, without the frame.
pub(crate) fn balancers(cloud: &AwsCloud, more: &str) -> AwsBalancers {
    let (config, _, clues, ec2, elb, _) = parts(cloud, more, AwsKey::permanent());
    let ec2 = Arc::new(ec2);
    let cluster = Arc::new(ClusterFinder::new(ec2.clone(), clues));
    AwsBalancers::new(ec2, elb, cluster, config.balancers)
}

fn parts(cloud: &AwsCloud, more: &str, key: AwsKey) -> (Config, Region, Clues, Ec2, Elb, Sts) {
    let config = Config::parse("test.conf", cloud.config(more).as_bytes()).unwrap();
    let region = config.region.clone().unwrap();
    let metrics = CallMetrics::register(&mut Default::default(), Cloud::Aws);
    let caller = Arc::new(Caller::new(metadata_client().unwrap(), metrics));
    let credentials = Credentials::new(key.id, key.secret, None, None, "test");
    let keyring = Keyring::new(SharedCredentialsProvider::new(credentials));
    let client = |service| {
        let endpoint = Endpoint::choose(
            service,
            &region,
            &config.overrides,
            &SdkConfig::builder().build(),
        );
        QueryClient::new(caller.clone(), endpoint.unwrap(), keyring.clone())
    };
    let (ec2, sts) = (
        Ec2::new(client(Service::EC2)),
        Sts::new(client(Service::STS)),
    );
    let clues = Clues {
        id: config.cluster_id.clone(),
        vpc: config.vpc.clone(),
        own_instance: None,
        allow_untagged: false,
    };
    let elb = Elb {
        classic: client(Service::ELB),
        network: client(Service::ELB_V2),
    };
    (config, region, clues, ec2, elb, sts)
}

pub(crate) fn id(machine: &Machine) -> ProviderId {
    ProviderId::new(machine.provider_id.as_str())
}

fn ids(machines: &[Machine]) -> Vec<ProviderId> {
    machines.iter().map(id).collect()
}
