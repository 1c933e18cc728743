//! AWS's Query protocol (a signed form in, XML out), and the actions that we call.

mod client;
mod ec2;
mod elb;
pub(crate) mod elb_shapes;
mod endpoint;
mod failure;
mod query;
mod request;
mod shapes;
mod sts;
mod vpc;

pub(crate) use client::QueryClient;
pub(crate) use ec2::{Ec2, FILTER_VALUES, RouteTarget, TOPOLOGY_IDS};
pub(crate) use elb::{Elb, NAMES_PER_CALL};
pub(crate) use endpoint::{Endpoint, Service, parse_endpoint};
pub(crate) use failure::{explain, refusal};
pub(crate) use query::Filter;
pub(crate) use request::{Api, Request};
pub(crate) use shapes::{Instance, Interface, RouteTable, TableRoute, Tag, Zone};
pub(crate) use sts::{Sts, session_keys};
pub(crate) use vpc::{Rule, SecurityGroup, Subnet, family_of};
