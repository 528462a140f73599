//! What the compiler, the scheduler and the sizing of memory need to know of a device, which need not be at hand.

use std::fmt::Debug;
use std::time::Duration;

use crate::{Encoding, Program, Store, Tower, Weight};

/// What differs between devices, as data for the passes and the scheduler.
#[derive(Clone, Debug)]
pub struct Capabilities {
    /// What kind of device it is. This decides only which of the user's settings are meant for it.
    pub processor: Processor,
    /// Whose memory it uses.
    pub memory: MemoryKind,
    /// How much of that memory weights and stores take.
    pub footprint: &'static dyn Footprint,
    /// Its kernels are another party's, so they are compared with the reference before the device serves.
    pub needs_self_check: bool,
    /// How long a step may take before the device counts as hung, unless the user says otherwise.
    pub step_timeout: Duration,
    /// The size of an activation.
    pub float_bytes: usize,
    /// Values start at multiples of this in the arena.
    pub alignment: usize,
    /// Spare bytes that must follow each value.
    pub guard_bytes: usize,
    /// The fused ops that gain on this device.
    pub fusions: Fusions,
    /// The size of the cache that a prefetch fills; zero where there is no prefetch.
    pub cache_bytes: usize,
    /// Whether the alternate stream and the prefetch gain in recorded steps.
    pub side_streams_pay: bool,
    /// A recording runs exactly the rows that it was made for. Otherwise it also fits any smaller step, unpadded.
    pub fixed_shapes: bool,
    /// How many pieces all recordings of steps with prefill may have together, if bounded. See
    /// [`Op::cuts_recordings`](crate::Op::cuts_recordings).
    pub piece_budget: Option<usize>,
    /// It can record steps even where the stores are [spread](crate::Spread).
    pub records_spread: bool,
    /// A step may be queued before the one that samples its inputs has ended: see [`Span::pending`](crate::Span).
    pub chains_steps: bool,
    /// It has the operators for a vision tower.
    pub sees_pictures: bool,
    /// Tokens in a KV block, unless the user says otherwise or the heads are too wide: see [`Self::block_size_for`].
    pub block_size: usize,
    /// The most numbers that one head may have in a block, if that is bounded.
    pub block_numbers: Option<usize>,
    /// Tokens in a step, unless the user says otherwise.
    pub step_tokens: usize,
}

impl Capabilities {
    /// Whether it can record steps if so many ranks share the positions of each KV head.
    pub fn records(&self, spread: usize) -> bool {
        spread == 1 || self.records_spread
    }

    /// Tokens in a block of these stores, unless the user says otherwise.
    pub fn block_size_for(&self, stores: &[Store]) -> usize {
        let widest = stores.iter().filter_map(|store| store.paged()).map(|heads| heads.width).max();
        let most = self.block_numbers.zip(widest).map_or(usize::MAX, |(numbers, width)| (numbers / width).max(1));
        self.block_size.min(1 << most.ilog2())
    }
}

/// A kind of device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Processor {
    /// The host's own cores.
    Cpu,
    /// An Ascend NPU.
    Npu,
}

/// The type of the keys and values in the KV cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CacheType {
    /// 16 bits. On x86 these are integers for a model with integer weights, and else floats.
    #[default]
    Auto,
    /// 16-bit floats.
    Float16,
    /// 16-bit integers, with a scale for each head of each token. An x86 CPU multiplies them faster than floats.
    Int16,
    /// The same in 8 bits, which halves the cache.
    Int8,
}

/// Whose memory a device uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryKind {
    /// The host's, which other programs need too, and which costs nothing until it is touched.
    Shared,
    /// Its own, which is taken as soon as it is allocated.
    Dedicated,
}

/// The sizes of things in a back end's own layouts.
pub trait Footprint: Debug + Sync {
    /// About how many bytes a weight takes, if its parts arrive in `encodings`.
    fn weight_bytes(&self, weight: &Weight, encodings: &[Encoding]) -> usize;

    /// In words, what becomes of each of those parts that the device cannot keep as it is.
    fn conversions(&self, _weight: &Weight, _encodings: &[Encoding]) -> Vec<String> {
        Vec::new()
    }

    /// The bytes that one token takes in a paged store, or one slot in a per-sequence store.
    fn store_bytes(&self, store: Store) -> usize;

    /// The bytes that one token of a picture takes on the shelf.
    fn shelf_bytes(&self, tower: &Tower) -> usize;

    /// What the device sets aside for a program's ops, beside the arena and the pools, before it sizes those pools.
    fn scratch_bytes(&self, _program: &Program) -> usize {
        0
    }

    /// What the rank that samples sets aside for that, unless the host samples for it.
    fn sampler_bytes(&self, _program: &Program) -> usize {
        0
    }

    /// The bytes that one token takes in all of `stores`.
    fn token_bytes(&self, stores: &[Store]) -> usize {
        stores.iter().filter(|store| store.paged().is_some()).map(|&store| self.store_bytes(store)).sum()
    }

    /// The bytes that a rank holds of so many tokens, in whole blocks.
    fn cache_bytes(&self, program: &Program, tokens: usize) -> usize {
        tokens / program.spread.ranks * self.token_bytes(&program.stores)
    }

    /// The bytes that one slot takes in all of `stores`.
    fn slot_bytes(&self, stores: &[Store]) -> usize {
        stores.iter().filter(|store| store.state().is_some()).map(|&store| self.store_bytes(store)).sum()
    }
}

/// Which fused ops a plan may use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fusions {
    /// [`Op::AddRmsNorm`](crate::Op::AddRmsNorm).
    pub add_norm: bool,
    /// [`Op::NormRopeKvWrite`](crate::Op::NormRopeKvWrite).
    pub norm_rope_kv_write: bool,
    /// [`Op::MatmulSwiGlu`](crate::Op::MatmulSwiGlu) and its grouped form.
    pub matmul_swiglu: bool,
}

impl Fusions {
    /// Every fusion.
    pub const ALL: Self = Self { add_norm: true, norm_rope_kv_write: true, matmul_swiglu: true };
}
