//! Memory straight from the kernel: zeroed, page-aligned, and free of cost until it is touched.
//!
//! A page lands on the NUMA node of the thread that first writes it, so a rank's own workers fill its weights.

use std::ptr::NonNull;

#[cfg(target_os = "linux")]
use rustix::mm::{Advice, madvise};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::{Error, Result};

/// The size of a transparent huge page, where base pages are 4 KiB.
const HUGE_PAGE: usize = 2 << 20;

/// An anonymous mapping, unmapped when dropped.
#[derive(Debug)]
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
    /// What the kernel gave, which is more where `start` had to be aligned.
    mapped: (*mut std::ffi::c_void, usize),
}

// SAFETY: the mapping is owned like a `Box<[u8]>`; writes through `as_ptr` are the writer's to order.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// `len` zero bytes in small pages, for what may be touched only in part.
    pub fn new(len: usize) -> Result<Self> {
        let mapping = Self::map(len, 1)?;
        #[cfg(target_os = "linux")]
        mapping.advise(len, Advice::LinuxNoHugepage);
        Ok(mapping)
    }

    /// `len` zero bytes for what will be filled whole, such as a weight. All but the last partial huge page are huge,
    /// if the kernel allows, so that nothing is wasted.
    pub fn huge(len: usize) -> Result<Self> {
        if len < HUGE_PAGE {
            return Self::map(len, 1);
        }
        let mapping = Self::map(len, HUGE_PAGE)?;
        #[cfg(target_os = "linux")]
        mapping.advise(len / HUGE_PAGE * HUGE_PAGE, Advice::LinuxHugepage);
        Ok(mapping)
    }

    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Its first byte. Threads may write disjoint parts through it while nobody holds [`Self::bytes`].
    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// Its contents.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: `len` bytes are mapped and initialised for as long as `self` lives.
        unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len) }
    }

    /// Its contents, to be changed.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.len) }
    }

    fn map(len: usize, alignment: usize) -> Result<Self> {
        let size = len.saturating_add(alignment - 1).max(1);
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: a new anonymous mapping, at an address of the kernel's choosing, disturbs nothing.
        let mapped = unsafe { mmap_anonymous(std::ptr::null_mut(), size, ProtFlags::READ | ProtFlags::WRITE, flags) };
        let base = mapped.map_err(|error| {
            Error::OutOfMemory(format!(
                "cannot map {} MiB of memory: {error}. Use a smaller model or KV cache, or raise the limit (ulimit -v)",
                len.div_ceil(1 << 20),
            ))
        })?;
        let start = base.cast::<u8>().map_addr(|address| address.next_multiple_of(alignment));
        Ok(Self { start: NonNull::new(start).expect("mmap does not choose address zero"), len, mapped: (base, size) })
    }

    /// A refusal costs only speed, so it is ignored.
    #[cfg(target_os = "linux")]
    fn advise(&self, len: usize, advice: Advice) {
        // SAFETY: the range is ours, and advice on page sizes leaves its contents alone.
        let _ = unsafe { madvise(self.as_ptr().cast(), len, advice) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `mmap` returned, and no borrow of it outlives `self`.
        let _ = unsafe { munmap(self.mapped.0, self.mapped.1) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn huge_mappings_are_aligned_zeroed_and_writable_to_the_end() {
        let mut mapping = Mapping::huge(HUGE_PAGE + 5).unwrap();
        assert_eq!(mapping.as_ptr().addr() % HUGE_PAGE, 0);
        mapping.bytes_mut()[HUGE_PAGE + 4] = 7;
        assert_eq!(mapping.bytes()[HUGE_PAGE + 3..], [0, 7]);
        assert!(Mapping::new(0).unwrap().is_empty());
    }

    #[test]
    fn an_impossible_size_is_an_error() {
        assert!(matches!(Mapping::huge(usize::MAX), Err(Error::OutOfMemory(_))));
    }
}
