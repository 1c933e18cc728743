//! One setting's task: connect, and again after a failure or a change of its config.

use std::{sync::Arc, time::Duration};

use kubemoor_azure::asks_to_disable;
use kubemoor_controllers::Health;
use kubemoor_model::{Account, Cloud, ConfigError, ConnectError};
use kubemoor_transport::CallMetrics;
use tokio::{sync::mpsc, time::sleep};

use super::{Connector, Reloading, Setting, mount};

/// Longer than it takes to notice a change, which a retry would otherwise keep interrupting.
const FIRST_RETRY: Duration = Duration::from_secs(5);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

const REPLACED: &str = "it was replaced outside this container, which mounts the single file";

pub(super) enum Update {
    Connected(Account),
    Failed(ConnectError),
    /// The changed config asks for the controllers to stop.
    Disabled,
}

/// Sends what becomes of `setting`, marked with `slot`, for as long as somebody listens.
pub(super) async fn follow(
    slot: usize,
    setting: Setting,
    connector: Arc<Connector>,
    metrics: CallMetrics,
    health: Health,
    updates: mpsc::Sender<(usize, Update)>,
) {
    let Setting {
        cloud,
        ref source,
        reloading,
        ..
    } = setting;
    let tell = async |update| updates.send((slot, update)).await.is_ok();
    let mut mount = source.own_mount();
    let mut text = match source.first().await {
        Ok(text) => text,
        Err(error) => {
            tell(Update::Failed(error.into())).await;
            return;
        }
    };
    // The text at start, and then the last that connected.
    let mut trusted = text.clone();
    let (mut disabled, mut is_replaced) = (false, false);
    let mut pause = FIRST_RETRY;
    loop {
        let update = match reloading.admit(cloud, &text) {
            _ if is_replaced => {
                let cause = format!("{REPLACED}; restart the container, or mount the folder");
                Update::Failed(ConfigError::new(source.to_string(), cause).into())
            }
            Err(veto) if text != trusted => {
                Update::Failed(ConfigError::new(source.to_string(), veto.to_string()).into())
            }
            _ if disabled => Update::Disabled,
            _ => {
                let connected = connector.connect(&setting, &text, metrics.clone()).await;
                connected.map_or_else(Update::Failed, Update::Connected)
            }
        };
        if matches!(update, Update::Connected(_)) {
            trusted.clone_from(&text);
        }
        // Even a config error can pass by itself, as when a file that the config names appears.
        let failed = matches!(update, Update::Failed(_));
        if !tell(update).await {
            return;
        }
        // A restart takes the new text unseen. An empty INI file would be valid then, and could
        // open a load balancer, while an empty azure.json is refused.
        let may_restart = cloud == Cloud::Azure && reloading.admit(cloud, &trusted).is_ok();
        let watches_mount = reloading != Reloading::Never && (may_restart || !failed);
        tokio::select! {
            () = mount::replaced(mount.as_ref()), if watches_mount => {
                if may_restart {
                    return health.abort(format!("restarting to reload {source}: {REPLACED}"));
                }
                (mount, is_replaced) = (None, true);
            }
            changed = source.changed_from(&text), if reloading != Reloading::Never => {
                tracing::info!("the cloud config in {source} changed");
                disabled = cloud == Cloud::Azure && asks_to_disable(&changed);
                text = changed;
                pause = FIRST_RETRY;
            }
            () = sleep(pause), if failed => pause = (pause * 2).min(LONGEST_RETRY),
            else => return,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_true_key_disables() {
        assert!(asks_to_disable(
            br#"{"location": "x", "disableCloudProvider": true}"#
        ));
        assert!(asks_to_disable(
            b"\xef\xbb\xbfDisableCloudProvider: true\r\n"
        ));
        assert!(!asks_to_disable(br#"{"disableCloudProvider": false}"#));
        assert!(!asks_to_disable(b"{"));
        assert!(asks_to_disable(
            b"{/* now */ \"disableCloudProvider\": true}"
        ));
    }
}
