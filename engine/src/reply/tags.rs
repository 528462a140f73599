//! The tags that structure a reply, and a scanner that finds them a character at a time.

pub(crate) const THINK: &str = "<think>";
pub(crate) const END_THINK: &str = "</think>";
pub(crate) const CALL: &str = "<tool_call>";
pub(crate) const END_CALL: &str = "</tool_call>";
pub(crate) const FUNCTION: &str = "<function=";
/// Llama 3 may write this before its calls.
pub(crate) const PYTHON_TAG: &str = "<|python_tag|>";
/// Llama 4 writes these around them.
pub(super) const PYTHON: &str = "<|python_start|>";
pub(super) const END_PYTHON: &str = "<|python_end|>";

const TAGS: [&str; 7] = [THINK, END_THINK, CALL, END_CALL, PYTHON_TAG, PYTHON, END_PYTHON];

/// Whether a token is one of the tags. Some tokenizers mark those as special, and they must still be read.
pub(crate) fn is_tag(token: &[u8]) -> bool {
    TAGS.iter().any(|tag| tag.as_bytes() == token)
}

/// Whether a stop string names one of the tags, which may lack its last character.
pub(super) fn is_named_in(text: &str) -> bool {
    TAGS.iter().chain(&[FUNCTION, "</function>"]).any(|tag| text.contains(&tag[..tag.len() - 1]))
}

/// Passes text on, and holds back what may be the start of a tag. A tag has one `<`, at its start.
#[derive(Clone, Debug, Default)]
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
