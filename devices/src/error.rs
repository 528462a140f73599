//! What can go wrong on a device.

use std::any::Any;

/// The result of a device call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A device's failure. Each text names the cause and, where there is one, the way out.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The device, or a library that it needs, is absent or too old.
    #[error("{0}")]
    Unavailable(String),
    /// The device cannot run this model or these settings.
    #[error("{0}")]
    Unsupported(String),
    /// An allocation failed.
    #[error("{0}")]
    OutOfMemory(String),
    /// A tensor of the checkpoint is missing, misshapen or unreadable.
    #[error("{0}")]
    Checkpoint(String),
    /// A recording could not be made. The device is still sound, and the shape can run unrecorded.
    #[error("{0}")]
    Recording(String),
    /// The device failed, and nothing that it computes can be trusted any more.
    #[error("{0}")]
    Fault(String),
}

/// The text with which a thread panicked.
pub fn panic_text(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
