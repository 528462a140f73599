//! HCCL: communicators, and collectives as tasks on streams.
//!
//! `HcclGetRootInfo` starts a hub, and the root info names its Unix socket. Every rank connects to that, whether it
//! is a thread of this process or another process on this host.

mod config;
mod hub;
mod wire;

use std::collections::BTreeMap;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

pub use self::config::Config;
use self::wire::{Collective, Member, Request};
use crate::abi::{self, Handle, Out, Status, array, lock};
use crate::error::{Error, Result, code};
use crate::runtime::{self, Access, Current, Device, Kernel, Kind};
use crate::settings::Family;

/// A communicator takes twice HCCL_BUFFSIZE, 400 MiB of a 64 GiB device. Emulated devices give the same share.
const BUFFER_SHARE: usize = 160;

/// What rank 0 sends to the others.
#[repr(C)]
#[derive(Clone)]
pub struct RootInfo(pub [u8; 4108]);

struct Communicator {
    device: Arc<Device>,
    member: Member,
    /// The order check lets only one collective use it at a time.
    link: UnixStream,
    on_vector_cores: bool,
    captured: AtomicU64,
    /// The first failure, which is final.
    failure: OnceLock<Error>,
}

static COMMUNICATORS: Mutex<BTreeMap<Handle, Arc<Communicator>>> = Mutex::new(BTreeMap::new());

impl Communicator {
    fn get(handle: Handle) -> Result<Arc<Self>> {
        let communicator = lock(&COMMUNICATORS).get(&handle).cloned();
        communicator.ok_or_else(|| error!(HCCL_POINTER, "the communicator is NULL or was destroyed"))
    }

    fn connect(device: Arc<Device>, root: &RootInfo, rank: u32, ranks: u32) -> Result<Self> {
        require!(rank < ranks, HCCL_PARAMETER, "there is no rank {rank} of {ranks}");
        let settings = &device.settings;
        let readable = !(settings.no_root_info_file && settings.family == Family::Ascend950);
        require!(readable, HCCL_INTERNAL, "RootInfoDetect failed");
        let on_vector_cores = settings.vector_collectives;
        let member = Member { rank, ranks, process: std::process::id(), device: device.id as u32 };
        let link = hub::connect(root, member)?;
        Ok(Self { device, member, link, on_vector_cores, captured: AtomicU64::new(0), failure: OnceLock::new() })
    }

    /// Waits until every rank has connected.
    fn establish(self) -> Result<Handle> {
        wire::receive_reply(&self.link)?;
        self.device.charge(self.buffer_bytes());
        let handle = Handle::fresh();
        lock(&COMMUNICATORS).insert(handle, Arc::new(self));
        Ok(handle)
    }

    fn buffer_bytes(&self) -> isize {
        (self.device.settings.memory / BUFFER_SHARE) as isize
    }

    fn exchange(&self, request: Request, data: &[u8]) -> Result<Vec<u8>> {
        let reply = self.failure.get().cloned().map_or(Ok(()), Err).and_then(|()| {
            // If this fails, the hub has gone and left its reason to be read.
            let _ = wire::send(&self.link, &request.words(), data);
            wire::receive_reply(&self.link)
        });
        reply.map_err(|error| Error { code: code::COLLECTIVE_FAILED, ..self.failure.get_or_init(|| error).clone() })
    }
}

/// [`abi::entry`] with HCCL's own codes for the runtime's errors.
fn entry(symbol: &'static str, body: impl FnOnce() -> Result) -> Status {
    abi::entry(symbol, || {
        body().map_err(|error| match error.code {
            code::BAD_PARAMETER | code::BAD_DEVICE => Error { code: code::HCCL_PARAMETER, ..error },
            100.. => Error { code: code::HCCL_RUNTIME, ..error },
            _ => error,
        })
    })
}

fn given<T>(pointer: Option<T>) -> Result<T> {
    pointer.ok_or_else(|| error!(HCCL_POINTER, "a pointer is NULL"))
}

fn collective(symbol: &'static str, [from, to]: [usize; 2], request: Request, comm: Handle, stream: Handle) -> Status {
    entry(symbol, || {
        let communicator = Communicator::get(comm)?;
        let current = Current::get()?;
        let settings = &current.device.settings;
        let ranks = communicator.member.ranks;
        require!(from != 0 && to != 0 && stream != Handle::NULL, HCCL_POINTER, "a buffer or the stream is NULL");
        require!(
            Arc::ptr_eq(&current.device, &communicator.device),
            HCCL_PARAMETER,
            "the communicator is another device's"
        );
        request.check(settings.family, ranks)?;
        let aligned = (from | to).is_multiple_of(request.dtype()?.size());
        require!(aligned, HCCL_PARAMETER, "a buffer is not aligned to its elements");
        if request.count == 0 {
            return Ok(());
        }
        let [sent, received] = request.bytes(ranks)?;
        let from = current.device.span(from, sent)?;
        let to = current.device.span(to, received)?;
        let captured = current.is_capturing(stream)?.then(|| communicator.captured.fetch_add(1, Ordering::Relaxed) + 1);
        let request = Request { capture: captured.unwrap_or(0), ..request };
        let dry = settings.dry;
        let timed = settings.layer_time.is_some();
        let on_vector_cores = communicator.on_vector_cores;
        let source = from.clone();
        let target = to.clone();
        let spans = [(&from, Access::Read), (&to, Access::Write)];
        let mut kernel = Kernel::over(symbol, Kind::Collective, &spans, move || {
            if !dry {
                target.write(0, &communicator.exchange(request, source.bytes())?);
            } else if timed {
                communicator.exchange(request, &[])?;
            }
            Ok(())
        });
        // Ranks can only agree on the order of a communicator's collectives if each rank orders its own.
        kernel.regions.push(comm.as_region());
        // Two communicators must not use a device's vector cores at once.
        kernel.regions.extend(on_vector_cores.then(|| current.device.default_context.as_region()));
        current.submit(stream, kernel)
    })
}

/// Starts the hub of one communicator, and writes how to reach it.
#[unsafe(no_mangle)]
pub extern "C" fn HcclGetRootInfo(root: Out<RootInfo>) -> Status {
    entry("HcclGetRootInfo", || {
        *given(root)? = hub::start(Current::get()?.device.settings.clone())?;
        Ok(())
    })
}

/// Joins a communicator with this thread's device, and blocks until all its ranks have.
#[unsafe(no_mangle)]
pub extern "C" fn HcclCommInitRootInfo(ranks: u32, root: Option<&RootInfo>, rank: u32, comm: Out<Handle>) -> Status {
    entry("HcclCommInitRootInfo", || {
        let comm = given(comm)?;
        *comm = Communicator::connect(Current::get()?.device, given(root)?, rank, ranks)?.establish()?;
        Ok(())
    })
}

/// [`HcclCommInitRootInfo`] with a config.
#[unsafe(no_mangle)]
pub extern "C" fn HcclCommInitRootInfoConfig(
    ranks: u32,
    root: Option<&RootInfo>,
    rank: u32,
    config: Option<&Config>,
    comm: Out<Handle>,
) -> Status {
    entry("HcclCommInitRootInfoConfig", || {
        let comm = given(comm)?;
        let device = Current::get()?.device;
        let wanted = given(config)?.wants_vector_cores(device.settings.family)?;
        let mut communicator = Communicator::connect(device, given(root)?, rank, ranks)?;
        communicator.on_vector_cores = wanted.unwrap_or(communicator.on_vector_cores);
        *comm = communicator.establish()?;
        Ok(())
    })
}

/// Makes one communicator over devices of this process, each of which has been set.
///
/// # Safety
/// `devices` and `comms` each have `ranks` elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclCommInitAll(ranks: u32, devices: *const i32, comms: *mut Handle) -> Status {
    entry("HcclCommInitAll", || {
        require!(ranks > 0 && !devices.is_null() && !comms.is_null(), HCCL_POINTER, "an array is NULL or empty");
        // SAFETY: the caller's promise.
        let devices = unsafe { array(devices, ranks.into()) }?;
        let devices = devices.iter().map(|&id| runtime::machine::open_device(id)).collect::<Result<Vec<_>>>()?;
        let root = hub::start(devices[0].settings.clone())?;
        let joined = (0..).zip(devices).map(|(rank, device)| Communicator::connect(device, &root, rank, ranks));
        for (rank, communicator) in joined.collect::<Result<Vec<_>>>()?.into_iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { comms.add(rank).write(communicator.establish()?) };
        }
        Ok(())
    })
}

/// Leaves a communicator. Any later collective on it, on any rank, fails.
#[unsafe(no_mangle)]
pub extern "C" fn HcclCommDestroy(comm: Handle) -> Status {
    entry("HcclCommDestroy", || {
        let communicator = Communicator::get(comm)?;
        lock(&COMMUNICATORS).remove(&comm);
        communicator.failure.get_or_init(|| error!(HCCL_POINTER, "the communicator was destroyed"));
        // It fails only if the hub has already closed the link.
        let _ = communicator.link.shutdown(Shutdown::Both);
        communicator.device.charge(-communicator.buffer_bytes());
        Ok(())
    })
}

/// Writes the code of the communicator's first failed collective, or 0.
#[unsafe(no_mangle)]
pub extern "C" fn HcclGetCommAsyncError(comm: Handle, result: Out<Status>) -> Status {
    entry("HcclGetCommAsyncError", || {
        *given(result)? = Communicator::get(comm)?.failure.get().map_or(0, |failure| failure.code);
        Ok(())
    })
}

/// Queues a reduction of `count` elements, which every rank receives.
#[unsafe(no_mangle)]
pub extern "C" fn HcclAllReduce(
    from: usize,
    to: usize,
    count: u64,
    dtype: u32,
    op: u32,
    comm: Handle,
    stream: Handle,
) -> Status {
    collective("HcclAllReduce", [from, to], Request::new(Collective::AllReduce, count, dtype, op), comm, stream)
}

/// Queues gathering `count` elements from each rank, in rank order.
#[unsafe(no_mangle)]
pub extern "C" fn HcclAllGather(
    from: usize,
    to: usize,
    count: u64,
    dtype: u32,
    comm: Handle,
    stream: Handle,
) -> Status {
    collective("HcclAllGather", [from, to], Request::new(Collective::AllGather, count, dtype, 0), comm, stream)
}

/// Queues a reduction of which each rank receives its own `count` elements.
#[unsafe(no_mangle)]
pub extern "C" fn HcclReduceScatter(
    from: usize,
    to: usize,
    count: u64,
    dtype: u32,
    op: u32,
    comm: Handle,
    stream: Handle,
) -> Status {
    collective("HcclReduceScatter", [from, to], Request::new(Collective::ReduceScatter, count, dtype, op), comm, stream)
}

/// Queues copying the root's `count` elements to every rank.
#[unsafe(no_mangle)]
pub extern "C" fn HcclBroadcast(
    buffer: usize,
    count: u64,
    dtype: u32,
    root: u32,
    comm: Handle,
    stream: Handle,
) -> Status {
    collective("HcclBroadcast", [buffer; 2], Request::new(Collective::Broadcast, count, dtype, root), comm, stream)
}
