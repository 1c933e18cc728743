//! From cloud configs to accounts, and keeping those current.

mod accounts;
mod connect;
mod flags;
mod follow;
mod mount;
mod reloading;
mod source;

use kubemoor_model::{Cloud, ConfigError};

pub(crate) use self::{accounts::Accounts, connect::Connector, flags::CloudFlags};
use self::{reloading::Reloading, source::Source};

/// One account, as the command line names it.
#[derive(Clone)]
pub(crate) struct Setting {
    pub(crate) cloud: Cloud,
    source: Source,
    reloading: Reloading,
    /// Another setting is for the same cloud.
    has_siblings: bool,
}

impl Setting {
    fn new(cloud: Cloud, source: Source) -> Self {
        Self {
            cloud,
            source,
            reloading: Reloading::default(),
            has_siblings: false,
        }
    }

    /// The path of its config, if that is a file.
    pub(crate) fn file(&self) -> Option<&str> {
        match &self.source {
            Source::File(path) => path.to_str(),
            _ => None,
        }
    }

    /// Takes `text`, which was read at `place`, for its config.
    pub(crate) fn supply(&mut self, place: String, text: Vec<u8>) {
        self.source = Source::Supplied(place, text);
    }

    /// `file`, the value of `flag`, is empty if there is none.
    pub(crate) fn from_file(flag: &str, cloud: Cloud, file: &str) -> Result<Self, ConfigError> {
        match (cloud, file) {
            (Cloud::Azure, "") => Err(ConfigError::new(flag, "Azure needs the path of azure.json")),
            (_, "") => Ok(Self::new(cloud, Source::Absent)),
            (_, file) => Ok(Self::new(cloud, Source::File(file.into()))),
        }
    }
}
