//! A Service of type `LoadBalancer`: what the controller would do, what it does, and why.

use anyhow::{Context, Result, ensure};
use kubemoor_lab::{Lab, Process, Program, ServiceFixture};
use kubemoor_sim::Cloud;

use super::show;

const SERVICE: &str = "shop/web";
/// The exit code of a plan that lists changes.
const CHANGES: i32 = 3;

/// The binary, and the flags that its commands share.
pub(super) struct Commands {
    pub(super) program: Program,
    pub(super) flags: Vec<String>,
}

impl Commands {
    pub(super) fn command(&self, words: &[&str]) -> Program {
        self.program.clone().args(words).args(&self.flags)
    }

    /// Runs a command and shows its output.
    async fn show(&self, words: &[&str], expected: i32) -> Result<()> {
        println!("$ kubemoor {} --cloud=azure=FILE ...\n", words.join(" "));
        let output = self.command(words).output().await?;
        println!("{}", output.stdout);
        ensure!(
            output.code == Some(expected),
            "it exited with {:?}: {}",
            output.code,
            output.stderr
        );
        Ok(())
    }
}

/// No controller may be running. Returns the one that it starts.
pub(super) async fn play(lab: &Lab, commands: &Commands, azure: &dyn Cloud) -> Result<Process> {
    show::heading("With the controller stopped, a new Service waits. What would be done for it?");
    let service = ServiceFixture::new(SERVICE)
        .port("TCP", 443)
        .source_ranges(&["198.51.100.0/24"]);
    lab.create_service(service).await?;
    commands.show(&["plan"], CHANGES).await?;

    show::heading("The controller starts and does just that");
    let controller = commands.command(&["controller"]).spawn()?;
    let address = tokio::select! {
        address = lab.wait_address(SERVICE) => address.with_context(|| controller.log_tail())?,
        exit = controller.exited() => return Err(exit),
    };
    let serving = azure
        .serving(&address)
        .context("Azure has nothing at the Service's address")?;
    println!(
        "In Azure, {address} leads from the ports {:?} to {:?}.\n",
        serving.ports, serving.backends
    );
    commands
        .show(&["explain", &format!("service/{SERVICE}")], 0)
        .await?;
    commands.show(&["plan"], 0).await?;
    Ok(controller)
}
