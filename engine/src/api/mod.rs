//! The plain data of the public API: what a caller asks for, and what comes back.

mod adapter;
mod cancellation;
mod chat;
mod embedding;
mod event;
mod media;
mod options;
mod request;
mod response;
mod score;
mod stats;
mod transfer;

pub use adapter::{AdapterInfo, AdapterSettings};
pub use cancellation::Cancellation;
pub use chat::{Chat, ChatEnding, Message, Tool, ToolCall, ToolChoice};
pub use embedding::{EmbedRequest, Embeddings, PoolingOptions};
pub use event::{Delta, Event, Finish, Logprobs, Token, ToolCallDelta, Usage};
pub use media::{Attachment, Media, MediaOptions, Picture, Video};
pub(crate) use media::{Source, is_data_url};
pub use options::{GenerationConfig, Hub, Limits, LoadOptions, ReasoningParser, Secret, Task, ToolParser};
pub use request::{Format, Prompt, Request, Sampling, Stopping, Truncation};
pub use response::{Choice, Response};
pub use score::{ScoreRequest, Scores};
pub use stats::Stats;

/// A token's number in the model's vocabulary.
pub type TokenId = u32;
pub use transfer::{Handover, Transfer, TransferSettings};
