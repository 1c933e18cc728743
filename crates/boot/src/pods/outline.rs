//! Telling what a piece of user data is meant to be, before it is known to be text.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::Value;

use super::manifest;

/// The first words that cloud-init and Windows' launch agents know. They go by the prefix alone.
const HEADERS: [&str; 10] = [
    "#cloud-boothook",
    "#cloud-config",
    "#cloud-config-archive",
    "#cloud-config-jsonp",
    "#include",
    "#include-once",
    "#part-handler",
    "#ps1",
    "#ps1_sysnative",
    "#upstart-job",
];
/// A script, a template and the tags of Windows' user data. Any text may follow these.
const OPENINGS: [&str; 3] = ["#!", "## template:", "<"];
const FIRST_KEYS: [&str; 5] = ["apiVersion:", "kind:", "metadata:", "spec:", "items:"];

/// What user data is meant to be.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Format {
    /// A manifest, though perhaps a broken one.
    Manifest,
    /// A MIME archive.
    Archive,
    /// Another program's input, which may quote a Pod.
    Foreign,
    /// A manifest under a first line that hands it to another program.
    Misheaded(&'static str),
    /// A manifest that was encoded once more than the cloud decodes it.
    Base64,
}

/// The ASCII characters of some data. Every mark that we look for is among them, in any encoding,
/// so a manifest that can't be decoded is still known for one and gets an error.
pub(super) struct Outline(String);

impl Outline {
    pub(super) fn of(data: &[u8]) -> Self {
        let ascii = data.iter().filter(|byte| (1..0x80).contains(*byte));
        Self(ascii.copied().map(char::from).collect())
    }

    pub(super) fn mentions(&self, lower_case: &str) -> bool {
        self.0.to_ascii_lowercase().contains(lower_case)
    }

    pub(super) fn format(&self) -> Format {
        let start = self.0.trim_start().to_ascii_lowercase();
        let mut marks = HEADERS.iter().chain(&OPENINGS);
        if marks.any(|mark| start.starts_with(mark)) {
            // A header stands alone on its line, which tells it from "#include the sidecar".
            let line = start.split(['\n', '\r']).next().unwrap_or_default();
            let header = HEADERS.iter().find(|header| **header == line.trim_end());
            let opening = OPENINGS.iter().find(|mark| line.starts_with(**mark));
            return match (self.is_pod(), header.or(opening)) {
                (false, _) => Format::Foreign,
                (true, Some(mark)) => Format::Misheaded(mark),
                (true, None) => Format::Manifest,
            };
        }
        if self.is_mime() {
            Format::Archive
        } else if self.is_meant_as_manifest() {
            Format::Manifest
        } else if self.is_encoded_pod() {
            Format::Base64
        } else {
            Format::Foreign
        }
    }

    /// Whether it is a Pod's manifest from its first line on, and doesn't merely quote one.
    pub(super) fn is_pod(&self) -> bool {
        let mut lines = self.lines().map(str::trim);
        let is_content = |line: &&str| !line.is_empty() && !line.starts_with(['#', '-']);
        let first = lines.find(is_content).unwrap_or_default();
        let is_pod = |document: &Value| {
            let kinds = [&document["kind"], &document["items"][0]["kind"]];
            kinds
                .iter()
                .any(|kind| *kind == "Pod" || *kind == "PodList")
        };
        // The lines alone tell of a manifest that is too broken to parse.
        (FIRST_KEYS.iter().any(|key| first.starts_with(key)) && self.has_kind_line())
            || manifest::documents(&self.0).is_ok_and(|all| all.first().is_some_and(is_pod))
    }

    fn lines(&self) -> impl Iterator<Item = &str> {
        self.0.split(['\n', '\r'])
    }

    fn has_kind_line(&self) -> bool {
        let mut kinds = self.lines().filter_map(|line| line.strip_prefix("kind:"));
        kinds.any(|rest| {
            let mut words = rest.split([' ', '\t', '"', '\'']);
            matches!(words.find(|word| !word.is_empty()), Some("Pod" | "PodList"))
        })
    }

    fn is_mime(&self) -> bool {
        let lines = self.0.trim_start().lines();
        let mut headers = lines.take_while(|line| !line.trim().is_empty());
        headers.any(|line| {
            line.split_once(':')
                .is_some_and(|(name, _)| name.eq_ignore_ascii_case("content-type"))
        })
    }

    fn is_encoded_pod(&self) -> bool {
        let compact: String = self.0.split_whitespace().collect();
        let decoded = BASE64_STANDARD.decode(compact);
        decoded.is_ok_and(|data| Self::of(&data).is_pod())
    }

    fn is_meant_as_manifest(&self) -> bool {
        let compact: String = self.0.split_whitespace().collect();
        // Damaged JSON can still be YAML, with the whole object for a key or a string.
        if compact.contains(r#""kind":"Pod"#) || self.has_kind_line() {
            return true;
        }
        let Ok(documents) = manifest::documents(&self.0) else {
            let bare = compact.replace(['"', '\''], "");
            return bare.contains("kind:Pod") || bare.contains("apiVersion:v1");
        };
        let items = documents.iter().filter_map(Value::as_array).flatten();
        documents.iter().chain(items).any(|document| {
            let kind = document["kind"].as_str().unwrap_or_default();
            let version = document["apiVersion"].as_str().unwrap_or_default();
            matches!(&*kind.to_ascii_lowercase(), "pod" | "podlist")
                || matches!(version, "v1" | "apps/v1" | "batch/v1")
                || !document["spec"]["containers"].is_null()
        })
    }
}
