//! What the host spends on a step of Qwen3-30B-A3B at 200 sequences, on a device that computes nothing.
//!
//! The whole engine runs, with its threads. Steps are not overlapped, so the time from one step's start to the next is
//! all of the scheduling, the blocks, the messages, the step's inputs and the delivery of its tokens.
//!
//!     cargo bench -p jumar-tests --bench host_cost

use std::hint::black_box;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use jumar::internals::Runtime;
use jumar::{ExecutionMode, Settings, Switch};
use jumar_actors::Request;
use jumar_devices::reference::Reference;
use jumar_devices::sampling::{Logits, Params, Samplers, StepMasks};
use jumar_devices::{
    Answer, Backend, CacheSize, Capabilities, Command, Completion, Device, Error, Extent, Memory, PlanId, Program,
    Rank, Rendezvous, Result, Step, StepOutput, Topology, ValueId, WeightId, WeightSource,
};
use serde_json::json;

const SEQUENCES: usize = 200;
const PROMPT: usize = 512;
const STEPS: usize = 1000;
const BLOCK_SIZE: usize = 128;

/// When each step began, and its rows.
type Starts = Arc<Mutex<Vec<(Instant, usize)>>>;

struct Idle {
    capabilities: Capabilities,
    starts: Starts,
}

struct IdleDevice {
    starts: Starts,
    step: Arc<Step>,
    inputs: Vec<usize>,
    samplers: Samplers,
    completion: Option<Completion>,
}

impl Backend for Idle {
    fn describe(&self) -> String {
        "a device that computes nothing".to_owned()
    }

    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn open(&self, _: Rank, _: &dyn Rendezvous) -> Result<Box<dyn Device>> {
        let starts = self.starts.clone();
        Ok(Box::new(IdleDevice {
            starts,
            step: Arc::default(),
            inputs: Vec::new(),
            samplers: Samplers::default(),
            completion: None,
        }))
    }
}

impl Device for IdleDevice {
    fn memory(&self) -> Result<Memory> {
        Ok(Memory { free: 1 << 40, total: 1 << 40 })
    }

    fn install(&mut self, _: Arc<Program>, _: usize, completion: Completion) -> Result<()> {
        self.completion = Some(completion);
        Ok(())
    }

    fn load_weight(&mut self, _: WeightId, _: &dyn WeightSource) -> Result<()> {
        Ok(())
    }

    fn allocate_cache(&mut self, _: CacheSize) -> Result<()> {
        Ok(())
    }

    fn submit(&mut self, command: Command) -> Result<()> {
        match black_box(command) {
            Command::Begin { step, .. } => {
                self.starts.lock().unwrap().push((Instant::now(), step.tokens.len()));
                self.samplers.begin(&step);
                self.inputs.clear();
                self.inputs.extend(self.samplers.tokens(&step).into_iter().map(|token| token as usize));
                self.inputs.extend(step.positions().chain(step.slots(BLOCK_SIZE)));
                self.inputs.extend(step.blocks.iter().map(|block| block.index()));
                black_box(&self.inputs);
                self.step = step;
            }
            Command::End => {
                let masks = StepMasks::default();
                let sample = |index| self.samplers.sample(&self.step, index, &masks, [Logits::Top(&[(7, 0.0)])]);
                let spans = (0..self.step.spans.len()).map(|index| sample(index).map(Answer::Sampled));
                self.completion.as_ref().unwrap()(Ok(StepOutput { spans: spans.collect(), timeline: Vec::new() }));
            }
            _ => {}
        }
        Ok(())
    }

    fn read_value(&mut self, _: PlanId, _: ValueId, _: Extent) -> Result<Vec<f32>> {
        Err(Error::Unsupported("this device holds no values".to_owned()))
    }
}

fn requests(numbers: std::ops::Range<usize>, max_tokens: usize) -> Vec<Request> {
    let request = |number: usize| {
        let mut request = Request::plain((number..number + PROMPT).map(|id| id as u32), Params::default(), max_tokens);
        request.terms.stop_tokens = [0, 1].into();
        request
    };
    numbers.map(request).collect()
}

/// The median time of the steps that hold every decoding sequence and `prefill` tokens more.
fn median_step(mode: ExecutionMode, prefill: usize) -> Duration {
    let (graph, weights) = jumar_models::random_model(&json!({
        "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_hidden_layers": 48,
        "hidden_size": 2048, "intermediate_size": 6144, "moe_intermediate_size": 768, "head_dim": 128,
        "num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
        "vocab_size": 151_936, "rope_theta": 1e6, "max_position_embeddings": 4096, "torch_dtype": "bfloat16",
    }))
    .unwrap();
    let mut settings = Settings::default();
    settings.execution.mode = mode;
    settings.execution.multi_stream = Switch::On;
    settings.execution.prefetch = Switch::On;
    settings.scheduling.max_step_tokens = Some(SEQUENCES + PROMPT);
    settings.scheduling.asynchronous = false;
    settings.scheduling.max_buffered_tokens = usize::MAX;
    settings.cache.blocks = Some(8192);

    let capabilities =
        Capabilities { block_size: BLOCK_SIZE, ..Reference::new(&Topology::SINGLE).capabilities().clone() };
    let starts = Starts::default();
    let backend = Arc::new(Idle { capabilities, starts: starts.clone() });
    let runtime = Runtime::start_on(backend, &graph, weights, 4096, &settings, None).unwrap();
    let mut all = requests(0..SEQUENCES, STEPS + SEQUENCES);
    all.extend(requests(SEQUENCES..SEQUENCES + if prefill > 0 { STEPS } else { 0 }, 1));
    // A channel for each request, as a server has. They are read afterwards, as the callers' time is not the engine's.
    let tickets: Vec<_> = all.into_iter().map(|request| runtime.submit(vec![request], None).unwrap()).collect();
    while runtime.stats()[0].scheduler.generated_tokens == 0 || runtime.stats()[0].scheduler.running > 0 {
        std::thread::sleep(Duration::from_millis(100));
    }
    assert!(tickets.iter().all(|ticket| ticket.updates.iter().last().is_some_and(|(_, update)| update.is_final())));

    let starts = starts.lock().unwrap();
    let steady = starts.windows(2).skip(SEQUENCES).filter(|pair| pair[0].1 == SEQUENCES + prefill);
    let mut times: Vec<Duration> = steady.map(|pair| pair[1].0 - pair[0].0).collect();
    assert!(times.len() > STEPS / 2, "only {} steps had the size to be measured", times.len());
    times.sort();
    times[times.len() / 2]
}

fn main() {
    println!("{:8}{:>14}{:>30}", "mode", "200 decodes", "with a 512-token prefill");
    for (name, mode) in [("full", ExecutionMode::Full), ("eager", ExecutionMode::Eager)] {
        let [decode, mixed] = [0, PROMPT].map(|prefill| median_step(mode, prefill).as_micros());
        println!("{name:8}{decode:>11} µs{mixed:>27} µs");
    }
}
