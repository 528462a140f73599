//! The CANN calls and the host's own time in a step of Qwen3-30B-A3B at 200 sequences, on an emulated A2.
//!
//! The whole engine runs, and the emulator computes nothing. The time is the processor time of
//! all threads, less that spent inside the emulator: it says nothing of an NPU, or of what CANN's calls cost. The
//! experts are 16 wide instead of 768, which changes no call and spares loading 58 GB.
//!
//!     cargo bench -p jumar-tests --bench cann_calls

use std::sync::{Arc, Mutex};
use std::time::Duration;

use jumar::internals::Runtime;
use jumar::{ExecutionMode, Settings};
use jumar_actors::{Request, Update};
use jumar_devices::ascend::{Ascend, Options};
use jumar_devices::sampling::Params;
use jumar_devices::{
    Backend, CacheSize, Capabilities, Command, Completion, DType, Device, Encoding, Extent, Memory, PlanId, Program,
    Rank, Rendezvous, Result, Slab, Tensor, Topology, ValueId, WeightId, WeightSource,
};
use jumar_tests::emulator::{self, Counters};
use rustix::time::{ClockId, clock_gettime};
use serde_json::json;

const SEQUENCES: usize = 200;
const PROMPT: usize = 512;
const STEPS: usize = 40;
const COUNTED: [&str; 4] = ["*", "aclmdlRIExecuteAsync", "aclnnFusedInferAttentionScoreV3", "*GetWorkspaceSize"];

/// The counters as a step began.
#[derive(Clone, Copy)]
struct Reading {
    rows: usize,
    calls: [u64; 4],
    own_time: Duration,
}

type Readings = Arc<Mutex<Vec<Reading>>>;

/// The Ascend back end, or one of its devices, with a reading taken before every step.
struct Metered<T>(T, Readings, Arc<Counters>);

impl Backend for Metered<Ascend> {
    fn describe(&self) -> String {
        self.0.describe()
    }

    fn capabilities(&self) -> &Capabilities {
        self.0.capabilities()
    }

    fn open(&self, rank: Rank, rendezvous: &dyn Rendezvous) -> Result<Box<dyn Device>> {
        Ok(Box::new(Metered(self.0.open(rank, rendezvous)?, self.1.clone(), self.2.clone())))
    }
}

impl Device for Metered<Box<dyn Device>> {
    fn memory(&self) -> Result<Memory> {
        self.0.memory()
    }

    fn install(&mut self, program: Arc<Program>, block_size: usize, completion: Completion) -> Result<()> {
        self.0.install(program, block_size, completion)
    }

    fn load_weight(&mut self, weight: WeightId, source: &dyn WeightSource) -> Result<()> {
        self.0.load_weight(weight, source)
    }

    fn allocate_cache(&mut self, size: CacheSize) -> Result<()> {
        self.0.allocate_cache(size)
    }

    fn submit(&mut self, command: Command) -> Result<()> {
        if let Command::Begin { step, .. } = &command {
            let calls = COUNTED.map(|symbol| self.2.calls(symbol));
            let own_time = processor_time() - self.2.time_inside();
            self.1.lock().unwrap().push(Reading { rows: step.tokens.len(), calls, own_time });
        }
        self.0.submit(command)
    }

    fn read_value(&mut self, plan: PlanId, value: ValueId, extent: Extent) -> Result<Vec<f32>> {
        self.0.read_value(plan, value, extent)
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

struct Zeros;

impl WeightSource for Zeros {
    fn encoding(&self, _: &Tensor) -> Result<Encoding> {
        Ok(Encoding::Float(DType::BF16))
    }

    fn read(&self, tensor: &Tensor) -> Result<Slab> {
        let rows = tensor.rows.len();
        let columns = tensor.columns.len();
        Ok(Slab::floats(DType::BF16, rows, columns, vec![0; 2 * rows * columns]))
    }
}

/// A reading for every step of a run in which [`SEQUENCES`] decode, first beside new prompts and then alone.
fn run(mode: ExecutionMode) -> Vec<Reading> {
    let (graph, _) = jumar_models::random_model(&json!({
        "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_hidden_layers": 48,
        "hidden_size": 2048, "intermediate_size": 6144, "moe_intermediate_size": 16, "head_dim": 128,
        "num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
        "norm_topk_prob": true, "vocab_size": 151_936, "rope_theta": 1e6, "max_position_embeddings": 40_960,
        "torch_dtype": "bfloat16",
    }))
    .unwrap();
    let mut settings = Settings::default();
    settings.execution.mode = mode;
    settings.scheduling.max_step_tokens = Some(SEQUENCES + PROMPT);
    settings.cache.blocks = Some(2048);

    let readings = Readings::default();
    let options = Options { library: Some(emulator::library()), ..Options::default() };
    let backend =
        Metered(Ascend::new(options, &Topology::SINGLE).unwrap(), readings.clone(), Arc::new(Counters::open()));
    let runtime = Runtime::start_on(Arc::new(backend), &graph, Arc::new(Zeros), 40_960, &settings, None).unwrap();
    let request = |number: usize| {
        let (prompt, max_tokens) = if number < SEQUENCES { (PROMPT / 8, 3 * STEPS) } else { (PROMPT, 1) };
        let request = Request::plain((number..number + prompt).map(|id| id as u32), Params::default(), max_tokens);
        runtime.submit(vec![request], None).unwrap()
    };
    // A channel for each request, as a server has. They are read in turn, so that one caller's time counts and not all.
    let tickets: Vec<_> = (0..SEQUENCES + STEPS).map(request).collect();
    for ticket in &tickets {
        let last = ticket.updates.iter().map(|(_, update)| update).find(Update::is_final);
        assert!(matches!(last, Some(Update::Token(..))), "{last:?}");
    }
    readings.lock().unwrap().clone()
}

fn main() {
    if std::env::var_os("CANN_EMULATOR_DRY").is_none() {
        let status = emulator::this_program(&[("DRY", "1"), ("MEMORY_MIB", "65536")]).status().unwrap();
        std::process::exit(status.code().unwrap_or(1));
    }
    println!(
        "| Mode | Step | CANN calls | Graph launches | Attention launches | Other launches | Own time | With the measuring |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    let modes =
        [("eager", ExecutionMode::Eager), ("decode-only", ExecutionMode::DecodeOnly), ("full", ExecutionMode::Full)];
    for (name, mode) in modes {
        let readings = run(mode);
        let measuring = cost_of_measuring();
        for (kind, rows) in [("200 decodes", SEQUENCES), ("and a 512-token prefill", SEQUENCES + PROMPT)] {
            let mut steps: Vec<_> = readings.windows(2).filter(|pair| pair[0].rows == rows).collect();
            assert!(steps.len() > STEPS / 2, "only {} steps had the size to be measured", steps.len());
            steps.sort_by_key(|pair| pair[1].own_time.saturating_sub(pair[0].own_time));
            let [before, after] = *steps[steps.len() / 2] else { unreachable!() };
            let [all, graphs, attention, launches] =
                std::array::from_fn(|index| after.calls[index] - before.calls[index]);
            let others = launches - attention;
            let gross = after.own_time - before.own_time;
            let [net, gross] = [gross.saturating_sub(measuring * all as u32), gross].map(|time| time.as_micros());
            println!("| `{name}` | {kind} | {all} | {graphs} | {attention} | {others} | {net} µs | {gross} µs |");
        }
    }
}
