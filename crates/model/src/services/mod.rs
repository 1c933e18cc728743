//! The frame around each cloud's load balancers.
//!
//! There is no cloud-neutral load balancer, since the clouds' resources really differ. The frame
//! holds what must be decided alike everywhere, and a cloud fills in a [`BalancerProvider`].
//!
//! ```text
//! Service ─ parse ─► Parsed ─┬──────────────────────────────────┐
//!   (request.rs)             ▼                                  ▼
//! cloud ─ observe ─► Observed ─ plan ─► Steps ─ effects ─► the checker ─► apply
//!                            ▲     │                        (check.rs)
//! Nodes ─ Backends::decide ──┘     └──► ServiceReport ─► status, Events, `plan`, `explain`
//!         (backends.rs)                 (report.rs)
//! ```

mod adapter;
mod backends;
mod catalog;
mod check;
mod effect;
mod families;
mod intent;
mod leftover;
mod marks;
mod openness;
mod parse_cache;
mod provider;
mod report;
mod request;
mod service;
mod sources;
mod surroundings;

pub use self::{
    adapter::{AnyProvider, Balancers},
    backends::{Backend, BackendNode, Backends, Exclusion, Membership, Reason},
    catalog::Catalog,
    effect::{Effect, HeldAddress, Target},
    families::{FamilyChoice, FamilyRule, NoIpv6, family_name},
    intent::{ServiceIntent, Wanted},
    leftover::Leftover,
    provider::{BalancerProvider, ParsedIntent, ParsedService, ServicePlan, Step},
    report::{Exposure, ServiceReport, ServiceStatus},
    request::{AddressRequest, Annotations, Parsed, Refusal, RefusalKind, Scheme},
    service::{Ingress, Protocol, Service, ServicePort},
    sources::{RangeReader, SOURCE_RANGES, Source, SourceRanges, Sources},
    surroundings::{Fact, Needs, Surroundings},
};
