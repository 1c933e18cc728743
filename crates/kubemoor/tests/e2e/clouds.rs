//! Running one test on every simulated cloud.

/// Makes three tests of `async fn NAME(cloud: &dyn Cloud) -> Result<()>`.
macro_rules! on_each_cloud {
    ($test:ident) => {
        mod $test {
            $crate::clouds::on_each_cloud!($test, azure, aws, gce);
        }
    };
    ($test:ident needs $program:tt) => {
        mod $test {
            $crate::clouds::on_each_cloud!(
                $test,
                #[kubemoor_lab::needs($program)] azure,
                #[kubemoor_lab::needs($program)] aws,
                #[kubemoor_lab::needs($program)] gce
            );
        }
    };
    ($test:ident, $($(#[$needs:meta])? $provider:ident),+) => {$(
        $(#[$needs])?
        #[tokio::test]
        async fn $provider() -> anyhow::Result<()> {
            super::$test(&*kubemoor_sim::start_cloud(stringify!($provider)).await?).await
        }
    )+};
}

pub(crate) use on_each_cloud;
