//! Structured output: formats and tool calls, compiled by llguidance into what makes a reply's masks.
//!
//! A grammar is compiled once for all who use it at a time, on a thread of its own so that the caller can give up on it.

mod budget;
mod compile;
mod constraint;
mod gbnf;
mod lark;
mod live;
mod source;
#[cfg(test)]
mod tests;
mod workshop;

use std::sync::{Arc, Mutex, OnceLock};

use llguidance::ParserFactory;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};

pub(crate) use self::constraint::Grammar;
use self::live::Live;
pub(crate) use self::source::{Answer, Calls, Source};
use self::workshop::Workshop;
use crate::reply::tags;
use crate::text::return_free_memory;
use crate::{Cancellation, Error, Limits, Result, TokenId, Tokenizer};

/// llguidance's trie holds no longer token, so a reply under a grammar spells one out in shorter tokens.
const MAX_TOKEN_BYTES: usize = 1000;

/// Compiles grammars for one model.
pub(crate) struct Grammars {
    tokenizer: Arc<Tokenizer>,
    /// The model's number of logits.
    vocabulary: usize,
    end_tokens: Vec<TokenId>,
    /// Built for the first grammar, since its tries cost time and memory that most engines never need.
    factory: OnceLock<Result<Arc<ParserFactory>, String>>,
    live: Live,
    workshop: Workshop,
}

impl Grammars {
    pub fn new(tokenizer: Arc<Tokenizer>, vocabulary: usize, end_tokens: Vec<TokenId>, limits: Limits) -> Self {
        Self {
            tokenizer,
            vocabulary,
            end_tokens,
            factory: OnceLock::new(),
            live: Live::default(),
            workshop: Workshop::new(limits.grammar_time),
        }
    }

    /// Compiles a grammar, or blames `field`.
    pub fn compile(&self, source: Source, field: &'static str, cancellation: &Cancellation) -> Result<Arc<Grammar>> {
        let refuse = |problem: String| Error::invalid(field, format_args!("cannot be enforced: {problem}"));
        let text = serde_json::to_string(&source).map_err(|error| refuse(error.to_string()))?;
        if let Some(grammar) = self.live.find(&text) {
            return Ok(grammar);
        }
        let factory = self.factory.get_or_init(|| self.factory()).clone().map_err(refuse)?;
        let tokens = factory.tok_env().clone();
        let thoughts = source.thoughts;
        let calls = source.call_ends_thoughts();
        let budget = source.budget;
        let mut matcher = None;
        if source.answer.is_some() || source.calls.is_some() {
            let compile = move |abandoned: &Cancellation| compile::first_state(&source, &factory, abandoned);
            let compiled = self.workshop.run(text.len(), cancellation, compile)?.and_then(|matcher| matcher);
            matcher = Some(Mutex::new(compiled.map_err(refuse)?));
        }
        let think = self.tokenizer.id(tags::THINK).filter(|&token| (token as usize) < self.vocabulary);
        Ok(self.live.share(Grammar { matcher, tokens, think, thoughts, budget, calls, text }))
    }

    /// The grammar whose source another host has sent.
    pub fn rebuild(&self, text: &str) -> Result<Arc<dyn jumar_actors::grammar::Grammar>> {
        if let Some(grammar) = self.live.find(text) {
            return Ok(grammar);
        }
        let source = serde_json::from_str(text).map_err(|error| Error::invalid("response_format", error))?;
        Ok(self.compile(source, "response_format", &Cancellation::default())?)
    }

    fn factory(&self) -> Result<Arc<ParserFactory>, String> {
        let &end = self.end_tokens.first().ok_or("the model has no end token")?;
        let word = |token| {
            let bytes =
                Some(self.tokenizer.bytes(token)).filter(|bytes| bytes.len() <= MAX_TOKEN_BYTES).unwrap_or_default();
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
