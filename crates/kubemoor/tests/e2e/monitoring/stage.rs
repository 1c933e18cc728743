//! One controller for three clouds, and enough work and trouble to give every metric a series.

use anyhow::{Result, ensure};
use kubemoor_lab::{Lab, NodeFixture, Port, Process, Program, Rights, ServiceFixture, User};
use kubemoor_sim::{Cloud, PROVIDERS, SeveralClouds, Trouble, start_cloud};

use crate::{
    frame::{manifests::FOR_THE_TEST, serving::get},
    kubemoor,
    services::USER,
};

pub(super) struct Stage {
    pub(super) lab: Lab,
    pub(super) clouds: Vec<Box<dyn Cloud>>,
    /// It may read `/metrics`.
    pub(super) scraper: User,
    user: User,
    setup: SeveralClouds,
}

impl Stage {
    pub(super) async fn start() -> Result<Self> {
        let (lab, mut clouds) = (Lab::start().await?, Vec::new());
        for provider in PROVIDERS {
            clouds.push(start_cloud(provider).await?);
        }
        let scraper = lab.user("scraper", Rights::default()).await?;
        lab.bind_role("scraper", "system:monitoring").await?;
        let rights = Rights::controller("azure").allow("", "configmaps", "get list create");
        let user = lab.user(USER, rights).await?;
        lab.bind_role(USER, "system:auth-delegator").await?;
        Ok(Self {
            setup: SeveralClouds::set_up(&clouds, lab.folder())?,
            lab,
            clouds,
            scraper,
            user,
        })
    }

    pub(super) fn controller(&self, port: &Port) -> Program {
        let kubeconfig = self.user.kubeconfig.display();
        kubemoor()
            .args(["controller", &self.user.flag()])
            .args(&self.setup.flags)
            .arg(format!("--secure-port={}", port.number()))
            .arg(format!("--authentication-kubeconfig={kubeconfig}"))
            .arg(format!("--authorization-kubeconfig={kubeconfig}"))
            .args(["--controllers=*,nodeipam", "--allocate-node-cidrs"])
            .args(["--cluster-cidr=10.244.0.0/16", "--configure-cloud-routes"])
            .args(FOR_THE_TEST)
            .envs(self.setup.env.clone())
    }

    pub(super) async fn lead(&self, port: &Port) -> Result<Process> {
        let controller = self.controller(port).spawn()?;
        (controller.wait_for_log("the controllers are running")).await?;
        Ok(controller)
    }

    pub(super) async fn scrape(&self, port: &Port) -> Result<String> {
        let (code, text) = get(port, "/metrics", Some(&self.scraper.token)).await?;
        ensure!(code == 200, "{code}: {text}");
        Ok(text)
    }

    /// Gives each cloud two Nodes, and a Service of its name that follows the second.
    pub(super) async fn work(&self) -> Result<()> {
        for cloud in &self.clouds {
            self.join(&**cloud).await?;
            let name = cloud.provider();
            let service = ServiceFixture::new(name).annotation("kubemoor.io/cloud", name);
            self.lab.create_service(service).await?;
        }
        for cloud in &self.clouds {
            self.lab.wait_address(cloud.provider()).await?;
            self.join(&**cloud).await?;
        }
        Ok(())
    }

    async fn join(&self, cloud: &dyn Cloud) -> Result<()> {
        let machine = cloud.add_machines(1).remove(0);
        let node = NodeFixture::new(&machine.node_name).provider_id(&machine.provider_id);
        self.lab.create_node(node).await?;
        self.lab
            .wait_initialized(&machine.node_name)
            .await
            .map(drop)
    }

    /// Adds the Service `lost` and the Node `ghost`, which get stuck.
    pub(super) async fn add_stuck_objects(&self) -> Result<()> {
        let lost = ServiceFixture::new("lost").annotation("kubemoor.io/cloud", "elsewhere");
        self.lab.create_service(lost).await?;
        self.lab
            .create_node(NodeFixture::new("ghost"))
            .await
            .map(drop)
    }

    /// Has each cloud throttle all calls, and gives the controller a reason to call it.
    pub(super) async fn throttle(&self) -> Result<()> {
        for cloud in &self.clouds {
            cloud.set_trouble(Trouble::Throttled);
            self.lab.delete_service(cloud.provider()).await?;
        }
        Ok(())
    }
}
