//! From a [`Request`] to a [`Prepared`] one. Every check on a request is made here, the cheap ones first.

mod defaults;
mod prompt;
mod syntax;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use jumar_actors::Terms;
use jumar_devices::sampling::{Params, Sampler};

pub(crate) use self::defaults::Defaults;
use crate::grammar::{Grammar, Grammars};
use crate::reply::{Reading, StopStrings};
use crate::text::ChatTemplates;
use crate::{EngineInfo, Error, Limits, ReasoningParser, Request, Result, TokenId, Tokenizer, ToolParser};

/// A request that has passed every check. [`Engine::prepare`](crate::Engine::prepare) makes one, for
/// [`Engine::submit`](crate::Engine::submit) of the same engine. Its seed is settled, so a clone gives the same replies.
#[derive(Clone)]
pub struct Prepared {
    pub(crate) prompt: Arc<[TokenId]>,
    pub(crate) choices: usize,
    pub(crate) max_tokens: usize,
    pub(crate) replica: Option<usize>,
    pub(crate) reading: Reading,
    /// The stop token that counts as the model's own end.
    pub(crate) end_token: Option<TokenId>,
    pub(crate) params: Params,
    /// Tells which engine it is for.
    pub(crate) tokenizer: Arc<Tokenizer>,
    terms: Terms,
    grammar: Option<Arc<Grammar>>,
}

impl Prepared {
    /// The prompt's tokens, after any truncation.
    pub fn prompt_tokens(&self) -> &[TokenId] {
        &self.prompt
    }

    /// The most tokens of one reply.
    pub fn max_tokens(&self) -> usize {
        self.max_tokens
    }

    /// How many replies it asks for.
    pub fn choices(&self) -> usize {
        self.choices
    }

    pub(crate) fn for_scheduler(&self) -> jumar_actors::Request {
        let sampler = |choice| {
            let params = Params { seed: self.params.seed.wrapping_add(choice), ..self.params.clone() };
            Sampler::new(self.prompt.clone(), params, self.grammar.as_ref().map(Grammar::constraint))
        };
        jumar_actors::Request { choices: (0..self.choices as u64).map(sampler).collect(), terms: self.terms.clone() }
    }
}

impl std::fmt::Debug for Prepared {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Prepared")
            .field("prompt_tokens", &self.prompt.len())
            .field("choices", &self.choices)
            .field("max_tokens", &self.max_tokens)
            .finish_non_exhaustive()
    }
}

/// What an engine needs to prepare requests.
pub(crate) struct Preparer {
    pub info: EngineInfo,
    pub limits: Limits,
    pub tokenizer: Arc<Tokenizer>,
    pub templates: ChatTemplates,
    pub grammars: Arc<Grammars>,
    pub defaults: Defaults,
    /// The tokenizer's own comes first.
    pub end_tokens: Vec<TokenId>,
    pub reasoning_parser: ReasoningParser,
    pub tool_parser: ToolParser,
    /// For the next choice whose request has no seed.
    pub next_seed: AtomicU64,
}

impl Preparer {
    pub fn prepare(&self, request: Request) -> Result<Prepared> {
        self.check(&request)?;
        let mut params = self.params(&request)?;
        let (prompt, rendered) = self.prompt(&request)?;
        let max_tokens = self.max_tokens(&request, prompt.len())?;
        let (syntax, grammar) = self.syntax(&request, rendered.as_ref())?;

        let Request { choices, stopping, skip_special_tokens, .. } = request;
        // An id outside the vocabulary is never chosen, so it stops nothing.
        let stops = stopping.tokens.iter().filter(|&&token| (token as usize) < self.info.vocabulary);
        let ends = if stopping.ignore_eos { &[] } else { &self.end_tokens[..] };
        params.stop_tokens = distinct(stops.clone().chain(&self.end_tokens));
        params.seed =
            request.sampling.seed.unwrap_or_else(|| self.next_seed.fetch_add(choices as u64, Ordering::Relaxed));
        Ok(Prepared {
            reading: Reading {
                syntax,
                stop_strings: Arc::new(StopStrings::new(stopping.strings, stopping.include_stop)),
                include_stop: stopping.include_stop,
                min_tokens: stopping.min_tokens,
                skip_special_tokens,
                starts_text: skip_special_tokens && prompt.iter().all(|&token| self.tokenizer.is_special(token)),
            },
            terms: Terms {
                max_tokens: max_tokens.max(1),
                stop_tokens: distinct(stops.chain(ends)),
                priority: request.priority,
                cache_salt: request.cache_salt.map(Arc::from),
            },
            prompt: prompt.into(),
            choices,
            max_tokens,
            replica: request.replica,
            end_token: ends.first().copied(),
            params,
            tokenizer: self.tokenizer.clone(),
            grammar,
        })
    }

    fn check(&self, request: &Request) -> Result<()> {
        let limits = &self.limits;
        if !(1..=limits.choices).contains(&request.choices) {
            return Err(Error::invalid(
                "n",
                format_args!("must be from 1 to {}, not {}", limits.choices, request.choices),
            ));
        }
        let is_chat = matches!(request.prompt, crate::Prompt::Chat(_));
        let alternatives = if is_chat { "top_logprobs" } else { "logprobs" };
        for (field, count) in [(alternatives, request.logprobs), ("prompt_logprobs", request.prompt_logprobs)] {
            if count.is_some_and(|count| count.min(self.info.vocabulary) > limits.logprobs) {
                return Err(Error::invalid(field, format_args!("must be at most {}", limits.logprobs)));
            }
        }
        for (field, texts) in [("stop", &request.stopping.strings), ("bad_words", &request.sampling.bad_words)] {
            if texts.len() > limits.stop_strings {
                let problem = format!("has {} strings, and the limit is {}", texts.len(), limits.stop_strings);
                return Err(Error::invalid(field, problem));
            }
            if texts.iter().any(|text| text.is_empty() || text.len() > limits.stop_string_bytes) {
                return Err(Error::invalid(
                    field,
                    format_args!("must have strings of 1 to {} bytes", limits.stop_string_bytes),
                ));
            }
        }
        if request.cache_salt.as_ref().is_some_and(String::is_empty) {
            return Err(Error::invalid("cache_salt", "must not be empty"));
        }
        if request.replica.is_some_and(|replica| replica >= self.info.replicas) {
            return Err(Error::invalid("data_parallel_rank", format_args!("must be below {}", self.info.replicas)));
        }
        Ok(())
    }

    fn params(&self, request: &Request) -> Result<Params> {
        let sampling = &request.sampling;
        let params = self.defaults.fill(sampling)?;
        if request.choices > 1 && params.temperature == 0.0 {
            return Err(Error::invalid(
                "n",
                "must be 1 when the temperature is 0, since all choices would be the same",
            ));
        }
        self.check_ids("logit_bias", sampling.logit_bias.iter().map(|(token, _)| token))?;
        if sampling.logit_bias.iter().any(|(_, bias)| bias.is_nan()) {
            return Err(Error::invalid("logit_bias", "must have numbers"));
        }
        self.check_ids("allowed_token_ids", sampling.allowed_tokens.iter().flatten())?;
        if sampling.allowed_tokens.as_ref().is_some_and(Vec::is_empty) {
            return Err(Error::invalid("allowed_token_ids", "must not be empty"));
        }
        // A word has other tokens after a space than at the start of a line.
        let spellings = sampling.bad_words.iter().flat_map(|word| match word.trim_start() {
            "" => vec![word.clone()],
            word => vec![word.to_owned(), format!(" {word}")],
        });
        Ok(Params {
            logit_bias: sampling.logit_bias.iter().map(|&(token, bias)| (token, bias.clamp(-100.0, 100.0))).collect(),
            allowed_tokens: sampling.allowed_tokens.as_ref().map(distinct),
            bad_words: spellings.map(|word| self.tokenizer.encode(&word, false)).collect::<Result<_>>()?,
            min_tokens: request.stopping.min_tokens,
            logprobs: request.logprobs,
            prompt_logprobs: request.prompt_logprobs,
            ..params
        })
    }

    fn check_ids<'a>(&self, field: &'static str, tokens: impl IntoIterator<Item = &'a TokenId>) -> Result<()> {
        let vocabulary = self.info.vocabulary;
        tokens.into_iter().find(|&&token| token as usize >= vocabulary).map_or(Ok(()), |token| {
            Err(Error::invalid(
                field,
                format_args!("has the id {token}, outside the vocabulary of {vocabulary} tokens"),
            ))
        })
    }
}

fn distinct<'a>(tokens: impl IntoIterator<Item = &'a TokenId>) -> Arc<[TokenId]> {
    let mut tokens: Vec<TokenId> = tokens.into_iter().copied().collect();
    tokens.sort_unstable();
    tokens.dedup();
    tokens.into()
}
