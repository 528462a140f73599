//! Structured output: formats and forced tool calls, compiled by llguidance into a sampler's [`Constraint`].
//!
//! A grammar is compiled once for all who use it at a time, on a thread of its own so that the caller can give up on it.

mod constraint;
mod gbnf;
mod live;
mod source;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::JoinHandle;

use jumar_devices::sampling::Constraint;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

pub(crate) use self::constraint::Grammar;
use self::live::Live;
pub(crate) use self::source::Source;
use crate::reply::tags;
use crate::text::return_free_memory;
use crate::{Error, Limits, Result, TokenId, Tokenizer};

/// A compilation that ran out of time cannot be stopped. While this many are still running, no other starts.
const MAX_OVERDUE: usize = 2;

/// Rules that refer to each other are compiled by recursion, so the stack grows with the grammar. Only the pages
/// that are used are ever resident.
const STACK_BYTES: usize = 16 << 20;
const STACK_BYTES_PER_GRAMMAR_BYTE: usize = 1024;

/// Compiles grammars for one model.
pub(crate) struct Grammars {
    tokenizer: Arc<Tokenizer>,
    /// The model's number of logits.
    vocabulary: usize,
    end_tokens: Vec<TokenId>,
    limits: Limits,
    /// Built for the first grammar, since its tries cost time and memory that most engines never need.
    factory: OnceLock<Result<Arc<ParserFactory>, String>>,
    live: Live,
    overdue: Mutex<Vec<JoinHandle<()>>>,
}

impl Grammars {
    pub fn new(tokenizer: Arc<Tokenizer>, vocabulary: usize, end_tokens: Vec<TokenId>, limits: Limits) -> Self {
        Self {
            tokenizer,
            vocabulary,
            end_tokens,
            limits,
            factory: OnceLock::new(),
            live: Live::default(),
            overdue: Mutex::default(),
        }
    }

    /// Compiles a grammar, or blames `field`.
    pub fn compile(&self, source: Source, field: &'static str) -> Result<Arc<Grammar>> {
        let refuse = |problem: String| Error::invalid(field, format_args!("cannot be enforced: {problem}"));
        let Limits { grammar_bytes, grammar_time, .. } = self.limits;
        if source.bytes > grammar_bytes {
            return Err(refuse(format!("it has {} bytes, and the limit is {grammar_bytes}", source.bytes)));
        }
        let text = serde_json::to_string(&source).map_err(|error| refuse(error.to_string()))?;
        if let Some(grammar) = self.live.find(&text) {
            return Ok(grammar);
        }
        let factory = self.factory.get_or_init(|| self.factory()).clone().map_err(refuse)?;
        let overdue = || self.overdue.lock().unwrap_or_else(PoisonError::into_inner);
        overdue().retain(|thread| !thread.is_finished());
        if overdue().len() >= MAX_OVERDUE {
            return Err(Error::Overloaded("earlier grammars are still being compiled; try again later".into()));
        }

        let (sender, receiver) = flume::bounded(1);
        let (Source { grammar, thoughts, calls, .. }, tokens) = (source, factory.tok_env().clone());
        let thread = std::thread::Builder::new()
            .name("jumar-grammar".into())
            .stack_size(STACK_BYTES + STACK_BYTES_PER_GRAMMAR_BYTE * text.len())
            .spawn(move || {
                let mut matcher = Matcher::new(factory.create_parser(grammar));
                // The first mask shows a grammar that allows nothing, and does work that every choice would repeat.
                drop(sender.send(matcher.compute_mask_or_eos().map(|_| matcher).map_err(explain)));
            })
            .map_err(|error| Error::Overloaded(format!("no thread could be started for a grammar: {error}")))?;
        match receiver.recv_timeout(grammar_time) {
            Ok(matcher) => {
                let (matcher, think) = (Mutex::new(matcher.map_err(refuse)?), self.tokenizer.id(tags::THINK));
                let think = think.filter(|&token| (token as usize) < self.vocabulary);
                Ok(self.live.share(Grammar { matcher, tokens, think, thoughts, calls, text }))
            }
            Err(flume::RecvTimeoutError::Disconnected) => Err(refuse("the grammar compiler failed on it".into())),
            Err(flume::RecvTimeoutError::Timeout) => {
                overdue().push(thread);
                Err(refuse(format!("compiling it took longer than the limit of {grammar_time:?}")))
            }
        }
    }

    /// The constraint whose [`Constraint::source`] another host has sent.
    pub fn rebuild(&self, text: &str) -> Result<Box<dyn Constraint>> {
        if let Some(grammar) = self.live.find(text) {
            return Ok(grammar.constraint());
        }
        let source = serde_json::from_str(text).map_err(|error| Error::invalid("response_format", error))?;
        Ok(self.compile(source, "response_format")?.constraint())
    }

    fn factory(&self) -> Result<Arc<ParserFactory>, String> {
        let &end = self.end_tokens.first().ok_or("the model has no end token")?;
        let word = |token| {
            let bytes = self.tokenizer.bytes(token);
            let is_marker =
                self.end_tokens.contains(&token) || self.tokenizer.is_special(token) && !tags::is_tag(bytes);
            if is_marker && !bytes.is_empty() {
                [&[TokTrie::SPECIAL_TOKEN_MARKER], bytes].concat()
            } else {
                bytes.to_vec()
            }
        };
        let words: Vec<_> = (0..self.vocabulary as TokenId).map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, end), &words).with_eos_tokens(&self.end_tokens);
        // No tokenisation is forced: where several tokens would spell what must come next, the model chooses.
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| error.to_string())?;
        // A verbose error quotes the reply, which must stay out of logs.
        factory.quiet().limits_mut().verbose_errors = false;
        drop(words);
        return_free_memory();
        Ok(Arc::new(factory))
    }
}

/// One of llguidance's errors on a line. The middle of a long one is left out, as that quotes the grammar.
fn explain(error: impl std::fmt::Display) -> String {
    let text = error.to_string().replace("<non-verbose/>", "").replace("NoExtensionBias", "no text can fit it");
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
    match text.len() {
        ..=500 => text,
        length => {
            format!("{} … {}", &text[..text.floor_char_boundary(300)], &text[text.ceil_char_boundary(length - 200)..])
        }
    }
}
