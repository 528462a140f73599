//! Copies, fills and the L2 prefetch.

use std::sync::Arc;

use super::capture::forbid_blocking_transfer;
use super::memory::FIRST_DEVICE_ADDRESS;
use super::{Access, Current, Kernel, Kind, Region, Span, machine};
use crate::abi::{Handle, Status, entry, lock};
use crate::error::Result;
use crate::settings::Settings;

const KINDS: [&str; 4] = ["host to host", "host to device", "device to host", "device to device"];

fn on_device(address: usize) -> bool {
    address >= FIRST_DEVICE_ADDRESS
}

/// The device or pinned memory at `address`, or `None` for pageable memory.
fn locate(current: &Current, address: usize, len: usize) -> Result<Option<Span>> {
    require!(address != 0, BAD_PARAMETER, "an address is NULL");
    if on_device(address) {
        return current.device.span(address, len).map(Some);
    }
    lock(&machine::get()?.pinned).find(address, len)
}

/// A blocking call waits for no stream, so nothing unfinished may be using its memory.
fn refuse_race(current: &Current, address: usize, len: usize, access: Access) -> Result {
    let user = current.device.lock().unfinished_user(&Region::solid(address, len, access));
    user.map_or(Ok(()), |user| Err(error!(BAD_PARAMETER, "race with {user}, which the host has not seen finish")))
}

fn forbid_capturing(current: &Current, stream: Handle, what: &str) -> Result {
    let (mut state, stream) = current.open(stream)?;
    let error = || error!(STREAM_CAPTURED, "{what} cannot be captured");
    state.lane(stream).map_or(Ok(()), |(capture, _)| Err(capture.invalidate(error())))
}

/// A checked copy. It holds the spans, so that its host addresses stay mapped.
struct Transfer {
    ends: [(usize, Option<Span>); 2],
    len: usize,
    settings: Arc<Settings>,
}

impl Transfer {
    fn new(current: &Current, to: usize, room: usize, from: usize, len: usize, kind: i32) -> Result<Self> {
        require!(len <= room, BAD_PARAMETER, "{len} bytes are copied into room for {room}");
        let ends = [(to, locate(current, to, len)?), (from, locate(current, from, len)?)];
        let actual = usize::from(on_device(to)) + 2 * usize::from(on_device(from));
        require!(kind == actual as i32, BAD_PARAMETER, "kind is {kind}, but the copy is {} ({actual})", KINDS[actual]);
        require!(to.abs_diff(from) >= len, BAD_PARAMETER, "source and destination overlap");
        Ok(Self { ends, len, settings: current.device.settings.clone() })
    }

    /// # Safety
    /// An end in pageable memory is valid for `len` bytes.
    unsafe fn run(&self) {
        let [to, from] = self.ends.each_ref().map(|(address, span)| span.as_ref().map_or(*address as _, Span::start));
        let [to_device, from_device] = self.ends.each_ref().map(|(address, _)| on_device(*address));
        if from_device && !to_device {
            crate::meter::count_download(self.len);
        }
        // SAFETY: spans are checked ranges, the caller vouches for the rest, and `new` refused an overlap.
        unsafe {
            match (self.settings.dry, to_device, from_device) {
                (true, true, _) => {}
                (true, false, true) if self.settings.dry_zeros => to.write_bytes(0, self.len),
                // Falling numbers, so that a caller who takes them for its largest logits finds no ties.
                (true, false, true) => {
                    let pairs = std::slice::from_raw_parts_mut(to, self.len).as_chunks_mut().0;
                    for (pair, n) in pairs.iter_mut().zip((0..=0xfffu16).rev().cycle()) {
                        *pair = (0x3000 + n).to_le_bytes();
                    }
                }
                _ => to.copy_from_nonoverlapping(from, self.len),
            }
        }
    }

    /// # Safety
    /// As for [`Self::run`].
    unsafe fn run_now(&self, current: &Current) -> Result {
        refuse_race(current, self.ends[0].0, self.len, Access::Write)?;
        refuse_race(current, self.ends[1].0, self.len, Access::Read)?;
        // SAFETY: the caller's promise.
        unsafe { self.run() };
        Ok(())
    }
}

/// Copies at once, without waiting for any stream.
///
/// # Safety
/// An address in pageable memory is valid for `len` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtMemcpy(to: usize, room: usize, from: usize, len: usize, kind: i32) -> Status {
    entry("aclrtMemcpy", || {
        let current = Current::get()?;
        forbid_blocking_transfer()?;
        if len == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { Transfer::new(&current, to, room, from, len, kind)?.run_now(&current) }
    })
}

/// Queues a copy, which reads its source only when it runs. With pageable memory it blocks instead.
///
/// # Safety
/// An address in pageable memory is valid for `len` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclrtMemcpyAsync(
    to: usize,
    room: usize,
    from: usize,
    len: usize,
    kind: i32,
    stream: Handle,
) -> Status {
    entry("aclrtMemcpyAsync", || {
        let current = Current::get()?;
        require!(kind != 0, UNSUPPORTED, "a host to host copy cannot be asynchronous");
        if len == 0 {
            return Ok(());
        }
        let transfer = Transfer::new(&current, to, room, from, len, kind)?;
        if let [(_, Some(to)), (_, Some(from))] = transfer.ends.clone() {
            let spans = [(&to, Access::Write), (&from, Access::Read)];
            let kernel = Kernel::over("aclrtMemcpyAsync", Kind::Transfer, &spans, move || {
                // SAFETY: neither end is pageable.
                unsafe { transfer.run() };
                Ok(())
            });
            return current.submit(stream, kernel);
        }
        forbid_capturing(&current, stream, "a copy with pageable memory")?;
        current.synchronize(stream, -1)?;
        // SAFETY: the caller's promise.
        unsafe { transfer.run_now(&current) }
    })
}

fn fill(current: &Current, address: usize, room: usize, value: i32, len: usize) -> Result<Kernel> {
    require!(len <= room, BAD_PARAMETER, "{len} bytes are set in room for {room}");
    let span = locate(current, address, len)?;
    let span = span.ok_or_else(|| error!(BAD_PARAMETER, "only device and pinned memory can be set"))?;
    let skip = current.device.settings.dry && on_device(address);
    Ok(Kernel::over("aclrtMemsetAsync", Kind::Transfer, &[(&span.clone(), Access::Write)], move || {
        if !skip {
            span.fill(value as u8);
        }
        Ok(())
    }))
}

/// Queues setting bytes. CANN fills temporary host memory and copies from that, which a graph must not do.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtMemsetAsync(address: usize, room: usize, value: i32, len: usize, stream: Handle) -> Status {
    entry("aclrtMemsetAsync", || {
        let current = Current::get()?;
        forbid_capturing(&current, stream, "a fill")?;
        current.submit(stream, fill(&current, address, room, value, len)?)
    })
}

/// Queues a prefetch into L2, which is checked and has no effect.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtCmoAsync(address: usize, len: usize, kind: i32, stream: Handle) -> Status {
    entry("aclrtCmoAsync", || {
        let current = Current::get()?;
        require!(!current.device.settings.family.is_310p(), UNSUPPORTED, "310P has no prefetch");
        require!(kind == 0, UNSUPPORTED, "only PREFETCH (0) is implemented, not {kind}");
        require!(len > 0, BAD_PARAMETER, "the size is 0");
        // A prefetch of data that is being written is harmless, so it has no regions.
        let spans = vec![current.device.span(address, len)?];
        let run = Box::new(|| Ok(()));
        current.submit(
            stream,
            Kernel { name: "aclrtCmoAsync", kind: Kind::Transfer, regions: Vec::new(), spans, run, narrow: None },
        )
    })
}
