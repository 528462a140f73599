//! Reads one value as models write it, and writes it as JSON.
//!
//! Valid JSON passes unchanged. Of the rest, it mends only what can mean one thing: raw tabs and line breaks in a
//! string, a comma before a closing bracket, single quotes, and Python's `True`, `False` and `None`.

mod string;

use self::string::Quoted;
use super::Step;

/// Deeper values would overflow the parsers of clients.
const MAX_DEPTH: usize = 100;

/// The language that a value is meant to be in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Language {
    Json,
    /// It also has tuples, triple quotes and escapes of its own.
    Python,
}

#[derive(Debug)]
enum State {
    /// Before a value, or a key if the innermost bracket is a brace. The bracket may close here.
    Item,
    /// Before a value that must come.
    Value,
    Key(Quoted),
    Colon,
    Text(Quoted),
    /// A number or a keyword.
    Word(String),
    AfterValue,
}

#[derive(Debug)]
pub(super) struct Literal {
    language: Language,
    state: State,
    /// What closes each bracket that is open.
    closers: Vec<char>,
    /// A comma and the whitespace after it, until it is known that an item follows.
    comma: String,
}

impl Literal {
    pub fn new(language: Language) -> Self {
        Self { language, state: State::Value, closers: Vec::new(), comma: String::new() }
    }

    /// The JSON for a text that is one value, with nothing but whitespace around it.
    pub fn mend(text: &str) -> Option<String> {
        let mut literal = Self::new(Language::Json);
        let mut json = String::new();
        let text = text.trim();
        for (at, letter) in text.char_indices().chain([(text.len(), ' ')]) {
            match literal.push(letter, &mut json) {
                Step::Continues => {}
                Step::Ends => return (at + letter.len_utf8() == text.len()).then_some(json),
                Step::EndedBefore => return (at == text.len()).then_some(json),
                Step::Fails => return None,
            }
        }
        None
    }

    pub fn push(&mut self, letter: char, json: &mut String) -> Step {
        match &mut self.state {
            State::Key(quoted) | State::Text(quoted) => match quoted.push(letter, json) {
                step @ (Step::Continues | Step::Fails) => step,
                step => self.after_token(step, letter, json),
            },
            State::Word(word) if is_in_word(letter) => {
                word.push(letter);
                Step::Continues
            }
            State::Word(word) => {
                let Some(word) = word_as_json(word) else { return Step::Fails };
                *json += &word;
                self.after_token(Step::EndedBefore, letter, json)
            }
            _ if matches!(letter, ' ' | '\t' | '\n' | '\r') => {
                if !self.comma.is_empty() {
                    self.comma.push(letter);
                } else if !self.closers.is_empty() {
                    json.push(letter);
                }
                Step::Continues
            }
            State::Item | State::AfterValue if self.closers.last() == Some(&letter) => {
                self.closers.pop();
                self.comma.clear();
                json.push(if letter == ')' { ']' } else { letter });
                self.state = State::AfterValue;
                self.after_token(Step::Ends, letter, json)
            }
            State::AfterValue if letter == ',' => {
                self.comma.push(letter);
                self.enter(State::Item)
            }
            State::Colon if letter == ':' => {
                json.push(letter);
                self.enter(State::Value)
            }
            State::AfterValue | State::Colon => Step::Fails,
            State::Item | State::Value => self.begin(letter, json),
        }
    }

    fn enter(&mut self, state: State) -> Step {
        self.state = state;
        Step::Continues
    }

    fn begin(&mut self, letter: char, json: &mut String) -> Step {
        let is_key = matches!(self.state, State::Item) && self.closers.last() == Some(&'}');
        json.extend(self.comma.drain(..));
        let (opener, closer) = match letter {
            '"' | '\'' => {
                let quoted = Quoted::open(letter, self.language, json);
                return self.enter(if is_key { State::Key(quoted) } else { State::Text(quoted) });
            }
            _ if is_key || self.closers.len() == MAX_DEPTH => return Step::Fails,
            '{' => ('{', '}'),
            '[' => ('[', ']'),
            '(' if self.language == Language::Python => ('[', ')'),
            _ if is_in_word(letter) => return self.enter(State::Word(letter.into())),
            _ => return Step::Fails,
        };
        json.push(opener);
        self.closers.push(closer);
        self.enter(State::Item)
    }

    /// Goes on after a key or a value, which `end` says `letter` was the last of, or came after.
    fn after_token(&mut self, end: Step, letter: char, json: &mut String) -> Step {
        self.state = if matches!(self.state, State::Key(_)) { State::Colon } else { State::AfterValue };
        match end {
            _ if self.closers.is_empty() => end,
            Step::EndedBefore => self.push(letter, json),
            _ => Step::Continues,
        }
    }
}

fn is_in_word(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || matches!(letter, '-' | '+' | '.')
}

fn word_as_json(word: &str) -> Option<String> {
    let is_number = |text: &str| serde_json::from_str::<serde_json::Number>(text).is_ok();
    match word {
        "true" | "True" => Some("true".into()),
        "false" | "False" => Some("false".into()),
        "null" | "None" => Some("null".into()),
        _ if is_number(word) => Some(word.into()),
        // As in `.5` and `2.`. Digits with a zero before them could be a number or a code.
        _ if word.contains('.') => serde_json::Number::from_f64(word.parse().ok()?).map(|number| number.to_string()),
        _ => None,
    }
}
