//! Logs, which go to stderr.

use std::io::{self, Write};

use clap::{Args, ValueEnum};
use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, layer::SubscriberExt, registry};

use crate::output::printable;

#[derive(Args)]
#[command(next_help_heading = "Logging")]
pub(crate) struct Logging {
    /// How much to log: 4 adds detail, 6 adds everything
    #[arg(long = "v", short = 'v', global = true, value_name = "LEVEL")]
    #[arg(default_value_t = 0)]
    verbosity: u32,

    /// The form of log lines
    #[arg(long, global = true, value_name = "FORMAT", default_value = "text")]
    logging_format: Format,

    /// The same under the name that Azure's controller has, which takes all but `json` as text.
    #[arg(long, global = true, hide = true, default_value = "")]
    log_format: String,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Logging {
    fn format(&self) -> Format {
        match self.log_format.as_str() {
            "json" => Format::Json,
            _ => self.logging_format,
        }
    }

    pub(crate) fn start(&self) {
        let level = match self.verbosity {
            0..=3 => Level::INFO,
            4..=5 => Level::DEBUG,
            _ => Level::TRACE,
        };
        // Libraries stay silent at every level: some log credentials and bodies, and their
        // failures reach us as errors anyway.
        let logs = registry().with(Targets::new().with_target("kubemoor", level));
        let lines = fmt::layer()
            .with_writer(|| PrintableLines)
            .with_target(false)
            .log_internal_errors(false);
        // This fails only if logging has started already.
        let _ = match self.format() {
            Format::Text => tracing::subscriber::set_global_default(logs.with(lines)),
            Format::Json => {
                let lines = lines.json().flatten_event(true).with_span_list(false);
                tracing::subscriber::set_global_default(logs.with(lines))
            }
        };
    }

    /// Says why the command failed.
    pub(crate) fn last_words(&self, error: &str) {
        match self.format() {
            Format::Text => drop(writeln!(
                io::stderr(),
                "error: {}",
                error.lines().map(printable).collect::<Vec<_>>().join("\n")
            )),
            Format::Json => tracing::error!("{error}"),
        }
    }
}

/// Stderr, safe from what a cloud or the cluster put in a message. Each write is one whole line.
struct PrintableLines;

impl Write for PrintableLines {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let text = printable(String::from_utf8_lossy(line).trim_end()) + "\n";
        io::stderr().write_all(text.as_bytes()).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}
