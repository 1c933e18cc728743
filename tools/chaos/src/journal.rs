//! The log of a run, on stderr: the script's steps among the controllers' own lines.

use std::{cell::Cell, fmt, time::Duration};

use tracing::Level;
use tracing_subscriber::{
    filter::Targets,
    fmt::{
        format::Writer,
        time::{FormatTime, SystemTime},
    },
    layer::SubscriberExt,
};

thread_local! {
    static SCENE: Cell<Option<(Duration, &'static str)>> = const { Cell::new(None) };
}

pub(crate) fn start() {
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        .with_timer(Clock);
    let ours = Targets::new().with_target("kubemoor", Level::INFO);
    // This fails only if there is a log already.
    let _ = tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(ours).with(lines),
    );
}

/// On a paused clock: what time it is, and whose turn.
pub(crate) fn set_scene(now: Duration, who: &'static str) {
    SCENE.set(Some((now, who)));
}

struct Clock;

impl FormatTime for Clock {
    fn format_time(&self, line: &mut Writer<'_>) -> fmt::Result {
        match SCENE.get() {
            Some((now, who)) => write!(line, "{:7.2} {who:6}", now.as_secs_f64()),
            None => SystemTime.format_time(line),
        }
    }
}
