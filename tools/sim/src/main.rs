//! Runs one simulated cloud until Ctrl-C, and says how to point a controller at it.

use anyhow::Result;
use clap::Parser;
use kubemoor_sim::{PROVIDERS, start_cloud};

/// Runs a simulated cloud on loopback until Ctrl-C.
#[derive(Parser)]
struct Options {
    /// The cloud
    #[arg(value_parser = PROVIDERS)]
    provider: String,
    /// How many machines it has
    #[arg(default_value_t = 3)]
    machines: u16,
    /// Enforce the cloud's documented request quotas
    #[arg(long)]
    quotas: bool,
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    let cloud = start_cloud(&options.provider).await?;
    cloud.set_quotas(options.quotas);
    let folder = tempfile::Builder::new().prefix("kubemoor-sim-").tempdir()?;
    let setup = cloud.controller_setup(folder.path())?;

    println!(
        "A simulated {} is at {}. Its machines:\n",
        setup.provider,
        cloud.server().url()
    );
    for machine in cloud.add_machines(options.machines.into()) {
        println!(
            "  {}  {}  {}",
            machine.node_name, machine.primary_ip, machine.provider_id
        );
    }
    println!("\nTo point a controller at it, and at a cluster that you can spare:\n");
    for (name, value) in &setup.env {
        println!("  export {name}='{value}'");
    }
    println!(
        "  kubemoor controller --kubeconfig=FILE {}",
        setup.flags().join(" ")
    );

    tokio::signal::ctrl_c().await?;
    println!("\nCalls received:");
    for (operation, count) in cloud.server().log().summary() {
        println!("{count:>8}  {operation}");
    }
    Ok(())
}
