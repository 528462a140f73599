//! The one error type of the public API.

use jumar_actors::Failure;

/// The result of a call to the engine.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why the engine could not start, or could not serve a request. The texts are for people, and may change.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model, the device or the settings kept the engine from starting.
    #[error("{0}")]
    Startup(String),
    /// The request is at fault.
    #[error("{message}")]
    #[non_exhaustive]
    InvalidRequest {
        /// The field at fault, as OpenAI's API or vLLM's names it.
        field: &'static str,
        /// What is wrong with it.
        message: String,
    },
    /// Too many requests are waiting; try again later.
    #[error("{0}")]
    Overloaded(String),
    /// This request failed while it ran. The engine goes on.
    #[error("{0}")]
    Generation(String),
    /// The engine has stopped, and serves nothing more.
    #[error("{0}")]
    Stopped(String),
}

#[doc(hidden)]
impl From<jumar_devices::Error> for Error {
    fn from(error: jumar_devices::Error) -> Self {
        Error::Startup(error.to_string())
    }
}

#[doc(hidden)]
impl From<jumar_models::Error> for Error {
    fn from(error: jumar_models::Error) -> Self {
        Error::Startup(error.to_string())
    }
}

impl Error {
    /// What the caller is told of a sequence that ended early.
    pub(crate) fn of_sequence(failure: Failure) -> Self {
        match failure {
            Failure::Engine(cause) => Error::Stopped(cause),
            failure => Error::Generation(failure.to_string()),
        }
    }

    /// `complaint` goes on from the field's name, as in "must not be empty".
    pub(crate) fn invalid(field: &'static str, complaint: impl std::fmt::Display) -> Self {
        Error::InvalidRequest { field, message: format!("`{field}` {complaint}") }
    }
}
