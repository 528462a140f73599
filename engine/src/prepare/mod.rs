//! From a [`Request`] to a [`Prepared`] one. Every check on a request is made here, the cheap ones first.

mod defaults;
mod embedding;
mod form;
mod outline;
mod pairs;
mod prompt;

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use jumar_actors::{Salt, Terms};
use jumar_devices::sampling::Params;
use jumar_devices::{Adapter, Digest, Placed};
use ring::digest::{SHA256, digest};

pub(crate) use self::defaults::Defaults;
pub(crate) use self::embedding::Pooler;
use self::form::Form;
use self::prompt::Tokenized;
use crate::Transfer;
use crate::adapters::Adapters;
use crate::grammar::{Grammar, Grammars};
use crate::pictures::{self, Viewer};
use crate::reply::{Reading, Stops};
use crate::text::ChatTemplates;
use crate::{
    EngineInfo, Error, Limits, Prompt, ReasoningParser, Request, Result, Task, TokenId, Tokenizer, ToolParser,
};

/// A request that has passed every check. [`Engine::prepare`](crate::Engine::prepare) makes one, for
/// [`Engine::submit`](crate::Engine::submit) of the same engine. Its seed is settled, so a clone gives the same replies.
#[derive(Clone)]
pub struct Prepared {
    pub(crate) prompt: Arc<[TokenId]>,
    pub(crate) choices: usize,
    pub(crate) max_tokens: usize,
    pub(crate) replica: Option<usize>,
    pub(crate) transfer: Option<Arc<Transfer>>,
    pub(crate) reading: Reading,
    /// The stop token that counts as the model's own end.
    pub(crate) end_token: Option<TokenId>,
    pub(crate) params: Params,
    /// Tells which engine it is for.
    pub(crate) tokenizer: Arc<Tokenizer>,
    pictures: Arc<[Placed]>,
    memory: usize,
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

    /// About how many bytes it holds, for a caller that keeps a budget. What the requests of a
    /// [batch](crate::Engine::prepare_batch) share is counted for the first.
    pub fn memory(&self) -> usize {
        self.memory
    }

    /// The field to blame if its grammar fails.
    pub(crate) fn grammar_field(&self) -> &'static str {
        if self.grammar.as_ref().is_some_and(|grammar| grammar.has_calls()) { "tools" } else { "response_format" }
    }

    pub(crate) fn for_scheduler(&self) -> jumar_actors::Request {
        jumar_actors::Request {
            prompt: self.prompt.clone(),
            pictures: self.pictures.clone(),
            choices: self.choices,
            params: self.params.clone(),
            grammar: self.grammar.clone().map(|grammar| grammar as _),
            terms: self.terms.clone(),
        }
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
    /// Given if the engine embeds or scores.
    pub pooling: Option<Pooler>,
    /// Given if it has room for adapters.
    pub adapters: Option<Adapters>,
    pub tokenizer: Arc<Tokenizer>,
    pub templates: ChatTemplates,
    /// Or why the engine sees no pictures.
    pub viewer: Result<Viewer, String>,
    pub grammars: Arc<Grammars>,
    pub defaults: Defaults,
    /// The tokenizer's own comes first.
    pub end_tokens: Vec<TokenId>,
    pub reasoning_parser: ReasoningParser,
    pub tool_parser: ToolParser,
    /// For the next choice whose request has no seed.
    pub next_seed: AtomicU64,
}

/// What all the prompts of a request share. Each gets clones of the handles, and no copy of anything.
struct Shared {
    params: Params,
    terms: Terms,
    transfer: Option<Arc<Transfer>>,
    /// For replies that are all text, and for those that are split into parts.
    stops: [OnceCell<Stops>; 2],
    /// The form of a reply to a prompt that is no chat.
    plain_form: OnceCell<Result<Form>>,
}

impl Preparer {
    /// Prepares each of `prompts` with the options of `request`, whose own prompt is not read.
    pub fn prepare(&self, request: &Request, prompts: Vec<Prompt>) -> Result<Vec<Prepared>> {
        if self.pooling.is_some() {
            return Err(self.wrong_task("generate"));
        }
        self.check_counts(prompts.len(), prompts.len().saturating_mul(request.choices))?;
        self.check(request, prompts.iter().any(|prompt| matches!(prompt, Prompt::Chat(_))))?;
        let shared = self.share(request)?;
        let prepared = prompts.into_iter().map(|prompt| self.prepare_prompt(request, &shared, prompt));
        let mut prepared = prepared.collect::<Result<Vec<_>>>()?;
        prepared[0].memory += shared.size();
        Ok(prepared)
    }

    /// The refusal of a request that wants the model to do what it was not loaded for.
    pub fn wrong_task(&self, wanted: &str) -> Error {
        let own = match self.info.task {
            Task::Embed => "embed texts",
            Task::Score => "score documents",
            _ => "generate",
        };
        Error::invalid("model", format_args!("was loaded to {own}, and cannot {wanted}"))
    }

    /// The adapter that a request names, if it names one.
    fn adapter(&self, name: Option<&str>) -> Result<Option<Arc<Adapter>>> {
        let Some(name) = name else { return Ok(None) };
        let found = self.adapters.as_ref().and_then(|adapters| adapters.get(name));
        found
            .map(Some)
            .ok_or_else(|| Error::invalid("model", format_args!("names the adapter {name:?}, which is not loaded")))
    }

    /// Checks the numbers of prompts and of all their choices.
    pub fn check_counts(&self, prompts: usize, choices: usize) -> Result<()> {
        let limits = &self.limits;
        if !(1..=limits.prompts).contains(&prompts) {
            let problem = format!("must have from 1 to {} prompts, not {prompts}", limits.prompts);
            return Err(Error::invalid("prompt", problem));
        }
        if !(1..=limits.choices).contains(&choices) {
            let problem = format!("must ask for 1 to {} choices over all prompts, not {choices}", limits.choices);
            return Err(Error::invalid("n", problem));
        }
        Ok(())
    }

    fn share(&self, request: &Request) -> Result<Shared> {
        // An id outside the vocabulary is never chosen, so it stops nothing.
        let stops = request.stopping.tokens.iter().filter(|&&token| (token as usize) < self.info.vocabulary);
        let params = Params { stop_tokens: distinct(stops.clone().chain(&self.end_tokens)), ..self.params(request)? };
        let terms = Terms {
            max_tokens: 1,
            stop_tokens: distinct(stops.chain(self.ends(request))),
            priority: request.priority,
            cache_salt: request.cache_salt.as_deref().map(salt),
            adapter: self.adapter(request.adapter.as_deref())?,
            transfer: None,
        };
        let transfer = request.transfer.clone().map(Arc::new);
        Ok(Shared { params, terms, transfer, stops: Default::default(), plain_form: OnceCell::new() })
    }

    /// The checkpoint's tokens that end a reply to `request`.
    fn ends(&self, request: &Request) -> &[TokenId] {
        if request.stopping.ignore_eos { &[] } else { &self.end_tokens }
    }

    fn prepare_prompt(&self, request: &Request, shared: &Shared, mut prompt: Prompt) -> Result<Prepared> {
        request.cancellation.check()?;
        let Tokenized { tokens, rendered, pictures } = self.tokens(request, &mut prompt)?;
        let most = if request.transfer == Some(Transfer::HandOver) { 1 } else { usize::MAX };
        let max_tokens = self.max_tokens(request, tokens.len())?.min(most);
        let pixels: usize = pictures.iter().map(|placed| pictures::bytes_of(&placed.picture)).sum();
        let mut memory = size_of::<Prepared>() + size_of_val(&*tokens) + pixels;
        let Form { syntax, grammar, check } = match (&prompt, &rendered) {
            (Prompt::Chat(chat), Some(rendered)) => {
                self.chat_form(request, chat, rendered, max_tokens).inspect(|form| memory += form.size())?
            }
            _ => shared.plain_form.get_or_init(|| self.plain_form(request)).clone()?,
        };

        let Request { choices, ref stopping, skip_special_tokens, .. } = *request;
        let parsed = !syntax.is_plain();
        let stops = shared.stops[usize::from(parsed)]
            .get_or_init(|| Stops::new(stopping.strings.clone(), stopping.include_stop, parsed));
        let seed = request.sampling.seed.unwrap_or_else(|| self.next_seed.fetch_add(choices as u64, Ordering::Relaxed));
        Ok(Prepared {
            reading: Reading {
                syntax,
                stops: stops.clone(),
                check,
                include_stop: stopping.include_stop,
                min_tokens: stopping.min_tokens,
                skip_special_tokens,
                starts_text: skip_special_tokens && tokens.iter().all(|&token| self.tokenizer.is_special(token)),
            },
            terms: Terms { max_tokens: max_tokens.max(1), ..shared.terms.clone() },
            params: Params { seed, ..shared.params.clone() },
            prompt: tokens.into(),
            pictures,
            choices,
            max_tokens,
            memory,
            replica: request.replica,
            transfer: shared.transfer.clone(),
            end_token: self.ends(request).first().copied(),
            tokenizer: self.tokenizer.clone(),
            grammar,
        })
    }

    fn check(&self, request: &Request, is_chat: bool) -> Result<()> {
        let limits = &self.limits;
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
        let encode = |word: String| request.cancellation.check().and_then(|()| self.tokenizer.encode(&word, false));
        Ok(Params {
            logit_bias: summed(&sampling.logit_bias),
            allowed_tokens: sampling.allowed_tokens.as_ref().map(distinct),
            bad_words: spellings.map(encode).collect::<Result<_>>()?,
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

impl Shared {
    /// The bytes behind the handles.
    fn size(&self) -> usize {
        let Params { logit_bias, allowed_tokens, bad_words, stop_tokens, .. } = &self.params;
        let tokens = 2 * stop_tokens.len()
            + allowed_tokens.as_ref().map_or(0, |tokens| tokens.len())
            + bad_words.iter().map(Vec::len).sum::<usize>();
        tokens * size_of::<TokenId>()
            + size_of_val(&**logit_bias)
            + self.stops.iter().filter_map(OnceCell::get).map(Stops::size).sum::<usize>()
            + self.plain_form.get().into_iter().flatten().map(Form::size).sum::<usize>()
    }
}

fn salt(text: &str) -> Salt {
    Salt(Digest::new(digest(&SHA256, text.as_bytes())).0)
}

/// Each token once, with the sum of its biases, so that a step's work is bounded by the vocabulary.
fn summed(biases: &[(TokenId, f32)]) -> Arc<[(TokenId, f32)]> {
    let mut sums = BTreeMap::new();
    for &(token, bias) in biases {
        *sums.entry(token).or_insert(0.0) += bias.clamp(-100.0, 100.0);
    }
    sums.into_iter().collect()
}

fn distinct<'a>(tokens: impl IntoIterator<Item = &'a TokenId>) -> Arc<[TokenId]> {
    let mut tokens: Vec<TokenId> = tokens.into_iter().copied().collect();
    tokens.sort_unstable();
    tokens.dedup();
    tokens.into()
}
