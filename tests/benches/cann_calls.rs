//! The CANN calls and the host's own time in a step of Qwen3-30B-A3B at 200 sequences, on an emulated A2.
//!
//! The whole engine runs, and the emulator computes nothing. The time is the processor time of
//! all threads, less that spent inside the emulator: it says nothing of an NPU, or of what CANN's calls cost.
//!
//!     cargo bench -p jumar-tests --bench cann_calls

mod npu;

use std::sync::mpsc;
use std::time::Duration;

use jumar::{ExecutionMode, Settings};
use jumar_actors::{Request, Update};
use jumar_devices::Command;
use jumar_devices::sampling::Params;
use jumar_tests::emulator::{self, Counters};
use jumar_tests::tap::Tapped;
use rustix::time::{ClockId, clock_gettime};

const SEQUENCES: usize = 200;
const PROMPT: usize = 512;
const STEPS: usize = 40;
const COUNTED: [&str; 5] =
    ["*", "aclmdlRIExecuteAsync", "aclnnFusedInferAttentionScoreV4", "*GetWorkspaceSize", "aclCreateTensor"];

/// The counters as a step began.
#[derive(Clone, Copy)]
struct Reading {
    rows: usize,
    calls: [u64; COUNTED.len()],
    bytes_to_host: u64,
    own_time: Duration,
}

impl Reading {
    fn take(counters: &Counters, rows: usize) -> Self {
        let calls = COUNTED.map(|symbol| counters.calls(symbol));
        Self {
            rows,
            calls,
            bytes_to_host: counters.bytes_to_host(),
            own_time: processor_time() - counters.time_inside(),
        }
    }
}

fn processor_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().expect("a processor time is not negative")
}

/// What the measuring itself adds to the own time of each call: the emulator reads a clock, with a system call.
fn cost_of_measuring() -> Duration {
    const CALLS: u32 = 50_000;
    let counters = Counters::open();
    let own_time = || processor_time() - counters.time_inside();
    // SAFETY: the library is loaded already, that is the function's signature, and the count outlives each call.
    unsafe {
        let library = libloading::Library::new(emulator::library().as_os_str()).unwrap();
        let count_devices = library.get::<unsafe extern "C" fn(*mut u32) -> i32>("aclrtGetDeviceCount").unwrap();
        let before = own_time();
        for _ in 0..CALLS {
            assert_eq!(count_devices(&mut 0), 0);
        }
        (own_time() - before) / CALLS
    }
}

/// A reading for every step of a run in which [`SEQUENCES`] decode, first beside new prompts and then alone.
fn run(mode: ExecutionMode, params: &Params) -> Vec<Reading> {
    let mut settings = Settings::default();
    settings.execution.mode = mode;
    settings.scheduling.max_step_tokens = Some(SEQUENCES + PROMPT);
    let (sender, readings) = mpsc::channel();
    let counters = Counters::open();
    let read = move |command: &mut Command| {
        if let Command::Begin { step, .. } = command {
            _ = sender.send(Reading::take(&counters, step.tokens.len()));
        }
    };
    let runtime = npu::start(Tapped::new(npu::backend(true, 1), read), settings);
    let request = |number: usize| {
        let (prompt, max_tokens) = if number < SEQUENCES { (PROMPT / 8, 3 * STEPS) } else { (PROMPT, 1) };
        let request = Request::plain((number..number + prompt).map(|id| id as u32), params.clone(), max_tokens);
        runtime.submit(vec![request], None).unwrap()
    };
    // A channel for each request, as a server has. They are read in turn, so that one caller's time counts and not all.
    let tickets: Vec<_> = (0..SEQUENCES + STEPS).map(request).collect();
    for ticket in &tickets {
        let last = ticket.updates.iter().map(|(_, update)| update).find(Update::is_final);
        assert!(matches!(last, Some(Update::Token(..))), "{last:?}");
    }
    readings.try_iter().collect()
}

/// The cells of the table for the steps that have that many rows.
fn cells(readings: &[Reading], rows: usize, measuring: Duration) -> String {
    // A step is sampled while the next two begin, so its neighbours must be like it.
    let steady = readings.windows(4).filter(|four| four[..3].iter().all(|reading| reading.rows == rows));
    let steps: Vec<_> = steady.map(|four| [four[2], four[3]]).collect();
    assert!(steps.len() > STEPS / 2, "only {} steps had the size to be measured", steps.len());
    let median = |read: &dyn Fn(&Reading) -> u64| {
        let mut changes: Vec<_> =
            steps.iter().map(|[before, after]| read(after).saturating_sub(read(before))).collect();
        changes.sort_unstable();
        changes[changes.len() / 2]
    };
    let [all, graphs, attention, launches, tensors] = std::array::from_fn(|index| median(&|at| at.calls[index]));
    let others = launches - attention;
    let bytes = median(&|at| at.bytes_to_host) / SEQUENCES as u64;
    let gross = median(&|at| at.own_time.as_micros() as u64);
    let net = gross.saturating_sub((measuring * all as u32).as_micros() as u64);
    format!("{all} | {graphs} | {attention} | {others} | {tensors} | {bytes} | {net} µs | {gross} µs")
}

fn main() {
    npu::set_up_the_emulator(&[]);
    println!(
        "| Mode | Sampling | Step | CANN calls | Graph launches | Attention launches | Other launches \
         | New tensor descriptors | Bytes back for a sequence | Own time | With the measuring |"
    );
    println!("|---|---|---|---|---|---|---|---|---|---|---|");
    let [default, penalised] = &npu::samplings();
    for (name, mode, (sampling, params)) in [
        ("eager", ExecutionMode::Eager, default),
        ("decode-only", ExecutionMode::DecodeOnly, default),
        ("full", ExecutionMode::Full, default),
        ("full", ExecutionMode::Full, penalised),
    ] {
        let readings = run(mode, params);
        let measuring = cost_of_measuring();
        for (kind, rows) in [("200 decodes", SEQUENCES), ("and a 512-token prefill", SEQUENCES + PROMPT)] {
            println!("| `{name}` | {sampling} | {kind} | {} |", cells(&readings, rows, measuring));
        }
    }
}
