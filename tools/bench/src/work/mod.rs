//! The benchmarks themselves, a file for each kind of object.

mod agent;
mod churn;
mod credentials;
mod established;
mod nodes;
mod routes;
mod services;

use anyhow::Result;

use crate::plan::Work;
use crate::session::Trial;

impl Work {
    /// Whether one set-up gives all the samples. Otherwise each sample gets a new cluster and cloud.
    pub(crate) fn keeps_its_stage(self) -> bool {
        !matches!(self, Self::Nodes | Self::Routes | Self::Services)
    }
}

pub(crate) async fn measure(trial: &Trial<'_>) -> Result<()> {
    match trial.run.work {
        Work::Nodes => nodes::crowd(trial).await,
        Work::LoneNode => nodes::lone(trial).await,
        Work::Routes => routes::measure(trial).await,
        Work::Services => services::measure(trial).await,
        Work::Drift => established::drift(trial).await,
        Work::Backends => established::backends(trial).await,
        Work::Change => established::change(trial).await,
        Work::Explain => established::explain(trial).await,
        Work::AgentStart | Work::AgentRest => agent::measure(trial).await,
        Work::Credentials => credentials::measure(trial).await,
        Work::Churn => churn::measure(trial).await,
    }
}
