//! The project's tasks: `cargo xtask demo`, `test`, `judge`, `bench`, `chaos`, `cluster`, `order` and `package`.

mod bench;
mod cargo;
mod chaos;
mod cluster;
mod demo;
mod judge;
mod order;
mod package;
mod table;
mod test;

use anyhow::Result;
use clap::Parser;

/// The project's tasks. Each does its own set-up, and only `cluster` and `test --kubelet` need root.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Shows the real binary at work, on a real API server and simulated clouds
    Demo(demo::Options),
    /// Installs what the tests need, then runs them
    Test(test::Options),
    /// Checks the calls to the simulated clouds against the vendors' models
    #[command(subcommand)]
    Judge(judge::Task),
    /// Measures the release binary and, if given, upstream's programs
    Bench(bench::Options),
    /// Plays seeded faults against the controller, and checks the safety rules
    Chaos(chaos::Options),
    /// Follows the manual to a whole cluster on a simulated cloud, and sends packets through it
    Cluster(cluster::Options),
    /// Lists the functions that the agent runs, which the linker keeps together
    Order(order::Options),
    /// Builds the images, the tarball, the Debian package, the chart, the SBOM and the licences
    Package(package::Options),
}

#[tokio::main]
async fn main() -> Result<()> {
    match Task::parse() {
        Task::Demo(options) => demo::run(options).await,
        Task::Bench(options) => bench::run(options),
        Task::Chaos(options) => chaos::run(options),
        Task::Cluster(options) => cluster::run(options),
        Task::Judge(task) => task.run().await,
        Task::Order(options) => order::run(options).await,
        Task::Package(options) => package::run(options),
        Task::Test(options) => test::run(options).await,
    }
}
