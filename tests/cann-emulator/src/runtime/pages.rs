//! Host pages that read as poison until they are written, and cost nothing until then.
//!
//! A large buffer maps one shared file of poison over and over, copy on write.

use std::fs::File;
use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

use crate::abi::lock;

/// NaN in every float type and -1 in every integer type.
pub(crate) const POISON: u8 = 0xFF;

/// A multiple of every page size, and the length up to which filling is cheaper than mapping.
const GRANULE: usize = 256 << 10;
/// Keeps sixteen devices of 64 GiB well within Linux's 65530 mappings.
const LARGEST_TILE: usize = 64 << 20;

const WRITABLE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const PRIVATE: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);
const REPLACING: MapFlags = PRIVATE.union(MapFlags::FIXED);

pub(super) struct Pages {
    start: usize,
    len: usize,
}

impl Pages {
    pub fn poisoned(len: usize) -> io::Result<Self> {
        // SAFETY: without MAP_FIXED nothing is replaced.
        let start = unsafe { mmap_anonymous(std::ptr::null_mut(), len, WRITABLE, PRIVATE) }?;
        let pages = Self { start: start as usize, len };
        if len <= GRANULE {
            pages.fill(0, len, POISON);
            return Ok(pages);
        }
        let tile = (len / 256).next_multiple_of(GRANULE).clamp(4 * GRANULE, LARGEST_TILE);
        let file = poison_file(tile)?;
        for offset in (0..len).step_by(tile) {
            // SAFETY: the range lies within the mapping just made, which nothing else knows of.
            unsafe { mmap(start.byte_add(offset), tile.min(len - offset), WRITABLE, REPLACING, &file, 0) }?;
        }
        Ok(pages)
    }

    pub fn start(&self) -> *mut u8 {
        self.start as *mut u8
    }

    /// Sets a range that no other task is using. Zeroing gives whole granules back, so clearing a pool is free.
    pub fn fill(&self, offset: usize, len: usize, value: u8) {
        assert!(offset + len <= self.len);
        // SAFETY: called with parts of the asserted range only.
        let set = |from: usize, to: usize| unsafe { self.start().add(from).write_bytes(value, to - from) };
        let end = offset + len;
        let first = offset.next_multiple_of(GRANULE);
        let last = end / GRANULE * GRANULE;
        // SAFETY: `first..last` is whole pages within the asserted range.
        let release = || unsafe { mmap_anonymous(self.start().add(first).cast(), last - first, WRITABLE, REPLACING) };
        if value == 0 && first < last && release().is_ok() {
            set(offset, first);
            set(last, end);
        } else {
            set(offset, end);
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this value owns the range, and every borrow of it has ended.
        let _ = unsafe { munmap(self.start().cast(), self.len) };
    }
}

/// A file in memory, never closed, that holds at least `len` bytes of poison.
fn poison_file(len: usize) -> io::Result<Arc<File>> {
    static FILE: Mutex<Option<Arc<File>>> = Mutex::new(None);
    let mut slot = lock(&FILE);
    let file = match &mut *slot {
        Some(file) => file,
        None => slot.insert(Arc::new(memfd_create("cann-emulator-poison", MemfdFlags::CLOEXEC)?.into())),
    };
    for _ in (file.metadata()?.len() as usize..len).step_by(GRANULE) {
        file.write_all(&vec![POISON; GRANULE])?;
    }
    Ok(file.clone())
}
