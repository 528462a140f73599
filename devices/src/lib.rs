//! The vocabulary in which a model is described ([`Op`], [`Graph`], [`Plan`]), the [`Device`] trait, and the back
//! ends that implement it. Nothing here knows of requests or of model names.

pub mod ascend;
mod capabilities;
pub mod conformance;
pub mod cpu;
mod device;
mod error;
pub mod host;
mod ir;
mod notices;
pub mod quantize;
pub mod reference;
pub mod sampling;
pub mod simd;
mod topology;
mod transpose;

pub use capabilities::*;
pub use device::*;
pub use error::*;
pub use ir::*;
pub use notices::*;
pub use topology::*;
pub use transpose::*;
