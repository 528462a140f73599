//! What this machine can do at best, with every thread busy.

use std::arch::asm;
use std::hint::black_box;
use std::sync::Barrier;
use std::time::Instant;

use jumar_devices::cpu::memory::Mapping;
use jumar_devices::simd::{Level, prefetch};

/// Bytes to cycle through, far more than a cache holds.
pub const WORKING_SET: usize = 512 << 20;

/// Runs `work(thread, round)` on every thread at once, and returns the seconds of the fastest round. Noise only ever
/// slows a round, so many short ones find the truth.
pub fn fastest(threads: usize, rounds: usize, work: impl Fn(usize, usize) + Sync) -> f64 {
    let barrier = Barrier::new(threads);
    let spans: Vec<Vec<_>> = std::thread::scope(|scope| {
        let barrier = &barrier;
        let work = &work;
        let time = move |thread, round| {
            barrier.wait();
            let start = Instant::now();
            work(thread, round);
            (start, Instant::now())
        };
        let spawn = |thread| {
            scope.spawn(move || {
                pin(thread);
                (0..rounds).map(|round| time(thread, round)).collect()
            })
        };
        (0..threads).map(spawn).collect::<Vec<_>>().into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    let seconds = |round: usize| {
        let spans = || spans.iter().map(|spans| spans[round]);
        (spans().map(|span| span.1).max().unwrap() - spans().map(|span| span.0).min().unwrap()).as_secs_f64()
    };
    (0..rounds).map(seconds).fold(f64::INFINITY, f64::min)
}

/// Keeps this thread on the `index`-th of its cores. Left alone, short-lived threads often share one.
fn pin(index: usize) {
    #[cfg(target_os = "linux")]
    if let Ok(allowed) = rustix::thread::sched_getaffinity(None)
        && let Some(core) = (0..rustix::thread::CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).nth(index)
    {
        let mut chosen = rustix::thread::CpuSet::new();
        chosen.set(core);
        let _ = rustix::thread::sched_setaffinity(None, &chosen);
    }
    let _ = index;
}

/// Bytes a second from memory, with the best number of streams in a thread.
pub fn bandwidth(threads: usize) -> f64 {
    // Rounds take turns on slices, so that they are as short as the kernels' and still miss every cache.
    const SLICES: usize = 4;
    let share = WORKING_SET / (SLICES * threads) / 4096 * 4096;
    let mut memory = Mapping::huge(WORKING_SET).expect("memory for the working set");
    memory.bytes_mut().fill(1);
    let rate = |streams: usize| {
        // An odd number of lines, so that the streams do not meet in one set of the cache.
        let length = ((share / streams / 64 - 1) | 1) * 64;
        let seconds = fastest(threads, 20, |thread, round| {
            let bytes = &memory.bytes()[(round % SLICES * threads + thread) * share..];
            let mut sum = 0;
            for at in (0..length).step_by(64) {
                for stream in 0..streams {
                    prefetch(bytes.as_ptr().wrapping_add(stream * length + at + (4096 / streams).max(1024)));
                    sum ^= bytes[stream * length + at];
                }
            }
            black_box(sum);
        });
        (threads * streams * length) as f64 / seconds
    };
    [1, 2, 4, 8, 16].map(rate).into_iter().fold(0.0, f64::max)
}

/// Operations a second, two for each product, of the level's widest multiplying instruction for each type.
pub struct Peaks {
    pub f32: f64,
    pub bf16: f64,
    pub int8: f64,
}

/// The rate of `$instruction`, which makes `$products`, on 14 independent registers `\n`.
macro_rules! peak {
    ($threads:expr, $products:expr, $instruction:literal) => {{
        const TURNS: usize = 200_000;
        let seconds = fastest($threads, 20, |_, _| {
            for _ in 0..TURNS {
                // SAFETY: the level has the instruction, and it changes only registers that a call may change.
                unsafe { asm!(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13", $instruction, ".endr", clobber_abi("C")) };
            }
        });
        ($threads * TURNS * 14 * 2 * $products) as f64 / seconds
    }};
}

/// None for the portable level, whose instructions are the compiler's choice.
#[cfg(target_arch = "x86_64")]
pub fn peaks(level: Level, threads: usize) -> Option<Peaks> {
    let f32 = match level.lanes() {
        8 => peak!(threads, 8, r"vfmadd231ps ymm\n, ymm14, ymm15"),
        16 => peak!(threads, 16, r"vfmadd231ps zmm\n, zmm14, zmm15"),
        _ => return None,
    };
    let int8 = match level {
        Level::Avx2 => peak!(threads, 32, r"vpmaddubsw ymm\n, ymm14, ymm15"),
        Level::AvxVnni => peak!(threads, 32, r"{{vex}} vpdpbusd ymm\n, ymm14, ymm15"),
        Level::Avx512 => peak!(threads, 64, r"vpmaddubsw zmm\n, zmm14, zmm15"),
        _ => peak!(threads, 64, r"vpdpbusd zmm\n, zmm14, zmm15"),
    };
    let bf16 = if level == Level::Avx512Bf16 { peak!(threads, 32, r"vdpbf16ps zmm\n, zmm14, zmm15") } else { f32 };
    Some(Peaks { f32, bf16, int8 })
}

/// None for the portable level, whose instructions are the compiler's choice.
#[cfg(target_arch = "aarch64")]
pub fn peaks(level: Level, threads: usize) -> Option<Peaks> {
    let int8 = match level {
        Level::Neon => peak!(threads, 8, r"smlal v\n\().8h, v14.8b, v15.8b"),
        // `sdot vN.4s, v14.16b, v15.16b`, which the assembler refuses without the feature.
        Level::NeonDotprod => peak!(threads, 16, r".inst 0x4e8f95c0 + \n"),
        // `smmla` of the same registers.
        Level::NeonI8mm | Level::NeonBf16 => peak!(threads, 32, r".inst 0x4e8fa5c0 + \n"),
        _ => return None,
    };
    let f32 = peak!(threads, 4, r"fmla v\n\().4s, v14.4s, v15.4s");
    // `bfdot vN.4s, v14.8h, v15.8h`.
    let bf16 = if level == Level::NeonBf16 { peak!(threads, 8, r".inst 0x6e4ffdc0 + \n") } else { f32 };
    Some(Peaks { f32, bf16, int8 })
}
