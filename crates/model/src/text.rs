//! The one place where bytes become text, and where text becomes a boolean.

use std::borrow::Cow;

/// Bytes that are not text. It reads as the end of a sentence whose subject is the file.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error("is not valid {encoding} text (line {line}); save it as UTF-8")]
pub struct NotText {
    encoding: &'static str,
    line: usize,
}

/// Decodes UTF-8, or the UTF-16 that a byte order mark announces, and drops the mark.
pub fn decode_text(bytes: &[u8]) -> Result<Cow<'_, str>, NotText> {
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(bytes);
    if !malformed {
        return Ok(text);
    }
    let sound = text.split(char::REPLACEMENT_CHARACTER).next();
    Err(NotText {
        encoding: encoding.name(),
        line: sound.unwrap_or_default().matches('\n').count() + 1,
    })
}

/// A boolean as Go's `strconv.ParseBool` reads it.
pub fn go_bool(text: &str) -> Option<bool> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Some(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Some(false),
        _ => None,
    }
}
