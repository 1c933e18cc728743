//! What the controller asks the metadata server of the VM that it runs on.

use std::time::Duration;

use http::StatusCode;
use kubemoor_metadata::Endpoint;
use kubemoor_model::{Cloud, CloudError, ConfigError, ErrorClass, decode_text};
use kubemoor_transport::{Access, Call, CallMetrics, Caller, Reply, metadata_client};

use crate::{api::finish, names::last_segment};

/// What upstream's client gives each try.
const TRY_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct MetadataServer {
    caller: Caller,
    origin: Endpoint,
}

impl MetadataServer {
    pub(crate) fn new(
        endpoint: Option<Endpoint>,
        metrics: CallMetrics,
    ) -> Result<Self, ConfigError> {
        let usual = || Endpoint::usual(Cloud::Gce, |name| std::env::var(name).ok());
        Ok(Self {
            caller: Caller::new(metadata_client()?, metrics),
            origin: endpoint.map_or_else(usual, Ok)?,
        })
    }

    /// The body at `path`, below `/computeMetadata/v1/`.
    pub(crate) async fn read(&self, path: &str) -> Result<Vec<u8>, CloudError> {
        let url = format!("{}/computeMetadata/v1/{path}", self.origin);
        let call = Call {
            operation: "metadata_get",
            access: Access::Read,
            quotas: &[],
        };
        let build = || async {
            let request = self.caller.client().get(&url).timeout(TRY_TIMEOUT);
            finish(request.header("Metadata-Flavor", "Google"))
        };
        let judge = |reply: &Reply| {
            let class = match reply.status {
                StatusCode::OK => return Ok(()),
                StatusCode::NOT_FOUND => ErrorClass::NotFound,
                StatusCode::TOO_MANY_REQUESTS => ErrorClass::Throttled,
                status if status.is_server_error() => ErrorClass::Transient,
                _ => ErrorClass::Denied,
            };
            let message = format!("the metadata server answered {} for {path}", reply.status);
            Err(CloudError::new(class, message))
        };
        Ok(self.caller.send(call, build, judge).await?.body)
    }

    /// The name at the end of the value at `path`, standing in for the config's `key`.
    pub(crate) async fn default_for(
        &self,
        key: &str,
        path: &str,
        is_valid: fn(&str) -> bool,
    ) -> Result<String, CloudError> {
        let name = self.read(path).await.and_then(|body| {
            let text = decode_text(&body).unwrap_or_default();
            let name = Some(last_segment(text.trim())).filter(|name| is_valid(name));
            let malformed = || CloudError::new(ErrorClass::Invalid, format!("{path} is malformed"));
            name.map(str::to_owned).ok_or_else(malformed)
        });
        name.map_err(|error| CloudError {
            message: format!(
                "the cloud config has no {key}, and instance metadata did not supply it: {error}"
            ),
            ..error
        })
    }
}
