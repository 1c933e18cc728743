//! The simulated clouds by name, one at a time or together.

use std::fs;
use std::path::Path;

use anyhow::{Result, bail};

use crate::gce::Gce;
use crate::{AwsCloud, AzureCloud, Cloud};

/// The values of `--cloud-provider` that have a simulated API.
pub const PROVIDERS: [&str; 3] = ["azure", "aws", "gce"];

const CA_VARIABLE: &str = "SSL_CERT_FILE";

/// Starts one of [`PROVIDERS`], with no machines.
pub async fn start_cloud(provider: &str) -> Result<Box<dyn Cloud>> {
    Ok(match provider {
        "azure" => Box::new(AzureCloud::start().await?),
        "aws" => Box::new(AwsCloud::start().await?),
        "gce" => Box::new(Gce::start().await?),
        _ => bail!("no cloud named {provider:?} is simulated, only {PROVIDERS:?}"),
    })
}

/// How to point one controller at several clouds of different providers.
#[derive(Clone, Debug, Default)]
pub struct SeveralClouds {
    /// A `--cloud` for each.
    pub flags: Vec<String>,
    /// The variables of all, with their CAs in one bundle.
    pub env: Vec<(String, String)>,
}

impl SeveralClouds {
    /// Writes the clouds' configs and the bundle into `folder`.
    pub fn set_up(clouds: &[Box<dyn Cloud>], folder: &Path) -> Result<Self> {
        let mut several = Self::default();
        let mut bundle = String::new();
        for cloud in clouds {
            let setup = cloud.controller_setup(folder)?;
            several.flags.push(format!(
                "--cloud={}={}",
                setup.provider,
                setup.config.display()
            ));
            for (name, value) in setup.env {
                match name.as_str() {
                    CA_VARIABLE => bundle += &fs::read_to_string(value)?,
                    _ => several.env.push((name, value)),
                }
            }
        }
        if !bundle.is_empty() {
            let path = folder.join("clouds-ca.pem");
            fs::write(&path, bundle)?;
            several
                .env
                .push((CA_VARIABLE.to_owned(), path.display().to_string()));
        }
        Ok(several)
    }
}
