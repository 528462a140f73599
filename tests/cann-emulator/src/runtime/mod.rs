//! CANN's runtime: devices, memory, streams, events and graphs.
//!
//! Host calls only queue tasks. A device's workers run them later, and check each against the order that the caller
//! has really established, so that a missing wait is an error on every run and not just on an unlucky one.

mod capture;
mod copy;
mod device;
mod event;
mod graph;
mod machine;
mod memory;
mod order;
mod pages;
mod stream;
mod worker;

pub use capture::*;
pub use copy::*;
pub use event::*;
pub use graph::*;
pub use machine::*;
pub use memory::*;
pub use stream::*;

pub(crate) use device::{Current, Device};
pub(crate) use memory::Span;
pub(crate) use order::{Access, Kernel, Kind, Region};
pub(crate) use pages::POISON;
