//! The actors that drive a device: [`scheduler`], [`blocks`], [`stream`] and [`prefetcher`].
//!
//! Each is a [`Machine`]: a message and the time go in, effects come out. None has a clock, a thread or a lock, so the
//! [`shell`] that runs them in production and a seeded simulator run the very same code. They know nothing of text,
//! of HTTP, or of which model or device they serve.
//!
//! Messages from one actor to another arrive in the order in which they were sent. Nothing else is assumed.

pub mod blocks;
mod depot;
pub mod grammar;
pub mod prefetcher;
mod request;
mod routes;
pub mod scheduler;
pub mod shell;
mod stats;
pub mod stream;
#[cfg(test)]
mod testing;
mod transfer;

pub use depot::Depot;
pub use request::{Failure, Finish, Request, Salt, SequenceId, Submission, SubmissionId, Terms, Update};
pub use routes::{BucketRoute, Demand, Launch, Routes};
pub use stats::{DepotStats, ExternalStats, SchedulerStats, StateStats, Stats};
pub use transfer::{BundleKey, Claim, Page, Transfer};

/// The time since the engine started.
pub type Time = std::time::Duration;

/// An actor's logic.
pub trait Machine {
    /// All that it can be told.
    type Message;
    /// All that it can ask for.
    type Effect;

    /// Takes one message, and appends what should happen because of it, in order.
    fn handle(&mut self, message: Self::Message, now: Time, effects: &mut Vec<Self::Effect>);
}
