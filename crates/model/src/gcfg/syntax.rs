//! From text to sections and entries. No message quotes the text, which may hold a secret.

use std::{iter::Peekable, str::Chars};

/// One `[name]` or `[name "subsection"]` header, and the entries below it.
pub(super) struct Block {
    pub(super) name: String,
    pub(super) subsection: Option<String>,
    pub(super) line: usize,
    pub(super) entries: Vec<Entry>,
}

/// `key = value`, or a bare `key`.
pub(super) struct Entry {
    pub(super) key: String,
    pub(super) value: Option<String>,
    pub(super) line: usize,
}

type Cause = &'static str;

const UNCLOSED_QUOTE: Cause = "a double quote is not closed";

/// The blocks of `text`, or the line and cause of its first error.
pub(super) fn parse(text: &str) -> Result<Vec<Block>, (usize, Cause)> {
    let mut scanner = Scanner {
        rest: text.chars().peekable(),
        line: 1,
    };
    scanner.blocks().map_err(|cause| (scanner.line, cause))
}

struct Scanner<'a> {
    rest: Peekable<Chars<'a>>,
    line: usize,
}

impl Scanner<'_> {
    fn blocks(&mut self) -> Result<Vec<Block>, Cause> {
        let mut blocks = Vec::new();
        loop {
            if !self.skip_to_line_end() {
                if self.eat('[') {
                    blocks.push(self.header()?);
                } else {
                    let block = blocks.last_mut();
                    let block = block.ok_or("expected a section header, such as [Global]")?;
                    block.entries.push(self.entry()?);
                }
            }
            if !self.skip_to_line_end() {
                return Err("expected the end of the line");
            }
            if !self.eat('\n') {
                return Ok(blocks);
            }
            self.line += 1;
        }
    }

    fn header(&mut self) -> Result<Block, Cause> {
        let name = self.name().ok_or("expected a section's name after [")?;
        let subsection = self.eat('"').then(|| self.subsection()).transpose()?;
        self.skip_blanks();
        if !self.eat(']') {
            return Err("expected ] or a quoted subsection after the section's name");
        }
        Ok(Block {
            name,
            subsection,
            line: self.line,
            entries: Vec::new(),
        })
    }

    fn subsection(&mut self) -> Result<String, Cause> {
        let mut name = String::new();
        loop {
            match self.next_in_line().ok_or(UNCLOSED_QUOTE)? {
                '"' if name.is_empty() => return Err("a subsection's name is empty"),
                '"' => return Ok(name),
                '\\' => match self.next_in_line() {
                    Some(escaped @ ('\\' | '"')) => name.push(escaped),
                    _ => return Err(r#"the only escapes in a subsection's name are \\ and \""#),
                },
                other => name.push(other),
            }
        }
    }

    fn entry(&mut self) -> Result<Entry, Cause> {
        let line = self.line;
        let key = self.name().ok_or("expected a key or a section header")?;
        let value = if self.skip_to_line_end() {
            None
        } else if self.eat('=') {
            Some(self.value()?)
        } else {
            return Err("expected = after the key, which may hold only letters, digits and dashes");
        };
        Ok(Entry { key, value, line })
    }

    fn value(&mut self) -> Result<String, Cause> {
        self.skip_blanks();
        let mut value = String::new();
        // Blanks count only if something follows them.
        let mut length = 0;
        while let Some(next) = self.rest.next_if(|c| !matches!(c, '\n' | ';' | '#')) {
            match next {
                '\r' => {}
                '"' => self.quoted(&mut value)?,
                '\\' => self.unquoted_escape(&mut value)?,
                other => value.push(other),
            }
            if !is_blank(&next) {
                length = value.len();
            }
        }
        value.truncate(length);
        Ok(value)
    }

    fn quoted(&mut self, value: &mut String) -> Result<(), Cause> {
        loop {
            match self.next_in_line().ok_or(UNCLOSED_QUOTE)? {
                '"' => return Ok(()),
                '\r' => {}
                '\\' => value.push(match self.next_in_line() {
                    Some('n') => '\n',
                    Some('t') => '\t',
                    Some(escaped @ ('\\' | '"')) => escaped,
                    _ => return Err(r#"the only escapes inside quotes are \\, \", \n and \t"#),
                }),
                other => value.push(other),
            }
        }
    }

    fn unquoted_escape(&mut self, value: &mut String) -> Result<(), Cause> {
        self.eat('\r');
        if self.eat('\n') {
            self.line += 1;
        } else if self.eat('"') {
            value.push('"');
        } else {
            return Err("outside quotes, a backslash must end the line or precede a double quote");
        }
        Ok(())
    }

    /// A section's or a key's name, with the blanks around it.
    fn name(&mut self) -> Option<String> {
        self.skip_blanks();
        let mut name = String::from(self.rest.next_if(|c| c.is_alphabetic())?);
        while let Some(next) = self.rest.next_if(|c| c.is_alphanumeric() || *c == '-') {
            name.push(next);
        }
        self.skip_blanks();
        Some(name)
    }

    /// Skips blanks and a comment, and says whether that reached the end of the line.
    fn skip_to_line_end(&mut self) -> bool {
        self.skip_blanks();
        if self.eat(';') || self.eat('#') {
            while self.next_in_line().is_some() {}
        }
        matches!(self.rest.peek(), None | Some('\n'))
    }

    fn skip_blanks(&mut self) {
        while self.rest.next_if(is_blank).is_some() {}
    }

    fn next_in_line(&mut self) -> Option<char> {
        self.rest.next_if(|c| *c != '\n')
    }

    fn eat(&mut self, wanted: char) -> bool {
        self.rest.next_if_eq(&wanted).is_some()
    }
}

/// A no-break space comes with text that is copied from a web page.
fn is_blank(c: &char) -> bool {
    matches!(c, ' ' | '\t' | '\r' | '\u{a0}')
}
