//! Owning types for a device, its memory, streams, events and graphs.
//!
//! CANN frees at once, without waiting for queued work. So an owner first waits for its streams and then drops what
//! they used, or else it [abandons](Context::abandon) the device and nothing is freed.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use super::api::*;
use super::{Address, Install};
use crate::{Error, Memory, Result};

/// A claim on one device. Every handle keeps it alive.
pub struct Context {
    install: &'static Install,
    device: usize,
    raw: Handle,
    abandoned: AtomicBool,
}

impl Context {
    /// Takes a device and binds this thread to it.
    pub fn open(install: &'static Install, device: usize) -> Result<Arc<Self>> {
        let mut raw = Handle::default();
        // SAFETY: `raw` outlives the call.
        unsafe {
            install.api.aclrtSetDevice(device as i32).and_then(|()| install.api.aclrtGetCurrentContext(&mut raw))
        }
        .map_err(|failure| Error::Fault(format!("cannot take NPU {device}: {failure}. See `npu-smi info`")))?;
        Ok(Arc::new(Self { install, device, raw, abandoned: AtomicBool::new(false) }))
    }

    /// Binds another thread to the device.
    pub fn enter(&self) -> Result<()> {
        // SAFETY: the context lives as long as `self`.
        Ok(unsafe { self.api().aclrtSetCurrentContext(self.raw) }?)
    }

    /// CANN's functions.
    pub fn api(&self) -> &'static Api {
        &self.install.api
    }

    /// The device's number among the visible ones.
    pub fn device(&self) -> usize {
        self.device
    }

    /// The device's memory, as the driver counts it.
    pub fn memory(&self) -> Result<Memory> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: both numbers outlive the call.
        unsafe { self.api().aclrtGetMemInfo(ACL_HBM_MEM, &mut free, &mut total) }?;
        Ok(Memory { free, total })
    }

    /// Leaves everything to the driver's clean-up at exit: on a stuck device, freeing would hang or be unsafe.
    pub fn abandon(&self) {
        self.abandoned.store(true, Ordering::Release);
    }

    /// Whether [`Self::abandon`] has been called.
    pub fn is_abandoned(&self) -> bool {
        self.abandoned.load(Ordering::Acquire)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if !self.is_abandoned() {
            // SAFETY: it undoes this value's aclrtSetDevice, and no handle is left.
            report(unsafe { self.api().aclrtResetDevice(self.device as i32) });
        }
    }
}

fn report(outcome: Result<(), Failure>) {
    if let Err(failure) = outcome {
        tracing::warn!("while releasing an NPU, {failure}");
    }
}

type Release = unsafe fn(&Api, Handle) -> Result<(), Failure>;

/// A handle and the call that releases it.
pub(super) struct Owned {
    pub context: Arc<Context>,
    pub raw: Handle,
    release: Release,
}

impl Owned {
    /// # Safety
    /// On success, `create` must have written a handle that `release` frees.
    pub unsafe fn new(
        context: &Arc<Context>,
        create: impl FnOnce(&Api, *mut Handle) -> Result<(), Failure>,
        release: Release,
    ) -> Result<Self, Failure> {
        let mut raw = Handle::default();
        create(context.api(), &mut raw)?;
        Ok(Self { context: context.clone(), raw, release })
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        if !self.context.is_abandoned() {
            // SAFETY: `new` paired the handle with this call, and it is released only here.
            report(unsafe { (self.release)(self.context.api(), self.raw) });
        }
    }
}

/// Device memory.
pub struct Buffer {
    owned: Owned,
    bytes: usize,
}

impl Buffer {
    /// Allocates uninitialised memory for `what`, which an error names.
    pub fn new(context: &Arc<Context>, bytes: usize, what: &str) -> Result<Self> {
        // SAFETY: aclrtFree undoes aclrtMalloc.
        let owned = unsafe {
            Owned::new(
                context,
                |api, raw| api.aclrtMalloc(raw, bytes.max(1), ACL_MEM_MALLOC_HUGE_FIRST),
                Api::aclrtFree,
            )
        };
        owned.map(|owned| Self { owned, bytes }).map_err(|failure| {
            if !failure.is(ACL_ERROR_RT_MEMORY_ALLOCATION) {
                return failure.into();
            }
            let free = context.memory().map_or(0, |memory| memory.free >> 20);
            Error::OutOfMemory(format!(
                "NPU {} has {free} MiB of memory free, too little for {what} ({} MiB). Stop other programs on it, \
                 lower --gpu-memory-utilization or --max-num-batched-tokens, or raise --tensor-parallel-size",
                context.device(),
                bytes.div_ceil(1 << 20),
            ))
        })
    }

    /// Its first byte.
    pub fn address(&self) -> Address {
        Address(self.owned.raw.0)
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

/// Host memory that the device can copy to and from while the host does something else.
pub struct Pinned {
    owned: Owned,
    bytes: usize,
}

impl Pinned {
    /// Allocates zeroed memory.
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        // SAFETY: aclrtFreeHost undoes aclrtMallocHost.
        let owned =
            unsafe { Owned::new(context, |api, raw| api.aclrtMallocHost(raw, bytes.max(1)), Api::aclrtFreeHost) }
                .map_err(|failure| Error::OutOfMemory(format!("cannot pin {bytes} bytes of host memory: {failure}")))?;
        // SAFETY: the allocation has that many bytes.
        unsafe { (owned.raw.0 as *mut u8).write_bytes(0, bytes) };
        Ok(Self { owned, bytes })
    }

    /// Makes room for `bytes`, at the cost of the contents. No copy may be in flight.
    pub fn reserve(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.bytes {
            *self = Self::new(&self.owned.context, bytes.next_power_of_two())?;
        }
        Ok(())
    }

    /// The contents.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: `new` initialised them, and whoever starts a copy into them promises to wait for it first.
        unsafe { std::slice::from_raw_parts(self.owned.raw.0 as *const u8, self.bytes) }
    }

    /// The contents, to be filled.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.owned.raw.0 as *mut u8, self.bytes) }
    }
}

/// A point in a stream's work.
pub struct Event(Owned);

impl Event {
    /// An event that can be recorded again and again. A wait binds to the latest record.
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        Self::reusable(context, ACL_EVENT_SYNC)
    }

    /// An event that notes when it was reached.
    pub fn timed(context: &Arc<Context>) -> Result<Self> {
        Self::reusable(context, ACL_EVENT_TIME_LINE)
    }

    fn reusable(context: &Arc<Context>, flag: u32) -> Result<Self> {
        // SAFETY: aclrtDestroyEvent frees every kind of event.
        Ok(Self(unsafe {
            Owned::new(context, |api, raw| api.aclrtCreateEventExWithFlag(raw, flag), Api::aclrtDestroyEvent)
        }?))
    }

    /// An event for which a replayed graph waits until a stream outside the graph records it.
    pub fn external(context: &Arc<Context>) -> Result<Self> {
        Self::blocking(context, ACL_EVENT_EXTERNAL)
    }

    /// An event for which a stream waits even if the record has yet to be queued. It must be reset after each wait.
    pub fn gate(context: &Arc<Context>) -> Result<Self> {
        Self::blocking(context, ACL_EVENT_SYNC)
    }

    fn blocking(context: &Arc<Context>, flag: u32) -> Result<Self> {
        // SAFETY: aclrtDestroyEvent frees every kind of event.
        Ok(Self(unsafe {
            Owned::new(context, |api, raw| api.aclrtCreateEventWithFlag(raw, flag), Api::aclrtDestroyEvent)
        }?))
    }

    /// Whether the latest record has been reached by now.
    pub fn is_reached(&self) -> Result<bool> {
        let mut status = 0;
        // SAFETY: the event is alive, and `status` outlives the call.
        unsafe { self.0.context.api().aclrtQueryEventStatus(self.0.raw, &mut status) }?;
        Ok(status == ACL_EVENT_RECORDED_STATUS_COMPLETE)
    }

    /// Waits for the latest record, and tells whether it was reached in time.
    pub fn reached_within(&self, timeout: Duration) -> Result<bool> {
        // SAFETY: the event is alive.
        match unsafe { self.0.context.api().aclrtSynchronizeEventWithTimeout(self.0.raw, milliseconds(timeout)) } {
            Err(failure) if failure.is(ACL_ERROR_RT_EVENT_SYNC_TIMEOUT) => Ok(false),
            outcome => Ok(outcome.map(|()| true)?),
        }
    }

    /// The time between two timed events that have been reached.
    pub fn until(&self, later: &Event) -> Result<Duration> {
        let mut milliseconds = 0.0;
        // SAFETY: both events are alive, and the number outlives the call.
        unsafe { self.0.context.api().aclrtEventElapsedTime(&mut milliseconds, self.0.raw, later.0.raw) }?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1000.0).unwrap_or_default())
    }
}

fn milliseconds(timeout: Duration) -> i32 {
    timeout.as_millis().try_into().unwrap_or(i32::MAX)
}

/// Captured work.
pub struct Graph(Owned);

/// A queue of the device.
pub struct Stream(Owned);

impl Stream {
    /// A stream that stops at its first failed task, where CANN's default is to compute on with the wreckage.
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        // SAFETY: aclrtDestroyStream undoes aclrtCreateStream.
        let owned = unsafe { Owned::new(context, |api, raw| api.aclrtCreateStream(raw), Api::aclrtDestroyStream) }?;
        // SAFETY: the stream is alive.
        unsafe { context.api().aclrtSetStreamFailureMode(owned.raw, ACL_STOP_ON_FAILURE) }?;
        Ok(Self(owned))
    }

    /// The device that it belongs to.
    pub fn context(&self) -> &Arc<Context> {
        &self.0.context
    }

    /// What CANN knows it by.
    pub fn raw(&self) -> Handle {
        self.0.raw
    }

    fn api(&self) -> &'static Api {
        self.0.context.api()
    }

    /// Waits for all its work.
    pub fn finish(&self, timeout: Duration) -> Result<()> {
        // SAFETY: the stream is alive.
        Ok(unsafe { self.api().aclrtSynchronizeStreamWithTimeout(self.raw(), milliseconds(timeout)) }?)
    }

    /// Makes `event` stand for the work queued so far.
    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both are alive.
        Ok(unsafe { self.api().aclrtRecordEvent(event.0.raw, self.raw()) }?)
    }

    /// Holds later work back until `event` has been reached.
    pub fn wait(&self, event: &Event) -> Result<()> {
        // SAFETY: both are alive.
        Ok(unsafe { self.api().aclrtStreamWaitEvent(self.raw(), event.0.raw) }?)
    }

    /// Makes a gate or an external event ready for its next use.
    pub fn reset(&self, event: &Event) -> Result<()> {
        // SAFETY: both are alive.
        Ok(unsafe { self.api().aclrtResetEvent(event.0.raw, self.raw()) }?)
    }

    /// Queues a copy to the device.
    ///
    /// # Safety
    /// `source` must be part of a [`Pinned`] that is neither changed nor dropped until the stream has passed the copy.
    pub unsafe fn upload(&self, source: &[u8], target: Address) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer(Address(source.as_ptr() as usize), target, source.len(), ACL_MEMCPY_HOST_TO_DEVICE) }
    }

    /// Queues a copy from the device.
    ///
    /// # Safety
    /// `target` must be part of a [`Pinned`] that is neither used nor dropped until the stream has passed the copy.
    pub unsafe fn download(&self, source: Address, target: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer(source, Address(target.as_mut_ptr() as usize), target.len(), ACL_MEMCPY_DEVICE_TO_HOST) }
    }

    /// Queues a copy within the device.
    pub fn copy(&self, source: Address, target: Address, bytes: usize) -> Result<()> {
        // SAFETY: no host memory takes part.
        unsafe { self.transfer(source, target, bytes, ACL_MEMCPY_DEVICE_TO_DEVICE) }
    }

    unsafe fn transfer(&self, source: Address, target: Address, bytes: usize, kind: i32) -> Result<()> {
        if bytes > 0 {
            // SAFETY: the caller keeps the host's side valid.
            unsafe { self.api().aclrtMemcpyAsync(target, bytes, source, bytes, kind, self.raw()) }?;
        }
        Ok(())
    }

    /// Queues the zeroing of device memory. CANN copies the zeros from the host, so this is for set-up only.
    pub fn zero(&self, target: Address, bytes: usize) -> Result<()> {
        // SAFETY: no host memory takes part.
        Ok(unsafe { self.api().aclrtMemsetAsync(target, bytes, 0, bytes, self.raw()) }?)
    }

    /// Queues the loading of device memory into the L2 cache.
    pub fn prefetch(&self, source: Address, bytes: usize) -> Result<()> {
        // SAFETY: no host memory takes part.
        Ok(unsafe { self.api().aclrtCmoAsync(source, bytes, ACL_RT_CMO_TYPE_PREFETCH, self.raw()) }?)
    }

    /// Starts to capture this stream's work, and that of streams that wait for it.
    ///
    /// The mode is the relaxed one, because an operator's first launch loads its kernel with blocking copies, and
    /// because other ranks' threads must not be restricted.
    pub fn begin_capture(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        Ok(unsafe { self.api().aclmdlRICaptureBegin(self.raw(), ACL_MODEL_RI_CAPTURE_MODE_RELAXED) }?)
    }

    /// Ends the capture, also when it has failed.
    pub fn end_capture(&self) -> Result<Graph> {
        // SAFETY: aclmdlRIDestroy frees what aclmdlRICaptureEnd gives.
        Ok(Graph(unsafe {
            Owned::new(self.context(), |api, raw| api.aclmdlRICaptureEnd(self.raw(), raw), Api::aclmdlRIDestroy)
        }?))
    }

    /// Queues a graph.
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: both are alive.
        Ok(unsafe { self.api().aclmdlRIExecuteAsync(graph.0.raw, self.raw()) }?)
    }

    /// Captures what `launch` queues as a group that can be updated. The group lives as long as its graph.
    pub fn capture_group(&self, launch: impl FnOnce() -> Result<()>) -> Result<Handle> {
        // SAFETY: the stream is alive.
        unsafe { self.api().aclmdlRICaptureTaskGrpBegin(self.raw()) }?;
        let launched = launch();
        let mut group = Handle::default();
        // SAFETY: the stream is alive, and `group` outlives the call.
        let ended = unsafe { self.api().aclmdlRICaptureTaskGrpEnd(self.raw(), &mut group) };
        launched?;
        Ok(ended.map(|()| group)?)
    }

    /// Replaces a group's tasks with those that `launch` queues.
    ///
    /// # Safety
    /// The group's graph must be alive.
    pub unsafe fn update_group(&self, group: Handle, launch: impl FnOnce() -> Result<()>) -> Result<()> {
        // A device has one open update at a time, and two engines of a process may share it.
        static UPDATES: [Mutex<()>; 16] = [const { Mutex::new(()) }; _];
        let _turn = UPDATES[self.context().device() % UPDATES.len()].lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the stream is alive, and so is the group, by the caller's promise.
        unsafe { self.api().aclmdlRICaptureTaskUpdateBegin(self.raw(), group) }?;
        let launched = launch();
        // SAFETY: the stream is alive.
        let ended = unsafe { self.api().aclmdlRICaptureTaskUpdateEnd(self.raw()) };
        launched?;
        Ok(ended?)
    }
}
