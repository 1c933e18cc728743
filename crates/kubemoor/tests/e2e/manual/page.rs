//! A Markdown file, read as GitHub reads it.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use pulldown_cmark::{Event, HeadingLevel, Options, Parser, Tag, TagEnd};

#[derive(Default)]
pub(super) struct Page {
    /// Relative to the repository.
    pub(super) path: PathBuf,
    pub(super) text: String,
    pub(super) headings: Vec<(HeadingLevel, String)>,
    /// Where its links and images lead.
    pub(super) links: Vec<String>,
    /// The cells of each row below a table's head. Code keeps its backticks.
    pub(super) rows: Vec<Vec<String>>,
    /// The lines of its code blocks, with continued lines joined.
    pub(super) code_lines: Vec<String>,
}

impl Page {
    pub(super) fn all() -> Vec<Self> {
        super::files("", &["md"]).iter().map(Self::read).collect()
    }

    pub(super) fn read(path: impl AsRef<Path>) -> Self {
        Self::parse(path.as_ref(), &super::read(&path))
    }

    fn parse(path: &Path, text: &str) -> Self {
        let mut page = Self {
            path: path.into(),
            text: text.into(),
            ..Self::default()
        };
        let mut words = String::new();
        let mut cells = Vec::new();
        for event in Parser::new_ext(text, Options::ENABLE_TABLES) {
            match event {
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.to_string());
                }
                Event::Start(Tag::Heading { .. } | Tag::TableCell | Tag::CodeBlock(_)) => {
                    words.clear();
                }
                Event::Start(Tag::TableRow) => cells.clear(),
                Event::Text(text) => words.push_str(&text),
                Event::Code(code) => words.push_str(&format!("`{code}`")),
                Event::End(TagEnd::Heading(level)) => page.headings.push((level, words.clone())),
                Event::End(TagEnd::TableCell) => cells.push(words.clone()),
                Event::End(TagEnd::TableRow) => page.rows.push(cells.clone()),
                Event::End(TagEnd::CodeBlock) => {
                    let joined = words.replace("\\\n", " ");
                    page.code_lines.extend(joined.lines().map(str::to_owned));
                }
                _ => {}
            }
        }
        page
    }

    /// The names by which a link reaches its headings. A repeated heading gets a number.
    pub(super) fn anchors(&self) -> BTreeSet<String> {
        let mut anchors = BTreeSet::new();
        for (_, heading) in &self.headings {
            let mut name = heading.to_lowercase().replace(' ', "-");
            name.retain(|letter| letter.is_alphanumeric() || "-_".contains(letter));
            let numbered = (1..).map(|number| format!("{name}-{number}"));
            let mut names = std::iter::once(name.clone()).chain(numbered);
            let free = names.find(|name| !anchors.contains(name)).unwrap();
            anchors.insert(free);
        }
        anchors
    }

    /// Its second-level headings.
    pub(super) fn sections(&self) -> Vec<&str> {
        let headings = self.headings.iter();
        headings
            .filter(|(level, _)| *level == HeadingLevel::H2)
            .map(|(_, text)| text.as_str())
            .collect()
    }

    /// What stands between `heading`, which is given with its hashes, and the next heading.
    pub(super) fn under(&self, heading: &str) -> Self {
        let (_, rest) = self.text.split_once(&format!("\n{heading}\n")).unwrap();
        Self::parse(&self.path, rest.split("\n#").next().unwrap())
    }

    /// The code spans in the first column of its tables, each with its row.
    pub(super) fn entries(&self) -> impl Iterator<Item = (&str, &[String])> {
        self.rows.iter().flat_map(|row| {
            let spans = row[0].split('`').skip(1).step_by(2);
            spans.map(|span| (span, row.as_slice()))
        })
    }
}

#[test]
fn a_page_is_read_as_github_reads_it() {
    let text = "# AWS's `--tags`\n## Same\n## Same\n\n| A | B |\n|---|---|\n| `a`, `b` | [c](d.md#e) |\n\n\
                ```sh\n# [no](link.md) \\\nheading\n```\n";
    let page = Page::parse(Path::new("sample.md"), text);
    let anchors = Vec::from_iter(page.anchors());
    assert_eq!(anchors, ["awss---tags", "same", "same-1"]);
    assert_eq!(page.links, ["d.md#e"]);
    assert_eq!(Vec::from_iter(page.entries().map(|it| it.0)), ["a", "b"]);
    assert_eq!(page.code_lines, ["# [no](link.md)  heading"]);
}
