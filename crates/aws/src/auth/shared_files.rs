//! `~/.aws/config` and `~/.aws/credentials`, which the SDK would read once and only as plain UTF-8.

use std::{env, io::ErrorKind, path::PathBuf};

use aws_config::profile::{self, ProfileSet};
use aws_runtime::env_config::file::{EnvConfigFileKind, EnvConfigFiles};
use aws_types::os_shim_internal::{Env, Fs};
use kubemoor_input::file;
use kubemoor_model::{ConfigError, decode_text, with_causes};

use super::sdk::variable;

/// Each file's kind, the variable that names it, and its usual place in the home.
const FILES: [(EnvConfigFileKind, &str, &str); 2] = [
    (EnvConfigFileKind::Config, "AWS_CONFIG_FILE", ".aws/config"),
    (
        EnvConfigFileKind::Credentials,
        "AWS_SHARED_CREDENTIALS_FILE",
        ".aws/credentials",
    ),
];

/// What the two files hold now.
pub(super) struct SharedFiles {
    pub(super) texts: EnvConfigFiles,
    pub(super) profiles: ProfileSet,
}

impl SharedFiles {
    pub(super) async fn read() -> Result<Self, ConfigError> {
        let (mut texts, mut places) = (EnvConfigFiles::builder(), Vec::new());
        for (kind, name, usual) in FILES {
            let (place, text) = read(name, usual)?;
            places.extend((!text.is_empty()).then_some(place));
            texts = texts.with_contents(kind, text);
        }
        let (texts, name) = (texts.build(), Some(profile_name().into()));
        let profiles = profile::load(&Fs::real(), &Env::real(), &texts, name).await;
        let profiles =
            profiles.map_err(|error| ConfigError::new(places.join(" or "), with_causes(&error)))?;
        Ok(Self { texts, profiles })
    }
}

pub(super) fn profile_name() -> String {
    let named = variable("AWS_PROFILE").or_else(|| variable("AWS_DEFAULT_PROFILE"));
    named.unwrap_or_else(|| "default".to_owned())
}

/// The file's name for messages, and its text. One that can't be opened is empty, as upstream.
fn read(name: &str, usual: &str) -> Result<(String, String), ConfigError> {
    let named = variable(name);
    let written = named.clone().unwrap_or_else(|| format!("~/{usual}"));
    let path = match (written.strip_prefix("~/"), env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => PathBuf::from(written),
    };
    let place = format!("{name} {}", path.display());
    let bad = |cause: String| ConfigError::new(&place, cause);
    file::vet(&path).map_err(|error| bad(error.to_string()))?;
    let bytes = file::read(&path, file::LARGE).unwrap_or_else(|error| {
        let is_lacking = matches!(
            error.kind(),
            ErrorKind::NotFound | ErrorKind::PermissionDenied
        );
        if is_lacking && named.is_some() {
            tracing::warn!("{place} is taken to be empty: {error}");
        }
        Vec::new()
    });
    let text = decode_text(&bytes).map_err(|error| bad(error.to_string()))?;
    Ok((place, text.lines().map(unquoted).collect()))
}

/// A line and its ending. Upstream's SDK drops the quotes around a value, and ours would keep them.
fn unquoted(line: &str) -> String {
    let Some((key, value)) = line.split_once('=') else {
        return format!("{line}\n");
    };
    let value = value.trim();
    let within = |quote| value.strip_prefix(quote)?.strip_suffix(quote);
    let bare = within('"').or_else(|| within('\'')).unwrap_or(value);
    format!("{key}= {bare}\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_quotes_around_a_whole_value_are_dropped() {
        for (line, meant) in [
            ("key = \"a/b=\"", "key = a/b=\n"),
            ("key =\u{a0}'a'", "key = a\n"),
            ("  process = \"/my bin\" -x", "  process = \"/my bin\" -x\n"),
            ("[default]", "[default]\n"),
        ] {
            assert_eq!(unquoted(line), meant);
        }
    }
}
