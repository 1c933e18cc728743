//! What a cloud config makes a process depend on, besides the cloud's usual API.

/// Lets a command judge a config that it took from a cluster, before it acts on it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ConfigNeeds {
    /// The origins that it names for calls, to which credentials would go too.
    pub endpoints: Vec<String>,
    /// The settings that it leaves to instance metadata.
    pub from_metadata: Vec<&'static str>,
    /// The metadata service's address, if it names one.
    pub metadata_endpoint: Option<String>,
    /// What it signs in with.
    pub credentials: CredentialSource,
}

/// Where a config says that credentials come from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum CredentialSource {
    /// The machine's own identity, through instance metadata.
    Machine,
    /// Variables and the files that they name, and failing those the machine's identity.
    #[default]
    Environment,
    /// A secret in the config itself.
    Inline,
    /// The file at this path.
    File(String),
}
