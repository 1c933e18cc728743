//! One cloud's Nodes and Services, of which the oldest keep giving way to new ones.

use std::collections::VecDeque;

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kubemoor_lab::{Lab, NodeFixture, ServiceFixture, ingress_addresses};
use kubemoor_sim::Cloud;
use serde_json::json;

use crate::kubelets;

/// How many Nodes live at once, and how many Services.
const LIVING: usize = 3;
/// With so many of a kind in the cluster, the controller is behind, and none is added.
const CROWD: usize = 12;

pub(super) struct Population<'a> {
    lab: &'a Lab,
    cloud: &'a dyn Cloud,
    steps: usize,
    pub(super) nodes: Generations,
    pub(super) services: Generations,
}

/// The objects of one kind, by name.
#[derive(Default)]
pub(super) struct Generations {
    /// The oldest first.
    living: VecDeque<String>,
    leaving: Vec<String>,
    /// How many were served, and are now gone.
    pub(super) passed: usize,
}

impl Generations {
    fn has_room(&self) -> bool {
        self.living.len() + self.leaving.len() < CROWD
    }

    fn spare(&self) -> Option<String> {
        let oldest = self.living.front().cloned();
        oldest.filter(|_| self.living.len() > LIVING)
    }

    fn retire_oldest(&mut self) {
        self.leaving.extend(self.living.pop_front());
    }

    async fn count_gone(&mut self, exists: impl AsyncFn(&str) -> Result<bool>) -> Result<()> {
        for name in std::mem::take(&mut self.leaving) {
            match exists(&name).await? {
                true => self.leaving.push(name),
                false => self.passed += 1,
            }
        }
        Ok(())
    }
}

impl<'a> Population<'a> {
    pub(super) fn new(lab: &'a Lab, cloud: &'a dyn Cloud) -> Self {
        Self {
            lab,
            cloud,
            steps: 0,
            nodes: Generations::default(),
            services: Generations::default(),
        }
    }

    /// Says so if fewer than half of the objects that were due have passed through.
    pub(super) fn stall(&self) -> Option<String> {
        let (nodes, services) = (self.nodes.passed, self.services.passed);
        (nodes.min(services) * 2 < self.steps.saturating_sub(LIVING)).then(|| {
            let provider = self.cloud.provider();
            format!("on {provider} the churn stalled: only {nodes} Nodes and {services} Services passed through")
        })
    }

    /// Of each kind, one comes, one changes and one goes. It never waits for the controller.
    pub(super) async fn step(&mut self) -> Result<()> {
        self.steps += 1;
        self.cloud.server().log().reset();
        self.step_nodes().await?;
        self.step_services().await
    }

    async fn step_nodes(&mut self) -> Result<()> {
        let (lab, api) = (self.lab, self.lab.nodes());
        let exists = async |name: &str| Ok(api.get_metadata_opt(name).await?.is_some());
        self.nodes.count_gone(exists).await?;
        if let Some(name) = self.nodes.living.back() {
            let label =
                json!({"metadata": {"labels": {"example.com/step": self.steps.to_string()}}});
            kubelets::patch(&lab.client(), name, &label).await?;
        }
        for machine in self.cloud.add_machines(self.nodes.has_room().into()) {
            lab.create_node(NodeFixture::new(&machine.node_name))
                .await?;
            self.nodes.living.push_back(machine.node_name);
        }
        while let Some(name) = self.nodes.spare()
            && is_routed(&api.get(&name).await?)
        {
            self.cloud.delete_machine(&name)?;
            // Every other Node is left for the controller to delete.
            match self.steps % 2 {
                0 => lab.set_ready(&name, false).await?,
                _ => drop(api.delete(&name, &Default::default()).await?),
            }
            self.nodes.retire_oldest();
        }
        Ok(())
    }

    async fn step_services(&mut self) -> Result<()> {
        let (lab, api) = (self.lab, self.lab.services("default"));
        let exists = async |name: &str| Ok(api.get_metadata_opt(name).await?.is_some());
        self.services.count_gone(exists).await?;
        if let Some(name) = self.services.living.back() {
            let ranges = json!({"spec": {"loadBalancerSourceRanges": ["192.0.2.0/24"]}});
            lab.edit_service(name, ranges).await?;
        }
        if self.services.has_room() {
            let provider = self.cloud.provider();
            let name = format!("{provider}-{}", self.steps);
            let service = ServiceFixture::new(&name).annotation("kubemoor.io/cloud", provider);
            lab.create_service(service).await?;
            self.services.living.push_back(name);
        }
        while let Some(name) = self.services.spare()
            && !ingress_addresses(&lab.service(&name).await?).is_empty()
        {
            lab.delete_service(&name).await?;
            self.services.retire_oldest();
        }
        Ok(())
    }
}

fn is_routed(node: &Node) -> bool {
    let mut conditions = node
        .status
        .iter()
        .flat_map(|it| it.conditions.iter().flatten());
    conditions.any(|condition| condition.reason.as_deref() == Some("RouteCreated"))
}
