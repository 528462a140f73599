//! The one check that holds every device, and every SIMD level, to the reference.
//!
//! Each case is a plan of a few ops whose inputs are rows of an embedding table, so it needs nothing of a device
//! beyond what serving needs. It runs a prefill, a mixed and a decode step on both devices, and compares row by row.

mod adapters;
mod cases;
mod generation;
mod hybrid;
mod pages;
mod pictures;
mod rig;
mod steps;

use std::collections::BTreeSet;
use std::iter::zip;
use std::time::Duration;

use self::cases::Cases;
pub use self::generation::check_generation;
pub use self::pages::check_pages;
pub use self::rig::Rig;
use crate::reference::Reference;
use crate::{
    Backend, DType, DeltaHeads, Encoding, Error, Extent, Grouping, Input, InputScale, Notices, PlanId, Rank,
    Rendezvous, Result, Shape, Step, Topology,
};

/// The dimensions and weights to check with.
#[derive(Clone, Debug)]
pub struct Spec {
    /// The width of the residual stream, and the size of the vocabulary.
    pub hidden: usize,
    /// The width within an MLP or an expert.
    pub inner: usize,
    /// Query heads.
    pub query_heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Columns of a head.
    pub head_dim: usize,
    /// How many of them are rotated; by default all.
    pub rope_width: Option<usize>,
    /// The heads of a gated delta net. With them, the ops of hybrid models are checked too.
    pub delta_heads: Option<DeltaHeads>,
    /// The taps of its convolution.
    pub taps: usize,
    /// The columns of a head of a vision tower. With them, the ops for pictures are checked too.
    pub tower_head_dim: Option<usize>,
    /// The type of the model and of its plain weights.
    pub dtype: DType,
    /// Further encodings to check the matmuls with.
    pub encodings: Vec<Encoding>,
    /// Tokens in a block; by default the device's.
    pub block_size: Option<usize>,
    /// Replays recordings instead of walking the plans.
    pub recorded: bool,
    /// Checks the routing and the grouped matmuls.
    pub experts: bool,
    /// Also checks them with only some of the experts held.
    pub expert_ranges: bool,
    /// Checks adapters.
    pub adapters: bool,
}

impl Spec {
    /// A calibration that suits the cases' inputs, which stay within ±3.
    pub const STATIC_INPUT: InputScale = InputScale::Static { scale: 1.0 / 32.0, offset: 3.0 };
    /// FP8 as Qwen publishes it.
    pub const FP8_BLOCKS: Encoding = Encoding::Fp8 { group: Grouping::Columns(128) };
}

impl Default for Spec {
    fn default() -> Self {
        Self {
            hidden: 256,
            inner: 128,
            query_heads: 4,
            kv_heads: 2,
            head_dim: 128,
            rope_width: None,
            delta_heads: None,
            taps: 4,
            tower_head_dim: None,
            dtype: DType::BF16,
            encodings: Vec::new(),
            block_size: None,
            recorded: false,
            experts: true,
            expert_ranges: true,
            adapters: true,
        }
    }
}

/// How one case went.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// The ops that it checks.
    pub case: String,
    /// The distance of the worst row from the reference's, as a share of that row's length; or why it did not run.
    pub error: Result<f32>,
    /// The largest error that rounding explains.
    pub tolerance: f32,
}

impl Outcome {
    /// Whether the device agreed with the reference.
    pub fn passed(&self) -> bool {
        matches!(self.error, Ok(error) if error <= self.tolerance)
    }
}

/// Runs every case on each rank of `topology`, collectives included if there are several, and gives the worst results.
pub fn check(backend: &dyn Backend, topology: &Topology, spec: &Spec) -> Result<Vec<Outcome>> {
    let reference = Reference::new(topology);
    let ranks = on_each_rank(&[backend, &reference], topology, |rank, notices, give_up| {
        let outcomes = check_rank([backend, &reference], notices, topology, rank, spec)?;
        for error in outcomes.iter().filter_map(|outcome| outcome.error.as_ref().err()) {
            give_up(error);
        }
        Ok(outcomes)
    });
    let badness = |outcome: &Outcome| outcome.error.clone().unwrap_or(f32::INFINITY);
    let worse = |(a, b)| if badness(&b) > badness(&a) { b } else { a };
    Ok(ranks?.into_iter().reduce(|worst, rank| zip(worst, rank).map(worse).collect()).unwrap_or_default())
}

/// Runs `work` for each local rank, on threads of their own. When one fails or gives up, none goes on waiting for it.
fn on_each_rank<T: Send>(
    backends: &[&dyn Backend],
    topology: &Topology,
    work: impl Fn(Rank, &Notices, &dyn Fn(&Error)) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let notices = Notices::new(Duration::from_secs(120));
    let give_up = |error: &Error| {
        notices.close(&error.to_string());
        for backend in backends {
            backend.abort();
        }
    };
    let on_rank = &|rank| {
        // What a device says of these toy weights would be taken for news of the user's model.
        let _quiet = tracing::subscriber::set_default(tracing::subscriber::NoSubscriber::default());
        work(rank, &notices, &give_up).inspect_err(give_up)
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = topology.local_ranks().map(|rank| scope.spawn(move || on_rank(rank))).collect();
        let panicked = |_| Err(Error::Fault("a device's self-check panicked".to_owned()));
        threads.into_iter().map(|thread| thread.join().unwrap_or_else(panicked)).collect()
    })
}

/// Stops after a case that fails to run, since the device cannot be trusted after that.
fn check_rank(
    [backend, reference]: [&dyn Backend; 2],
    notices: &Notices,
    topology: &Topology,
    rank: Rank,
    spec: &Spec,
) -> Result<Vec<Outcome>> {
    let cases = Cases::new(spec, backend.capabilities().fusions, topology, rank);
    let block_size = spec.block_size.unwrap_or(backend.capabilities().block_size_for(cases.stores())) * topology.spread;
    let long = steps::long(block_size, spec.hidden);
    let plain = steps::plain(block_size, spec.hidden);
    let stateful = if spec.delta_heads.is_some() { steps::stateful(block_size, spec.hidden) } else { Vec::new() };
    let adapted = adapters::steps(&plain, &cases.adapters);
    // A lone row is not padded, since the kernel for long contexts is chosen only for few sequences.
    let bucket = |step: &Step| match step.tokens.len() {
        1 => 1,
        rows => (rows + 1).next_multiple_of(8 * topology.shards),
    };
    let most_rows = plain.iter().chain(&stateful).map(bucket).max().unwrap_or(0);
    let max_extent = Extent { rows: most_rows, outputs: 8 * topology.shards };
    let rig = |backend: &dyn Backend| {
        let program = cases.program(max_extent, backend.capabilities());
        Rig::new(backend.open(rank, notices)?, program, &cases.source, block_size, steps::BLOCKS)
    };
    let mut device = rig(backend)?;
    let mut oracle = rig(reference)?;

    let mut recordings = BTreeSet::new();
    let mut run = |plan: PlanId, step: &Step| -> Result<f32> {
        let decode = step.tokens.len() == step.spans.len();
        let recording = spec.recorded.then_some(Shape { plan, rows: bucket(step), decode });
        let exact = step.tokens.len().next_multiple_of(device.program().plan(plan).row_multiple);
        let rows = if spec.recorded && backend.capabilities().fixed_shapes { bucket(step) } else { exact };
        let shape = Shape { plan, rows, decode };
        if let Some(recording) = recording
            && recordings.insert(recording)
        {
            agree(device.record(recording), recordings.len(), notices, topology, rank)?;
        }
        let sampled = device.run(step.clone(), shape, recording)?;
        oracle.run(step.clone(), shape, None)?;

        let extent = Extent { rows: step.tokens.len(), outputs: step.outputs() };
        let mut worst: f32 = 0.0;
        for &value in &cases.list[plan.index()].checked {
            worst = worst.max(distance(&device.rows(plan, value, extent)?, &oracle.rows(plan, value, extent)?));
        }
        let logits = oracle.program().plan(plan).logits().expect("every case ends with logits");
        let logits = oracle.rows(plan, logits.value, extent)?;
        for (output, row) in zip(sampled.spans, logits) {
            let answer = output.map_err(|error| Error::Fault(error.to_string()))?;
            let token = answer.sampled().first().map(|first| first.token);
            let chosen = token.and_then(|token| row.get(token as usize));
            if chosen.is_none_or(|chosen| row.iter().any(|other| other > chosen)) {
                return Err(Error::Fault("greedy sampling did not choose the largest logit".to_owned()));
            }
        }
        Ok(worst)
    };
    let mut outcomes = Vec::new();
    for (index, case) in cases.list.iter().enumerate() {
        // The first of these cases fills the shelf for them all.
        let seeing = cases.tower().filter(|_| case.reads(Input::Pictures)).map(|tower| {
            let span = |position, length| steps::lone(block_size, spec.hidden, position, length);
            pictures::steps(tower, case.name == pictures::LEVELS[0], span)
        });
        let steps = if let Some(seeing) = &seeing {
            seeing
        } else if case.reads(Input::States) {
            &stateful
        } else if case.reads(Input::Adapters) {
            &adapted
        } else {
            &plain
        };
        let mut steps = steps.iter().chain(case.attends().then_some(&long));
        let error = steps.try_fold(0f32, |worst, step| Ok(worst.max(run(PlanId::new(index), step)?)));
        let broken = error.is_err();
        outcomes.push(Outcome { case: case.name.clone(), error, tolerance: case.tolerance });
        if broken {
            break;
        }
    }
    Ok(outcomes)
}

/// Fails a recording on every rank if it failed on one, as a replay would wait for ever for that rank's collectives.
fn agree(outcome: Result<()>, round: usize, notices: &Notices, topology: &Topology, rank: Rank) -> Result<()> {
    let key = |rank: Rank| format!("recording {round} of {rank}");
    notices.publish(&key(rank), outcome.as_ref().err().map(Error::to_string).unwrap_or_default().into());
    outcome?;
    topology.local_ranks().try_for_each(|rank| match notices.fetch(&key(rank))? {
        failure if failure.is_empty() => Ok(()),
        failure => Err(Error::Recording(String::from_utf8_lossy(&failure).into_owned())),
    })
}

/// Of the worst row, as a share of its length. A short row counts as one of average length: it comes of terms that
/// cancel, and their rounding errors do not.
fn distance(found: &[Vec<f32>], wanted: &[Vec<f32>]) -> f32 {
    let square = |row: &Vec<f32>| row.iter().map(|x| x * x).sum::<f32>();
    let average = (wanted.iter().map(square).sum::<f32>() / wanted.len() as f32).max(1e-6);
    let shares = zip(found, wanted).map(|(found, wanted)| {
        let off: f32 = zip(found, wanted).map(|(a, b)| (a - b).powi(2)).sum();
        if off.is_nan() { f32::INFINITY } else { (off / square(wanted).max(average)).sqrt() }
    });
    shares.fold(0.0, f32::max)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::{
        Capabilities, Command, Completion, Device, Memory, Op, Program, Rendezvous, Span, ValueId, WeightId,
        WeightSource,
    };

    /// The reference, but for a fault.
    struct Crooked(Reference, Fault);
    struct CrookedDevice(Box<dyn Device>, Fault);

    #[derive(Clone, Copy)]
    enum Fault {
        RopeLeavesKeys,
        Spans(fn(&mut Span)),
    }

    impl Backend for Crooked {
        fn describe(&self) -> String {
            self.0.describe()
        }
        fn capabilities(&self) -> &Capabilities {
            self.0.capabilities()
        }
        fn open(&self, rank: Rank, rendezvous: &dyn Rendezvous) -> Result<Box<dyn Device>> {
            Ok(Box::new(CrookedDevice(self.0.open(rank, rendezvous)?, self.1)))
        }
    }

    impl Device for CrookedDevice {
        fn install(&mut self, program: Arc<Program>, block_size: usize, completion: Completion) -> Result<()> {
            let mut program = Program::clone(&program);
            for node in program.plans.iter_mut().flat_map(|plan| &mut plan.nodes) {
                if let (Op::Rope { q, k, .. }, Fault::RopeLeavesKeys) = (&mut node.op, self.1) {
                    *k = *q;
                }
            }
            self.0.install(Arc::new(program), block_size, completion)
        }
        fn memory(&self) -> Result<Memory> {
            self.0.memory()
        }
        fn load_weight(&mut self, weight: WeightId, source: &dyn WeightSource) -> Result<()> {
            self.0.load_weight(weight, source)
        }
        fn allocate_cache(&mut self, size: crate::CacheSize) -> Result<()> {
            self.0.allocate_cache(size)
        }
        fn submit(&mut self, mut command: Command) -> Result<()> {
            if let (Command::Begin { step, .. }, Fault::Spans(bend)) = (&mut command, self.1) {
                Arc::make_mut(step).spans.iter_mut().for_each(bend);
            }
            self.0.submit(command)
        }
        fn read_value(&mut self, plan: PlanId, value: ValueId, extent: Extent) -> Result<Vec<f32>> {
            self.0.read_value(plan, value, extent)
        }
    }

    fn failures(backend: &dyn Backend, topology: &Topology) -> Vec<String> {
        let delta_heads = Some(DeltaHeads { key: 2, value: 4, key_width: 8, value_width: 4 });
        let spec = Spec { hidden: 32, inner: 16, head_dim: 8, delta_heads, recorded: true, ..Spec::default() };
        let outcomes = check(backend, topology, &spec).unwrap();
        outcomes.into_iter().filter(|outcome| !outcome.passed()).map(|outcome| outcome.case).collect()
    }

    fn failures_with(fault: Fault) -> Vec<String> {
        failures(&Crooked(Reference::new(&Topology::SINGLE), fault), &Topology::SINGLE)
    }

    #[test]
    fn a_wrong_op_fails_its_own_case_and_no_other() {
        assert_eq!(failures_with(Fault::RopeLeavesKeys), ["rope"]);
    }

    #[test]
    fn a_rope_that_does_not_lag_and_a_picture_from_the_wrong_rows_fail_their_cases() {
        let failures = |bend| {
            let spec = Spec { hidden: 32, inner: 16, head_dim: 8, tower_head_dim: Some(8), ..Spec::default() };
            let crooked = Crooked(Reference::new(&Topology::SINGLE), Fault::Spans(bend));
            check(&crooked, &Topology::SINGLE, &spec).unwrap().iter().filter(|outcome| !outcome.passed()).count()
        };
        assert_eq!(failures(|span| span.sight.lag = 0), 1);
        let shift = |span: &mut Span| span.sight.pictures.iter_mut().for_each(|shown| shown.start += 1);
        assert_eq!(failures(shift), 1 + pictures::LEVELS.len());
    }

    #[test]
    fn a_wrong_use_of_slots_fails_the_cases_that_keep_state() {
        let faults: [fn(&mut Span); 3] = [
            |span| span.state.from = None,
            |span| span.state.saves.iter_mut().for_each(|save| save.rows = span.rows.len()),
            |span| span.state.saves.extend(span.state.from.map(|slot| crate::Save { rows: span.rows.len(), slot })),
        ];
        for fault in faults {
            assert_eq!(failures_with(Fault::Spans(fault)), ["convolve", "delta_rule"]);
        }
    }

    #[test]
    fn a_page_holds_what_was_written() {
        check_pages(&Reference::new(&Topology::SINGLE), &Spec { head_dim: 8, ..Spec::default() }).unwrap();
    }

    #[test]
    fn collectives_run_on_a_grid_of_ranks() {
        let grid = Topology { shards: 2, replicas: 2, expert_parallel: true, local_replicas: 0..2, ..Topology::SINGLE };
        assert_eq!(failures(&Reference::new(&grid), &grid), [""; 0]);
    }
}
