//! `cargo xtask bench`. docs/development/testing.md describes the method.

mod all;
mod chart;
mod churn;
mod credentials;
mod floor;
mod join;
mod node;
mod nodes;
mod peers;
mod report;
mod routes;
mod row;
mod services;
mod session;

use anyhow::{Result, ensure};

use self::session::{Programs, Session};

#[derive(clap::Subcommand)]
pub(crate) enum Benchmark {
    /// Every benchmark in one run, then tables and a chart
    All(Flags<all::Options>),
    /// The agent: one Node, from start to untainted, then at rest
    Node(Flags<node::Options>),
    /// The controller: many Nodes that join at once, then at rest
    Nodes(Flags<nodes::Options>),
    /// The controller: many Services that want a load balancer at once, then a restart
    Services(Flags<services::Options>),
    /// The controller: routes for Nodes that join at once, then a takeover
    Routes(Flags<routes::Options>),
    /// The controller: its memory while Nodes and Services come, change and go
    Churn(Flags<churn::Options>),
    /// The credential provider: from its start to its answer
    Credentials(Flags<credentials::Options>),
}

#[derive(clap::Args)]
pub(crate) struct Flags<Options: clap::Args> {
    #[command(flatten)]
    programs: Programs,
    #[command(flatten)]
    options: Options,
}

impl Benchmark {
    pub(crate) async fn run(self) -> Result<()> {
        ensure!(
            cfg!(target_os = "linux"),
            "the benchmarks read /proc, so they need Linux"
        );
        match self {
            Self::All(flags) => flags.run(all::run).await,
            Self::Node(flags) => flags.run(node::run).await,
            Self::Nodes(flags) => flags.run(nodes::run).await,
            Self::Services(flags) => flags.run(services::run).await,
            Self::Routes(flags) => flags.run(routes::run).await,
            Self::Churn(flags) => flags.run(churn::run).await,
            Self::Credentials(flags) => flags.run(credentials::run).await,
        }
    }
}

impl<Options: clap::Args> Flags<Options> {
    async fn run(
        self,
        benchmark: impl AsyncFnOnce(&Session, &Options) -> Result<()>,
    ) -> Result<()> {
        let session = Session::new(&self.programs)?;
        benchmark(&session, &self.options).await?;
        session.report.outcome()
    }
}
