//! A stream with the scratch memory of the operators that run on it.

use std::sync::Arc;

use super::{Address, Buffer, Context, DataType, Operator, Prepared, Stream, Tensor};
use crate::Result;

/// Where pieces of device memory start. CANN asks for 64; its own allocator gives operators 512.
pub const ALIGNMENT: usize = 512;
/// Kernels work in units of 32 bytes and may touch one unit past the last.
pub const GUARD_BYTES: usize = 64;

/// Device memory that an operator may use as it likes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Workspace {
    /// Null if there is none.
    pub address: Address,
    /// Its size.
    pub bytes: usize,
}

/// A stream and its scratch memory. The stream runs its ops one after another, so each reuses the same scratch.
pub struct Queue {
    /// The stream.
    pub stream: Stream,
    /// The last is in use. Those that it has outgrown stay, because graphs and queued work still point into them;
    /// growth is geometric and stops once the largest step has been seen.
    scratch: Vec<Buffer>,
    used: usize,
}

impl Queue {
    /// A new stream, without scratch as yet.
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        Ok(Self { stream: Stream::new(context)?, scratch: Vec::new(), used: 0 })
    }

    /// Plans and queues an operator.
    pub fn launch(&mut self, operator: impl Operator) -> Result<()> {
        let prepared = Prepared::new(self.stream.context().api(), &operator)?;
        let workspace = self.workspace(prepared.workspace_bytes())?;
        prepared.run(workspace, &self.stream)
    }

    /// Scratch that lasts until [`Self::recycle`].
    pub fn temporary(&mut self, dtype: DataType, dims: &[usize]) -> Result<Tensor> {
        let bytes = dims.iter().product::<usize>() * dtype.bytes();
        let address = self.workspace(bytes)?.address;
        self.used += (bytes + GUARD_BYTES).next_multiple_of(ALIGNMENT);
        Ok(Tensor::new(address, dtype, dims))
    }

    /// Ends the life of all temporaries.
    pub fn recycle(&mut self) {
        self.used = 0;
    }

    /// Does some `work`, and then ends the life of the temporaries that it made.
    pub fn briefly<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let used = self.used;
        let outcome = work(self);
        self.used = used;
        outcome
    }

    /// Scratch for the next launch alone.
    pub fn workspace(&mut self, bytes: usize) -> Result<Workspace> {
        if bytes == 0 {
            return Ok(Workspace::default());
        }
        let needed = self.used + bytes + GUARD_BYTES;
        let present = self.scratch.last().map_or(0, Buffer::bytes);
        if needed > present {
            let size = needed.max(present + present / 2).next_multiple_of(2 << 20);
            self.scratch.push(Buffer::new(self.stream.context(), size, "the operators' workspace")?);
        }
        Ok(Workspace { address: self.scratch[self.scratch.len() - 1].address() + self.used, bytes })
    }
}
