//! The cloud config: upstream's INI file, in which everything is optional.

use kubemoor_model::{
    ConfigError, IpFamily,
    gcfg::{File, Known, Section},
};
use regex::Regex;

use crate::{
    balancer::Settings,
    cluster::ClusterId,
    overrides::{self, Override},
    region::Region,
};

const GLOBAL: Known = Known {
    section: "Global",
    has_subsections: false,
    keys: &[
        "Zone",
        "Region",
        "VPC",
        "SubnetID",
        "RouteTableID",
        "RoleARN",
        "SourceARN",
        "KubernetesClusterTag",
        "KubernetesClusterID",
        "NodeIPFamilies",
        TOPOLOGY_PATTERN,
        "DisableSecurityGroupIngress",
        "ElbSecurityGroup",
        "NLBSecurityGroupMode",
        "ClusterServiceLoadBalancerHealthProbeMode",
        "ClusterServiceSharedLoadBalancerHealthProbePort",
        "ClusterServiceSharedLoadBalancerHealthProbePath",
    ],
};

const TOPOLOGY_PATTERN: &str = "SupportedTopologyInstanceTypePattern";
const TYPES_WITH_TOPOLOGY: &str = r"^(hpc|trn|p)[0-9]+[a-z]*(-[a-z0-9]+)?(\.[0-9a-z]*)$";

/// What the file says.
pub(crate) struct Config {
    pub(crate) region: Option<Region>,
    pub(crate) vpc: Option<String>,
    pub(crate) route_table: Option<String>,
    pub(crate) cluster_id: Option<ClusterId>,
    pub(crate) role: Option<Role>,
    pub(crate) families: Vec<IpFamily>,
    /// The instance types whose Nodes must wait for their topology labels.
    pub(crate) topology_types: Regex,
    pub(crate) balancers: Settings,
    pub(crate) overrides: Vec<Override>,
    pub(crate) warnings: Vec<String>,
}

/// A role to assume.
#[derive(Clone)]
pub(crate) struct Role {
    pub(crate) arn: String,
    pub(crate) account: String,
    pub(crate) source_arn: Option<String>,
}

impl Config {
    /// `path` is only for messages.
    pub(crate) fn parse(path: &str, bytes: &[u8]) -> Result<Self, ConfigError> {
        let file = File::parse(path, bytes)?;
        let global = file.section(GLOBAL.section);
        let balancers = Settings::read(&global)?;
        let mut warnings = file.warnings(&[GLOBAL, overrides::SECTION]);
        warnings.extend(balancers.fault.clone());
        let pattern = global
            .text(TOPOLOGY_PATTERN)?
            .unwrap_or(TYPES_WITH_TOPOLOGY);
        Ok(Self {
            region: region(&global, &mut warnings)?,
            vpc: vpc(&global, &mut warnings)?,
            route_table: route_table(&global, &mut warnings)?,
            cluster_id: cluster_id(&global)?,
            role: role(&global)?,
            families: families(&global, &mut warnings)?,
            topology_types: Regex::new(pattern)
                .map_err(|_| global.error(TOPOLOGY_PATTERN, "must be a regular expression"))?,
            balancers,
            overrides: overrides::read(&file, &mut warnings)?,
            warnings,
        })
    }
}

fn region(global: &Section, warnings: &mut Vec<String>) -> Result<Option<Region>, ConfigError> {
    let written = global.text("Region")?;
    let Some(zone) = global.text("Zone")? else {
        let bad = || global.error("Region", "must be a region, such as eu-west-1");
        return written
            .map(|name| Region::named(name).ok_or_else(bad))
            .transpose();
    };
    let region = Region::of_zone(zone)
        .ok_or_else(|| global.error("Zone", "must be a zone, such as eu-west-1a"))?;
    if written.is_some_and(|name| Region::named(name).as_ref() != Some(&region)) {
        let cause = format!("is ignored, as Zone is in {region}");
        warnings.push(global.error("Region", cause).to_string());
    }
    Ok(Some(region))
}

fn vpc(global: &Section, warnings: &mut Vec<String>) -> Result<Option<String>, ConfigError> {
    let id = global.text("VPC")?.map(str::trim);
    if id.is_none_or(|id| id.starts_with("vpc-")) {
        return Ok(id.map(str::to_owned));
    }
    // Upstream reads the key only beside one of these two.
    if global
        .text("SubnetID")?
        .or(global.text("RoleARN")?)
        .is_some()
    {
        return Err(global.error("VPC", "must be an ID that starts with vpc-"));
    }
    let cause = "is ignored, as it is no ID that starts with vpc-";
    warnings.push(global.error("VPC", cause).to_string());
    Ok(None)
}

/// A bad ID stops only the routes, as it does upstream.
fn route_table(
    global: &Section,
    warnings: &mut Vec<String>,
) -> Result<Option<String>, ConfigError> {
    let id = global.text("RouteTableID")?.map(str::trim);
    if id.is_some_and(|id| !id.starts_with("rtb-")) {
        let cause = "is no ID that starts with rtb-, so no route can be written";
        warnings.push(global.error("RouteTableID", cause).to_string());
    }
    Ok(id.map(str::to_owned))
}

fn cluster_id(global: &Section) -> Result<Option<ClusterId>, ConfigError> {
    let legacy = global.text("KubernetesClusterTag")?;
    ClusterId::agreed(global.text("KubernetesClusterID")?, legacy)
        .map_err(|_| global.error("KubernetesClusterTag", "must equal KubernetesClusterID"))
}

fn role(global: &Section) -> Result<Option<Role>, ConfigError> {
    let Some((arn, account)) = arn(global, "RoleARN")? else {
        return Ok(None);
    };
    Ok(Some(Role {
        arn: arn.to_owned(),
        account: account.to_owned(),
        source_arn: self::arn(global, "SourceARN")?.map(|(arn, _)| arn.to_owned()),
    }))
}

/// An ARN, and the account in it.
fn arn<'a>(global: &Section<'a>, key: &str) -> Result<Option<(&'a str, &'a str)>, ConfigError> {
    let Some(arn) = global.text(key)?.map(str::trim) else {
        return Ok(None);
    };
    match arn.splitn(6, ':').collect::<Vec<_>>()[..] {
        ["arn", _, _, _, account, _] if arn.chars().all(|c| c.is_ascii_graphic()) => {
            Ok(Some((arn, account)))
        }
        _ => Err(global.error(
            key,
            "must be an ARN, such as arn:aws:iam::111122223333:role/NAME",
        )),
    }
}

fn families(global: &Section, warnings: &mut Vec<String>) -> Result<Vec<IpFamily>, ConfigError> {
    let values = global.list("NodeIPFamilies");
    let names = values.iter().flat_map(|value| value.split(','));
    let (mut families, mut unknown) = (Vec::new(), None);
    for name in names.filter(|name| !name.trim().is_empty()) {
        let cause = "must be ipv4 or ipv6; repeat the key for both";
        match name.parse() {
            Ok(family) if families.contains(&family) => {}
            Ok(family) => families.push(family),
            Err(_) => unknown = Some(global.error("NodeIPFamilies", cause)),
        }
    }
    // Upstream passes over an unknown family, and with no other gives Nodes no address.
    if families.is_empty() {
        return unknown.map_or(Ok(vec![IpFamily::V4]), Err);
    }
    warnings.extend(unknown.map(|error| error.to_string()));
    Ok(families)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Config, ConfigError> {
        Config::parse("cloud.conf", text.as_bytes())
    }

    #[test]
    fn reads_a_file_as_people_write_it() {
        let config = parse(
            "\u{feff}[global]\r\nzone = us-west-2-lax-1a ; home\r\nRegion=eu-west-1\r\nvpc=\"vpc-1\"\r\n\
             kubernetesclustertag=shop\r\nElbSecurityGroup=sg-1\r\nRoutTableID=rtb-1\r\n\
             [ServiceOverride \"1\"]\r\nService=EC2\r\nRegion=us-west-2\r\nURL=https://ec2.example\r\n\
             SigningRegion=us-west-2\r\n",
        )
        .unwrap();
        assert_eq!(config.region, Region::named("us-west-2"));
        assert_eq!(config.vpc.as_deref(), Some("vpc-1"));
        assert_eq!(
            config.cluster_id,
            ClusterId::agreed(None, Some("shop")).unwrap()
        );
        assert_eq!(overrides::of_service(&config.overrides, "EC2").len(), 1);
        assert_eq!(
            config.warnings,
            [
                "cloud.conf, line 7: unknown key RoutTableID is ignored; did you mean RouteTableID?",
                "cloud.conf, line 3: Region: is ignored, as Zone is in us-west-2",
            ]
        );
    }

    #[test]
    fn every_key_of_upstream_is_known() {
        let config = parse(
            r#"[Global]
            Zone = eu-west-1a
            Region = eu-west-1
            VPC = vpc-1
            SubnetID = subnet-1
            RouteTableID = rtb-1
            RoleARN = arn:aws:iam::111122223333:role/controller
            SourceARN = arn:aws:eks:eu-west-1:111122223333:cluster/shop
            KubernetesClusterTag = shop
            KubernetesClusterID = shop
            DisableSecurityGroupIngress = false
            ElbSecurityGroup = sg-1
            NodeIPFamilies = ipv4
            ClusterServiceLoadBalancerHealthProbeMode = Shared
            ClusterServiceSharedLoadBalancerHealthProbePort = 0
            ClusterServiceSharedLoadBalancerHealthProbePath = /livez
            SupportedTopologyInstanceTypePattern = ^p5
            NLBSecurityGroupMode = Managed
            [ServiceOverride "1"]
            Service = ec2
            Region = eu-west-1
            URL = https://ec2.example
            SigningRegion = home
            SigningMethod = v4
            SigningName = compute"#,
        )
        .unwrap();
        assert_eq!(config.warnings, [""; 0]);
    }

    #[test]
    fn a_bad_value_that_upstream_starts_with_does_not_stop_us() {
        for (text, warnings) in [
            ("VPC=main", 1),
            ("RouteTableID=main", 1),
            ("Zone=eu-west-1a\nRegion=EU (Ireland)", 1),
            ("NodeIPFamilies=ipv4\nNodeIPFamilies=ipv5", 1),
            ("ClusterServiceLoadBalancerHealthProbeMode=shared", 1),
            ("ClusterServiceSharedLoadBalancerHealthProbePort=-1", 0),
            ("DisableStrictZoneCheck=true", 1),
            ("[ServiceOverride \"1\"]\nService=s3\nURL=s3.example", 1),
        ] {
            let config = parse(&format!("[Global]\n{text}")).unwrap();
            assert_eq!(config.warnings.len(), warnings, "{text}");
            assert_eq!((config.vpc, config.families), (None, vec![IpFamily::V4]));
        }
    }

    #[test]
    fn families_repeat_or_take_commas() {
        let families = |text| parse(&format!("[Global]\n{text}")).unwrap().families;
        let both = [IpFamily::V6, IpFamily::V4];
        assert_eq!(families(""), [IpFamily::V4]);
        assert_eq!(families("NodeIPFamilies=ipv6\nNodeIPFamilies=ipv4"), both);
        assert_eq!(families("NodeIPFamilies=IPv6, ipv4,ipv6"), both);
    }

    #[test]
    fn a_bad_value_is_refused_by_key() {
        let section = "[ServiceOverride \"1\"]\nService=EC2\nRegion=r\nSigningRegion=r";
        let twice = format!(
            "{section}\nURL=http://a\n{}\nURL=http://b",
            section.replace('1', "2")
        );
        for (text, key) in [
            ("Zone=west", "Zone"),
            ("Region=a.example/", "Region"),
            ("VPC=main\nSubnetID=subnet-1", "VPC"),
            ("RoleARN=admin", "RoleARN"),
            ("NodeIPFamilies=dual", "NodeIPFamilies"),
            (
                "KubernetesClusterID=a\nKubernetesClusterTag=b",
                "KubernetesClusterTag",
            ),
            ("SupportedTopologyInstanceTypePattern=(", TOPOLOGY_PATTERN),
            (
                "DisableSecurityGroupIngress=maybe",
                "DisableSecurityGroupIngress",
            ),
            (section, "URL"),
            (&format!("{section}\nURL=ec2.example"), "URL"),
            (&twice, "Service"),
        ] {
            let error = parse(&format!("[Global]\n{text}")).err().unwrap();
            assert!(error.place.ends_with(key), "{text}: {error}");
        }
    }
}
