//! The input as text.

use kubemoor_model::{ConfigError, decode_text};

pub(crate) fn decode(bytes: &[u8]) -> Result<String, ConfigError> {
    let text = decode_text(bytes)
        .map_err(|error| ConfigError::new("encoding", format!("the file {error}")));
    text.map(Into::into)
}
