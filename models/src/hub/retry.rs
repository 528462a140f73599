//! When a failed request is made again, and after what pause.

use std::time::Duration;

use crate::error::bail;
use crate::{Error, Result};

/// The pause doubles after each failure, up to the longest.
const FIRST_PAUSE: Duration = Duration::from_millis(if cfg!(test) { 1 } else { 1000 });
const LONGEST_PAUSE: Duration = Duration::from_secs(8);

/// Why a request brought no useful answer.
pub(super) enum Failure {
    /// No connection was made. Before a hub's first answer, this most likely means that there is no network.
    Unreachable(Error),
    /// Trying again may help.
    Passing(Error),
    /// The hub says how long to wait before trying again.
    Postponed(Error, Duration),
    Lasting(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Failure::Lasting(error)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Retries {
    /// Tries in a row that may bring nothing.
    attempts: u32,
    /// The most that a hub may ask us to wait.
    longest_wait: Duration,
}

impl Retries {
    /// For what a start cannot do without. Hugging Face counts requests in windows of five minutes.
    pub const PATIENT: Self = Self { attempts: 6, longest_wait: Duration::from_secs(600) };
    /// For a question about a cached model that can start without the answer.
    pub const BRIEF: Self = Self { attempts: 2, longest_wait: Duration::from_secs(30) };

    /// Repeats `attempt` while it fails in ways that may pass.
    pub fn run<T>(self, mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T> {
        let mut failures = 0;
        loop {
            let backoff = LONGEST_PAUSE.min(FIRST_PAUSE * (1 << failures));
            let (error, pause) = match attempt() {
                Ok(done) => return Ok(done),
                Err(Failure::Lasting(error)) => return Err(error),
                Err(Failure::Postponed(error, wait)) if wait > self.longest_wait => {
                    bail!("{error} (it asks for a pause of {} seconds)", wait.as_secs())
                }
                // The hub rounds its count of seconds down.
                Err(Failure::Postponed(error, wait)) => (error, wait + Duration::from_secs(1)),
                Err(Failure::Unreachable(error) | Failure::Passing(error)) => (error, backoff),
            };
            failures += 1;
            if failures == self.attempts {
                return Err(error);
            }
            tracing::warn!("trying again in {} s: {error}", pause.as_secs());
            std::thread::sleep(pause);
        }
    }
}
