//! Who a machine is, and the rules that name its Node.

use std::{fmt, str::FromStr};

use kubemoor_model::{ProviderId, quoted};

use crate::{MetadataError, Result, error::Outlook};

/// The kubelet puts its node name into the label `kubernetes.io/hostname`, whose value has this limit.
pub const NODE_NAME_LIMIT: usize = 63;

/// A machine's provider ID and names. The names are checked only when one is asked for.
#[derive(Clone, Debug)]
pub struct Identity {
    /// The ID that its Node gets.
    pub provider_id: ProviderId,
    /// The names that the cloud's custom allows, of which the first valid one counts.
    pub(crate) usual: Result<Vec<Name>>,
    /// A host name that could not be read fails only the rules that need it.
    pub(crate) hostname: Result<Name>,
    pub(crate) instance: Name,
    pub(crate) private_dns: Option<Result<Name>>,
}

/// A name, and the URL or file that gave it.
#[derive(Clone, Debug)]
pub(crate) struct Name {
    pub(crate) place: String,
    pub(crate) text: String,
}

impl Name {
    pub(crate) fn new(place: &str, text: &str) -> Self {
        Self {
            place: place.to_owned(),
            text: text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase(),
        }
    }

    pub(crate) fn first_label(&self) -> &str {
        self.text.split('.').next().unwrap_or_default()
    }

    pub(crate) fn shortened(&self) -> Self {
        Self::new(&self.place, self.first_label())
    }

    /// The text, if a kubelet can register under it.
    fn for_node(&self, rule: NameRule) -> Result<String> {
        let fault = match self.text.len() {
            _ if !is_dns_subdomain(&self.text) => "is not a valid node name, which has only \
                 letters, digits, dashes and dots"
                .to_owned(),
            ..=NODE_NAME_LIMIT => return Ok(self.text.clone()),
            length => format!(
                "has {length} characters, and a kubelet can't register with more than \
                 {NODE_NAME_LIMIT}, the limit of its label kubernetes.io/hostname"
            ),
        };
        // An empty or garbled name may come from a service that is still filling in.
        let outlook = match self.text.is_empty() || self.text.contains(char::is_control) {
            true => Outlook::Passing,
            false => Outlook::Lasting,
        };
        let name = quoted(&self.text);
        let cause = format!("{name} {fault}; --node-name-from picks another rule than {rule}");
        Err(MetadataError::new(&self.place, cause).with_outlook(outlook))
    }
}

/// Which of a machine's names its Node takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NameRule {
    /// The custom of its cloud.
    Cloud,
    /// The host name in metadata.
    Hostname,
    /// That, up to the first dot.
    ShortHostname,
    /// The instance's name, or on AWS its ID.
    Instance,
    /// EC2's private DNS name, whatever the DHCP options.
    PrivateDns,
}

const RULES: [(&str, NameRule); 5] = [
    ("cloud", NameRule::Cloud),
    ("hostname", NameRule::Hostname),
    ("short-hostname", NameRule::ShortHostname),
    ("instance", NameRule::Instance),
    ("private-dns", NameRule::PrivateDns),
];

impl FromStr for NameRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = RULES.iter().find(|(name, _)| *name == text);
        let expected = || format!("expected one of {}", RULES.map(|(name, _)| name).join(", "));
        found.map(|(_, rule)| *rule).ok_or_else(expected)
    }
}

impl fmt::Display for NameRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let found = RULES.iter().find(|(_, rule)| rule == self);
        f.write_str(found.map_or("", |(name, _)| name))
    }
}

impl Identity {
    /// The Node's name under `rule`, if a kubelet can register with it.
    pub fn node_name(&self, rule: NameRule) -> Result<String> {
        let names = match rule {
            NameRule::Cloud => self.usual.clone()?,
            NameRule::Hostname => vec![self.hostname.clone()?],
            NameRule::ShortHostname => vec![self.hostname.clone()?.shortened()],
            NameRule::Instance => vec![self.instance.clone()],
            NameRule::PrivateDns => Vec::from_iter(self.private_dns.clone().transpose()?),
        };
        let names = names.iter().map(|name| name.for_node(rule));
        let first_valid = names.reduce(|first, next| first.or_else(|error| next.or(Err(error))));
        first_valid.unwrap_or_else(|| {
            let cause = "only AWS has a private DNS name";
            Err(MetadataError::new(&self.instance.place, cause))
        })
    }
}

/// Whether Kubernetes takes `name` for a Node or a Pod.
pub fn is_dns_subdomain(name: &str) -> bool {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_label = |label: &str| {
        label.starts_with(plain)
            && label.ends_with(plain)
            && label.chars().all(|c| plain(c) || c == '-')
    };
    name.len() <= 253 && name.split('.').all(is_label)
}
