//! The vocabulary in which a model is described ([`Op`], [`Graph`], [`Plan`]), the [`Device`] trait, and the back
//! ends that implement it. Nothing here knows of requests or of model names.

pub mod ascend;
pub mod conformance;
pub mod cpu;
mod device;
mod error;
mod graph;
mod ids;
mod notices;
mod op;
mod plan;
pub mod quantize;
pub mod reference;
pub mod sampling;
mod step;
mod topology;
mod transpose;
mod weight;

pub use device::*;
pub use error::*;
pub use graph::*;
pub use ids::*;
pub use notices::*;
pub use op::*;
pub use plan::*;
pub use step::*;
pub use topology::*;
pub use transpose::*;
pub use weight::*;
