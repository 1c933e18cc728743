//! From a request to its action, past the signature, the quota and the policy.

use std::sync::Mutex;

use super::balancers::{self, groups, subnets};
use super::query::{Outcome, Params, Refusal, element};
use super::signature::{self, Flaw};
use super::world::World;
use super::{identity, instance_tags, instances, routes, short_page};
use crate::{CallKind, Operation, Request, Response, Service, TokenBucket, Trouble, lock};

const REQUEST_ID: &str = "7a62c49f-347e-4fc4-9331-6e8e00000000";

type Handler = fn(&mut World, Params) -> Outcome;

/// A name, the API that has it, and what it does.
const ACTIONS: [(&str, Dialect, Handler); 20] = [
    ("DescribeSubnets", Dialect::Ec2, subnets::describe),
    ("DescribeSecurityGroups", Dialect::Ec2, groups::describe),
    ("CreateSecurityGroup", Dialect::Ec2, groups::create),
    ("DeleteSecurityGroup", Dialect::Ec2, groups::delete),
    (
        "AuthorizeSecurityGroupIngress",
        Dialect::Ec2,
        groups::authorize,
    ),
    ("RevokeSecurityGroupIngress", Dialect::Ec2, groups::revoke),
    ("CreateRoute", Dialect::Ec2, routes::create),
    ("DeleteRoute", Dialect::Ec2, routes::delete),
    ("CreateTags", Dialect::Ec2, instance_tags::create),
    ("DeleteTags", Dialect::Ec2, instance_tags::delete),
    (
        "DescribeAvailabilityZones",
        Dialect::Ec2,
        instances::describe_zones,
    ),
    ("DescribeInstances", Dialect::Ec2, instances::describe),
    (
        "DescribeInstanceTopology",
        Dialect::Ec2,
        instances::describe_topology,
    ),
    (
        "DescribeNetworkInterfaces",
        Dialect::Ec2,
        instances::describe_interfaces,
    ),
    ("DescribeRouteTables", Dialect::Ec2, routes::describe),
    (
        "ModifyInstanceAttribute",
        Dialect::Ec2,
        instances::modify_attribute,
    ),
    (
        "ModifyNetworkInterfaceAttribute",
        Dialect::Ec2,
        instances::modify_interface_attribute,
    ),
    ("AssumeRole", Dialect::Sts, identity::assume_role),
    (
        "AssumeRoleWithWebIdentity",
        Dialect::Sts,
        identity::assume_role_with_web_identity,
    ),
    ("GetCallerIdentity", Dialect::Sts, identity::caller_identity),
];

pub(super) struct Api(pub(super) Mutex<World>);

/// The API that a request is for. They share a port, so its version tells.
#[derive(Clone, Copy, PartialEq)]
enum Dialect {
    Ec2,
    Sts,
    Elb,
    ElbV2,
}

impl Service for Api {
    fn operation(&self, request: &Request) -> Operation {
        let action = request.form_field("Action").unwrap_or_default();
        let kind = match action.as_str() {
            name if name.starts_with("AssumeRole") => CallKind::SignIn,
            name if name.is_empty() || name.starts_with("Describe") || name.starts_with("Get") => {
                CallKind::Read
            }
            _ => CallKind::Write,
        };
        Operation::new(kind, action)
    }

    async fn handle(&self, request: Request) -> Response {
        let form = request
            .header("content-type")
            .is_some_and(|kind| kind.starts_with("application/x-www-form-urlencoded"));
        if request.method != "POST" || request.path != "/" || !form {
            return Response::empty(404);
        }
        let mut params = Params::parse(&request.body);
        let action = params.optional("Action").unwrap_or_default();
        let dialect = match params.optional("Version").as_deref() {
            Some("2016-11-15") => Dialect::Ec2,
            Some("2011-06-15") => Dialect::Sts,
            Some("2012-06-01") => Dialect::Elb,
            Some("2015-12-01") => Dialect::ElbV2,
            _ => {
                return Dialect::Ec2.refuse(Refusal::bad(
                    "NoSuchVersion",
                    "The requested version does not exist",
                ));
            }
        };
        match serve(&mut lock(&self.0), &request, dialect, &action, params) {
            Ok(content) => dialect.answer(&action, &content),
            Err(refusal) => dialect.refuse(refusal),
        }
    }

    fn thin_out(&self, request: &Request, whole: &Response) -> Option<Response> {
        short_page::of(request, whole)
    }
}

fn serve(
    world: &mut World,
    request: &Request,
    dialect: Dialect,
    action: &str,
    params: Params,
) -> Outcome {
    if matches!(dialect, Dialect::Elb | Dialect::ElbV2) {
        signature::check(request, "elasticloadbalancing", world)
            .map_err(|flaw| dialect.unauthentic(flaw))?;
        return balancers::serve(world, dialect == Dialect::Elb, action, params);
    }
    let known = ACTIONS
        .iter()
        .find(|(name, api, _)| *name == action && *api == dialect);
    let unknown = || {
        Refusal::bad(
            "InvalidAction",
            format!("The action {action} is not valid for this web service."),
        )
    };
    let (_, _, handler) = known.ok_or_else(unknown)?;
    if action != "AssumeRoleWithWebIdentity" {
        let service = if dialect == Dialect::Ec2 {
            "ec2"
        } else {
            "sts"
        };
        signature::check(request, service, world).map_err(|flaw| dialect.unauthentic(flaw))?;
    }
    if dialect == Dialect::Ec2 {
        admit(world, action, request)?;
    }
    handler(world, params)
}

fn admit(world: &mut World, action: &str, request: &Request) -> Outcome<()> {
    if world.trouble == Some(Trouble::Down) {
        return Err(Refusal::new(
            500,
            "InternalError",
            "An internal error has occurred",
        ));
    }
    let spent = world.buckets.as_mut().is_some_and(|buckets| {
        let (name, size, per_second) = bucket_of(action, request);
        buckets
            .entry(name)
            .or_insert_with(|| TokenBucket::new(size, per_second))
            .take()
            .is_err()
    });
    if spent || world.trouble == Some(Trouble::Throttled) {
        return Err(Refusal::new(
            503,
            "RequestLimitExceeded",
            "Request limit exceeded.",
        ));
    }
    if world.trouble == Some(Trouble::Denied)
        || !world.policy.iter().any(|allowed| allowed == action)
    {
        let message = format!(
            "You are not authorized to perform this operation: no identity-based policy allows the ec2:{action} action."
        );
        return Err(Refusal::new(403, "UnauthorizedOperation", message));
    }
    Ok(())
}

/// The name, size and refill rate of the bucket that EC2's throttling guide gives a request.
fn bucket_of(action: &str, request: &Request) -> (String, u32, f64) {
    let narrowed = || {
        ["Filter.1.Name", "MaxResults", "InstanceId.1"]
            .iter()
            .any(|name| request.form_field(name).is_some())
    };
    match action {
        "CreateTags" | "DeleteTags" => (action.to_owned(), 100, 10.0),
        "DescribeInstanceTopology" => (action.to_owned(), 1, 1.0),
        "DescribeInstances" | "DescribeNetworkInterfaces" if !narrowed() => {
            (format!("{action}, whole"), 50, 10.0)
        }
        _ if action.starts_with("Describe") => (action.to_owned(), 100, 20.0),
        _ => (action.to_owned(), 50, 5.0),
    }
}

impl Dialect {
    fn answer(self, action: &str, content: &str) -> Response {
        let namespace = match self {
            Self::Ec2 => "http://ec2.amazonaws.com/doc/2016-11-15/",
            Self::Sts => "https://sts.amazonaws.com/doc/2011-06-15/",
            Self::Elb => "http://elasticloadbalancing.amazonaws.com/doc/2012-06-01/",
            Self::ElbV2 => "http://elasticloadbalancing.amazonaws.com/doc/2015-12-01/",
        };
        xml(
            200,
            match self {
                Self::Ec2 => format!(
                    "<{action}Response xmlns=\"{namespace}\">\
                 <requestId>{REQUEST_ID}</requestId>{content}</{action}Response>"
                ),
                _ => format!(
                    "<{action}Response xmlns=\"{namespace}\">\
                 <{action}Result>{content}</{action}Result>\
                 <ResponseMetadata><RequestId>{REQUEST_ID}</RequestId></ResponseMetadata></{action}Response>"
                ),
            },
        )
    }

    fn refuse(self, refusal: Refusal) -> Response {
        let error = element("Code", refusal.code) + &element("Message", refusal.message);
        xml(
            refusal.status,
            match self {
                Self::Ec2 => format!(
                    "<Response><Errors><Error>{error}</Error></Errors><RequestID>{REQUEST_ID}</RequestID></Response>"
                ),
                _ => format!(
                    "<ErrorResponse><Error><Type>Sender</Type>{error}</Error><RequestId>{REQUEST_ID}</RequestId></ErrorResponse>"
                ),
            },
        )
    }

    fn unauthentic(self, flaw: Flaw) -> Refusal {
        match (self, flaw) {
            (Self::Ec2, Flaw::Expired) => Refusal::bad("RequestExpired", "Request has expired."),
            (Self::Ec2, _) => Refusal::new(
                401,
                "AuthFailure",
                "AWS was not able to validate the provided access credentials",
            ),
            (_, Flaw::Expired) => {
                Refusal::new(403, "ExpiredToken", "The security token is expired")
            }
            (_, Flaw::UnknownKey) => {
                Refusal::new(403, "InvalidClientTokenId", "The security token is invalid")
            }
            (_, Flaw::Mismatch) => {
                Refusal::new(403, "SignatureDoesNotMatch", "The signature does not match")
            }
        }
    }
}

fn xml(status: u16, mut document: String) -> Response {
    document.insert_str(0, "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n");
    Response::new(status, "text/xml;charset=UTF-8", document)
        .with_header("x-amzn-requestid", REQUEST_ID)
}
