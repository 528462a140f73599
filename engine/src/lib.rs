//! Inference for Qwen3 dense and MoE models on Ascend NPUs and CPUs.

mod error;
mod settings;

pub use error::{Error, Result};
pub use settings::*;
