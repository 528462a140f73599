//! The tags that structure a reply, and a scanner that finds them a character at a time.

pub(crate) const THINK: &str = "<think>";
pub(crate) const END_THINK: &str = "</think>";
pub(crate) const CALL: &str = "<tool_call>";
pub(crate) const END_CALL: &str = "</tool_call>";
pub(super) const FUNCTION: &str = "<function=";

/// Whether a token is one of the tags. Some tokenizers mark those as special, and they must still be read.
pub(crate) fn is_tag(token: &[u8]) -> bool {
    [THINK, END_THINK, CALL, END_CALL].iter().any(|tag| tag.as_bytes() == token)
}

/// Passes text on, and holds back what may be the start of a tag. A tag has one `<`, at its start.
#[derive(Debug, Default)]
pub(crate) struct TagScanner {
    held: String,
}

impl TagScanner {
    /// Gives the tag that `letter` completes. Whatever turns out to be no tag goes to `text`.
    pub fn push(&mut self, letter: char, tags: &[&'static str], text: &mut String) -> Option<&'static str> {
        if letter == '<' {
            self.flush(text);
        } else if self.held.is_empty() {
            text.push(letter);
            return None;
        }
        self.held.push(letter);
        match tags.iter().find(|tag| tag.starts_with(&self.held)) {
            Some(&tag) if tag == self.held => {
                self.held.clear();
                return Some(tag);
            }
            Some(_) => {}
            None => self.flush(text),
        }
        None
    }

    pub fn held(&self) -> &str {
        &self.held
    }

    pub fn flush(&mut self, text: &mut String) {
        *text += &self.held;
        self.held.clear();
    }
}
