//! The C boundary: argument types, and what every exported call has in common.
//!
//! A call is counted, never unwinds into its caller, and leaves the text of its error with the calling thread.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::fs::File;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use crate::error::Result;
use crate::runtime::{Access, Region};

/// What a call returns: 0, or one of the vendor's error codes.
pub type Status = i32;

/// A pointer to a result, which may be NULL.
pub type Out<'a, T> = Option<&'a mut T>;

/// An opaque pointer. Its value is never used twice, so a stale one is always noticed.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Handle(usize);

impl Handle {
    /// The null pointer.
    pub const NULL: Self = Self(0);

    pub(crate) fn fresh() -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(1 << 51);
        Self(NEXT.fetch_add(16, Ordering::Relaxed))
    }

    /// Stands for the object in the order check, as if using it wrote memory. Handles are no one's addresses.
    pub(crate) fn as_region(self) -> Region {
        Region::solid(self.0, 1, Access::Write)
    }
}

/// A C string that outlives the call, or NULL.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Text(*const c_char);

impl Text {
    /// The null pointer.
    pub const NULL: Self = Self(std::ptr::null());

    /// A copy of the string, unless it is NULL.
    pub fn get(self) -> Option<String> {
        // SAFETY: Rust builds this type from static strings only, and C callers promise a live string.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into_owned())
    }
}

impl From<&'static CStr> for Text {
    fn from(text: &'static CStr) -> Self {
        Self(text.as_ptr())
    }
}

static CALLS: Mutex<BTreeMap<&str, u64>> = Mutex::new(BTreeMap::new());

static CALL_LOG: LazyLock<Option<File>> = LazyLock::new(|| {
    let path = std::env::var_os("CANN_EMULATOR_CALL_LOG")?;
    Some(File::options().create(true).append(true).open(path).expect("CANN_EMULATOR_CALL_LOG names a writable file"))
});

thread_local! {
    static UNREAD_ERROR: RefCell<Option<CString>> = const { RefCell::new(None) };
    static READ_ERROR: RefCell<Option<CString>> = const { RefCell::new(None) };
}

/// Locks past a panic, which [`contain`] has already turned into an error.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn count(symbol: &'static str) {
    *lock(&CALLS).entry(symbol).or_default() += 1;
    if let Some(mut log) = CALL_LOG.as_ref() {
        let thread = rustix::thread::gettid().as_raw_nonzero();
        // In one write, so that the lines of several threads do not mix.
        log.write_all(format!("{thread} {symbol}\n").as_bytes()).expect("the call log is writable");
    }
}

/// Turns a panic into an error.
pub(crate) fn contain(body: impl FnOnce() -> Result) -> Result {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| Err(error!(INTERNAL, "the emulator panicked")))
}

/// Runs the body of the exported call `symbol`.
pub(crate) fn entry(symbol: &'static str, body: impl FnOnce() -> Result) -> Status {
    crate::meter::measure(|| {
        count(symbol);
        report(symbol, contain(body))
    })
}

fn report(symbol: &str, result: Result) -> Status {
    let Err(error) = result else { return 0 };
    let text = CString::new(format!("[emulator] {symbol}: {}", error.text)).ok();
    // A destructor may call in after this thread's locals are gone; only the text is lost then.
    let _ = UNREAD_ERROR.try_with(|unread| unread.replace(text));
    error.code
}

pub(crate) fn out<T>(pointer: Out<'_, T>) -> Result<&mut T> {
    pointer.ok_or_else(|| error!(BAD_PARAMETER, "the pointer for the result is NULL"))
}

/// Borrows a C array, which may be NULL when it is empty.
///
/// # Safety
/// `values` is NULL or points to `len` values that live for `'a`.
pub(crate) unsafe fn array<'a, T>(values: *const T, len: u64) -> Result<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    require!(!values.is_null(), NULL_ARGUMENT, "an array of {len} values is NULL");
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(values, len as usize) })
}

/// The text of this thread's last error, or NULL. Reading clears it, and the next call frees it.
#[unsafe(no_mangle)]
pub extern "C" fn aclGetRecentErrMsg() -> *const c_char {
    count("aclGetRecentErrMsg");
    let text = UNREAD_ERROR.try_with(RefCell::take).ok().flatten();
    let pointer = text.as_deref().map_or(std::ptr::null(), CStr::as_ptr);
    READ_ERROR.try_with(|read| read.replace(text)).map_or(std::ptr::null(), |_| pointer)
}

/// The emulator's version. CANN has no such symbol, so finding it tells a caller where it runs.
#[unsafe(no_mangle)]
pub extern "C" fn cannEmulatorVersion() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// How often this process has called `symbol`, or any CANN symbol for NULL. A leading `*` stands for any text.
#[unsafe(no_mangle)]
pub extern "C" fn cannEmulatorCalls(symbol: Text) -> u64 {
    let pattern = symbol.get().unwrap_or_else(|| "*".into());
    let matches = |name: &str| pattern.strip_prefix('*').map_or(name == pattern, |end| name.ends_with(end));
    lock(&CALLS).iter().filter(|(name, _)| matches(name)).map(|(_, calls)| calls).sum()
}
