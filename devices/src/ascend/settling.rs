//! Keeps a mover away from the blocks of a step that has been answered, until the drafter too is done with them.
//!
//! The drafter's closing pass runs on after a step's answer, and the answer lets the scheduler have that step's blocks
//! copied or refilled. A mover's stream could wait for the latest pass, but by then that often belongs to the next step,
//! so each block would wait for a whole step. The host waits instead, and only for the pass that it must.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::Result;

/// Shared by a rank's watcher and its mover. It holds how the latest answered step has ended.
pub struct Settling(Mutex<Result<()>>);

impl Settling {
    pub fn new() -> Self {
        Self(Mutex::new(Ok(())))
    }

    /// Holds movers back during `settle`, which answers a step and then waits for its closing pass.
    pub fn during(&self, settle: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut outcome = self.lock();
        *outcome = settle();
        outcome.clone()
    }

    /// Returns once the device has done all the work of the steps that were answered before the call.
    pub fn wait(&self) -> Result<()> {
        self.lock().clone()
    }

    fn lock(&self) -> MutexGuard<'_, Result<()>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
