//! Inference for Qwen's models on Ascend NPUs and CPUs.
//!
//! ```no_run
//! use jumar::{Engine, Message, Request};
//!
//! let engine = Engine::load("Qwen/Qwen3-0.6B")?;
//! let request = Request::chat([Message::user("Why is the sky blue?")]).max_tokens(500);
//! for event in engine.generate(request)? {
//!     print!("{}", event?.text());
//! }
//! # Ok::<(), jumar::Error>(())
//! ```
//!
//! An [`Engine`] turns a [`Request`] into a [`Generation`], which is an async stream of [`Event`]s, a blocking
//! iterator over them, or a way to wait for the whole [`Response`]. Dropping it cancels the request.
//!
//! Structs with public fields may gain more, and enums more variants. So start from `default()` or a constructor and
//! assign, and give every `match` a last arm.

#![warn(missing_docs)]

mod adapters;
mod api;
mod builder;
mod combinations;
mod compile;
mod embedding;
mod engine;
mod error;
mod generation;
mod grammar;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals;
mod load;
mod offline;
mod pictures;
mod prepare;
mod reply;
mod rescale;
mod runtime;
mod schema;
mod settings;
mod start;
mod text;

pub use api::{AdapterInfo, AdapterSettings, PoolingOptions, ScoreRequest, Scores};
pub use api::{
    Attachment, Cancellation, Chat, ChatEnding, Choice, Delta, EmbedRequest, Embeddings, Event, Finish, Format,
    GenerationConfig, Hub, Limits, LoadOptions, Logprobs, Media, MediaOptions, Message, Picture, Prompt,
    ReasoningParser, Request, Response, Sampling, Secret, Stats, Stopping, Task, Token, TokenId, Tool, ToolCall,
    ToolCallDelta, ToolChoice, ToolParser, Truncation, Usage, Video,
};
pub use api::{Handover, Transfer, TransferSettings};
pub use builder::EngineBuilder;
pub use embedding::{PendingEmbeddings, PendingScores};
pub use engine::{Engine, EngineInfo};
pub use error::{Error, Result};
pub use generation::{Events, Generation};
pub use offline::PlanOptions;
pub use prepare::Prepared;
pub use runtime::{Diagnosis, doctor};
/// The crate of the JSON values in schemas, template arguments and overrides.
pub use serde_json;
pub use settings::{
    ActivationType, CacheSettings, CacheType, Cluster, DeviceKind, DeviceSettings, DraftSource, Drafts, ExecutionMode,
    ExecutionSettings, ParallelSettings, PromptLookup, SchedulingPolicy, SchedulingSettings, Settings, Switch,
    WeightLayout,
};
pub use text::Tokenizer;
