//! The thread that waits, so that the actors never do. It has each step sampled, waits for its end, and reports.
//!
//! It has read one step's tokens before it turns to the next, whose layers are running by then. So it prepares that
//! step's sampling with full knowledge of each sequence, and the device does not wait for it.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::cann::{Context, Event, Pinned, Stream, Tensor};
use super::guesswork::Guesswork;
use super::model::Model;
use super::pooled::Pooled;
use super::sampling::Sampling;
use super::settling::Settling;
use super::suspects::Suspects;
use super::{PATIENCE, Shared};
use crate::sampling::{MaskInbox, SpanMasks, StepMasks};
use crate::{Completion, Error, Rank, Result, SegmentId, SpanOutput, Step, StepOutput};

/// How often a waiting watcher looks whether it should give up.
pub const POLL: Duration = Duration::from_secs(1);
/// How often a watcher that lacks masks looks whether the logits have come.
const GLANCE: Duration = Duration::from_micros(200);

/// The host memory and the events of one step in flight. Whoever holds it knows that no other step touches them.
pub struct Slot {
    /// The step's inputs.
    pub inputs: Pinned,
    /// Attention's own inputs.
    pub mask: Pinned,
    /// What the step has of pictures.
    pub pictures: Pinned,
    /// The rows and slots that the recurrent ops take, if the program has any.
    pub lists: Option<Pinned>,
    /// Each row's adapter, if the program has room for any.
    pub adapters: Option<Pinned>,
    /// The pooled rows, on the rank that answers.
    pub pooled: Option<Pooled>,
    /// If the program has a drafter.
    pub guesswork: Option<Guesswork>,
    /// Recorded after the step's ops.
    pub computed: Event,
    /// On that rank, if steps are chained: the main stream waits there until the step's tokens are on the device.
    pub sampled: Option<Event>,
}

/// Timed events around a step's segments.
pub struct Timeline {
    /// Before them all.
    pub origin: Event,
    /// When the host queued `origin`. The stream reaches it later if the step before is still running.
    pub queued: Instant,
    /// Around each.
    pub segments: Vec<(SegmentId, [Event; 2])>,
}

/// A step whose ops have all been queued.
pub struct Flight {
    pub step: Arc<Step>,
    pub slot: Slot,
    /// On the rank that samples.
    pub logits: Option<Tensor>,
    pub timeline: Option<Timeline>,
    /// If the rank has both a drafter and a mover.
    pub settling: Option<Arc<Settling>>,
}

enum Errand {
    SeeThrough(Box<Flight>),
    /// The sender is dropped when it is done.
    RecordSampling(Tensor, mpsc::Sender<()>),
}

/// The handle to the thread.
pub struct Watcher {
    running: Option<(mpsc::Sender<Errand>, JoinHandle<()>)>,
    idle: mpsc::Receiver<Slot>,
    closing: Arc<AtomicBool>,
    masks: mpsc::Sender<SpanMasks>,
    context: Arc<Context>,
}

impl Watcher {
    /// Starts the thread.
    pub fn start(
        shared: &Arc<Shared>,
        rank: Rank,
        model: &Model,
        context: &Arc<Context>,
        sampling: Option<Sampling>,
        slots: Vec<Slot>,
        completion: Completion,
    ) -> Result<Self> {
        let closing = Arc::<AtomicBool>::default();
        let (errands, inbox) = mpsc::channel();
        let (masks, mask_inbox) = MaskInbox::open();
        let (hand_back, idle) = mpsc::channel();
        for slot in slots {
            _ = hand_back.send(slot);
        }
        let watch = Watch {
            sampling,
            waiter: Waiter { shared: shared.clone(), closing: closing.clone(), idle: Stream::new(context)? },
            mask_inbox,
            suspects: shared.suspects(rank),
            block_size: model.cut.block_size,
            hand_back,
            completion,
        };
        let thread = std::thread::Builder::new().name(format!("npu-{}-watcher", context.device()));
        let thread = thread
            .spawn(move || watch.run(inbox))
            .map_err(|error| Error::Fault(format!("cannot start a thread: {error}")))?;
        Ok(Self { running: Some((errands, thread)), idle, closing, masks, context: context.clone() })
    }

    /// A slot that no step is using.
    pub fn take_slot(&self) -> Option<Slot> {
        self.idle.try_recv().ok()
    }

    /// Hands over a step.
    pub fn see_through(&self, flight: Flight) -> Result<()> {
        self.send(Errand::SeeThrough(Box::new(flight)))
    }

    /// Has the sampling from these logits captured, and waits for that, so that no two captures overlap.
    pub fn record_sampling(&self, logits: Tensor) -> Result<()> {
        let (busy, done) = mpsc::channel();
        self.send(Errand::RecordSampling(logits, busy))?;
        _ = done.recv();
        Ok(())
    }

    fn send(&self, errand: Errand) -> Result<()> {
        if self.running.as_ref().is_some_and(|(errands, _)| errands.send(errand).is_ok()) {
            return Ok(());
        }
        // The errand's slot is gone, although copies may still use it.
        self.context.abandon();
        Err(Error::Fault("the thread that watches the NPU has ended".into()))
    }

    /// Hands over masks, past the errands that are queued. If the thread has ended, the next errand reports that.
    pub fn send_masks(&self, masks: SpanMasks) {
        _ = self.masks.send(masks);
    }

    /// Ends the thread, which gives a step that is still running one more [`POLL`].
    pub fn stop(&mut self) {
        self.closing.store(true, Ordering::Release);
        if let Some((errands, thread)) = self.running.take() {
            drop(errands);
            let _ = thread.join();
        }
    }
}

/// Waits for the device for as long as anybody cares.
pub struct Waiter {
    shared: Arc<Shared>,
    closing: Arc<AtomicBool>,
    /// It has no work.
    idle: Stream,
}

impl Waiter {
    /// Returns once `event` has been reached without a fault.
    pub fn wait(&self, event: &Event) -> Result<()> {
        loop {
            let last_chance = self.gives_up();
            if event.reached_within(POLL)? {
                // An event that is already marked as reached reports no fault. An idle stream reports the device's.
                return self.idle.finish(PATIENCE);
            }
            if last_chance {
                let device = self.idle.context().device();
                return Err(Error::Fault(format!("NPU {device} was given up in the middle of a step")));
            }
        }
    }

    fn gives_up(&self) -> bool {
        self.closing.load(Ordering::Acquire) || self.shared.aborted.load(Ordering::Acquire)
    }
}

struct Watch {
    sampling: Option<Sampling>,
    waiter: Waiter,
    mask_inbox: MaskInbox,
    suspects: Arc<Suspects>,
    block_size: usize,
    hand_back: mpsc::Sender<Slot>,
    completion: Completion,
}

impl Watch {
    fn run(mut self, inbox: mpsc::Receiver<Errand>) {
        let context = self.waiter.idle.context().clone();
        // After a failure nothing that the device computes can be trusted, so every later step fails with it.
        let mut health = context.enter();
        for errand in inbox {
            match errand {
                Errand::RecordSampling(logits, _busy) => {
                    if let Some(sampling) = &mut self.sampling {
                        sampling.record(logits);
                    }
                }
                Errand::SeeThrough(flight) => {
                    let output = health.and_then(|()| self.output(&flight));
                    health = self.report(*flight, output);
                }
            }
        }
    }

    fn report(&self, Flight { slot, settling, .. }: Flight, output: Result<StepOutput>) -> Result<()> {
        let health = output.as_ref().map(drop).map_err(Error::clone);
        let Some((settling, guesswork)) = settling.zip(slot.guesswork.as_ref()).filter(|_| health.is_ok()) else {
            self.release(slot, &health);
            (self.completion)(output);
            return health;
        };
        let health = settling.during(|| {
            (self.completion)(output);
            self.waiter.wait(&guesswork.closed)
        });
        self.release(slot, &health);
        health
    }

    /// After a failure, copies may still use the slot.
    fn release(&self, slot: Slot, health: &Result<()>) {
        match health {
            Ok(()) => _ = self.hand_back.send(slot),
            Err(_) => self.waiter.idle.context().abandon(),
        }
    }

    fn output(&mut self, flight: &Flight) -> Result<StepOutput> {
        let spans = catch_unwind(AssertUnwindSafe(|| self.answers(flight)));
        let spans = spans.map_err(|_| Error::Fault("a sampler panicked".into()))??;
        self.suspects.note(&flight.step, &spans, self.block_size);
        // A trace is not worth a step.
        let timeline = flight.timeline.as_ref().and_then(|timeline| timeline.read().ok());
        Ok(StepOutput { spans, timeline: timeline.unwrap_or_default() })
    }

    fn answers(&mut self, flight: &Flight) -> Result<Vec<SpanOutput>> {
        let Flight { step, slot, logits, .. } = flight;
        let masks = logits.map(|_| self.masks(flight)).transpose()?.unwrap_or_default();
        if let Some((sampling, logits)) = self.sampling.as_mut().zip(*logits) {
            let Some(guesswork) = &slot.guesswork else {
                return sampling.sample(step, logits, &masks, slot, &self.waiter);
            };
            let step = guesswork.fill_in(step, &self.waiter)?;
            let mut outputs = sampling.sample(&step, logits, &masks, slot, &self.waiter)?;
            guesswork.answer(&mut outputs, &self.waiter)?;
            return Ok(outputs);
        }
        self.waiter.wait(&slot.computed)?;
        Ok(slot.pooled.as_ref().map(|pooled| pooled.answers(step)).unwrap_or_default())
    }

    /// A step's patience counts from the moment at which its logits are there.
    fn masks(&mut self, Flight { step, slot, .. }: &Flight) -> Result<StepMasks> {
        while !self.mask_inbox.has_all_within(step, GLANCE) && !slot.computed.is_reached()? && !self.waiter.gives_up() {
        }
        Ok(self.mask_inbox.wait(step))
    }
}

impl Timeline {
    fn read(&self) -> Result<Vec<(SegmentId, Range<Instant>)>> {
        let at = |event| self.origin.until(event).map(|elapsed| self.queued + elapsed);
        self.segments.iter().map(|(segment, [start, end])| Ok((*segment, at(start)?..at(end)?))).collect()
    }
}
