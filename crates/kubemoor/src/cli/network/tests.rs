use clap::{Command, FromArgMatches};
use kubemoor_model::Cloud::{Aws, Azure, Gce};

use super::*;

fn network_on(clouds: &[Cloud], names_allocator: bool, line: &str) -> Result<Network, String> {
    let command = NetworkFlags::augment_args(Command::new("test").no_binary_name(true));
    let matches = command.get_matches_from(line.split_whitespace());
    let flags = NetworkFlags::from_arg_matches(&matches).unwrap();
    let selected = &mut vec![Controller::Routes, Controller::PodCidrs];
    flags
        .settings(selected, names_allocator, None, "c", clouds)
        .map_err(|error| error.place)
}

fn network(line: &str) -> Result<Network, String> {
    network_on(&[Gce], false, line)
}

const ALLOCATE: &str = "--allocate-node-cidrs --cluster-cidr=10.0.0.0/16";

#[test]
fn aws_alone_allocates_only_if_it_names_the_allocator() {
    for (clouds, unnamed) in [
        (&[Aws][..], false),
        (&[Aws, Aws], false),
        (&[Aws, Azure], true),
        (&[Azure], true),
        (&[Gce], true),
    ] {
        for is_named in [false, true] {
            let network = network_on(clouds, is_named, ALLOCATE).unwrap();
            assert_eq!(network.ipam.is_some(), unnamed || is_named, "{clouds:?}");
            assert!(network.routes.is_some());
        }
    }
    assert!(network_on(&[Aws], true, "").unwrap().ipam.is_none());
}

#[test]
fn the_flags_of_a_controller_that_does_not_run_stop_nothing() {
    for more in [
        "--cidr-allocator-type=CloudAllocator",
        "--cidr-allocator-type=IPAMFromCloud",
        "--node-cidr-mask-size=8",
        "--service-cluster-ip-range=none",
        "--cluster-cidr=none",
    ] {
        let cidr = if more.starts_with("--cluster") {
            ""
        } else {
            "--cluster-cidr=10.0.0.0/16"
        };
        let off = "--configure-cloud-routes=false --route-reconciliation-period=0";
        let line = format!("--allocate-node-cidrs {off} {cidr} {more}");
        assert!(network_on(&[Aws], false, &line).is_ok(), "{more}");
        assert!(network_on(&[Aws], true, &line).is_err(), "{more}");
    }
}

#[test]
fn the_masks_that_azures_controller_ignores_need_the_allocators_name() {
    for (more, unnamed) in [
        ("--node-cidr-mask-size=26", 24),
        ("--node-cidr-mask-size-ipv4=26", 26),
        (
            "--node-cidr-mask-size-ipv4=26 --cidr-allocator-type=CloudAllocator",
            24,
        ),
    ] {
        let mask = |is_named| {
            let network = network_on(&[Azure], is_named, &format!("{ALLOCATE} {more}"));
            network.unwrap().ipam.unwrap().mask_v4
        };
        assert_eq!((mask(false), mask(true)), (unnamed, 26), "{more}");
    }
}

#[test]
fn routes_need_a_cidr_only_when_asked_for() {
    let routed = |line| network(line).map(|network| network.routes.is_some());
    assert_eq!(routed(""), Ok(false));
    assert_eq!(routed("--cluster-cidr=10.0.0.0/8"), Ok(true));
    assert_eq!(
        routed("--cluster-cidr=10.0.0.0/8 --configure-cloud-routes=false"),
        Ok(false)
    );
    for line in [
        "--configure-cloud-routes",
        "--cluster-cidr=10.0.0.0",
        "--cluster-cidr=10.0.0.0/16,10.1.0.0/16",
    ] {
        assert_eq!(routed(line), Err("--cluster-cidr".into()), "{line}");
    }
}

#[test]
fn a_familys_own_mask_beats_the_general_one() {
    let masks = |cidrs: &str, more: &str| {
        let ipam = network(&format!(
            "--allocate-node-cidrs --cluster-cidr={cidrs} {more}"
        ))?
        .ipam
        .unwrap();
        Ok::<_, String>((ipam.mask_v4, ipam.mask_v6))
    };
    let (dual, general) = ("10.0.0.0/16,fd00::/56", "--node-cidr-mask-size=26");
    assert_eq!(masks(dual, general), Ok((26, 64)));
    assert_eq!(
        masks(dual, &format!("{general} --node-cidr-mask-size-ipv4=25")),
        Ok((25, 64))
    );
    assert_eq!(masks("fd00::/56", "--node-cidr-mask-size=60"), Ok((24, 60)));
    assert_eq!(
        masks("10.0.0.0/27", general),
        Err("--node-cidr-mask-size".into())
    );
    assert_eq!(
        masks("fd00::/40", ""),
        Err("--node-cidr-mask-size-ipv6".into())
    );
}
