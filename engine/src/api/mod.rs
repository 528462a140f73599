//! The plain data of the public API: what a caller asks for, and what comes back.

mod cancellation;
mod chat;
mod embedding;
mod event;
mod options;
mod request;
mod response;
mod stats;

pub use cancellation::Cancellation;
pub use chat::*;
pub use embedding::{EmbedRequest, Embeddings};
pub use event::*;
pub use options::*;
pub use request::*;
pub use response::*;
pub use stats::*;

/// A token's number in the model's vocabulary.
pub type TokenId = u32;
