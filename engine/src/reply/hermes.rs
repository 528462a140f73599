//! Reads a call that is written as `{"name": …, "arguments": {…}}`.
//!
//! The arguments are passed on as the model wrote them. Only strings and brackets are followed, to find their end.

use super::parser::{Call, Step};

#[derive(Clone, Copy, Debug, Default)]
enum Expecting {
    #[default]
    Object,
    Key,
    Colon,
    Value,
    /// The rest of a key, or of a value.
    RestOf(Part),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Part {
    Key,
    Name,
    /// Arguments that are an object or a list, and go out as they come.
    Arguments,
    /// Arguments that are wrapped in a string.
    QuotedArguments,
    Other,
}

#[derive(Debug, Default)]
pub(super) struct JsonCall {
    expecting: Expecting,
    key: String,
    /// The key or value so far, if it is needed whole.
    text: String,
    depth: usize,
    in_string: bool,
    escaped: bool,
    has_arguments: bool,
}

impl JsonCall {
    pub fn push(&mut self, letter: char, call: &mut Call) -> Step {
        let step = self.step(letter, call);
        if !matches!(step, Step::Continues) && !self.has_arguments {
            call.arguments += "{}";
        }
        step
    }

    fn step(&mut self, letter: char, call: &mut Call) -> Step {
        match (self.expecting, letter) {
            (Expecting::RestOf(part), _) => return self.inside(part, letter, call),
            (_, ' ' | '\t' | '\n' | '\r') | (Expecting::Key, ',') => {}
            (Expecting::Object, '{') => self.expecting = Expecting::Key,
            (Expecting::Key, '}') => return Step::Ends,
            (Expecting::Key, '"') => return self.begin(Part::Key, letter, call),
            (Expecting::Colon, ':') => self.expecting = Expecting::Value,
            (Expecting::Value, _) => {
                let arguments = matches!(&*self.key, "arguments" | "parameters") && !self.has_arguments;
                let part = match letter {
                    '"' if self.key == "name" && call.name.is_none() => Part::Name,
                    '"' if arguments => Part::QuotedArguments,
                    '{' | '[' if arguments => Part::Arguments,
                    _ => Part::Other,
                };
                return self.begin(part, letter, call);
            }
            _ => return Step::Breaks,
        }
        Step::Continues
    }

    fn begin(&mut self, part: Part, letter: char, call: &mut Call) -> Step {
        self.expecting = Expecting::RestOf(part);
        self.has_arguments |= part == Part::Arguments;
        self.text.clear();
        self.inside(part, letter, call)
    }

    fn inside(&mut self, part: Part, letter: char, call: &mut Call) -> Step {
        match (self.in_string, letter) {
            (true, _) if std::mem::take(&mut self.escaped) => {}
            (true, '\\') => self.escaped = true,
            (_, '"') => self.in_string = !self.in_string,
            (false, '<') => return Step::Breaks,
            (false, '{' | '[') => self.depth += 1,
            (false, '}' | ']') if self.depth > 0 => self.depth -= 1,
            (false, '}' | ',') if self.depth == 0 => {
                // It follows a number or a bare word.
                self.expecting = Expecting::Key;
                return self.step(letter, call);
            }
            _ => {}
        }
        match part {
            Part::Arguments => call.arguments.push(letter),
            Part::Other => {}
            _ => self.text.push(letter),
        }
        if !self.in_string && self.depth == 0 && matches!(letter, '"' | '}' | ']') {
            self.end(part, call);
        }
        Step::Continues
    }

    fn end(&mut self, part: Part, call: &mut Call) {
        let text = serde_json::from_str::<String>(&self.text).ok().filter(|text| !text.is_empty());
        self.expecting = Expecting::Key;
        match part {
            Part::Key => (self.key, self.expecting) = (text.unwrap_or_default(), Expecting::Colon),
            Part::Name => call.name = text,
            Part::QuotedArguments => {
                self.has_arguments = text.is_some();
                call.arguments += &text.unwrap_or_default();
            }
            Part::Arguments | Part::Other => {}
        }
    }
}
