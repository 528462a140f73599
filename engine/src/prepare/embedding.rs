//! From prompts that are to be pooled to what the scheduler takes.

use std::sync::Arc;

use jumar_devices::sampling::Params;
use jumar_models::Model;

use super::{Preparer, salt};
use crate::{Error, PoolingOptions, Prompt, Request, Result, Task, TokenId, Tokenizer, Truncation};

/// What an engine that pools makes of its rows.
pub(crate) enum Pooler {
    Embedder(Embedder),
    Reranker {
        /// A row times this is the logit of its score.
        head: Arc<[f32]>,
        /// A pair is written with the chat template. Otherwise the document simply follows the query.
        templated: bool,
    },
}

pub(crate) struct Embedder {
    pub normalise: bool,
    width: usize,
    /// The other widths that the model was trained for, if it has any. With none listed, all will do.
    shorter: Option<Vec<usize>>,
}

impl Pooler {
    /// None for a model that generates. `has_own_template` says whether the user gave a chat template.
    pub fn of(model: &Model, tokenizer: &Tokenizer, has_own_template: bool) -> Result<Option<Self>> {
        let Some(pooling) = model.pooling() else { return Ok(None) };
        let Some(classifier) = model.classifier() else {
            let embedder =
                Embedder { normalise: pooling.normalise, width: model.hidden_size(), shorter: model.matryoshka()? };
            return Ok(Some(Self::Embedder(embedder)));
        };
        let head = classifier.head(model, |spelling| tokenizer.id(spelling))?;
        let templated = classifier.templated || has_own_template;
        if !templated {
            tracing::info!(
                "Each document is scored right after its query; --chat-template would put a prompt around them"
            );
        }
        Ok(Some(Self::Reranker { head: head.into(), templated }))
    }

    pub fn task(&self) -> Task {
        match self {
            Self::Embedder(_) => Task::Embed,
            Self::Reranker { .. } => Task::Score,
        }
    }
}

impl Embedder {
    /// The numbers in a vector, for a request that `asked` for so many.
    pub fn dimensions(&self, asked: Option<usize>) -> Result<usize> {
        let width = self.width;
        let Some(asked) = asked.filter(|&asked| asked != width) else { return Ok(width) };
        let complaint = match &self.shorter {
            None => format!(
                "must be {width}; if the model was trained to be cut shorter, say so with --hf-overrides \
                 '{{\"is_matryoshka\": true}}'"
            ),
            _ if !(1..width).contains(&asked) => format!("must be from 1 to {width}"),
            Some(listed) if !listed.is_empty() && !listed.contains(&asked) => format!("must be one of {listed:?}"),
            Some(_) => return Ok(asked),
        };
        Err(Error::invalid("dimensions", complaint))
    }
}

impl Preparer {
    /// A request for each of `prompts`, which stand for `count` texts or pairs of the caller's. They are made one at a
    /// time, so that only their tokens add up.
    pub fn prepare_pooled(
        &self,
        count: usize,
        prompts: impl Iterator<Item = Result<Prompt>>,
        options: &PoolingOptions,
    ) -> Result<Vec<jumar_actors::Request>> {
        self.check_counts(count, count)?;
        let PoolingOptions { add_special_tokens, priority, replica, .. } = *options;
        let cancellation = options.cancellation.clone();
        let cache_salt = options.cache_salt.clone();
        let uncut = Request { add_special_tokens, cancellation, cache_salt, replica, ..Request::new("") };
        self.check(&uncut, false)?;
        let cache_salt = options.cache_salt.as_deref().map(salt);
        let adapter = self.adapter(options.adapter.as_deref())?;

        let mut requests = Vec::with_capacity(count);
        for prompt in prompts {
            options.cancellation.check()?;
            let mut prompt = prompt?;
            if let Some(truncation) = options.truncation {
                prompt = Prompt::Tokens(self.truncated(Request { prompt, ..uncut.clone() }, truncation)?);
            }
            let tokens = self.tokens(&uncut, &mut prompt)?.tokens;
            let mut request = jumar_actors::Request::plain(tokens, Params::default(), 1);
            request.terms.priority = priority;
            request.terms.cache_salt = cache_salt;
            request.terms.adapter = adapter.clone();
            requests.push(request);
        }
        Ok(requests)
    }

    /// A prompt's tokens, cut between those that the tokenizer puts around it. A model that pools by the last token
    /// was trained to find the closing one there.
    fn truncated(&self, request: Request, truncation: Truncation) -> Result<Vec<TokenId>> {
        let context = self.info.max_model_len;
        let (Truncation::KeepFirst(asked) | Truncation::KeepLast(asked)) = truncation;
        let kept = if asked == usize::MAX { context } else { self.kept_tokens(&request, truncation)? };
        let is_wrapped = match request.prompt {
            Prompt::Tokens(_) => false,
            Prompt::Text(_) => request.add_special_tokens.unwrap_or(true),
            Prompt::Chat(_) => request.add_special_tokens.unwrap_or(false),
        };
        let wrapping = if is_wrapped { self.tokenizer.wrapping()?.map(|tokens| tokens.len()) } else { [0, 0] };
        let [opening, closing] = if wrapping[0] + wrapping[1] <= kept { wrapping } else { [0, 0] };

        let mut tokens = self.tokenize(request)?;
        if tokens.len() > kept {
            let start = if matches!(truncation, Truncation::KeepFirst(_)) { kept - closing } else { opening };
            tokens.drain(start..start + tokens.len() - kept);
        }
        Ok(tokens)
    }
}
