//! The environment file, in systemd's format, which we share with others.
//!
//! It is handled as bytes, since others' lines need not be text.

use kubemoor_model::decode_text;

/// One entry, over all its physical lines.
struct Entry<'a> {
    bytes: &'a [u8],
    assignment: Option<(&'a [u8], &'a [u8])>,
}

pub(super) struct EnvFile<'a> {
    entries: Vec<Entry<'a>>,
    /// Whether the last entry would swallow a line that follows it.
    open_ended: bool,
}

impl<'a> EnvFile<'a> {
    /// Fails for content that systemd would refuse whole.
    pub(super) fn parse(content: &'a [u8]) -> Result<Self, String> {
        if content.contains(&0) {
            return Err("the file holds NUL bytes; save it as UTF-8".into());
        }
        let mut rest = content;
        let mut entries = Vec::new();
        while !rest.is_empty() {
            let Some(length) = entry_length(rest) else {
                let before = &content[..content.len() - rest.len()];
                let line = before.split(|byte| *byte == b'\n').count();
                return Err(format!("the quote on line {line} is never closed"));
            };
            let (bytes, after) = rest.split_at(length);
            entries.push(Entry {
                bytes,
                assignment: assignment(bytes),
            });
            rest = after;
        }
        let last_line = content.strip_suffix(b"\n").unwrap_or(content);
        Ok(Self {
            entries,
            open_ended: last_line.ends_with(b"\\"),
        })
    }

    /// The value that systemd would give `key`: that of its last assignment, without quotes.
    pub(super) fn get(&self, key: &str) -> Option<String> {
        let mut assignments = self
            .entries
            .iter()
            .rev()
            .filter_map(|entry| entry.assignment);
        let (_, value) = assignments.find(|(name, _)| *name == key.as_bytes())?;
        Some(
            decode_text(value)
                .ok()?
                .trim_matches(['"', '\''])
                .to_owned(),
        )
    }

    /// The content with each key set once, where it first stood, or removed for `None`.
    pub(super) fn with(&self, settings: &[(&str, Option<&str>)]) -> Vec<u8> {
        let line = |(key, value): (&str, Option<&str>)| {
            value
                .map(|value| format!("{key}={value}\n"))
                .unwrap_or_default()
        };
        let mut pending = settings.to_vec();
        let mut content = Vec::new();
        let mut open_ended = false;
        for entry in &self.entries {
            let assigns = |(key, _): &(&str, _)| {
                entry
                    .assignment
                    .is_some_and(|(name, _)| name == key.as_bytes())
            };
            let is_ours = settings.iter().any(assigns);
            if !is_ours {
                content.extend(entry.bytes);
            } else if let Some(index) = pending.iter().position(assigns) {
                content.extend(line(pending.remove(index)).bytes());
            }
            open_ended = self.open_ended && !is_ours;
        }
        let added: String = pending.into_iter().map(line).collect();
        if !added.is_empty() {
            if !content.is_empty() && !content.ends_with(b"\n") {
                content.push(b'\n');
            }
            if open_ended {
                content.push(b'\n');
            }
        }
        content.extend(added.bytes());
        content
    }
}

fn assignment(entry: &[u8]) -> Option<(&[u8], &[u8])> {
    let mut halves = entry.splitn(2, |byte| *byte == b'=');
    let (key, value) = (halves.next()?.trim_ascii(), halves.next()?.trim_ascii());
    let is_comment = key.starts_with(b"#") || key.starts_with(b";");
    (!is_comment).then_some((key, value))
}

/// How far the first entry reaches: a value goes on past a backslash or inside opening quotes.
fn entry_length(content: &[u8]) -> Option<usize> {
    // To systemd a carriage return ends a line too.
    let ends_line = |index: usize| match content.get(index) {
        Some(b'\r') => content.get(index + 1) != Some(&b'\n'),
        byte => byte == Some(&b'\n'),
    };
    let end = (0..content.len()).find(|index| ends_line(*index));
    let first_line = end.and_then(|end| content.get(..=end)).unwrap_or(content);
    let Some((_, value)) = assignment(first_line) else {
        return Some(first_line.len());
    };
    let mut bytes = content
        .iter()
        .enumerate()
        .skip_while(|(_, byte)| **byte != b'=');
    let mut quote = value.first().filter(|byte| b"\"'".contains(byte));
    if quote.is_some() {
        bytes.find(|(_, byte)| Some(*byte) == quote);
    }
    while let Some((index, byte)) = bytes.next() {
        match byte {
            b'\\' if quote != Some(&b'\'') => drop(bytes.next()),
            _ if quote.is_none() && ends_line(index) => return Some(index + 1),
            _ if quote == Some(byte) => quote = None,
            _ => {}
        }
    }
    quote.is_none().then_some(content.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(content: &str) -> String {
        let file = EnvFile::parse(content.as_bytes()).unwrap();
        String::from_utf8(file.with(&[("A", Some("new")), ("GONE", None)])).unwrap()
    }

    #[test]
    fn only_our_assignments_change() {
        for (before, after) in [
            ("", "A=new\n"),
            ("X=1\rA=old\rY=2\r", "X=1\rA=new\nY=2\r"),
            ("X=1", "X=1\nA=new\n"),
            ("# A=it's\nAB=1\r\n", "# A=it's\nAB=1\r\nA=new\n"),
            (" A = \"old\"\r\nX=1\nA=2\nGONE=1\n", "A=new\nX=1\n"),
            ("X=a \\\nA=part of X\n", "X=a \\\nA=part of X\nA=new\n"),
            ("X=\"a\nA=part of X\"\n", "X=\"a\nA=part of X\"\nA=new\n"),
            ("X=a\\", "X=a\\\n\nA=new\n"),
        ] {
            assert_eq!(set(before), after);
            assert_eq!(set(after), after);
        }
    }

    #[test]
    fn the_last_assignment_counts() {
        let file = EnvFile::parse(b"A=1\nA='two'\r\n#A=3\n").unwrap();
        assert_eq!((file.get("A"), file.get("B")), (Some("two".into()), None));
    }

    #[test]
    fn an_open_quote_would_swallow_our_lines() {
        let error = EnvFile::parse(b"A=1\nX=\"oops\n").err().unwrap();
        assert!(error.contains("line 2"), "{error}");
    }
}
