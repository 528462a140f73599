//! The engine's public handle, which joins the text layer to the runtime.

use std::path::Path;
use std::sync::Arc;

use crate::adapters::Adapters;
use crate::embedding::Rows;
use crate::prepare::{Pooler, Preparer};
use crate::runtime::Runtime;
use crate::{
    AdapterInfo, EmbedRequest, EngineBuilder, Error, Generation, Limits, PendingEmbeddings, PendingScores, Prepared,
    Prompt, Request, Result, ScoreRequest, Stats, Task, TokenId, Tokenizer,
};

/// A running model. Clones share it, and it stops when the last clone and the last [`Generation`] are dropped.
///
/// It has threads of its own, so it works inside any async runtime and without one. Methods that block say so; async
/// callers run those off their executor, as with tokio's `spawn_blocking`.
#[derive(Clone)]
pub struct Engine(Arc<Shared>);

struct Shared {
    runtime: Runtime,
    preparer: Preparer,
}

/// What an engine has loaded, and where.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct EngineInfo {
    /// The path or hub id, as it was given.
    pub model: String,
    /// The device, in words.
    pub device: String,
    /// The most tokens of a prompt and its reply.
    pub max_model_len: usize,
    /// The model's number of token ids, which may exceed the tokenizer's.
    pub vocabulary: usize,
    /// What it does: [`Task::Generate`], [`Task::Embed`] or [`Task::Score`].
    pub task: Task,
    /// The numbers in a vector, if the engine embeds.
    pub embedding_width: Option<usize>,
    /// Whether chats may have pictures and videos.
    pub sees_pictures: bool,
    /// Tokens in a block of the KV cache.
    pub block_size: usize,
    /// Blocks in each replica's pool.
    pub blocks: usize,
    /// Replicas on all hosts.
    pub replicas: usize,
}

impl Engine {
    /// Describes an engine for a folder, a GGUF file or a hub id.
    pub fn builder(model: impl AsRef<Path>) -> EngineBuilder {
        EngineBuilder::new(model.as_ref().into())
    }

    /// Starts an engine for a folder, a GGUF file or a hub id, with the defaults. It blocks until the engine is ready.
    ///
    /// # Errors
    /// As [`EngineBuilder::build`].
    pub fn load(model: impl AsRef<Path>) -> Result<Self> {
        Self::builder(model).build()
    }

    pub(crate) fn new(runtime: Runtime, preparer: Preparer) -> Self {
        Self(Arc::new(Shared { runtime, preparer }))
    }

    /// Like [`Request::new`], and its presence penalty, frequency penalty and `skip_special_tokens` start as the
    /// generation config has them.
    pub fn request(&self, prompt: impl Into<Prompt>) -> Request {
        self.0.preparer.defaults.request(prompt.into())
    }

    /// Prepares one request and submits it. It blocks as [`Self::prepare`] does, and does not wait for the reply.
    ///
    /// # Errors
    /// Those of [`Self::prepare`] and [`Self::submit`].
    pub fn generate(&self, request: impl Into<Request>) -> Result<Generation> {
        self.submit([self.prepare(request)?])
    }

    /// Checks a request, renders and tokenises its prompt, reads and decodes its pictures, and compiles its grammar. It
    /// blocks, for a time that grows with each of those.
    ///
    /// # Errors
    /// [`Error::InvalidRequest`] names the field at fault. [`Error::Overloaded`] means that too many other large
    /// grammars or pictures are being worked on.
    pub fn prepare(&self, request: impl Into<Request>) -> Result<Prepared> {
        let mut request = request.into();
        let prompt = request.take_prompt();
        Ok(self.0.preparer.prepare(&request, vec![prompt])?.remove(0))
    }

    /// Prepares a request for each of `prompts`, with the options of `request`, whose own prompt is not read. The
    /// options are prepared once, and the requests share the result. It blocks as [`Self::prepare`] does.
    ///
    /// # Errors
    /// As [`Self::prepare`]. One bad prompt fails them all.
    pub fn prepare_batch(&self, request: &Request, prompts: impl IntoIterator<Item = Prompt>) -> Result<Vec<Prepared>> {
        self.0.preparer.prepare(request, prompts.into_iter().collect())
    }

    /// Queues requests together, all or none. It never blocks.
    ///
    /// # Errors
    /// [`Error::Overloaded`] if the queue has no room, and [`Error::Stopped`] if the engine has ended.
    /// [`Error::InvalidRequest`] if there are no requests or too many, if another engine prepared one, or if they ask
    /// for different replicas or transfers, or for a transfer that the settings do not allow.
    pub fn submit(&self, requests: impl IntoIterator<Item = Prepared>) -> Result<Generation> {
        let requests: Vec<Prepared> = requests.into_iter().collect();
        let choices = requests.iter().map(Prepared::choices).fold(0, usize::saturating_add);
        self.0.preparer.check_counts(requests.len(), choices)?;
        let tokenizer = &self.0.preparer.tokenizer;
        if requests.iter().any(|request| !Arc::ptr_eq(&request.tokenizer, tokenizer)) {
            return Err(Error::invalid("prompt", "was prepared by another engine"));
        }
        let mut replica = requests[0].replica;
        if requests.iter().any(|request| request.replica != replica) {
            return Err(Error::invalid(
                "data_parallel_rank",
                "must be the same for requests that are submitted together",
            ));
        }
        let transfer = &requests[0].transfer;
        if requests.iter().any(|request| request.transfer != *transfer) {
            let problem = "must be the same for requests that are submitted together";
            return Err(Error::invalid("kv_transfer_params", problem));
        }
        let mut queued: Vec<_> = requests.iter().map(Prepared::for_scheduler).collect();
        let arranged = transfer.as_ref().map(|transfer| self.0.runtime.arrange(transfer, &mut queued, &mut replica));
        let handover = arranged.transpose()?.flatten();
        let ticket = self.0.runtime.submit(queued, replica)?;
        Ok(Generation::new(self.clone(), ticket, requests, handover))
    }

    /// Tokenises texts and queues them to be embedded. It blocks while it tokenises, and does not wait for the vectors.
    ///
    /// ```no_run
    /// let engine = jumar::Engine::load("Qwen/Qwen3-Embedding-0.6B")?;
    /// let embeddings = engine.embed(["The capital of Norway", "Oslo"])?.wait()?;
    /// assert_eq!(embeddings.vectors.len(), 2);
    /// # Ok::<(), jumar::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the engine's [`Task`] is not to embed, if a prompt is empty or longer than the context, or if the queue is full.
    pub fn embed(&self, request: impl Into<EmbedRequest>) -> Result<PendingEmbeddings> {
        let EmbedRequest { prompts, dimensions, normalise, options } = request.into();
        let preparer = &self.0.preparer;
        let Some(Pooler::Embedder(embedder)) = &preparer.pooling else { return Err(preparer.wrong_task("embed")) };
        let dimensions = embedder.dimensions(dimensions)?;
        let requests = preparer.prepare_pooled(prompts.len(), prompts.into_iter().map(Ok), &options)?;
        let rows = self.pool(requests, options.replica)?;
        Ok(PendingEmbeddings { rows, dimensions, normalise: normalise.unwrap_or(embedder.normalise) })
    }

    /// Queues documents to be scored against queries: by a reranker, or by the cosine of their embeddings. It blocks
    /// while it tokenises, and does not wait for the scores.
    ///
    /// # Errors
    /// If the engine's [`Task`] is to generate, if a prompt is empty or longer than the context, or if the queue is full.
    pub fn score(&self, request: ScoreRequest) -> Result<PendingScores> {
        let preparer = &self.0.preparer;
        let pooler = preparer.pooling.as_ref().ok_or_else(|| preparer.wrong_task("score"))?;
        let replica = request.options.replica;
        let (requests, scoring) = preparer.prepare_pairs(pooler, request)?;
        Ok(PendingScores { rows: self.pool(requests, replica)?, scoring })
    }

    fn pool(&self, requests: Vec<jumar_actors::Request>, replica: Option<usize>) -> Result<Rows> {
        let lengths = requests.iter().map(|request| request.prompt.len()).collect();
        Ok(Rows { engine: self.clone(), ticket: self.0.runtime.submit(requests, replica)?, lengths })
    }

    /// Reads a LoRA adapter that peft has saved, from a folder or a hub id, for requests to choose by its `name`. It
    /// blocks, but holds up no request.
    ///
    /// # Errors
    /// [`Error::InvalidRequest`] if the engine has no [room](crate::Settings::adapters), if the name is in use, or if
    /// the adapter cannot be read or applied.
    pub fn load_adapter(&self, name: &str, source: impl AsRef<Path>) -> Result<()> {
        self.adapter_room()?.load(name, source.as_ref(), false)
    }

    /// Like [`Self::load_adapter`], but the name may be in use. Requests that are prepared already keep the old adapter.
    ///
    /// # Errors
    /// As [`Self::load_adapter`]. The old adapter then keeps its name.
    pub fn replace_adapter(&self, name: &str, source: impl AsRef<Path>) -> Result<()> {
        self.adapter_room()?.load(name, source.as_ref(), true)
    }

    /// Forgets an adapter, and says whether there was one of that name. Requests that are prepared already keep it.
    pub fn unload_adapter(&self, name: &str) -> bool {
        self.adapter_room().is_ok_and(|adapters| adapters.unload(name))
    }

    /// The adapters that are loaded, in the order of their names.
    pub fn adapters(&self) -> Vec<AdapterInfo> {
        self.adapter_room().map(Adapters::list).unwrap_or_default()
    }

    /// Whether an adapter of that name is loaded.
    pub fn has_adapter(&self, name: &str) -> bool {
        self.0.preparer.adapters.as_ref().is_some_and(|adapters| adapters.get(name).is_some())
    }

    fn adapter_room(&self) -> Result<&Adapters> {
        let refusal = || Error::invalid("model", "was loaded without room for adapters (--enable-lora)");
        self.0.preparer.adapters.as_ref().ok_or_else(refusal)
    }

    /// The tokens of a request's prompt, uncut, whether or not its text fits the context. It blocks.
    ///
    /// # Errors
    /// [`Error::InvalidRequest`] if the prompt cannot be rendered or tokenised, or if its pictures alone have more
    /// tokens than the context.
    pub fn tokenize(&self, request: impl Into<Request>) -> Result<Vec<TokenId>> {
        self.0.preparer.tokenize(request.into())
    }

    /// How many tokens a request's prompt has, uncut, however many its pictures take. It blocks.
    ///
    /// # Errors
    /// [`Error::InvalidRequest`] if the prompt cannot be rendered or tokenised.
    pub fn count_tokens(&self, request: impl Into<Request>) -> Result<usize> {
        self.0.preparer.count_tokens(request.into())
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.0.preparer.tokenizer
    }

    /// What was loaded, and where.
    pub fn info(&self) -> &EngineInfo {
        &self.0.preparer.info
    }

    /// The most that one request may ask for.
    pub fn limits(&self) -> &Limits {
        &self.0.preparer.limits
    }

    /// Each replica's load now, and its totals since the start.
    pub fn stats(&self) -> Vec<Stats> {
        let capacity = self.0.runtime.capacity();
        self.0.runtime.stats().into_iter().map(|counted| Stats::new(counted, capacity.blocks, capacity.slots)).collect()
    }

    /// Says whether the engine still serves.
    ///
    /// # Errors
    /// [`Error::Stopped`], with the reason, once the engine has ended.
    pub fn health(&self) -> Result<()> {
        self.0.runtime.failure().map_or(Ok(()), Err)
    }

    /// Why a submission's updates have ended before their last.
    pub(crate) fn why_silent(&self) -> Error {
        self.health().err().unwrap_or_else(|| Error::Stopped("the engine has stopped".into()))
    }

    /// Waits for the engine to end. A host that is not the leader of its [`Cluster`](crate::Cluster) does nothing else.
    ///
    /// # Errors
    /// [`Error::Stopped`], with the cause, if a failure ended the engine and not [`Self::shutdown`].
    pub async fn stopped(&self) -> Result<()> {
        self.0.runtime.stopped().await
    }

    /// Fails the requests that are left and stops the engine, for every clone. It blocks until the threads have ended.
    pub fn shutdown(&self) {
        self.0.runtime.shutdown();
    }
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Engine").field(self.info()).finish()
    }
}
