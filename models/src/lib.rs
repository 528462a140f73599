//! Jumar's model architectures, configs and checkpoint formats.
//!
//! [`Model::open`] finds a model and reads its config. From the config alone comes a [`Graph`](jumar_devices::Graph),
//! and from the checkpoint a [`WeightSource`](jumar_devices::WeightSource) that answers for every tensor the graph
//! names. Nothing here knows of streams or devices.

mod adapter;
mod builder;
mod checkpoint;
mod classifier;
mod companions;
mod config;
mod dummy;
mod error;
mod export;
mod families;
mod gguf;
mod hub;
mod json;
mod layers;
mod location;
mod model;
mod pooling;
mod preprocessor;
mod progress;
mod quantizing;
mod random;
mod text_file;
mod views;
mod workers;

pub use adapter::{AdapterOptions, AdapterReader};
pub use classifier::Classifier;
pub use companions::named_templates;
pub use error::{Error, Result};
pub use export::{quantize, quantize_calibrated};
pub use gguf::{Gguf, TokenKind, Vocabulary};
pub use hub::{http_config, locate};
pub use json::read_json;
pub use location::Location;
pub use model::{DraftSource, Model, OpenOptions, Task};
pub use pooling::Pooling;
pub use preprocessor::{FRAME_SAMPLING, MAX_ASPECT, Preprocessor};
pub use random::random_model;
pub use text_file::read_text;
