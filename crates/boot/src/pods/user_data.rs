//! Finding manifests in user data, which is mostly there for other programs.

use std::{borrow::Cow, io::Read};

use flate2::read::MultiGzDecoder;
use kubemoor_model::decode_text;
use mailparse::ParsedMail;

use super::{
    manifest::SIZE_LIMIT,
    outline::{Format, Outline},
};

const POD_TYPE: &str = "application/x-kubernetes-pod";
/// Of a MIME archive, counted by the lines that could be boundaries.
const PART_LIMIT: usize = 2000;
/// Of all parts together, other programs' too, since each is unzipped to see what it is.
const UNZIPPED_LIMIT: usize = 64 << 20;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// The types that say nothing of whom a part is for. Terraform's default is the first.
const NEUTRAL_TYPES: [&str; 9] = [
    "text/plain",
    "text/yaml",
    "text/x-yaml",
    "application/yaml",
    "application/x-yaml",
    "application/json",
    "application/octet-stream",
    "application/gzip",
    "application/x-gzip",
];

/// A manifest, and where in the user data it is: empty for all of it.
pub(super) struct Part {
    pub(super) place: String,
    pub(super) text: String,
}

pub(super) fn manifests(data: &[u8]) -> Result<Vec<Part>, String> {
    let data = unzip(data)?;
    match Outline::of(&data).format() {
        Format::Foreign => Ok(Vec::new()),
        Format::Manifest => Ok(vec![Part {
            place: String::new(),
            text: decode(&data)?,
        }]),
        Format::Archive => {
            // The parts of an archive may be in any encoding, or be no text at all.
            let text = decode_text(&data);
            let archive = text.as_deref().map_or(&data[..], str::as_bytes);
            mime_parts(archive.trim_ascii_start())
        }
        Format::Misheaded(mark) => Err(format!(
            "it is a Pod's manifest, but its first line, {mark}, hands it to another program such \
             as cloud-init; remove that line"
        )),
        Format::Base64 => {
            Err("it is a Pod's manifest in base64; it was encoded once too often".into())
        }
    }
}

fn unzip(data: &[u8]) -> Result<Cow<'_, [u8]>, String> {
    if !data.starts_with(&GZIP_MAGIC) {
        return Ok(data.into());
    }
    let mut plain = Vec::new();
    match MultiGzDecoder::new(data)
        .take(SIZE_LIMIT as u64 + 1)
        .read_to_end(&mut plain)
    {
        Ok(size) if size > SIZE_LIMIT => {
            Err(format!("it unzips to over the limit of {SIZE_LIMIT} bytes"))
        }
        Ok(_) => Ok(plain.into()),
        Err(error) => Err(format!("the gzip data is damaged: {error}")),
    }
}

fn decode(data: &[u8]) -> Result<String, String> {
    let text = decode_text(data).map_err(|error| format!("it {error}"))?;
    Ok(text.into_owned())
}

fn mime_parts(data: &[u8]) -> Result<Vec<Part>, String> {
    // An archive that is not for us is not ours to judge.
    let names_our_type = Outline::of(data).mentions(POD_TYPE);
    let mail = match parse(data) {
        Err(_) if !names_our_type => return Ok(Vec::new()),
        mail => mail?,
    };
    let (mut parts, mut mistyped, mut size) = (Vec::new(), None, 0);
    let leaves = mail.parts().filter(|part| part.subparts.is_empty());
    for (number, part) in (1..).zip(leaves) {
        let (place, kind) = (format!("MIME part {number}"), &*part.ctype.mimetype);
        let body = body(part);
        size += body.as_ref().map_or(SIZE_LIMIT, Vec::len);
        if size > UNZIPPED_LIMIT {
            return Err(format!(
                "its parts unzip to over the limit of {UNZIPPED_LIMIT} bytes"
            ));
        }
        let is_pod = || body.as_ref().is_ok_and(|body| Outline::of(body).is_pod());
        if kind == POD_TYPE || (NEUTRAL_TYPES.contains(&kind) && is_pod()) {
            let text = body.and_then(|body| decode(&body));
            let text = text.map_err(|cause| format!("{place}: {cause}"))?;
            parts.push(Part { place, text });
        } else if is_pod() {
            mistyped = Some(format!(
                "{place} is a Pod of the type {kind:.80}; give it the type {POD_TYPE}"
            ));
        }
        if parts.iter().map(|part| part.text.len()).sum::<usize>() > SIZE_LIMIT {
            return Err(format!(
                "its parts are over the limit of {SIZE_LIMIT} bytes"
            ));
        }
    }
    if names_our_type || !parts.is_empty() {
        mail.parts().try_for_each(check_closed)?;
    }
    match mistyped {
        Some(cause) if parts.is_empty() => Err(cause),
        _ => Ok(parts),
    }
}

fn parse(data: &[u8]) -> Result<ParsedMail<'_>, String> {
    let is_boundary = |line: &&[u8]| line.starts_with(b"--") && line.trim_ascii_end() != b"---";
    let lines = data.split(|byte| *byte == b'\n');
    if lines.filter(is_boundary).count() > PART_LIMIT {
        return Err(format!(
            "the MIME archive is over the limit of {PART_LIMIT} parts"
        ));
    }
    mailparse::parse_mail(data).map_err(|error| format!("the MIME archive is damaged: {error}"))
}

fn body(part: &ParsedMail) -> Result<Vec<u8>, String> {
    let body = part.get_body_raw();
    let body = body.map_err(|_| "its transfer encoding is damaged")?;
    unzip(&body).map(Cow::into_owned)
}

/// The parser is lenient, and would pass a cut archive off as one with fewer Pods.
fn check_closed(part: &ParsedMail) -> Result<(), String> {
    if !part.ctype.mimetype.starts_with("multipart/") {
        return Ok(());
    }
    let end = part
        .ctype
        .params
        .get("boundary")
        .map(|boundary| format!("--{boundary}--"));
    let is_closed = end.is_some_and(|end| {
        part.raw_bytes
            .windows(end.len())
            .any(|bytes| bytes == end.as_bytes())
    });
    match is_closed {
        true => Ok(()),
        false => Err("the MIME archive lacks its closing boundary".into()),
    }
}
