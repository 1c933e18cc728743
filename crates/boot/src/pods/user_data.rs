//! Finding manifests in user data, which is mostly there for other programs.

use std::{borrow::Cow, io::Read};

use flate2::read::MultiGzDecoder;
use kubemoor_model::decode_text;
use mailparse::ParsedMail;

use super::manifest::{self, SIZE_LIMIT};

const POD_TYPE: &str = "application/x-kubernetes-pod";
/// Of a MIME archive, counted by the lines that could be boundaries.
const PART_LIMIT: usize = 2000;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// How the inputs of cloud-init and of Windows' launch agents start. They may quote a Pod.
const OTHERS: [&str; 7] = [
    "#!",
    "#cloud-",
    "#include",
    "#part-handler",
    "#ps1",
    "## template:",
    "<",
];

/// A manifest, and where in the user data it is: empty for all of it.
pub(super) struct Part {
    pub(super) place: String,
    pub(super) text: String,
}

pub(super) fn manifests(data: &[u8]) -> Result<Vec<Part>, String> {
    let data = unzip(data)?;
    let decoded = decode(&data);
    let lossy = String::from_utf8_lossy(&data);
    let text = decoded.as_deref().unwrap_or(&lossy).trim_start();
    if OTHERS.iter().any(|start| text.starts_with(start)) {
        return Ok(Vec::new());
    }
    if is_mime(text) {
        let archive = decoded.as_ref().map_or(&data[..], String::as_bytes);
        return mime_parts(archive.trim_ascii_start());
    }
    if !manifest::is_meant_as_one(text) {
        return Ok(Vec::new());
    }
    Ok(vec![Part {
        place: String::new(),
        text: decoded?,
    }])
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

fn is_mime(text: &str) -> bool {
    let mut headers = text.lines().take_while(|line| !line.trim().is_empty());
    headers.any(|line| {
        line.split_once(':')
            .is_some_and(|(name, _)| name.eq_ignore_ascii_case("content-type"))
    })
}

fn mime_parts(data: &[u8]) -> Result<Vec<Part>, String> {
    if !String::from_utf8_lossy(data)
        .to_ascii_lowercase()
        .contains(POD_TYPE)
    {
        return Ok(Vec::new());
    }
    let is_boundary = |line: &&[u8]| line.starts_with(b"--") && line.trim_ascii_end() != b"---";
    let lines = data.split(|byte| *byte == b'\n');
    if lines.filter(is_boundary).count() > PART_LIMIT {
        return Err(format!(
            "the MIME archive is over the limit of {PART_LIMIT} parts"
        ));
    }
    let mail = mailparse::parse_mail(data)
        .map_err(|error| format!("the MIME archive is damaged: {error}"))?;
    mail.parts().try_for_each(check_closed)?;
    let mut parts = Vec::new();
    let leaves = mail.parts().filter(|part| part.subparts.is_empty());
    for (index, part) in leaves
        .enumerate()
        .filter(|(_, part)| part.ctype.mimetype == POD_TYPE)
    {
        let place = format!("MIME part {}", index + 1);
        let body = part
            .get_body_raw()
            .map_err(|_| "its transfer encoding is damaged".to_owned());
        let text = body.and_then(|body| decode(&unzip(&body)?));
        let text = text.map_err(|cause| format!("{place}: {cause}"))?;
        parts.push(Part { place, text });
        if parts.iter().map(|part| part.text.len()).sum::<usize>() > SIZE_LIMIT {
            return Err(format!(
                "its parts are over the limit of {SIZE_LIMIT} bytes"
            ));
        }
    }
    Ok(parts)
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
    let is_closed = end.is_some_and(|end| String::from_utf8_lossy(part.raw_bytes).contains(&end));
    match is_closed {
        true => Ok(()),
        false => Err("the MIME archive lacks its closing boundary".into()),
    }
}
