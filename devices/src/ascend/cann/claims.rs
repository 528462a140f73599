//! Keeps each device's first context for as long as any back end lives.
//!
//! CANN resets a device when its last context is given back, yet its operator library goes on using an address that it
//! took from the first. Without this, that would happen between the self-check and serving.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::{Context, Install};
use crate::Result;

/// The devices that this process has taken.
#[derive(Default)]
pub struct Claims(Mutex<Vec<Arc<Context>>>);

impl Claims {
    /// Those that another back end holds, or else none as yet.
    pub fn shared() -> Arc<Self> {
        static CURRENT: Mutex<Weak<Claims>> = Mutex::new(Weak::new());
        let mut current = CURRENT.lock().unwrap_or_else(PoisonError::into_inner);
        let claims = current.upgrade().unwrap_or_default();
        *current = Arc::downgrade(&claims);
        claims
    }

    /// Takes a device and binds this thread to it.
    pub fn open(&self, install: &'static Install, device: usize) -> Result<Arc<Context>> {
        let context = Context::open(install, device)?;
        let mut held = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if held.iter().all(|first| first.device() != device) {
            held.push(context.clone());
        }
        Ok(context)
    }
}
