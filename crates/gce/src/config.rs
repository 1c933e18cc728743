//! `gce.conf`.

use kubemoor_model::{
    ConfigError, IpFamily,
    gcfg::{File, Known, Section},
};
use secrecy::SecretString;
use url::Url;

use crate::{
    balancer,
    names::{is_project, is_resource_name, last_segment, region_of, segment_after},
};

const GLOBAL: Known = Known {
    section: "global",
    has_subsections: false,
    keys: &[
        "alpha-features",
        "api-endpoint",
        "external-instance-groups-prefix",
        "firewall-rules-management",
        "local-zone",
        "multizone",
        "network-name",
        "network-project-id",
        "node-instance-prefix",
        "node-tags",
        "project-id",
        "regional",
        "stack-type",
        "subnetwork-name",
        "token-body",
        "token-url",
        // These serve only GKE's own allocators.
        "container-api-endpoint",
        "secondary-range-name",
    ],
};

/// What the file says. What it leaves out comes from instance metadata, or has a default.
pub(crate) struct Config {
    pub(crate) project: Option<String>,
    pub(crate) local_zone: Option<String>,
    pub(crate) multizone: bool,
    pub(crate) network_project: Option<String>,
    /// A name, or a link.
    pub(crate) network: Option<String>,
    pub(crate) instance_prefix: String,
    /// The family whose addresses come first.
    pub(crate) first_family: IpFamily,
    /// Ends in a slash.
    pub(crate) api_endpoint: Option<String>,
    pub(crate) sign_in: SignIn,
    pub(crate) balancing: balancer::Settings,
    pub(crate) warnings: Vec<String>,
}

/// Where access tokens come from.
pub(crate) enum SignIn {
    /// The service account of the VM that we run on.
    Metadata,
    /// A service that trades that account's token for another.
    Exchange { url: Url, body: SecretString },
    /// Application Default Credentials.
    ApplicationDefault,
}

impl Config {
    pub(crate) fn parse(path: &str, bytes: &[u8]) -> Result<Self, ConfigError> {
        let file = File::parse(path, bytes)?;
        let global = file.section(GLOBAL.section);
        let mut warnings = file.warnings(&[GLOBAL]);
        let checked = |key, is_valid: fn(&str) -> bool, expected| match global.text(key)? {
            Some(text) if !is_valid(text) => Err(global.error(key, format!("must be {expected}"))),
            text => Ok(text.map(str::to_owned)),
        };
        let a_project = "a project's ID or number";
        let a_zone = "a zone, such as europe-west1-b";
        let network = checked("network-name", is_network, "a network's name or URL")?;
        let in_link = network.iter().find_map(|n| segment_after(n, "projects"));
        let network_project = checked("network-project-id", is_project, a_project)?;
        let mut node_tags = global.list("node-tags");
        node_tags.retain(|tag| !tag.is_empty());
        if !node_tags.iter().all(|tag| is_resource_name(tag)) {
            let cause =
                "is no network tag, so GCE will refuse firewalls; repeat the key for several";
            warnings.push(global.error("node-tags", cause).to_string());
        }
        let features = global.list("alpha-features");
        let instance_prefix = global.text("node-instance-prefix")?.unwrap_or_default();
        let groups_prefix = global.text("external-instance-groups-prefix")?;
        let balancing = balancer::Settings {
            manages_firewalls: manages_firewalls(&global, &mut warnings)?,
            external_groups_prefix: groups_prefix.map(str::to_owned),
            bootstrap_instance: format!("{instance_prefix}-bootstrap"),
            node_tags: node_tags.into_iter().map(str::to_owned).collect(),
            subnet: checked("subnetwork-name", is_network, "a subnet's name or URL")?,
            leaves_new_internal: features.contains(&"ILBSubsets"),
            manages_groups: !features.contains(&"SkipIGsManagement"),
        };
        Ok(Self {
            balancing,
            project: checked("project-id", is_project, a_project)?,
            local_zone: checked("local-zone", |zone| region_of(zone).is_some(), a_zone)?,
            multizone: global.boolean("multizone")? | global.boolean("regional")?,
            network_project: network_project.or(in_link.map(str::to_owned)),
            network,
            instance_prefix: instance_prefix.to_owned(),
            first_family: first_family(&global, &mut warnings)?,
            api_endpoint: api_endpoint(&global)?,
            sign_in: sign_in(&global)?,
            warnings,
        })
    }
}

fn is_network(text: &str) -> bool {
    is_resource_name(last_segment(text)) && segment_after(text, "projects").is_none_or(is_project)
}

fn first_family(global: &Section, warnings: &mut Vec<String>) -> Result<IpFamily, ConfigError> {
    match global.text("stack-type")? {
        Some("IPV6") => return Ok(IpFamily::V6),
        None | Some("IPV4" | "IPV4_IPV6") => {}
        // Upstream starts with any value, so refusing one would break a working cluster.
        Some(_) => {
            let cause = "is none of IPV4, IPV4_IPV6 and IPV6, so IPv4 addresses come first";
            warnings.push(global.error("stack-type", cause).to_string());
        }
    }
    Ok(IpFamily::V4)
}

fn manages_firewalls(global: &Section, warnings: &mut Vec<String>) -> Result<bool, ConfigError> {
    let key = "firewall-rules-management";
    let value = global.text(key)?;
    // Upstream manages them under any other spelling, and a cluster may have come to rely on that.
    if !matches!(value, None | Some("Enabled" | "Disabled")) {
        let cause = "is neither Enabled nor Disabled, so firewalls are managed";
        warnings.push(global.error(key, cause).to_string());
    }
    Ok(value != Some("Disabled"))
}

fn api_endpoint(global: &Section) -> Result<Option<String>, ConfigError> {
    let Some(text) = global.text("api-endpoint")? else {
        return Ok(None);
    };
    let is_base = |url: &Url| url.query().or(url.fragment()).or(url.password()).is_none();
    if !web_url(text).is_some_and(|url| is_base(&url)) {
        let cause = "must be a URL such as https://compute.googleapis.com/compute/v1/";
        return Err(global.error("api-endpoint", cause));
    }
    // The base of older Go clients went one segment further.
    let base = text.trim_end_matches('/').trim_end_matches("/projects");
    Ok(Some(format!("{base}/")))
}

fn sign_in(global: &Section) -> Result<SignIn, ConfigError> {
    Ok(match global.text("token-url")? {
        None => SignIn::Metadata,
        Some("nil") => SignIn::ApplicationDefault,
        Some(text) => SignIn::Exchange {
            url: web_url(text)
                .ok_or_else(|| global.error("token-url", "must be nil, or an http or https URL"))?,
            body: global.text("token-body")?.unwrap_or_default().into(),
        },
    })
}

fn web_url(text: &str) -> Option<Url> {
    let url = Url::parse(text).ok()?;
    matches!(url.scheme(), "http" | "https").then_some(url)
}

#[cfg(test)]
mod tests {
    use secrecy::ExposeSecret;

    use super::*;

    fn parse(lines: &str) -> Result<Config, ConfigError> {
        Config::parse("gce.conf", format!("[Global]\n{lines}").as_bytes())
    }

    #[test]
    fn reads_a_full_file() {
        let config = parse(
            r#"Project-ID = example.com:shop
            token-url = https://tokens.example/v1:generateToken
            token-body = "{\"cluster\":\"prod\"}"
            network-name = https://www.googleapis.com/compute/v1/projects/host/global/networks/vpc
            api-endpoint = https://compute.example/compute/v1/projects/
            node-tags = a
            node-tags = b
            regional
            stack-type = IPV6
            multi-zone = true"#,
        )
        .unwrap();
        assert_eq!(config.project.unwrap(), "example.com:shop");
        assert_eq!(config.network_project.unwrap(), "host");
        assert_eq!(
            config.api_endpoint.unwrap(),
            "https://compute.example/compute/v1/"
        );
        assert!(config.multizone && config.first_family == IpFamily::V6);
        assert!(matches!(
            config.sign_in,
            SignIn::Exchange { body, .. } if body.expose_secret() == r#"{"cluster":"prod"}"#
        ));
        assert_eq!(
            config.warnings,
            ["gce.conf, line 11: unknown key multi-zone is ignored; did you mean multizone?"]
        );
    }

    #[test]
    fn every_key_of_upstream_and_of_openshift_is_known() {
        let config = parse(
            "token-url = nil
            token-body =
            project-id = shop
            network-project-id = host
            network-name = vpc
            subnetwork-name = \"\"
            stack-type = IPV4_IPV6
            secondary-range-name = pods
            node-tags = shop-worker
            node-instance-prefix = shop
            regional = true
            multizone = true
            api-endpoint = https://compute.example/compute/v1/
            container-api-endpoint = https://container.example/
            local-zone = europe-west1-b
            alpha-features = Unheard
            external-instance-groups-prefix = shop
            firewall-rules-management = Enabled",
        )
        .unwrap();
        assert_eq!(config.warnings, [""; 0]);
        assert!(config.balancing.manages_firewalls && config.balancing.subnet.is_none());
        assert!(matches!(config.sign_in, SignIn::ApplicationDefault));
    }

    #[test]
    fn a_bad_value_is_placed_but_not_quoted() {
        for (key, value) in [
            ("project-id", "hunter2/.."),
            ("local-zone", "hunter2"),
            ("network-name", "Hunter2"),
            ("api-endpoint", "hunter2.example:443"),
            ("token-url", "hunter2"),
            ("multizone", "hunter2"),
        ] {
            let error = parse(&format!("{key} = {value}")).err().unwrap();
            assert_eq!(error.place, format!("gce.conf, line 2: {key}"));
            assert!(!error.cause.contains("unter2"));
        }
    }
}
