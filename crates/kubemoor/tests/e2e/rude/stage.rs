//! One case, as one program plays it.

use std::{
    sync::Mutex,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Event;
use kube::{
    ResourceExt,
    api::{DeleteParams, Patch},
};
use kubemoor_lab::{
    Lab, Process, Program, ServiceFixture, Tools, consistently, eventually, ingress_addresses,
};
use kubemoor_sim::{Cloud, ControllerSetup, Machine};
use serde_json::json;

use super::contest::{Contender, Point};
use crate::{kubemoor, services::node_of};

/// How long upstream gets to meet a point. That covers four of its retries.
const UPSTREAMS_TIME: Duration = Duration::from_secs(80);

pub(super) struct Stage<'a, C> {
    pub(super) lab: &'a Lab,
    pub(super) cloud: C,
    /// A case may rewrite the file `setup.config` before it starts the controller.
    pub(super) setup: ControllerSetup,
    contender: Contender,
    access: &'a str,
    controller: Option<Process>,
    points: Mutex<Vec<Point>>,
}

impl<'a, C: Cloud> Stage<'a, C> {
    pub(super) fn new(
        lab: &'a Lab,
        access: &'a str,
        cloud: C,
        contender: Contender,
    ) -> Result<Self> {
        Ok(Self {
            setup: cloud.controller_setup(lab.folder())?,
            lab,
            cloud,
            contender,
            access,
            controller: None,
            points: Default::default(),
        })
    }

    /// Starts the program with these controllers, in place of any that runs.
    pub(super) fn start(&mut self, controllers: &str, flags: &[&str]) -> Result<()> {
        self.controller = None;
        let program = match self.contender {
            Contender::Kubemoor => kubemoor().arg("controller"),
            Contender::Upstream => Program::new(Tools::upstream(self.cloud.provider())?),
        };
        let program = program
            .args([self.access, "--leader-elect=false", "--secure-port=0"])
            .arg(format!("--controllers={controllers}"))
            .arg(format!(
                "--configure-cloud-routes={}",
                controllers.contains("route")
            ))
            .args(self.setup.flags())
            .args(flags);
        self.controller = Some(program.envs(self.setup.env.clone()).quiet().spawn()?);
        Ok(())
    }

    /// Registers initialised Nodes for `machines`.
    pub(super) async fn join(&self, machines: &[Machine]) -> Result<()> {
        for machine in machines {
            self.lab.create_node(node_of(machine)).await?;
        }
        Ok(())
    }

    /// Creates a Service that both programs must serve, and returns its address.
    pub(super) async fn serve(&self, service: ServiceFixture) -> Result<String> {
        let name = self.lab.create_service(service).await?.name_any();
        self.lab.wait_address(&name).await
    }

    /// A Service's address, or an error if it has none now.
    pub(super) async fn address(&self, service: &str) -> Result<String> {
        let address = ingress_addresses(&self.lab.service(service).await?).pop();
        address.context("it has no address")
    }

    /// The Warnings about a `Service` or `Node`, each as `REASON: MESSAGE`.
    pub(super) async fn warnings(&self, kind: &str, name: &str) -> Result<Vec<String>> {
        let events = self.lab.events(kind, name).await?.into_iter();
        let warnings = events.filter(|it| it.type_.as_deref() == Some("Warning"));
        let said = warnings.filter_map(|it| it.reason.zip(it.message));
        Ok(said
            .map(|(reason, message)| format!("{reason}: {message}"))
            .collect())
    }

    /// An error unless a Warning about the object has `text`.
    pub(super) async fn warns(&self, kind: &str, name: &str, text: &str) -> Result<()> {
        let said = self.warnings(kind, name).await?;
        ensure!(
            said.iter().any(|it| it.contains(text)),
            "the Warnings are {said:?}"
        );
        Ok(())
    }

    /// A point that holds once `probe` succeeds.
    pub(super) async fn soon(&self, point: &str, mut probe: impl AsyncFnMut() -> Result<()>) {
        let began = Instant::now();
        let is_over = || self.contender == Contender::Upstream && began.elapsed() > UPSTREAMS_TIME;
        let outcome = eventually(point, async || match probe().await {
            Err(error) if is_over() => Ok(Err(error)),
            outcome => outcome.map(Ok),
        });
        self.note(point, outcome.await.flatten().map(|()| began.elapsed()));
    }

    /// A point that holds if `probe` succeeds now, and all through `period`.
    pub(super) async fn throughout(
        &self,
        point: &str,
        period: Duration,
        probe: impl AsyncFnMut() -> Result<()>,
    ) {
        let outcome = consistently(point, period, probe).await;
        self.note(point, outcome.map(|()| Duration::ZERO));
    }

    fn note(&self, point: &str, outcome: Result<Duration>) {
        if let (Err(_), Some(controller)) = (&outcome, &self.controller) {
            eprintln!(
                "--- {:?} missed {point:?} ---\n{}",
                self.contender,
                controller.log_tail()
            );
        }
        self.points.lock().unwrap().push((point.into(), outcome));
    }

    /// Stops the controller, empties the cluster, and returns the points.
    pub(super) async fn finish(mut self) -> Result<Vec<Point>> {
        drop(self.controller.take());
        let (services, all) = (self.lab.services("default"), Default::default());
        let released = Patch::Merge(json!({"metadata": {"finalizers": null}}));
        for service in services.list(&all).await? {
            let name = service.name_any();
            if name != "kubernetes" {
                services
                    .patch(&name, &Default::default(), &released)
                    .await?;
                if service.metadata.deletion_timestamp.is_none() {
                    self.lab.delete_service(&name).await?;
                }
            }
        }
        let (client, now) = (self.lab.client(), DeleteParams::default());
        self.lab.nodes().delete_collection(&now, &all).await?;
        kube::Api::<Event>::namespaced(client, "default")
            .delete_collection(&now, &all)
            .await?;
        Ok(self.points.into_inner().unwrap())
    }
}
