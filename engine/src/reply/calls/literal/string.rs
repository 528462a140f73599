//! Reads a quoted string, and writes it as JSON.

use super::Language;
use crate::reply::calls::{Step, push_escaped};

const MANY_LINES: usize = 4;

#[derive(Debug)]
pub(super) struct Quoted {
    quote: char,
    /// Single quotes are Python's in any language.
    language: Language,
    form: Form,
    /// What has followed a backslash, while that is not a whole escape.
    escape: Option<String>,
    /// How often it has had `\n`.
    line_breaks: usize,
    /// It has had an escape such as `\n` or `\t`.
    has_control_escape: bool,
    /// It has had a backslash that escapes nothing, as in `\d`.
    has_bare_backslash: bool,
}

#[derive(Clone, Copy, Debug)]
enum Form {
    /// This many quotes have been read, and nothing else.
    Opening(u8),
    Plain,
    /// Between triple quotes, and this many quotes have just been read.
    Triple(u8),
}

/// What the characters after a backslash are.
enum Escape {
    Unfinished,
    /// One that JSON has too.
    Json,
    Letter(char),
    /// Python's way to go on with a line.
    Nothing,
    /// No escape: the backslash is itself.
    Bare,
}

impl Quoted {
    pub fn open(quote: char, language: Language, json: &mut String) -> Self {
        json.push('"');
        Self {
            quote,
            language: if quote == '\'' { Language::Python } else { language },
            form: if language == Language::Python { Form::Opening(1) } else { Form::Plain },
            escape: None,
            line_breaks: 0,
            has_control_escape: false,
            has_bare_backslash: false,
        }
    }

    pub fn push(&mut self, letter: char, json: &mut String) -> Step {
        if let Some(escape) = self.escape.take() {
            return self.go_on_with_escape(escape, letter, json);
        }
        match (self.form, letter == self.quote) {
            (Form::Opening(1), true) => self.form = Form::Opening(2),
            (Form::Opening(_), true) => self.form = Form::Triple(0),
            (Form::Opening(2), false) => return close(Step::EndedBefore, json),
            (Form::Plain, true) if self.is_ambiguous() => return Step::Fails,
            (Form::Plain | Form::Triple(2), true) => return close(Step::Ends, json),
            (Form::Triple(quotes), true) => self.form = Form::Triple(quotes + 1),
            (Form::Triple(quotes), false) => {
                for _ in 0..quotes {
                    push_escaped(self.quote, json);
                }
                self.form = Form::Triple(0);
                self.push_plain(letter, json);
            }
            (Form::Opening(_) | Form::Plain, false) => {
                self.form = Form::Plain;
                self.push_plain(letter, json);
            }
        }
        Step::Continues
    }

    /// In `C:\new\dir`, nobody can tell whether `\n` is a line break. In a text of many lines, it is.
    fn is_ambiguous(&self) -> bool {
        self.language == Language::Json
            && self.has_control_escape
            && self.has_bare_backslash
            && self.line_breaks < MANY_LINES
    }

    fn push_plain(&mut self, letter: char, json: &mut String) {
        if letter == '\\' {
            self.escape = Some(String::new());
        } else {
            push_escaped(letter, json);
        }
    }

    fn go_on_with_escape(&mut self, mut escape: String, letter: char, json: &mut String) -> Step {
        escape.push(letter);
        let meaning = meaning(&escape, self.language);
        self.has_control_escape |= matches!(&*escape, "b" | "f" | "n" | "r" | "t");
        self.has_bare_backslash |= matches!(meaning, Escape::Bare);
        self.line_breaks += usize::from(escape == "n");
        match meaning {
            Escape::Unfinished => self.escape = Some(escape),
            Escape::Json => json.extend(["\\", &escape]),
            Escape::Letter(meant) => push_escaped(meant, json),
            Escape::Nothing => {}
            Escape::Bare => {
                escape.pop();
                json.extend([r"\\", &escape]);
                return self.push(letter, json);
            }
        }
        Step::Continues
    }
}

fn close(step: Step, json: &mut String) -> Step {
    json.push('"');
    step
}

fn meaning(escape: &str, language: Language) -> Escape {
    let is_python = language == Language::Python;
    let digits = match escape.as_bytes()[0] {
        b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't' => return Escape::Json,
        b'\'' => return Escape::Letter('\''),
        b'a' if is_python => return Escape::Letter('\x07'),
        b'v' if is_python => return Escape::Letter('\x0b'),
        b'\n' if is_python => return Escape::Nothing,
        b'u' => 4,
        b'x' if is_python => 2,
        b'U' if is_python => 8,
        _ => return Escape::Bare,
    };
    let code = &escape[1..];
    if !code.bytes().all(|digit| digit.is_ascii_hexdigit()) {
        Escape::Bare
    } else if code.len() < digits {
        Escape::Unfinished
    } else if digits == 4 {
        Escape::Json
    } else {
        u32::from_str_radix(code, 16).ok().and_then(char::from_u32).map_or(Escape::Bare, Escape::Letter)
    }
}
