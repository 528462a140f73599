//! What a benchmark reads: the processor time that the emulator takes, the devices' emulated time, and their traffic.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use crate::abi::lock;

/// Reading a thread's clock is a system call, so nothing is measured until someone asks.
static WANTED: AtomicBool = AtomicBool::new(false);
static IN_CALLS: AtomicU64 = AtomicU64::new(0);
/// The clocks of the devices' threads.
static WORKERS: Mutex<Vec<libc::clockid_t>> = Mutex::new(Vec::new());

static BUSY: AtomicU64 = AtomicU64::new(0);
static IDLE: AtomicU64 = AtomicU64::new(0);
static DOWNLOADED: AtomicU64 = AtomicU64::new(0);

fn own_nanoseconds() -> u64 {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Reads another thread's clock, which rustix cannot name.
fn nanoseconds(clock: libc::clockid_t) -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` outlives the call, which fails harmlessly for the clock of a thread that has ended.
    unsafe { libc::clock_gettime(clock, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Counts the time of an exported call.
pub(crate) fn measure<T>(call: impl FnOnce() -> T) -> T {
    if !WANTED.load(Ordering::Relaxed) {
        return call();
    }
    let start = own_nanoseconds();
    let result = call();
    IN_CALLS.fetch_add(own_nanoseconds() - start, Ordering::Relaxed);
    result
}

/// Counts all the time of this thread.
pub(crate) fn enrol_worker() {
    let mut clock = 0;
    // SAFETY: the thread is alive, and `clock` outlives the call.
    if unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &mut clock) } == 0 {
        lock(&WORKERS).push(clock);
    }
}

/// The processor time of the devices' live threads, and of the calls made since this was first asked.
#[unsafe(no_mangle)]
pub extern "C" fn cannEmulatorCpuNanos() -> u64 {
    WANTED.store(true, Ordering::Relaxed);
    IN_CALLS.load(Ordering::Relaxed) + lock(&WORKERS).iter().map(|&clock| nanoseconds(clock)).sum::<u64>()
}

pub(crate) fn count_layer(idle_before: Duration, busy: Duration) {
    IDLE.fetch_add(idle_before.as_nanos() as u64, Ordering::Relaxed);
    BUSY.fetch_add(busy.as_nanos() as u64, Ordering::Relaxed);
}

pub(crate) fn count_download(bytes: usize) {
    DOWNLOADED.fetch_add(bytes as u64, Ordering::Relaxed);
}

/// The time of all layers that have started, summed over the devices.
#[unsafe(no_mangle)]
pub extern "C" fn cannEmulatorBusyNanos() -> u64 {
    BUSY.load(Ordering::Relaxed)
}

/// The time between one layer's end and the next one's start, summed over the devices.
#[unsafe(no_mangle)]
pub extern "C" fn cannEmulatorIdleNanos() -> u64 {
    IDLE.load(Ordering::Relaxed)
}

/// The bytes copied from any device to the host.
#[unsafe(no_mangle)]
pub extern "C" fn cannEmulatorBytesToHost() -> u64 {
    DOWNLOADED.load(Ordering::Relaxed)
}
