//! CANN's C interface, loaded at run time: the declarations, and owning types around its handles.
//!
//! Only this module and [`atb`](super::atb) call foreign code. Device memory is not the host's, so a wrong
//! [`Address`] gives a device fault and not undefined behaviour, and queueing work on it is safe.

mod api;
mod claims;
mod collective;
mod descriptors;
mod handles;
mod install;
mod launch;
pub mod operators;
mod queue;
mod release;
mod tensor;

pub use api::{Api, Failure, Handle, Purpose};
pub use claims::Claims;
pub use collective::Communicator;
pub use descriptors::Descriptors;
pub use handles::{Buffer, Context, Event, Graph, Pinned, Stream};
pub use install::Install;
pub use launch::{List, Operator, Prepared, Scalar};
pub use queue::{ALIGNMENT, GUARD_BYTES, Queue, Workspace};
pub use release::Release;
pub use tensor::{Address, DataType, Tensor};
