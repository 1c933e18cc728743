//! Clouds that throttle, lag, lock and refuse, met by kubemoor and by upstream's program in turn.
//!
//! A case gets a fresh cloud, an empty cluster and no running controller. It names the points that
//! should hold. We must meet them all. Upstream's results are only shown beside ours, but it must
//! get through each case's ordinary steps, or the simulator would be unfair.
//! `KUBEMOOR_SCENARIO` keeps only the cases whose names hold it.

/// Makes the tests `alone` and `beside_upstream` of a cloud's type and its cases, each an
/// `async fn(&mut Stage<CLOUD>) -> Result<()>`.
macro_rules! cases {
    ($cloud:ty: $($case:path),+ $(,)?) => {
        async fn play(contenders: &[$crate::rude::Contender]) -> anyhow::Result<()> {
            let mut contest = $crate::rude::Contest::new().await?;
            $(
            for contender in contest.entrants(stringify!($case), contenders) {
                let cloud = <$cloud>::start().await?;
                let mut stage = contest.stage(cloud, contender)?;
                let outcome = Box::pin($case(&mut stage)).await;
                let points = stage.finish().await?;
                contest.record(stringify!($case), contender, points, outcome);
            }
            )+
            contest.verdict()
        }

        #[tokio::test]
        async fn alone() -> anyhow::Result<()> {
            play(&[$crate::rude::Contender::Kubemoor]).await
        }

        #[kubemoor_lab::needs("upstream")]
        #[tokio::test]
        async fn beside_upstream() -> anyhow::Result<()> {
            play(&[$crate::rude::Contender::Kubemoor, $crate::rude::Contender::Upstream]).await
        }
    };
}

mod any_cloud;
mod aws;
mod azure;
mod contest;
mod gce;
mod stage;

use self::{
    contest::{Contender, Contest},
    stage::Stage,
};
