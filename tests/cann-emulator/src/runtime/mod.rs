//! CANN's runtime: devices, memory, streams, events and graphs.
//!
//! Host calls only queue tasks. A device's workers run them later, and check each against the order that the caller
//! has really established, so that a missing wait is an error on every run and not just on an unlucky one.

pub mod capture;
pub mod copy;
mod device;
pub mod event;
pub mod graph;
pub mod machine;
pub mod memory;
mod order;
mod pages;
pub mod stream;
mod worker;

pub(crate) use device::{Current, Device};
pub(crate) use memory::Span;
pub(crate) use order::{Access, Kernel, Kind, Region};
pub(crate) use pages::POISON;
