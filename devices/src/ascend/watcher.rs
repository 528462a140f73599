//! The thread that waits, so that the actors never do: it waits for each step's end, samples, and reports.
//!
//! It also gives a replayed decode step its lengths. That must not happen while the previous replay can still read
//! them, and here it cannot, because this thread has seen that step end before it takes the next errand.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::attention::Update;
use super::batch::Lengths;
use super::cann::{Context, Event, Pinned, Stream};
use super::logits::Fetched;
use super::pooled::Pooled;
use super::{PATIENCE, Shared};
use crate::sampling::{MaskInbox, Samplers, SpanMasks};
use crate::{Completion, Error, Result, SegmentId, SpanOutput, Step, StepOutput};

/// How often a waiting watcher looks whether it should give up.
pub const POLL: Duration = Duration::from_secs(1);

/// The host memory of one step in flight. Whoever holds it knows that no other step's copies touch it.
pub struct Slot {
    /// The step's inputs.
    pub inputs: Pinned,
    /// Attention's own inputs.
    pub mask: Pinned,
    /// The logits, on the rank that samples.
    pub logits: Option<Fetched>,
    /// The pooled rows, on that same rank.
    pub pooled: Option<Pooled>,
    /// Recorded after everything else of the step.
    pub done: Event,
}

/// Timed events around a step's segments.
pub struct Timeline {
    /// Before them all.
    pub origin: Event,
    /// When the host queued `origin`, on an idle stream.
    pub queued: Instant,
    /// Around each.
    pub segments: Vec<(SegmentId, [Event; 2])>,
}

/// What the watcher does, in the order in which it is told.
pub enum Errand {
    /// Lets a queued replay pass its attention calls.
    Update(Arc<[Update]>, Lengths),
    /// Sees a step through.
    Finish(Arc<Step>, Box<Slot>, Option<Timeline>),
}

#[derive(Default)]
struct Common {
    idle: Mutex<Vec<Slot>>,
    closing: AtomicBool,
}

impl Common {
    fn idle(&self) -> MutexGuard<'_, Vec<Slot>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The handle to the thread.
pub struct Watcher {
    running: Option<(mpsc::Sender<Errand>, JoinHandle<()>)>,
    common: Arc<Common>,
    masks: mpsc::Sender<SpanMasks>,
    /// For the updates, and for late copies of logits.
    pub stream: Arc<Stream>,
}

impl Watcher {
    /// Starts the thread.
    pub fn start(shared: Arc<Shared>, context: &Arc<Context>, completion: Completion) -> Result<Self> {
        let common = Arc::<Common>::default();
        let stream = Arc::new(Stream::new(context)?);
        let (errands, inbox) = mpsc::channel();
        let (masks, mask_inbox) = MaskInbox::open();
        let samplers = Samplers::default();
        let watch = Watch { shared, common: common.clone(), stream: stream.clone(), completion, samplers, mask_inbox };
        let thread = std::thread::Builder::new().name(format!("npu-{}-watcher", context.device()));
        let thread = thread
            .spawn(move || watch.run(inbox))
            .map_err(|error| Error::Fault(format!("cannot start a thread: {error}")))?;
        Ok(Self { running: Some((errands, thread)), common, masks, stream })
    }

    /// A slot that no step is using.
    pub fn take_slot(&self) -> Option<Slot> {
        self.common.idle().pop()
    }

    /// Adds a slot for later steps.
    pub fn add_slot(&self, slot: Slot) {
        self.common.idle().push(slot);
    }

    /// Hands over an errand. An update's graph must live until [`Self::stop`] has returned.
    pub fn send(&self, errand: Errand) -> Result<()> {
        if self.running.as_ref().is_some_and(|(errands, _)| errands.send(errand).is_ok()) {
            return Ok(());
        }
        // The errand's slot is gone, although copies may still use it.
        self.stream.context().abandon();
        Err(Error::Fault("the thread that watches the NPU has ended".into()))
    }

    /// Hands over masks, past the errands that are queued. If the thread has ended, the next errand reports that.
    pub fn send_masks(&self, masks: SpanMasks) {
        _ = self.masks.send(masks);
    }

    /// Ends the thread, which gives a step that is still running one more [`POLL`].
    pub fn stop(&mut self) {
        self.common.closing.store(true, Ordering::Release);
        if let Some((errands, thread)) = self.running.take() {
            drop(errands);
            let _ = thread.join();
        }
    }
}

struct Watch {
    shared: Arc<Shared>,
    common: Arc<Common>,
    stream: Arc<Stream>,
    completion: Completion,
    samplers: Samplers,
    mask_inbox: MaskInbox,
}

impl Watch {
    fn run(mut self, inbox: mpsc::Receiver<Errand>) {
        // After a failure nothing that the device computes can be trusted, so every later step fails with it.
        let mut health = self.stream.context().enter();
        for errand in inbox {
            match errand {
                Errand::Update(updates, lengths) => {
                    // SAFETY: the sender keeps the graph until this thread has ended.
                    health = health.and(unsafe { Update::apply(&updates, &lengths, &self.stream) });
                }
                Errand::Finish(step, mut slot, timeline) => {
                    health = health.and_then(|()| self.wait(&slot.done)).and_then(|()| {
                        slot.logits.as_mut().map_or(Ok(()), |logits| logits.settle_ties(&step, &self.stream))
                    });
                    let output = health.clone().and_then(|()| self.output(&step, &slot, timeline.as_ref()));
                    match health {
                        Ok(()) => self.common.idle().push(*slot),
                        Err(_) => self.stream.context().abandon(),
                    }
                    (self.completion)(output);
                }
            }
        }
    }

    fn output(&mut self, step: &Step, slot: &Slot, timeline: Option<&Timeline>) -> Result<StepOutput> {
        let spans = match (&slot.logits, &slot.pooled) {
            (Some(logits), _) => self.sample(step, logits)?,
            (None, Some(pooled)) => pooled.answers(step),
            (None, None) => Vec::new(),
        };
        // A trace is not worth a step.
        Ok(StepOutput { spans, timeline: timeline.and_then(|timeline| timeline.read().ok()).unwrap_or_default() })
    }

    fn sample(&mut self, step: &Step, logits: &Fetched) -> Result<Vec<SpanOutput>> {
        self.samplers.begin(step);
        let masks = self.mask_inbox.wait(step);
        catch_unwind(AssertUnwindSafe(|| logits.sample(step, &self.samplers, &masks)))
            .map_err(|_| Error::Fault("a sampler panicked".into()))
    }

    fn wait(&self, done: &Event) -> Result<()> {
        loop {
            let last_chance =
                self.common.closing.load(Ordering::Acquire) || self.shared.aborted.load(Ordering::Acquire);
            if done.reached_within(POLL)? {
                // An event that is already marked as reached reports no fault. An idle stream reports the device's.
                return self.stream.finish(PATIENCE);
            }
            if last_chance {
                return Err(Error::Fault(format!(
                    "NPU {} was given up in the middle of a step",
                    self.stream.context().device()
                )));
            }
        }
    }
}

impl Timeline {
    fn read(&self) -> Result<Vec<(SegmentId, Range<Instant>)>> {
        let at = |event| self.origin.until(event).map(|elapsed| self.queued + elapsed);
        self.segments.iter().map(|(segment, [start, end])| Ok((*segment, at(start)?..at(end)?))).collect()
    }
}
