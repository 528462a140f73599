//! Host pages that read as poison until they are written, and cost nothing until then.
//!
//! A large buffer maps one shared file of poison over and over, copy on write.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::Mutex;

use crate::abi::lock;

/// NaN in every float type and -1 in every integer type.
pub(crate) const POISON: u8 = 0xFF;

/// A multiple of every page size, and the length up to which filling is cheaper than mapping.
const GRANULE: usize = 256 << 10;
/// Keeps sixteen devices of 64 GiB well within Linux's 65530 mappings.
const LARGEST_TILE: usize = 64 << 20;

const PRIVATE: i32 = libc::MAP_PRIVATE | libc::MAP_NORESERVE;

pub(super) struct Pages {
    start: usize,
    len: usize,
}

impl Pages {
    pub fn poisoned(len: usize) -> io::Result<Self> {
        // SAFETY: without MAP_FIXED nothing is replaced.
        let pages = Self { start: unsafe { map(0, len, libc::MAP_ANONYMOUS, -1) }?, len };
        if len <= GRANULE {
            pages.fill(0, len, POISON);
            return Ok(pages);
        }
        let tile = (len / 256).next_multiple_of(GRANULE).clamp(4 * GRANULE, LARGEST_TILE);
        let file = poison_file(tile)?;
        for offset in (0..len).step_by(tile) {
            // SAFETY: the range lies within the mapping just made, which nothing else knows of.
            unsafe { map(pages.start + offset, tile.min(len - offset), libc::MAP_FIXED, file) }?;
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
        let (end, first) = (offset + len, offset.next_multiple_of(GRANULE));
        let last = end / GRANULE * GRANULE;
        // SAFETY: `first..last` is whole pages within the asserted range.
        let release = || unsafe { map(self.start + first, last - first, libc::MAP_FIXED | libc::MAP_ANONYMOUS, -1) };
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
        unsafe { libc::munmap(self.start().cast(), self.len) };
    }
}

/// # Safety
/// With `MAP_FIXED`, the caller owns the range that is replaced.
unsafe fn map(at: usize, len: usize, flags: i32, file: i32) -> io::Result<usize> {
    // SAFETY: the caller's promise.
    let start = unsafe { libc::mmap(at as *mut _, len, libc::PROT_READ | libc::PROT_WRITE, PRIVATE | flags, file, 0) };
    if start == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(start as usize) }
}

/// A file in memory, never closed, that holds at least `len` bytes of poison.
fn poison_file(len: usize) -> io::Result<i32> {
    static FILE: Mutex<Option<File>> = Mutex::new(None);
    let mut slot = lock(&FILE);
    let file = match &mut *slot {
        Some(file) => file,
        // SAFETY: the name is a C string, and a descriptor that is not -1 is new and ours.
        None => slot.insert(unsafe {
            match libc::memfd_create(c"cann-emulator-poison".as_ptr(), libc::MFD_CLOEXEC) {
                -1 => return Err(io::Error::last_os_error()),
                descriptor => File::from_raw_fd(descriptor),
            }
        }),
    };
    for _ in (file.metadata()?.len() as usize..len).step_by(GRANULE) {
        file.write_all(&vec![POISON; GRANULE])?;
    }
    Ok(file.as_raw_fd())
}
