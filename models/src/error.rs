//! Why a model cannot be used.

use std::fmt::Display;
use std::path::Path;

/// The result of opening, reading or saving a model.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// One message for the user, which names the file or value at fault and the way out.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    /// Messages quote files and hubs, whose control characters must not reach a terminal or a log.
    pub(crate) fn new(message: impl Display) -> Self {
        Self(message.to_string().replace(char::is_control, "\u{fffd}"))
    }

    pub(crate) fn at(path: &Path, problem: impl Display) -> Self {
        Self::new(format_args!("{}: {problem}", path.display()))
    }
}

impl From<Error> for jumar_devices::Error {
    fn from(error: Error) -> Self {
        Self::Checkpoint(error.0)
    }
}

impl From<jumar_devices::Error> for Error {
    fn from(error: jumar_devices::Error) -> Self {
        Self::new(error)
    }
}

/// Returns an [`Error`] with a formatted message.
macro_rules! bail {
    ($($message:tt)*) => {
        return Err($crate::Error::new(format_args!($($message)*)))
    };
}
pub(crate) use bail;

/// Names the file that an operation failed on.
pub(crate) trait At<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T, E: Display> At<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|problem| Error::at(path, problem))
    }
}

/// Whether a write failed for lack of room.
pub(crate) fn is_full(error: &std::io::Error) -> bool {
    matches!(error.kind(), std::io::ErrorKind::StorageFull | std::io::ErrorKind::QuotaExceeded)
}
