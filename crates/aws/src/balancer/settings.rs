//! What the cloud config says about load balancers.

use kubemoor_model::{ConfigError, gcfg::Section};

const GROUP_MODE: &str = "NLBSecurityGroupMode";
const PROBE_MODE: &str = "ClusterServiceLoadBalancerHealthProbeMode";
const PROBE_PORT: &str = "ClusterServiceSharedLoadBalancerHealthProbePort";
const KUBE_PROXY_PORT: u16 = 10256;

#[derive(Clone, Default)]
pub(crate) struct Settings {
    pub(super) own_subnet: Option<String>,
    /// The one security group of all Classic Load Balancers.
    pub(super) common_group: Option<String>,
    pub(super) leaves_node_groups: bool,
    pub(super) manages_network_groups: bool,
    /// The port and path that every Service with the traffic policy `Cluster` probes.
    pub(super) shared_probe: Option<(u16, String)>,
    /// A bad value. It stops only Network Load Balancers, as upstream starts with one too.
    pub(crate) fault: Option<String>,
}

impl Settings {
    pub(crate) fn read(global: &Section) -> Result<Self, ConfigError> {
        let text = |key| Ok::<_, ConfigError>(global.text(key)?.map(|text| text.trim().to_owned()));
        let path = text("ClusterServiceSharedLoadBalancerHealthProbePath")?;
        let (group_mode, probe_mode) = (global.text(GROUP_MODE)?, global.text(PROBE_MODE)?);
        let port = match probe_mode {
            Some("Shared") => global.parsed::<u16>(PROBE_PORT, "a port")?,
            _ => None,
        };
        let fault = match (group_mode, probe_mode) {
            (None | Some("Managed"), None | Some("Shared" | "ServiceNodePort")) => None,
            (None | Some("Managed"), _) => {
                Some(global.error(PROBE_MODE, "must be Shared or ServiceNodePort"))
            }
            _ => Some(global.error(GROUP_MODE, "must be Managed, or be left out")),
        };
        Ok(Self {
            own_subnet: text("SubnetID")?,
            common_group: text("ElbSecurityGroup")?,
            leaves_node_groups: global.boolean("DisableSecurityGroupIngress")?,
            manages_network_groups: group_mode == Some("Managed"),
            shared_probe: (probe_mode == Some("Shared")).then(|| {
                let port = port.filter(|port| *port != 0).unwrap_or(KUBE_PROXY_PORT);
                (port, path.unwrap_or_else(|| "/healthz".to_owned()))
            }),
            fault: fault.map(|error| error.to_string()),
        })
    }
}
