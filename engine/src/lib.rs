//! Inference for Qwen3 dense and MoE models on Ascend NPUs and CPUs.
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

#![warn(missing_docs)]

mod api;
mod builder;
mod compile;
mod engine;
mod error;
mod generation;
mod grammar;
mod offline;
mod prepare;
mod reply;
mod runtime;
mod settings;
mod start;
mod text;

pub use api::*;
pub use builder::EngineBuilder;
pub use engine::{Engine, EngineInfo};
pub use error::{Error, Result};
pub use generation::{Events, Generation};
pub use jumar_actors::Stats;
pub use jumar_devices::TokenId;
pub use prepare::Prepared;
pub use runtime::{Diagnosis, doctor};
pub use settings::*;
pub use text::Tokenizer;

/// What the simulation and the benchmarks need. It is no part of the API.
#[doc(hidden)]
pub mod internals {
    pub use crate::compile::{Compiler, check_collectives};
    pub use crate::reply::read_reply;
    pub use crate::runtime::{Runtime, decode_for_fuzzing as decode_control_frames};
}
