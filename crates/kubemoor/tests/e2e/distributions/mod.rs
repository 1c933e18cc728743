//! The distributions' manifests, with only the image changed. Each case of `fixtures/` is a test.
#![cfg(target_os = "linux")]

mod case;
mod cluster;
mod guards;
mod image;
mod manifests;
mod migration;
mod pod;
mod programs;
mod site;
mod trial;

use std::sync::LazyLock;

use anyhow::{Context, Result};
use tokio::runtime::Runtime;

use self::case::Case;

/// The cases share API servers, whose clients must outlive the test that made them.
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

fn run(name: &str, test: impl AsyncFn(&Case) -> Result<()>) -> Result<()> {
    let case = Case::named(name)?;
    let outcome = RUNTIME.block_on(test(&case));
    outcome.with_context(|| format!("the case {name}, from {}", case.source.trim()))
}

macro_rules! migrations {
    ($($name:ident)+) => {$(
        #[kubemoor_lab::needs("helm", "kubectl")]
        #[test]
        fn $name() -> anyhow::Result<()> {
            super::run(stringify!($name), super::migration::run)
        }
    )+};
}

macro_rules! cases {
    (alone: $($alone:ident)+, beside_kube_controller_manager: $($beside:ident)+) => {
        $(
            #[test]
            fn $alone() -> Result<()> {
                run(stringify!($alone), trial::run)
            }
        )+
        $(
            #[kubemoor_lab::needs("kube-controller-manager")]
            #[test]
            fn $beside() -> Result<()> {
                run(stringify!($beside), trial::run)
            }
        )+

        mod migrate {
            migrations!($($alone)+ $($beside)+);
        }

        #[test]
        fn every_fixture_is_a_test() -> Result<()> {
            let mut tests = vec![$((stringify!($alone), false),)+ $((stringify!($beside), true),)+];
            tests.sort_unstable();
            let cases = Case::all()?;
            let cases = cases.iter();
            let cases = cases.map(|(name, case)| (name.as_str(), case.kube_controller_manager.is_some()));
            assert_eq!(tests, cases.collect::<Vec<_>>());
            Ok(())
        }
    };
}

cases! {
    alone:
        aws_chart kops_aws_ipv6 openshift_aws
        azure_chart azure_entry_points capz openshift_azure
        gardener_gce gcp_daemonset kops_gce_ipalias openshift_gce,
    beside_kube_controller_manager:
        capa gardener_aws kops_aws kops_aws_kubenet kubeone_aws kubermatic_aws rancher_aws
        rke2_aws talos_aws
        gardener_azure kops_azure kubeone_azure kubermatic_azure rke2_azure
        capg gcp_static_pod kops_gce kubeone_gce kubermatic_gce
}
