//! What a grammar allows, as bits, and how those reach a step that is running already.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::{Step, TokenId};

/// The tokens that may come next.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mask {
    /// Bit `token % 32` of word `token / 32` is set for each. No token past the last word is allowed.
    pub bits: Vec<u32>,
    /// A token that is taken, whatever the bits say, if it is the model's first wish: that which opens its thoughts.
    pub exception: Option<TokenId>,
}

impl Mask {
    /// Whether `token` could be chosen.
    pub fn may_allow(&self, token: TokenId) -> bool {
        let word = self.bits.get(token as usize / 32).copied().unwrap_or(0);
        word >> (token % 32) & 1 == 1 || self.exception == Some(token)
    }

    /// Sets all other logits to minus infinity. `likeliest` has the largest of them.
    pub(super) fn apply(&self, logits: &mut [f32], likeliest: TokenId) {
        if self.exception == Some(likeliest) {
            logits[..likeliest as usize].fill(f32::NEG_INFINITY);
            logits[likeliest as usize + 1..].fill(f32::NEG_INFINITY);
            return;
        }
        for (logits, &bits) in logits.chunks_mut(32).zip(self.bits.iter().chain(std::iter::repeat(&0))) {
            if bits == 0 {
                logits.fill(f32::NEG_INFINITY);
                continue;
            }
            let mut banned = !bits;
            while let Some(logit) = logits.get_mut(banned.trailing_zeros() as usize) {
                *logit = f32::NEG_INFINITY;
                banned &= banned - 1;
            }
        }
    }
}

/// The masks of one [`masked`](super::Sampling::masked) span.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SpanMasks {
    /// The step's [`number`](Step::number).
    pub step: u64,
    /// The span's place in it.
    pub span: usize,
    /// One for each token to be chosen, in order. Sampling stops where they end, so none means "do not wait".
    pub masks: Arc<[Mask]>,
}

/// The masks that came in time for a step.
#[derive(Debug, Default)]
pub struct StepMasks(BTreeMap<usize, Arc<[Mask]>>);

impl StepMasks {
    /// Those of the span at `index`.
    pub fn of(&self, index: usize) -> &[Mask] {
        self.0.get(&index).map_or(&[], |masks| masks)
    }
}

/// Where masks wait for the thread that samples. They may come before their step, during it, or too late.
pub struct MaskInbox {
    arriving: mpsc::Receiver<SpanMasks>,
    /// By the number of their step.
    arrived: BTreeMap<u64, StepMasks>,
}

impl MaskInbox {
    /// An empty inbox, and the way into it.
    pub fn open() -> (mpsc::Sender<SpanMasks>, Self) {
        let (sender, arriving) = mpsc::channel();
        (sender, Self { arriving, arrived: BTreeMap::new() })
    }

    /// The masks of `step`, after waiting for those that are missing for at most its [`Step::patience`].
    pub fn wait(&mut self, step: &Step) -> StepMasks {
        self.has_all_within(step, step.patience);
        self.take(step)
    }

    /// Waits for the masks of `step` that are missing, and tells whether they came in time.
    pub fn has_all_within(&mut self, step: &Step, timeout: Duration) -> bool {
        let wanted = step.spans.iter().filter(|span| span.sampling.masked).count();
        let deadline = Instant::now() + timeout;
        while self.arrived.get(&step.number).map_or(0, |masks| masks.0.len()) < wanted {
            let Ok(masks) = self.arriving.recv_timeout(deadline.saturating_duration_since(Instant::now())) else {
                return false;
            };
            self.file(masks);
        }
        true
    }

    /// The masks of `step` that have come by now. Those that were too late for earlier steps are dropped.
    pub fn take(&mut self, step: &Step) -> StepMasks {
        while let Ok(masks) = self.arriving.try_recv() {
            self.file(masks);
        }
        self.arrived.retain(|&number, _| number >= step.number);
        self.arrived.remove(&step.number).unwrap_or_default()
    }

    fn file(&mut self, SpanMasks { step, span, masks }: SpanMasks) {
        self.arrived.entry(step).or_default().0.insert(span, masks);
    }
}
