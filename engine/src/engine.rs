//! The engine's public handle. Its signatures are final; it cannot start until it is joined to the runtime.
#![allow(dead_code, unused_variables)]

use std::pin::Pin;
use std::task::{Context, Poll};

use crate::*;

#[derive(Clone, Debug)]
enum Never {}

/// A running model. Clones share it, and it stops when the last is dropped.
#[derive(Clone, Debug)]
pub struct Engine(Never);

/// What an engine has loaded, and where.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EngineInfo {
    /// The folder or hub id, as it was given.
    pub model: String,
    /// The device, in words.
    pub device: String,
    /// The most tokens of a prompt and its reply.
    pub max_model_len: usize,
    /// The model's number of token ids, which may exceed the tokenizer's.
    pub vocabulary: usize,
    /// Tokens in a block of the KV cache.
    pub block_size: usize,
    /// Blocks in each replica's pool.
    pub blocks: usize,
    /// Replicas on all hosts.
    pub replicas: usize,
}

impl Engine {
    /// Describes an engine for a folder or a hub id.
    pub fn builder(model: impl Into<String>) -> EngineBuilder {
        EngineBuilder::new(model.into())
    }
    /// Starts an engine with the defaults.
    pub fn load(model: impl Into<String>) -> Result<Self> {
        Self::builder(model).build()
    }
    pub(crate) fn start(builder: EngineBuilder) -> Result<Self> {
        Err(Error::Startup("this build has no runtime".into()))
    }
    /// Prepares and submits one request.
    pub fn generate(&self, request: impl Into<Request>) -> Result<Generation> {
        match self.0 {}
    }
    /// Checks, renders, tokenises and compiles a request. Blocks.
    pub fn prepare(&self, request: impl Into<Request>) -> Result<Prepared> {
        match self.0 {}
    }
    /// Queues requests together. Never blocks.
    pub fn submit(&self, requests: impl IntoIterator<Item = Prepared>) -> Result<Generation> {
        match self.0 {}
    }
    /// The tokens of a request's prompt, however long. Blocks.
    pub fn tokenize(&self, request: impl Into<Request>) -> Result<Vec<TokenId>> {
        match self.0 {}
    }
    /// The tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        match self.0 {}
    }
    /// What was loaded.
    pub fn info(&self) -> &EngineInfo {
        match self.0 {}
    }
    /// The limits.
    pub fn limits(&self) -> &Limits {
        match self.0 {}
    }
    /// Each replica's load and totals.
    pub fn stats(&self) -> Vec<Stats> {
        match self.0 {}
    }
    /// An error once the engine has stopped.
    pub fn health(&self) -> Result<()> {
        match self.0 {}
    }
    /// Waits for the engine to end: `Ok` after a shutdown, and the cause after a failure.
    pub async fn stopped(&self) -> Result<()> {
        match self.0 {}
    }
    /// Fails what is left and stops the threads. Blocks.
    pub fn shutdown(&self) {
        match self.0 {}
    }
}

/// A request that has been checked, and can be submitted.
#[derive(Debug)]
pub struct Prepared(Never);

impl Prepared {
    /// The prompt's tokens, after any truncation.
    pub fn prompt_tokens(&self) -> &[TokenId] {
        match self.0 {}
    }
    /// The most tokens of one reply.
    pub fn max_tokens(&self) -> usize {
        match self.0 {}
    }
}

/// Replies under way. Dropping it cancels them. An error is its last item.
#[derive(Debug)]
pub struct Generation(Never);

impl Generation {
    /// The tokens taken by the events that have been read.
    pub fn usage(&self) -> Usage {
        match self.0 {}
    }
    /// Blocks for the whole result.
    pub fn wait(self) -> Result<Response> {
        match self.0 {}
    }
    /// Waits for the whole result.
    pub async fn response(self) -> Result<Response> {
        match self.0 {}
    }
}

impl futures_core::Stream for Generation {
    type Item = Result<Event>;
    fn poll_next(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        match self.0 {}
    }
}

impl IntoIterator for Generation {
    type Item = Result<Event>;
    type IntoIter = Events;
    fn into_iter(self) -> Events {
        match self.0 {}
    }
}

/// The events of a [`Generation`], each of which is waited for by blocking.
#[derive(Debug)]
pub struct Events(Never);

impl Iterator for Events {
    type Item = Result<Event>;
    fn next(&mut self) -> Option<Self::Item> {
        match self.0 {}
    }
}

/// Turns text into tokens and back.
#[derive(Debug)]
pub struct Tokenizer(Never);

impl Tokenizer {
    /// The tokens of `text`.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<TokenId>> {
        match self.0 {}
    }
    /// The text of `tokens`. An id that the tokenizer lacks gives none.
    pub fn decode(&self, tokens: &[TokenId], skip_special_tokens: bool) -> String {
        match self.0 {}
    }
    /// A token's true bytes, which may be part of a character.
    pub fn bytes(&self, token: TokenId) -> &[u8] {
        match self.0 {}
    }
    /// A token as the vocabulary spells it, such as `Ġthe`.
    pub fn spelling(&self, token: TokenId) -> Option<String> {
        match self.0 {}
    }
    /// The members of `tokenizer_config.json`, with special tokens as strings and the chat template in use.
    pub fn config(&self) -> &serde_json::Map<String, serde_json::Value> {
        match self.0 {}
    }
}
