//! The Compute API, and the token services in front of it.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard},
    time::Duration,
};

use serde_json::json;
use tokio::time::Instant;

use super::{
    LINK_BASE, Layout, NETWORK, PROJECT_NUMBER, REGION, ZONES,
    endpoint::{Endpoint, Method},
    errors::{Answer, front_end, invalid, not_found, rate_limited, troubled},
    instances, is_name, listing,
    operations::{self, Work},
    routes,
    tokens::Tokens,
    world::World,
};
use crate::{Operation, Request, Response, Service, Trouble, lock};

/// Google once published this for the global groups of methods. It names no figure now, and
/// the regional groups are assumed to have the same.
const CALLS_PER_MINUTE: usize = 1500;
const LONGEST_WAIT: Duration = Duration::from_secs(120);
/// It exists, and holds none of our instances.
const DISTANT_ZONE: &str = "us-east1-b";

pub(super) struct Api {
    pub(super) layout: Layout,
    pub(super) tokens: Mutex<Tokens>,
    pub(super) trouble: Mutex<Option<Trouble>>,
    pub(super) quotas: Mutex<Option<Minute>>,
    world: Mutex<World>,
}

/// The calls of the current minute. Quotas refill all at once, when it ends.
pub(super) struct Minute {
    began: Instant,
    calls: HashMap<&'static str, usize>,
}

impl Minute {
    pub(super) fn new() -> Self {
        let (began, calls) = (Instant::now(), HashMap::new());
        Self { began, calls }
    }

    fn admits(&mut self, group: &'static str) -> bool {
        if self.began.elapsed() >= Duration::from_secs(60) {
            *self = Self::new();
        }
        let calls = self.calls.entry(group).or_default();
        *calls += 1;
        *calls <= CALLS_PER_MINUTE
    }
}

impl Service for Api {
    fn operation(&self, request: &Request) -> Operation {
        let (kind, name) = Endpoint::of(request).describe();
        Operation::new(kind, name)
    }

    async fn handle(&self, request: Request) -> Response {
        match Endpoint::of(&request) {
            Endpoint::Metadata(item) => {
                (self.metadata(&request, item)).with_header("Metadata-Flavor", "Google")
            }
            Endpoint::OAuth => lock(&self.tokens).oauth(&request),
            Endpoint::TokenUrl => lock(&self.tokens).exchange(&request),
            Endpoint::Compute { project, method } => {
                let (Ok(response) | Err(response)) = self.compute(&request, project, method).await;
                response
            }
            Endpoint::Unknown => front_end(404),
        }
    }

    /// A page may be short or empty and still have a successor. Only instances go missing
    /// silently: Google doesn't say that they can, but Nodes are deleted for their absence.
    fn thin_out(&self, request: &Request, whole: &Response) -> Option<Response> {
        match Endpoint::of(request) {
            Endpoint::Compute {
                method: Method::ListInstances { .. },
                ..
            } => Some(Response::json(200, &listing::first_half(whole)?)),
            Endpoint::Compute { method, .. } if method.takes("pageToken") => {
                listing::cut_short(request, whole)
            }
            _ => None,
        }
    }
}

impl Api {
    pub(super) fn new(layout: Layout) -> Self {
        Self {
            layout,
            tokens: Mutex::new(Tokens::new()),
            trouble: Mutex::default(),
            quotas: Mutex::default(),
            world: Mutex::new(World::new(layout)),
        }
    }

    /// The project as it is now.
    pub(super) fn world(&self) -> MutexGuard<'_, World> {
        let mut world = lock(&self.world);
        world.advance();
        world
    }

    /// Only what a controller asks of its own VM.
    fn metadata(&self, request: &Request, item: &str) -> Response {
        if request.header("metadata-flavor") != Some("Google") {
            return front_end(403);
        }
        let value = match item {
            "instance/service-accounts/default/token" => return lock(&self.tokens).grant(),
            "project/project-id" => self.layout.project.to_owned(),
            "instance/hostname" => "control-plane.internal".to_owned(),
            "instance/zone" => format!("projects/{PROJECT_NUMBER}/zones/{}", ZONES[0]),
            "instance/network-interfaces/0/network" => {
                format!("projects/{PROJECT_NUMBER}/networks/{NETWORK}")
            }
            _ => return front_end(404),
        };
        Response::new(200, "application/text", value)
    }

    async fn compute(&self, request: &Request, project: &str, method: Method<'_>) -> Answer {
        self.admit(request, project, method)?;
        if let Method::WaitOperation { name, .. } = method {
            let due =
                operations::number(name).and_then(|n| Some(self.world().operations.get(n)?.due));
            let left = due.map(|due| due.saturating_duration_since(Instant::now()));
            if let Some(left) = left.filter(|left| !left.is_zero()) {
                tokio::time::sleep(left.min(LONGEST_WAIT)).await;
            }
        }
        self.serve(request, method)
    }

    fn admit(&self, request: &Request, project: &str, method: Method<'_>) -> Answer<()> {
        if request.method == "POST" && request.header("content-length").is_none() {
            return Err(front_end(411));
        }
        if let Some(refusal) = lock(&self.tokens).refusal(request) {
            return Err(refusal);
        }
        if let Some(trouble) = *lock(&self.trouble) {
            return Err(troubled(trouble, &method.describe().1, project));
        }
        let group = method.quota_group();
        if (lock(&self.quotas).as_mut()).is_some_and(|minute| !minute.admits(group)) {
            return Err(rate_limited(group));
        }
        let mut parameters = form_urlencoded::parse(request.query.as_bytes());
        if let Some((name, value)) = parameters.find(|(name, _)| !method.takes(name)) {
            return Err(invalid(&name, &value));
        }
        let holder = match method {
            Method::GetProject
            | Method::ListZones
            | Method::ListInstances { .. }
            | Method::GetInstance { .. } => self.layout.project,
            Method::Balancer(call) => call.holder(self.layout),
            // Only its own scope knows an operation.
            Method::ListOperations { .. }
            | Method::GetOperation { .. }
            | Method::WaitOperation { .. } => project,
            _ => self.layout.network_project,
        };
        match project == holder || (project == PROJECT_NUMBER && holder == self.layout.project) {
            true => Ok(()),
            false => Err(not_found(&format!("projects/{project}"))),
        }
    }

    fn serve(&self, request: &Request, method: Method<'_>) -> Answer {
        let (layout, mut world) = (self.layout, self.world());
        let project = layout.project;
        let known_zone = |zone: &str| {
            let mut all = ZONES.into_iter().chain([DISTANT_ZONE]);
            let missing = || not_found(&format!("projects/{project}/zones/{zone}"));
            all.find(|known| *known == zone).ok_or_else(missing)
        };
        let path = request.path.replace(PROJECT_NUMBER, project);
        let is_here =
            |o: &operations::Operation| path.contains(&format!("{}/operations", o.scope()));
        let number = match method {
            Method::GetProject => return listing::get(request, "name", &json!({"name": project})),
            Method::ListZones => {
                let in_region = |name, region| {
                    let region = format!("{LINK_BASE}projects/{project}/regions/{region}");
                    json!({"name": name, "region": region})
                };
                let mut zones = ZONES.map(|zone| in_region(zone, REGION)).to_vec();
                zones.push(in_region(DISTANT_ZONE, "us-east1"));
                return listing::list(request, "compute#zoneList", "name,region", zones.iter());
            }
            Method::ListInstances { zone } => {
                let (zone, lag) = (known_zone(zone)?, world.listing_lag);
                let listed = (world.instances.values())
                    .filter(|vm| vm.zone == zone && (lag.is_zero() || vm.born.elapsed() >= lag));
                return listing::list(request, "compute#instanceList", instances::SCHEMA, listed);
            }
            Method::GetInstance { name, .. } if !is_name(name) => {
                return Err(invalid("instance", name));
            }
            Method::GetInstance { zone, name } => {
                let missing =
                    || not_found(&format!("projects/{project}/zones/{zone}/instances/{name}"));
                let found = world.instances.get(&(name.to_owned(), known_zone(zone)?));
                return listing::get(request, instances::SCHEMA, found.ok_or_else(missing)?);
            }
            Method::ListRoutes => {
                let shown = world.shown_routes();
                return listing::list(request, "compute#routeList", routes::SCHEMA, shown.iter());
            }
            Method::InsertRoute => {
                let route = routes::admit(layout, &request.body)?;
                world.start(Work::InsertRoute(route), request.param("requestId"))?
            }
            Method::DeleteRoute(name) => world.start(
                Work::DeleteRoute(name.to_owned()),
                request.param("requestId"),
            )?,
            Method::Balancer(call) => return call.serve(&mut world, request),
            Method::ListOperations { .. } => {
                let all = world.operations.iter().enumerate();
                let mut here: Vec<_> = (all.filter(|(_, operation)| is_here(operation)))
                    .map(|(number, operation)| operation.json(number))
                    .collect();
                here.sort_by(|a, b| a["name"].as_str().cmp(&b["name"].as_str()));
                return listing::list(
                    request,
                    "compute#operationList",
                    operations::SCHEMA,
                    here.iter(),
                );
            }
            Method::GetOperation { name, .. } | Method::WaitOperation { name, .. } => {
                let number = operations::number(name)
                    .filter(|n| world.operations.get(*n).is_some_and(is_here));
                number.ok_or_else(|| not_found(name))?
            }
        };
        Ok(Response::json(200, &world.operations[number].json(number)))
    }
}
