//! One rank as its driver sees it: commands go in, and whole steps are handed to the rank's first worker.
//!
//! A step starts once its `End` has come, when all its streams are known and can be merged. The host's walk over the
//! next step runs meanwhile.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::thread::{self, JoinHandle};

use super::crew::Crew;
use super::executor::{Executor, ReadyStep};
use super::schedule::{Schedule, Walk};
use super::workers::Chores;
use crate::sampling::{MaskInbox, SpanMasks};
use crate::{
    CacheSize, CacheType, Command, Completion, Device, Error, Extent, Memory, PlanId, Program, Result, Shape, Step,
    ValueId, WeightId, WeightSource, host, panic_text,
};

pub(super) struct CpuDevice {
    crew: Arc<Crew>,
    /// The ranks that share this host's memory.
    local_ranks: usize,
    cache: CacheType,
    installed: Option<Installed>,
    recordings: BTreeMap<Shape, Arc<Schedule>>,
    state: State,
}

struct Installed {
    program: Arc<Program>,
    /// The first worker holds it during a step, and the driver during set-up.
    executor: Arc<Mutex<Executor>>,
    steps: mpsc::Sender<ReadyStep>,
    masks: mpsc::Sender<SpanMasks>,
    first_worker: JoinHandle<()>,
}

#[derive(Default)]
enum State {
    #[default]
    Idle,
    Recording(Shape, Walk),
    Walking(Arc<Step>, Shape, Walk),
    Replaying(ReadyStep),
}

impl CpuDevice {
    pub(super) fn new(crew: Arc<Crew>, local_ranks: usize, cache: CacheType) -> Self {
        // The driver helps to load, and pages land on the node of the thread that fills them.
        crew.join_node();
        Self { crew, local_ranks, cache, installed: None, recordings: BTreeMap::new(), state: State::Idle }
    }

    fn installed(&self) -> Result<&Installed> {
        self.installed.as_ref().ok_or_else(|| Error::Fault("the CPU was used before it had a program".into()))
    }

    fn executor(&self) -> Result<MutexGuard<'_, Executor>> {
        self.installed()?.executor.lock().map_err(|_| Error::Fault("a CPU worker has panicked".into()))
    }

    fn launch(&self, ready: ReadyStep) -> Result<State> {
        self.installed()?.steps.send(ready).map_err(|_| Error::Fault("the CPU's workers have stopped".into()))?;
        Ok(State::Idle)
    }
}

impl Device for CpuDevice {
    fn memory(&self) -> Result<Memory> {
        let Memory { free, total } = host::memory()?;
        // The kernel counts the arena only once it is touched.
        let arena = self.installed.as_ref().map_or(0, |installed| installed.program.arena_bytes());
        Ok(Memory { free: (free / self.local_ranks).saturating_sub(arena), total: total / self.local_ranks })
    }

    fn install(&mut self, program: Arc<Program>, block_size: usize, completion: Completion) -> Result<()> {
        let (masks, inbox) = MaskInbox::open();
        let executor = Arc::new(Mutex::new(Executor::new(self.crew.clone(), program.clone(), block_size, inbox)?));
        let (steps, queue) = mpsc::channel();
        let crew = self.crew.clone();
        let shared = executor.clone();
        let first_worker = thread::Builder::new()
            .name("jumar-cpu-0".into())
            .spawn(move || run_steps(&crew, &shared, queue, &completion))
            .map_err(|error| Error::Unavailable(format!("cannot start a CPU worker: {error}")))?;
        self.installed = Some(Installed { program, executor, steps, masks, first_worker });
        Ok(())
    }

    fn load_weight(&mut self, weight: WeightId, source: &dyn WeightSource) -> Result<()> {
        without_panic(|| self.executor()?.load(weight, source))
    }

    fn allocate_cache(&mut self, size: CacheSize) -> Result<()> {
        without_panic(|| self.executor()?.allocate(size, self.cache))
    }

    fn mover(&mut self) -> Result<Box<dyn crate::Mover>> {
        Ok(Box::new(self.executor()?.mover()))
    }

    fn submit(&mut self, command: Command) -> Result<()> {
        if let Command::Masks(masks) = command {
            // The executor holds the other end, and lives as long as this one.
            _ = self.installed()?.masks.send(masks);
            return Ok(());
        }
        if let State::Recording(shape, walk) | State::Walking(_, shape, walk) = &mut self.state
            && let Some(installed) = &self.installed
            && !matches!(command, Command::Replay(_) | Command::End | Command::EndRecording)
        {
            return walk.follow(installed.program.plan(shape.plan), command);
        }
        self.state = match (std::mem::take(&mut self.state), command) {
            (State::Idle, Command::Begin { step, shape }) => State::Walking(step, shape, Walk::default()),
            (State::Walking(step, shape, walk), Command::End) => {
                self.launch(ReadyStep { step, shape, schedule: Arc::new(walk.finish()) })?
            }
            (State::Walking(step, shape, _), Command::Replay(recording)) => {
                let schedule = self.recordings.get(&recording).filter(|_| recording.plan == shape.plan);
                let unrecorded = || Error::Fault(format!("{recording:?} was not recorded for {shape:?}"));
                State::Replaying(ReadyStep { step, shape, schedule: schedule.ok_or_else(unrecorded)?.clone() })
            }
            (State::Replaying(ready), Command::End) => self.launch(ready)?,
            (State::Idle, Command::BeginRecording(shape)) => State::Recording(shape, Walk::default()),
            (State::Recording(shape, walk), Command::EndRecording) => {
                self.recordings.insert(shape, Arc::new(walk.finish()));
                State::Idle
            }
            _ => return Err(Error::Fault("the CPU was given a command out of turn".into())),
        };
        Ok(())
    }

    fn read_value(&mut self, plan: PlanId, value: ValueId, extent: Extent) -> Result<Vec<f32>> {
        without_panic(|| self.executor()?.read(plan, value, extent))
    }
}

impl Drop for CpuDevice {
    fn drop(&mut self) {
        // Neither this rank's queued steps nor its peers' may wait for what will now never come.
        self.crew.leave();
        if let Some(Installed { steps, first_worker, .. }) = self.installed.take() {
            drop(steps);
            drop(first_worker.join());
        }
    }
}

/// The first worker's life. After a failure, every later step gets the same error.
fn run_steps(crew: &Crew, executor: &Mutex<Executor>, queue: mpsc::Receiver<ReadyStep>, completion: &Completion) {
    crew.settle(0);
    let mut failure: Option<Error> = None;
    for ready in queue {
        let run = || executor.lock().map_err(|_| Error::Fault("loading has panicked".into()))?.run(&ready);
        let result = failure.clone().map_or_else(|| without_panic(run), Err);
        failure = result.as_ref().err().cloned();
        // The cause goes out before the peers can report its effect.
        completion(result);
        if failure.is_some() {
            crew.leave();
        }
    }
}

fn without_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|panic| Err(Error::Fault(format!("a CPU worker panicked: {}", panic_text(&*panic)))))
}
