//! Moves bytes to the device through two pinned buffers, one filled while the other is copied.

use std::sync::Arc;

use crate::Result;
use crate::ascend::PATIENCE;
use crate::ascend::cann::{Address, Buffer, Context, DataType, Event, Pinned, Queue, Tensor};

/// Large enough for the link to reach its full rate.
const STAGE_BYTES: usize = 4 << 20;

/// A tensor with memory of its own.
#[derive(Clone)]
pub struct Constant {
    /// The view that operators take.
    pub tensor: Tensor,
    _buffer: Arc<Buffer>,
}

impl Constant {
    /// Allocates a dense tensor for `what`, uninitialised.
    pub fn new(context: &Arc<Context>, dtype: DataType, dims: &[usize], what: &str) -> Result<Self> {
        Self::like(context, Tensor::new(Address::default(), dtype, dims), what)
    }

    /// Allocates a tensor with the shape and layout of another.
    pub fn like(context: &Arc<Context>, mut tensor: Tensor, what: &str) -> Result<Self> {
        let buffer = Buffer::new(context, tensor.bytes(), what)?;
        tensor.address = buffer.address();
        Ok(Self { tensor, _buffer: Arc::new(buffer) })
    }

    /// Another view of the same memory.
    pub fn viewed(mut self, view: impl FnOnce(Tensor) -> Tensor) -> Self {
        self.tensor = view(self.tensor);
        self
    }
}

/// The way to the device during set-up.
pub struct Uploader {
    /// Its own stream, for work on what it has copied.
    pub queue: Queue,
    /// Each with the event that marks the end of its last copy.
    stages: [(Pinned, Event); 2],
    /// The longest run of zeros that weights share.
    zeros: Option<Constant>,
}

impl Uploader {
    /// Pins the buffers.
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let queue = Queue::new(context)?;
        let stage = || -> Result<_> {
            let free = Event::new(context)?;
            queue.stream.record(&free)?;
            Ok((Pinned::new(context, STAGE_BYTES)?, free))
        };
        let stages = [stage()?, stage()?];
        Ok(Self { queue, stages, zeros: None })
    }

    /// The device.
    pub fn context(&self) -> Arc<Context> {
        self.queue.stream.context().clone()
    }

    /// Queues the copying of `bytes`. The target must be kept until [`Self::finish`].
    pub fn write(&mut self, target: Address, bytes: &[u8]) -> Result<()> {
        for (index, chunk) in bytes.chunks(STAGE_BYTES).enumerate() {
            self.stages.swap(0, 1);
            let (pinned, free) = &mut self.stages[0];
            if !free.reached_within(PATIENCE)? {
                return Err(crate::Error::Fault(format!("a copy to the NPU took more than {PATIENCE:?}")));
            }
            let staged = &mut pinned.bytes_mut()[..chunk.len()];
            staged.copy_from_slice(chunk);
            // SAFETY: the stage is next touched after its event, and dropped after the stream has finished.
            unsafe { self.queue.stream.upload(staged, target + index * STAGE_BYTES) }?;
            self.queue.stream.record(free)?;
        }
        Ok(())
    }

    /// Waits until all that was written is on the device.
    pub fn finish(&self) -> Result<()> {
        self.queue.stream.finish(PATIENCE)
    }

    /// A dense tensor with these bytes.
    pub fn constant(&mut self, dtype: DataType, dims: &[usize], bytes: &[u8], what: &str) -> Result<Constant> {
        let constant = Constant::new(&self.context(), dtype, dims, what)?;
        self.write(constant.tensor.address, bytes)?;
        self.finish()?;
        Ok(constant)
    }

    /// A dense tensor of zeros that nothing writes to, so that it can share its memory with others.
    pub fn shared_zeros(&mut self, dtype: DataType, dims: &[usize]) -> Result<Constant> {
        let bytes = Tensor::new(Address::default(), dtype, dims).bytes();
        let zeros = match self.zeros.take().filter(|zeros| zeros.tensor.bytes() >= bytes) {
            Some(zeros) => zeros,
            None => self.zeros(dtype, dims, "the weights")?,
        };
        Ok(self.zeros.insert(zeros).clone().viewed(|zeros| Tensor::new(zeros.address, dtype, dims)))
    }

    /// A dense tensor with these numbers, in f32.
    pub fn floats(&mut self, dims: &[usize], numbers: &[f32], what: &str) -> Result<Constant> {
        let bytes: Vec<u8> = numbers.iter().flat_map(|number| number.to_le_bytes()).collect();
        self.constant(DataType::F32, dims, &bytes, what)
    }

    /// A dense tensor of zeros.
    pub fn zeros(&self, dtype: DataType, dims: &[usize], what: &str) -> Result<Constant> {
        let constant = Constant::new(&self.context(), dtype, dims, what)?;
        self.queue.stream.zero(constant.tensor.address, constant.tensor.bytes())?;
        self.finish()?;
        Ok(constant)
    }
}

impl Drop for Uploader {
    fn drop(&mut self) {
        let context = self.queue.stream.context();
        if !context.is_abandoned() && self.finish().is_err() {
            context.abandon();
        }
    }
}
