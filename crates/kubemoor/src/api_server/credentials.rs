//! Following credentials that are renewed in place.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use jiff::{SignedDuration, Timestamp};
use kubemoor_controllers::Health;
use kubemoor_model::ConfigError;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{config::Origin, session::Session};

const READ_PERIOD: Duration = Duration::from_secs(5);
const READ_PERIOD_AFTER_FAILURE: Duration = Duration::from_millis(500);
/// Longer than any watch, so that even an idle agent makes a call in that time.
const RENEW_AHEAD: SignedDuration = SignedDuration::from_secs(60);

/// The session in effect. The files are read again as calls are made, so no task is needed.
pub(super) struct Credentials {
    origin: Origin,
    health: Health,
    /// The files that could later be seen to have been replaced.
    linked: Vec<PathBuf>,
    state: Mutex<State>,
}

struct State {
    session: Arc<Session>,
    read_at: Instant,
    is_plugin_running: bool,
    /// Whether the files name another server now. What we know is of this one, so we don't follow.
    has_moved: bool,
    last_error: Option<String>,
}

/// Why the files are read again.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reason {
    Routine,
    Unreachable,
    Unauthorized,
}

impl Credentials {
    pub(super) fn load(origin: Origin, health: &Health) -> Result<Arc<Self>, ConfigError> {
        let session = origin.read().and_then(Session::open);
        let session = session.map_err(|cause| ConfigError::new(origin.to_string(), cause))?;
        let mut linked = session.access.files.clone();
        linked.retain(|file| !is_unlinked(file));
        Ok(Arc::new(Self {
            origin,
            health: health.clone(),
            linked,
            state: Mutex::new(State {
                session: Arc::new(session),
                read_at: Instant::now(),
                is_plugin_running: false,
                has_moved: false,
                last_error: None,
            }),
        }))
    }

    pub(super) fn session(&self) -> Arc<Session> {
        self.state.lock().session.clone()
    }

    /// Reads the files again, unless that was done lately. What can't be used changes nothing.
    pub(super) fn refresh(self: &Arc<Self>, reason: Reason) {
        let mut state = self.state.lock();
        let period = match reason {
            Reason::Routine => READ_PERIOD,
            _ => READ_PERIOD_AFTER_FAILURE,
        };
        if reason != Reason::Routine {
            self.exit_if_stale(&state);
        }
        if state.is_plugin_running || state.read_at.elapsed() < period {
            return;
        }
        state.read_at = Instant::now();
        let access = match self.origin.read() {
            Ok(access) => access,
            Err(cause) => return self.merge(&mut state, Err(cause)),
        };
        state.has_moved = access.server != state.session.access.server;
        let is_new = access != state.session.access;
        let is_expiring = (state.session.expires)
            .is_some_and(|end| Timestamp::now().duration_until(end) < RENEW_AHEAD);
        if state.has_moved {
            self.merge(&mut state, Err("another server takes a restart".into()));
        } else if access.has_plugin() && (is_new || is_expiring || reason == Reason::Unauthorized) {
            // Calls go on with the old credentials meanwhile, so a slow plugin costs no Lease.
            state.is_plugin_running = true;
            let this = self.clone();
            tokio::task::spawn_blocking(move || {
                let opened = Session::open(access);
                let mut state = this.state.lock();
                state.is_plugin_running = false;
                this.merge(&mut state, opened);
            });
        } else if is_new {
            self.merge(&mut state, Session::open(access));
        }
    }

    fn merge(&self, state: &mut State, opened: Result<Session, String>) {
        let origin = &self.origin;
        match opened {
            Ok(session) => {
                if session.access != state.session.access {
                    tracing::info!("using the new credentials of {origin}");
                }
                (state.session, state.last_error) = (Arc::new(session), None);
            }
            Err(cause) if state.last_error.as_ref() == Some(&cause) => {}
            Err(cause) => {
                tracing::warn!("keeping the old credentials of {origin}: {cause}");
                state.last_error = Some(cause);
            }
        }
    }

    /// Ends the process, whose calls fail, if a new one would have other settings.
    fn exit_if_stale(&self, state: &State) {
        let origin = &self.origin;
        if state.has_moved {
            self.health.abort(format!(
                "{origin} names another server now, and the old one fails"
            ));
        } else if let Some(file) = self.linked.iter().find(|file| is_unlinked(file)) {
            self.health.abort(format!(
                "calls to the API server fail, and {} was replaced outside this container, which \
                 only a restart can see",
                file.display()
            ));
        }
    }
}

/// A file that is mounted singly keeps its old content when a rename replaces it on the host.
#[cfg(unix)]
fn is_unlinked(file: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;

    // A look at a file that is being renamed over can show no link too, but not twice.
    (0..2).all(|_| file.metadata().is_ok_and(|facts| facts.nlink() == 0))
}

#[cfg(not(unix))]
fn is_unlinked(_: &Path) -> bool {
    false
}

#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests {
    use std::{fs, os::fd::AsRawFd};

    use futures::FutureExt;
    use http::header::AUTHORIZATION;
    use kubemoor_lab::{Scratch, until};
    use serde_json::{Value, json};

    use super::*;

    fn save(folder: &Scratch, port: u16, user: Value) -> PathBuf {
        let cluster =
            json!({"server": format!("https://127.0.0.1:{port}"), "certificate-authority": "ca"});
        let config = json!({
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "k", "user": "u"}}],
            "clusters": [{"name": "k", "cluster": cluster}],
            "users": [{"name": "u", "user": user}],
        });
        let authority = rcgen::generate_simple_self_signed([]).unwrap();
        folder.write("ca", authority.cert.pem()).unwrap();
        folder.write("config", config.to_string()).unwrap()
    }

    fn load(file: &Path) -> Arc<Credentials> {
        let origin = Origin::from_flag("--kubeconfig", file.to_str().unwrap());
        Credentials::load(origin, &Health::default()).unwrap()
    }

    fn header(credentials: &Credentials) -> String {
        let headers = credentials.session().own.config.headers.clone();
        let found = headers.iter().find(|(name, _)| name == AUTHORIZATION);
        found.unwrap().1.to_str().unwrap().into()
    }

    async fn refresh(credentials: &Arc<Credentials>, reason: Reason) -> Option<String> {
        tokio::time::sleep(READ_PERIOD).await;
        credentials.refresh(reason);
        credentials.health.aborted().now_or_never()
    }

    #[tokio::test(start_paused = true)]
    async fn only_whole_files_for_the_same_server_take_effect() {
        let folder = Scratch::new().unwrap();
        let credentials = load(&save(&folder, 1, json!({"token": "old"})));
        let old_roots = credentials.session().own.config.root_cert.clone();
        folder.write("token", "").unwrap();
        save(&folder, 1, json!({"tokenFile": "token"}));
        assert_eq!(refresh(&credentials, Reason::Unauthorized).await, None);
        assert_eq!(header(&credentials), "Bearer old");

        folder.write("token", "new\n").unwrap();
        refresh(&credentials, Reason::Routine).await;
        assert_eq!(header(&credentials), "Bearer new");
        assert_ne!(credentials.session().anonymous.config.root_cert, old_roots);

        save(&folder, 2, json!({"token": "elsewhere"}));
        assert_eq!(refresh(&credentials, Reason::Routine).await, None);
        assert_eq!(header(&credentials), "Bearer new");
        let cause = refresh(&credentials, Reason::Unreachable).await.unwrap();
        assert!(cause.contains("another server"), "{cause}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_file_that_only_a_restart_can_see_ends_the_process_once_calls_fail() {
        let folder = Scratch::new().unwrap();
        let token = folder.write("token", "old").unwrap();
        // Like a mount, an open descriptor keeps the file that it was made for.
        let held = fs::File::open(&token).unwrap();
        let mounted = format!("/proc/self/fd/{}", held.as_raw_fd());
        let credentials = load(&save(&folder, 1, json!({"tokenFile": mounted})));
        assert_eq!(refresh(&credentials, Reason::Unauthorized).await, None);
        fs::rename(folder.write("next", "new").unwrap(), token).unwrap();
        assert_eq!(refresh(&credentials, Reason::Routine).await, None);
        let cause = refresh(&credentials, Reason::Unauthorized).await.unwrap();
        assert!(cause.contains("only a restart"), "{cause}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_plugin_runs_again_when_its_token_expires_or_is_refused() {
        let folder = Scratch::new().unwrap();
        let give = |token: &str, year: u32| {
            let end = format!("{year}-01-01T00:00:00Z");
            let status = json!({"status": {"token": token, "expirationTimestamp": end}});
            folder.write("reply", status.to_string()).unwrap()
        };
        let exec = json!({"command": "cat", "args": [give("expired", 2001)]});
        let credentials = load(&save(&folder, 1, json!({"exec": exec})));
        assert_eq!(header(&credentials), "Bearer expired");
        for (token, reason) in [("second", Reason::Routine), ("third", Reason::Unauthorized)] {
            give(token, 9000);
            refresh(&credentials, reason).await;
            until(token, || header(&credentials).ends_with(token))
                .await
                .unwrap();
        }
        refresh(&credentials, Reason::Routine).await;
        assert!(!credentials.state.lock().is_plugin_running);
    }
}
