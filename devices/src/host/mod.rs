//! What the kernel tells of the machine that we run on, for any back end.

pub(crate) mod cpus;
mod memory;

use std::path::Path;

pub use self::memory::memory;

/// A file that is absent reads as empty.
fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(path).unwrap_or_default()
}
