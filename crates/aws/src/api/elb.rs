//! The actions of both load balancer APIs.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use kubemoor_model::{CloudError, ErrorClass, Permit};
use kubemoor_transport::Pages;
use serde::de::DeserializeOwned;

use super::{
    Api, Ec2, QueryClient, Request,
    client::turn,
    ec2::mutate,
    elb_shapes::{
        Answer, Certificate, ClassicAttributesResult, ClassicBalancer, Listed, NetworkBalancer,
        NetworkListener, Pair, Tagged, Target, TargetEntry, TargetGroup,
    },
    query::{Action, Query},
    vpc::CreatedGroup,
};

type Pairs = BTreeMap<String, String>;
type ByName<T> = BTreeMap<String, Arc<T>>;

/// How many balancers or target groups one read may name.
pub(crate) const NAMES_PER_CALL: usize = 20;

/// Load balancers in one account and region. A listing is whole, or it is an error.
pub(crate) struct Elb {
    pub(crate) classic: QueryClient,
    pub(crate) network: QueryClient,
}

/// ELB's actions draw on one bucket for their category and one for the whole API.
fn query(name: &'static str) -> Query {
    let bucket = |name, burst, millis| Action {
        name,
        burst,
        refill: Duration::from_millis(millis),
    };
    let category = match name {
        "CreateLoadBalancer"
        | "SetSubnets"
        | "AttachLoadBalancerToSubnets"
        | "DetachLoadBalancerFromSubnets" => bucket("intensive", 9, 5050),
        _ if name.starts_with("Describe") => bucket("describe", 38, 102),
        _ if name.starts_with("Register") || name.starts_with("Deregister") => {
            bucket("register", 19, 255)
        }
        _ => bucket("mutate", 19, 340),
    };
    Query::new(Action { name, ..category }).sharing([category, bucket("all", 38, 102)])
}

async fn list<T: DeserializeOwned>(
    client: &QueryClient,
    first: Query,
) -> Result<Vec<T>, CloudError> {
    let (mut items, mut query) = (Vec::new(), first.clone());
    let mut pages = Pages::default();
    loop {
        let (answer, bytes) = client.read_page::<Answer<Listed<T>>>(&query).await?;
        let page = answer.result;
        items.extend(page.items.member);
        if page.next.trim().is_empty() {
            return Ok(items);
        }
        turn(&mut pages, &first, bytes, &page.next)?;
        query = first.clone().with("Marker", page.next);
    }
}

/// Describes what has these `names`, or all if there are none. ELB fails a call for one name that
/// it does not know, and then nothing is found.
async fn describe<T: DeserializeOwned>(
    client: &QueryClient,
    (action, field): (&'static str, &str),
    names: &[String],
    name_of: fn(&T) -> &String,
) -> Result<ByName<T>, CloudError> {
    let query = match names {
        [] => query(action).with("PageSize", 400),
        _ => query(action).with_list(&format!("{field}.member"), names),
    };
    let found: Vec<T> = match list(client, query).await {
        Err(error) if !names.is_empty() && is_absence(&error) => Vec::new(),
        found => found?,
    };
    let named = found
        .into_iter()
        .map(|it| (name_of(&it).clone(), Arc::new(it)));
    Ok(named.collect())
}

fn is_absence(error: &CloudError) -> bool {
    error.class == ErrorClass::NotFound
        && matches!(&*error.code, "LoadBalancerNotFound" | "TargetGroupNotFound")
}

fn by_key(pairs: impl IntoIterator<Item = Pair>) -> Pairs {
    pairs
        .into_iter()
        .map(|pair| (pair.key, pair.value))
        .collect()
}

impl Elb {
    pub(crate) async fn classic_balancers(
        &self,
        names: &[String],
    ) -> Result<ByName<ClassicBalancer>, CloudError> {
        let call = ("DescribeLoadBalancers", "LoadBalancerNames");
        describe::<ClassicBalancer>(&self.classic, call, names, |it| &it.load_balancer_name).await
    }

    pub(crate) async fn classic_attributes(&self, name: &str) -> Result<Pairs, CloudError> {
        let query = query("DescribeLoadBalancerAttributes").with("LoadBalancerName", name);
        let answer: Answer<ClassicAttributesResult> = self.classic.read(&query).await?;
        Ok(answer.result.load_balancer_attributes.flatten())
    }

    pub(crate) async fn classic_tags(&self, names: &[String]) -> Result<ByName<Pairs>, CloudError> {
        let query = query("DescribeTags").with_list("LoadBalancerNames.member", names);
        let described: Vec<Tagged> = list(&self.classic, query).await?;
        let tags = |it: Tagged| (it.load_balancer_name, Arc::new(by_key(it.tags.member)));
        Ok(described.into_iter().map(tags).collect())
    }

    /// Balancers of the other types of version 2 are among them.
    pub(crate) async fn network_balancers(
        &self,
        names: &[String],
    ) -> Result<ByName<NetworkBalancer>, CloudError> {
        let call = ("DescribeLoadBalancers", "Names");
        describe::<NetworkBalancer>(&self.network, call, names, |it| &it.load_balancer_name).await
    }

    pub(crate) async fn network_attributes(&self, arn: &str) -> Result<Pairs, CloudError> {
        let query = query("DescribeLoadBalancerAttributes").with("LoadBalancerArn", arn);
        list(&self.network, query).await.map(by_key)
    }

    pub(crate) async fn listeners(&self, arn: &str) -> Result<Vec<NetworkListener>, CloudError> {
        list(
            &self.network,
            query("DescribeListeners").with("LoadBalancerArn", arn),
        )
        .await
    }

    /// The tags of a Network Load Balancer or of a listener.
    pub(crate) async fn network_tags(&self, arn: &str) -> Result<Pairs, CloudError> {
        let query = query("DescribeTags").with("ResourceArns.member.1", arn);
        let described: Vec<Tagged> = list(&self.network, query).await?;
        Ok(by_key(described.into_iter().flat_map(|it| it.tags.member)))
    }

    /// The ARNs in a listener's list, which need not hold its default certificate.
    pub(crate) async fn certificate_list(&self, arn: &str) -> Result<Vec<String>, CloudError> {
        let query = query("DescribeListenerCertificates").with("ListenerArn", arn);
        let all: Vec<Certificate> = list(&self.network, query).await?;
        let listed = all
            .into_iter()
            .filter(|it| !it.is_default.eq_ignore_ascii_case("true"));
        Ok(listed.map(|it| it.certificate_arn).collect())
    }

    pub(crate) async fn target_groups(
        &self,
        names: &[String],
    ) -> Result<ByName<TargetGroup>, CloudError> {
        let call = ("DescribeTargetGroups", "Names");
        describe::<TargetGroup>(&self.network, call, names, |it| &it.target_group_name).await
    }

    pub(crate) async fn target_group_attributes(&self, arn: &str) -> Result<Pairs, CloudError> {
        let query = query("DescribeTargetGroupAttributes").with("TargetGroupArn", arn);
        list(&self.network, query).await.map(by_key)
    }

    /// Without those that are draining.
    pub(crate) async fn targets(&self, arn: &str) -> Result<Vec<Target>, CloudError> {
        let query = query("DescribeTargetHealth").with("TargetGroupArn", arn);
        let entries: Vec<TargetEntry> = list(&self.network, query).await?;
        let staying = entries.into_iter().filter(
            |TargetEntry {
                 target_health: health,
                 ..
             }| {
                health.reason != "Target.DeregistrationInProgress" && health.state != "draining"
            },
        );
        Ok(staying.map(|entry| entry.target).collect())
    }

    /// Returns the ID of the security group that `write` creates, if it does.
    pub(crate) async fn send(
        &self,
        ec2: &Ec2,
        write: &Request,
        permit: &Permit,
    ) -> Result<Option<String>, CloudError> {
        let (client, query) = match write.api {
            Api::Ec2 => (&ec2.0, Query::new(mutate(write.action))),
            Api::Classic => (&self.classic, query(write.action)),
            Api::Network => (&self.network, query(write.action)),
        };
        let parameters = write.parameters.iter();
        let query = parameters.fold(query, |query, (name, value)| query.with(name, value));
        if write.action != "CreateSecurityGroup" {
            return client.write(&query, permit).await.map(|()| None);
        }
        let created = client.create::<CreatedGroup>(&query, permit).await?;
        Ok(created.map(|it| it.group_id))
    }
}
