//! The routes of a model that pools: embeddings, scores and rerank. Each gives one whole reply, and streams nothing.

mod embeddings;
mod scores;

use std::time::Instant;

use futures_util::future::BoxFuture;
use jumar::{PoolingOptions, Truncation, Usage};
use serde::Serialize;

pub(super) use self::embeddings::embed;
pub(super) use self::scores::{rerank, score};
use super::dialect::Heading;
use super::fields::Fields;
use super::threads::off_thread;
use super::{ApiError, Hold, Incoming, Response, Result, Service, options};
use crate::cli::PoolerConfig;

/// What the server and the engine keep for a prompt while it waits, beside its tokens and its row.
const PROMPT_BYTES: usize = 512;

/// Writes a reply, which may be megabytes of numbers.
type Writer = Box<dyn FnOnce(&Heading, Hold) -> Result<Response> + Send>;

/// A request that has been submitted. Dropping it cancels the request.
pub struct Pooling {
    heading: Heading,
    /// The tokens of each prompt.
    lengths: Vec<usize>,
    /// The client's texts that the reply repeats.
    kept_bytes: usize,
    outcome: BoxFuture<'static, jumar::Result<(Usage, Writer)>>,
}

impl Pooling {
    /// Waits for the rows, and answers.
    pub async fn run(self, service: &Service, mut hold: Hold, arrived: Instant) -> Result<Response> {
        let Self { heading, lengths, kept_bytes, outcome } = self;
        let row = service.engine.info().embedding_width.unwrap_or(1);
        let prompts: usize = lengths.iter().map(|tokens| PROMPT_BYTES + (tokens + row) * size_of::<f32>()).sum();
        hold.set(prompts + kept_bytes)?;
        hold.run();
        let mut tracker = service.track(&heading, arrived, lengths.iter().map(|&tokens| (tokens, 0)).collect(), 1);
        let (usage, write) = outcome.await.inspect_err(|_| tracker.fail())?;
        tracker.finish_pooled(usage.cached_tokens);

        let header = heading.header();
        let mut response = off_thread(move |_| write(&heading, hold)).await??;
        response.headers_mut().extend(header);
        Ok(response)
    }
}

/// The fields that all these routes share.
fn pooling_options(incoming: &Incoming, fields: &Fields) -> Result<PoolingOptions> {
    if fields.take::<String>("padding")?.is_some_and(|padding| padding != "do_not_pad") {
        return Err(fields.invalid("padding", "is not supported, as it would replace the last token"));
    }
    let mut pooling = PoolingOptions::default();
    pooling.add_special_tokens = fields.take("add_special_tokens")?;
    pooling.truncation = options::truncation(fields, Truncation::KeepFirst)?;
    pooling.adapter = incoming.adapter.map(str::to_owned);
    pooling.priority = fields.take_or_default("priority")?;
    pooling.cache_salt = fields.take("cache_salt")?;
    pooling.replica = options::replica(incoming.headers)?;
    pooling.cancellation = incoming.cancellation.clone();
    Ok(pooling)
}

fn defaults(incoming: &Incoming) -> PoolerConfig {
    incoming.service.args.pooler_config.unwrap_or_default()
}

/// `use_activation`, which older clients call `normalize` or `activation`.
fn use_activation(incoming: &Incoming, fields: &Fields) -> Result<Option<bool>> {
    let asked = fields.take("use_activation")?.or(fields.take("normalize")?).or(fields.take("activation")?);
    Ok(asked.or(defaults(incoming).use_activation))
}

/// The engine calls every text a prompt, and the client knows it as `field`.
fn blaming(field: &str, error: jumar::Error) -> ApiError {
    ApiError::from(error).renamed(&[("prompt", field)])
}

/// The reply of `/v1/embeddings` and of `/v1/score`.
#[derive(Serialize)]
struct Listing<'a, T> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    data: T,
    usage: Tokens,
}

impl<'a, T> Listing<'a, T> {
    fn new(heading: &'a Heading, data: T, usage: Tokens) -> Self {
        Self { id: &heading.id, object: "list", created: heading.created, model: &heading.model, data, usage }
    }
}

#[derive(Serialize)]
struct Tokens {
    prompt_tokens: usize,
    total_tokens: usize,
    completion_tokens: usize,
    prompt_tokens_details: Option<CachedTokens>,
}

#[derive(Serialize)]
struct CachedTokens {
    cached_tokens: usize,
}

impl Tokens {
    fn new(Usage { prompt_tokens, cached_tokens, .. }: Usage, with_details: bool) -> Self {
        let prompt_tokens_details = with_details.then_some(CachedTokens { cached_tokens });
        Self { prompt_tokens, total_tokens: prompt_tokens, completion_tokens: 0, prompt_tokens_details }
    }
}
