//! Inference for Qwen3 dense and MoE models on Ascend NPUs and CPUs.

#[allow(dead_code)]
mod api;
#[allow(dead_code)]
mod builder;
mod compile;
mod engine;
mod error;
#[allow(dead_code)]
mod runtime;
mod settings;

pub use api::*;
pub use builder::EngineBuilder;
pub use engine::*;
pub use compile::{Target, describe};
pub use error::{Error, Result};
pub use jumar_actors::Stats;
pub use jumar_devices::TokenId;
pub use runtime::{Diagnosis, doctor};
pub use settings::*;

/// What the simulation and the benchmarks need. It is no part of the API.
#[doc(hidden)]
pub mod internals {
    pub use crate::compile::{Compiler, check_collectives};
    pub use crate::runtime::{Runtime, decode_for_fuzzing as decode_control_frames};
}
