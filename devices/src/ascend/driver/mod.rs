//! Turns the stream actors' commands into work on CANN's streams. Nothing in a step waits for the device.

mod drafting;
mod recording;
mod resources;
mod stepping;

use std::sync::Arc;

use self::drafting::Drafter;
use self::recording::{Recorder, Recording};
use self::resources::Resources;
use self::stepping::Stepping;
use super::Shared;
use super::cann::{self, Communicator};
use super::model::Model;
use super::mover::NpuMover;
use super::recurrent::Recurrent;
use super::sampling::Sampling;
use super::settling::Settling;
use super::watcher::{POLL, Watcher};
use super::weights::{Cost, Uploader};
use crate::{CacheSize, Command, Completion, Error, Group, Rank, Result, Shape, Step};

/// What exists between `install` and `allocate_cache`.
pub struct Loading {
    pub uploader: Uploader,
    pub model: Model,
    pub groups: Vec<(Group, Communicator)>,
    pub completion: Completion,
    pub cost: Cost,
}

/// A device that is ready for steps. The fields drop in the order that CANN asks for: graphs first, streams last.
pub struct Driver {
    /// The last of a shape counts. None is dropped early, as a step in flight may be replaying it.
    recordings: Vec<(Shape, Recording)>,
    drafter: Option<Drafter>,
    state: State,
    resources: Resources,
    watcher: Watcher,
}

enum State {
    Idle,
    Stepping(Box<Stepping>),
    Recording(Recorder),
}

impl Driver {
    /// Allocates the cache and all else that steps need.
    pub fn new(shared: &Arc<Shared>, loading: Loading, rank: Rank, size: CacheSize) -> Result<Self> {
        let Loading { mut uploader, model, groups, completion, .. } = loading;
        let resources = Resources::new(shared, model, groups, &mut uploader, rank, size)?;
        let Resources { model, inputs, .. } = &resources;
        let logits = model.logits().filter(|_| rank.shard == 0);
        let sampling = logits.map(|logits| Sampling::new(shared, model, inputs, logits, &mut uploader)).transpose()?;
        let drafter = Drafter::new(model, &shared.topology, &mut uploader)?;
        let slots = (0..shared.topology.stages.max(2)).map(|_| resources.new_slot()).collect::<Result<_>>()?;
        let watcher = Watcher::start(shared, rank, model, &uploader.context(), sampling, slots, completion)?;
        Ok(Self { recordings: Vec::new(), drafter, state: State::Idle, resources, watcher })
    }

    /// The program and its memory.
    pub fn model(&self) -> &Model {
        &self.resources.model
    }

    /// The main stream.
    pub fn main(&self) -> &cann::Stream {
        self.resources.main()
    }

    /// See [`Device::forget_recording`](crate::Device::forget_recording).
    pub fn forget_recording(&mut self, shape: Shape) {
        if let Some(drafter) = &mut self.drafter {
            drafter.forget(shape);
        }
    }

    /// A way into its stores, for another thread.
    pub fn mover(&mut self) -> Result<NpuMover> {
        if self.drafter.is_some() {
            if !self.model().chained {
                return Err(Error::Fault("a mover cannot wait for a closing pass that waits for the next step".into()));
            }
            self.resources.settling.get_or_insert_with(|| Arc::new(Settling::new()));
        }
        let Resources { model, cache, recurrent, suspects, settling, .. } = &self.resources;
        let pools = recurrent.as_ref().map(Recurrent::pools).unwrap_or_default();
        NpuMover::new(self.main().context(), model, cache.halves(), pools, suspects.clone(), settling.clone())
    }

    /// Queues a command's work.
    pub fn submit(&mut self, command: Command) -> Result<()> {
        let resources = &mut self.resources;
        match (&mut self.state, command) {
            (_, Command::Masks(masks)) => {
                self.watcher.send_masks(masks);
                Ok(())
            }
            (State::Idle, Command::Begin { step, shape }) => self.begin(step, shape),
            (State::Stepping(_), Command::End) => self.end(),
            (State::Stepping(stepping), Command::Replay(shape)) => {
                let recording = self.recordings.iter().rfind(|made| made.0 == shape && shape == stepping.shape());
                let (_, recording) = recording.ok_or_else(|| Error::Fault(format!("no recording fits {shape:?}")))?;
                stepping.replay(resources, recording)
            }
            (State::Stepping(stepping), command) => stepping.walk(resources, command),
            (State::Idle, Command::BeginRecording(shape)) => {
                resources.check(shape, &Step::default())?;
                self.state = State::Recording(Recorder::begin(resources, shape));
                Ok(())
            }
            (State::Recording(_), Command::EndRecording) => self.end_recording(),
            (State::Recording(recorder), command) => {
                recorder.record(resources, command);
                Ok(())
            }
            (_, command) => Err(misplaced(&command)),
        }
    }

    fn begin(&mut self, step: Arc<Step>, shape: Shape) -> Result<()> {
        self.resources.check(shape, &step)?;
        // There is a slot for each step in flight. One more is made only if the watcher is late in handing one back,
        // as it is while it keeps a mover waiting.
        let slot = self.watcher.take_slot().map_or_else(|| self.resources.new_slot(), Ok)?;
        let mut stepping = Box::new(Stepping::new(step, shape, slot));
        let outcome = stepping.upload(&mut self.resources, self.drafter.as_mut());
        // Also after a failure, so that the slot outlives the copies from it.
        self.state = State::Stepping(stepping);
        outcome
    }

    fn end(&mut self) -> Result<()> {
        if let State::Stepping(stepping) = &mut self.state {
            stepping.close(&mut self.resources, self.drafter.as_mut())?;
        }
        let State::Stepping(stepping) = std::mem::replace(&mut self.state, State::Idle) else {
            return Err(misplaced(&Command::End));
        };
        self.watcher.see_through(stepping.into_flight(&self.resources))
    }

    fn end_recording(&mut self) -> Result<()> {
        let State::Recording(recorder) = std::mem::replace(&mut self.state, State::Idle) else {
            return Err(misplaced(&Command::EndRecording));
        };
        let shape = recorder.shape();
        let recording = recorder.end(self.resources.main());
        let passes = self.drafter.as_mut().map_or(Ok(()), |drafter| drafter.record(&mut self.resources, shape));
        self.recordings.push((shape, recording?));
        passes?;
        self.resources.logits(shape).map_or(Ok(()), |logits| self.watcher.record_sampling(logits))
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if let State::Recording(recorder) = &mut self.state {
            recorder.end_piece(self.resources.main(), None);
        }
        self.watcher.stop();
        let context = self.main().context();
        if !context.is_abandoned() && self.resources.streams().any(|stream| stream.finish(POLL).is_err()) {
            context.abandon();
        }
    }
}

fn misplaced(command: &Command) -> Error {
    let name = format!("{command:?}");
    Error::Fault(format!("the NPU was given {} out of turn", name.split([' ', '(']).next().unwrap_or_default()))
}
