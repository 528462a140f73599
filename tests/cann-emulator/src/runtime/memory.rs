//! Device and pinned memory.
//!
//! A device address is not a host address: reading through one crashes, as on an NPU. None is given out twice, so an
//! address that was freed, or belongs to another device, is always refused.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use super::pages::Pages;
use super::{Access, Current, Device, Region, machine};
use crate::abi::{Out, Status, entry, lock, out};
use crate::error::Result;

/// Above everything that a process can map.
pub(super) const FIRST_DEVICE_ADDRESS: usize = 1 << 53;

struct Allocation {
    pages: Pages,
    freed: AtomicBool,
}

/// A checked range of one allocation, which it keeps mapped.
///
/// Its contents are touched only by a task that the order check has admitted, so no write overlaps another access.
#[derive(Clone)]
pub(crate) struct Span {
    allocation: Arc<Allocation>,
    offset: usize,
    pub address: usize,
    pub len: usize,
}

impl Span {
    fn allocate(len: usize) -> Result<Self> {
        require!(len > 0, BAD_PARAMETER, "the size is 0");
        let pages = Pages::poisoned(len).map_err(|why| error!(OUT_OF_MEMORY, "cannot map {len} bytes: {why}"))?;
        let address = pages.start() as usize;
        Ok(Self { allocation: Arc::new(Allocation { pages, freed: AtomicBool::new(false) }), offset: 0, address, len })
    }

    pub(super) fn start(&self) -> *mut u8 {
        self.allocation.pages.start().wrapping_add(self.offset)
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the range is mapped while `self` lives, and no other task writes the elements that this one reads.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.len);
        // SAFETY: the range was just checked, and no other task is using it.
        unsafe { std::ptr::copy(bytes.as_ptr(), self.start().add(offset), bytes.len()) };
    }

    pub fn fill(&self, value: u8) {
        self.allocation.pages.fill(self.offset, self.len, value);
    }

    pub(super) fn is_freed(&self) -> bool {
        self.allocation.freed.load(Ordering::Relaxed)
    }
}

/// Live allocations by address.
#[derive(Default)]
pub(super) struct Heap {
    spans: BTreeMap<usize, Span>,
    pub used: usize,
}

impl Heap {
    fn insert(&mut self, span: Span) -> usize {
        let address = span.address;
        self.used += span.len;
        self.spans.insert(address, span);
        address
    }

    fn whole(&self, address: usize) -> Option<Span> {
        self.spans.get(&address).cloned()
    }

    fn remove(&mut self, address: usize) {
        if let Some(span) = self.spans.remove(&address) {
            span.allocation.freed.store(true, Ordering::Relaxed);
            self.used -= span.len;
        }
    }

    /// The range at `address`, or `None` if no allocation holds that address.
    pub fn find(&self, address: usize, len: usize) -> Result<Option<Span>> {
        let Some((_, whole)) = self.spans.range(..=address).next_back() else { return Ok(None) };
        let offset = address - whole.address;
        if offset >= whole.len {
            return Ok(None);
        }
        require!(
            len <= whole.len - offset,
            BAD_PARAMETER,
            "{len} bytes at offset {offset} run past the end of an allocation of {}",
            whole.len
        );
        Ok(Some(Span { allocation: whole.allocation.clone(), offset, address, len }))
    }
}

impl Device {
    /// The range at `address`, which must lie in one live allocation of this device.
    pub(crate) fn span(&self, address: usize, len: usize) -> Result<Span> {
        self.lock().heap.find(address, len)?.ok_or_else(|| {
            error!(BAD_PARAMETER, "{address:#x} is not memory of device {}: freed, or the host's or another's", self.id)
        })
    }

    fn refuse_if_in_use(&self, span: &Span) -> Result {
        let mut state = self.lock();
        if let Some(user) = state.unfinished_user(&Region::of(span, Access::Write)) {
            return Err(error!(BAD_PARAMETER, "{user} may still use this memory, and freeing waits for no stream"));
        }
        state.forget_finished();
        Ok(())
    }
}

/// Allocates device memory, which reads as poison.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtMalloc(address: Out<usize>, size: usize, policy: i32) -> Status {
    static NEXT: AtomicUsize = AtomicUsize::new(FIRST_DEVICE_ADDRESS);
    entry("aclrtMalloc", || {
        let address = out(address)?;
        let device = Current::get()?.device;
        require!((0..=2).contains(&policy), BAD_PARAMETER, "policy {policy} is not emulated");
        let mut state = device.lock();
        let free = device.settings.memory.saturating_sub(state.heap.used);
        require!(size <= free, OUT_OF_MEMORY, "{size} bytes were asked for, and device {} has {free} free", device.id);
        let mut span = Span::allocate(size)?;
        // No more than the promised 64 bytes of alignment, and a gap that catches overruns.
        span.address = NEXT.fetch_add(size.next_multiple_of(4096) + 4096, Ordering::Relaxed) + 64;
        *address = state.heap.insert(span);
        Ok(())
    })
}

/// Frees device memory that no unfinished work uses.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtFree(address: usize) -> Status {
    entry("aclrtFree", || {
        for device in machine::get()?.open_devices() {
            let Some(span) = device.lock().heap.whole(address) else { continue };
            device.refuse_if_in_use(&span)?;
            device.lock().heap.remove(address);
            return Ok(());
        }
        Err(error!(BAD_PARAMETER, "{address:#x} is not the start of a live device allocation"))
    })
}

/// Allocates pinned host memory, which reads as poison.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtMallocHost(address: Out<usize>, size: usize) -> Status {
    entry("aclrtMallocHost", || {
        Current::get()?;
        let address = out(address)?;
        let machine = machine::get()?;
        *address = lock(&machine.pinned).insert(Span::allocate(size)?);
        Ok(())
    })
}

/// Frees pinned memory that no unfinished copy uses.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtFreeHost(address: usize) -> Status {
    entry("aclrtFreeHost", || {
        let machine = machine::get()?;
        let span = lock(&machine.pinned).whole(address);
        let span = span.ok_or_else(|| error!(BAD_PARAMETER, "{address:#x} is not the start of pinned memory"))?;
        machine.open_devices().iter().try_for_each(|device| device.refuse_if_in_use(&span))?;
        lock(&machine.pinned).remove(address);
        Ok(())
    })
}

/// The current device's free and total bytes.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtGetMemInfo(attribute: i32, free: Out<usize>, total: Out<usize>) -> Status {
    entry("aclrtGetMemInfo", || {
        let device = Current::get()?.device;
        require!(matches!(attribute, 0 | 1), BAD_PARAMETER, "attribute {attribute} is neither DDR (0) nor HBM (1)");
        *out(free)? = device.settings.memory.saturating_sub(device.lock().heap.used);
        *out(total)? = device.settings.memory;
        Ok(())
    })
}
