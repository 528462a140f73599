//! Holds a finished reply to the whole of its schema, of which the grammar enforced only a part.
//!
//! A schema is a client's program: references can make a check take exponential time, and a long chain of them takes a
//! deep stack. So checks run on a thread of their own, and count their work.

use std::cell::Cell;
use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use flume::r#async::RecvStream;
use futures_core::Stream;
use jsonschema::{Keyword, PatternOptions, ValidationError, Validator};
use serde_json::{Value, json};

use super::{Members, Schema, also, stack_for};
use crate::{Error, Result};

/// The keyword that counts the work. It stands before every reference and every pattern.
const METER: &str = "x-meter";
/// How often a check may pass it. A reply of 100,000 values may try ten cases for each.
const MAX_STEPS: u32 = 1_000_000;
/// The same for finding the keyword at fault, which keeps an error for each case that it has tried.
const MAX_STEPS_TO_EXPLAIN: u32 = 50_000;
/// A check is given up when references inside one another have taken this much of the stack.
const MAX_STACK_USE: usize = 16 << 20;
/// What the compiled patterns of a schema may take together. A few characters can ask for megabytes.
const PATTERN_BYTES: usize = 64 << 20;

/// A schema, as a check needs it.
#[derive(Debug)]
pub(crate) struct Check {
    /// As text, which takes a tenth of the memory of a tree.
    document: String,
    /// How many different ones it has.
    patterns: usize,
    patience: Duration,
}

impl Check {
    /// A check that gives up after `patience`.
    pub fn new(schema: &Schema, patience: Duration) -> Self {
        let mut metered = schema.clone();
        let mut patterns = HashSet::new();
        metered.change_each(|members| {
            patterns.extend(members.get("pattern").and_then(Value::as_str).map(str::to_owned));
            patterns.extend(
                members
                    .get("patternProperties")
                    .and_then(Value::as_object)
                    .into_iter()
                    .flat_map(Members::keys)
                    .cloned(),
            );
            if members.get("format").and_then(Value::as_str).is_some_and(|format| format.starts_with("uuid")) {
                members.insert("format".into(), "uuid".into());
            }
            for keyword in ["$ref", "pattern"] {
                if let Some(value) = members.shift_remove(keyword) {
                    also(members, json!({"allOf": [{METER: true}, {keyword: value}]}));
                }
            }
        });
        Self { document: metered.into_document().to_string(), patterns: patterns.len(), patience }
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.document.len()
    }

    /// Says why no reply could be checked, if none could. It needs a stack that grows with the schema.
    pub fn verify(schema: &Schema) -> Result<(), String> {
        Self::new(schema, Duration::ZERO).validator().map(drop)
    }

    fn validator(&self) -> Result<Validator, String> {
        let document = serde_json::from_str(&self.document).map_err(|error| error.to_string())?;
        let share = PATTERN_BYTES / self.patterns.max(4);
        let patterns = PatternOptions::fancy_regex().backtrack_limit(100_000).size_limit(share).dfa_size_limit(share);
        let options = jsonschema::draft202012::options()
            .offline()
            .should_validate_formats(true)
            .with_pattern_options(patterns)
            .with_keyword(METER, |_, _, _| Ok(Box::new(Meter)));
        options.build(&document).map_err(|error| match error.instance_path().as_str().rsplit('/').next() {
            Some(keyword) if !keyword.is_empty() => {
                format!("`{keyword:.100}` is not valid, or too large: {:.300}", error.to_string())
            }
            _ => format!("{:.300}", error.to_string()),
        })
    }

    /// Says why `text` does not fit, if it does not.
    fn run(&self, validator: &Validator, text: &str) -> Result<(), String> {
        // The text of a stop token may follow.
        let first = serde_json::Deserializer::from_str(text).into_iter::<Value>().next();
        let value = first.ok_or("it is empty")?.map_err(|error| format!("it is not whole JSON ({error})"))?;
        let deadline = Instant::now().checked_add(self.patience);
        match metered(MAX_STEPS, deadline, || validator.is_valid(&value)) {
            Some(true) => return Ok(()),
            Some(false) => {}
            None => return Err("its references take too long to check".into()),
        }
        let Some(Err(error)) = metered(MAX_STEPS_TO_EXPLAIN, deadline, || validator.validate(&value)) else {
            return Err("it fits none of the schema's cases".into());
        };
        let keyword = error.kind().keyword();
        let place = error.instance_path().as_str();
        let place = if place.is_empty() { "the top" } else { place };
        Err(format!("it breaks `{keyword}` at {place:.100}: {:.300}", error.to_string()))
    }
}

/// What is left of the check that this thread runs.
#[derive(Clone, Copy)]
struct Allowance {
    steps: u32,
    deadline: Option<Instant>,
    /// An address near the start of the check's stack.
    stack_start: usize,
}

thread_local! {
    static ALLOWANCE: Cell<Option<Allowance>> = const { Cell::new(None) };
}

fn stack_position() -> usize {
    let local = 0u8;
    std::ptr::from_ref(std::hint::black_box(&local)).addr()
}

/// Runs `work`, unless it passes the meter more than `steps` times or after `deadline`.
fn metered<T>(steps: u32, deadline: Option<Instant>, work: impl FnOnce() -> T) -> Option<T> {
    ALLOWANCE.set(Some(Allowance { steps, deadline, stack_start: stack_position() }));
    catch_unwind(AssertUnwindSafe(work)).ok()
}

struct Meter;

impl<'i> Keyword<'i> for Meter {
    fn validate(&self, value: &'i Value) -> Result<(), ValidationError<'i>> {
        self.is_valid(value);
        Ok(())
    }

    fn is_valid(&self, _: &'i Value) -> bool {
        let left = ALLOWANCE.get().filter(|left| {
            let in_time = left.deadline.is_none_or(|deadline| Instant::now() < deadline);
            left.steps > 0 && in_time && left.stack_start.abs_diff(stack_position()) < MAX_STACK_USE
        });
        // A failure would only send the validator on to the next case. Unlike a panic, this prints nothing.
        let Some(left) = left else { resume_unwind(Box::new(())) };
        ALLOWANCE.set(Some(Allowance { steps: left.steps - 1, ..left }));
        true
    }
}

/// The thread that checks replies against one schema, in order. It ends when this is dropped.
pub(crate) struct Checker {
    check: Arc<Check>,
    replies: flume::Sender<String>,
    verdicts: RecvStream<'static, Result<(), String>>,
}

impl Checker {
    pub fn start(check: Arc<Check>) -> Result<Self> {
        let (replies, inbox) = flume::unbounded::<String>();
        let (outbox, verdicts) = flume::unbounded();
        let own = check.clone();
        let serve = move || {
            let validator = own.validator();
            for text in inbox {
                _ = outbox.send(validator.as_ref().map_err(String::clone).and_then(|built| own.run(built, &text)));
            }
        };
        std::thread::Builder::new()
            .name("jumar-schema".into())
            .stack_size(MAX_STACK_USE + stack_for(check.size()))
            .spawn(serve)
            .map_err(|error| Error::Overloaded(format!("no thread could be started to check the reply: {error}")))?;
        Ok(Self { check, replies, verdicts: verdicts.into_stream() })
    }

    pub fn runs(&self, check: &Arc<Check>) -> bool {
        Arc::ptr_eq(&self.check, check)
    }

    pub fn submit(&self, text: String) {
        _ = self.replies.send(text);
    }

    /// Why the oldest reply that was submitted does not fit, if it does not.
    pub fn poll_verdict(&mut self, context: &mut Context<'_>) -> Poll<Result<(), String>> {
        let verdict = Pin::new(&mut self.verdicts).poll_next(context);
        verdict.map(|verdict| verdict.unwrap_or_else(|| Err("the validator failed on it".into())))
    }
}
