//! All that differs between the families of Ascend chips.

use std::time::Duration;

use super::cann::operators::{DynamicBlockQuant, RecurrentGatedDeltaRule};
use super::cann::{ALIGNMENT, GUARD_BYTES, Install, Release};
use super::features::Feature;
use super::footprint::FLOAT_BYTES;
use crate::{Capabilities, DType, Error, Fusions, MemoryKind, Processor, Result};

/// Which operators store keys and values and attend to them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttentionKind {
    /// aclnnFusedInferAttentionScoreV4, or else V3, over a row-major cache.
    Fused,
    /// Its V5, with a mixed batch cut into the decodes and the prefills.
    FusedV5,
    /// ATB's, over an NZ cache.
    Atb,
}

/// The quantised matmuls that a family has, beside the dense one of int8 by int8.
#[derive(Clone, Copy, Debug)]
pub struct Matmuls {
    /// The grouped one of int8 by int8.
    pub int8_experts: bool,
    /// The dense one of floats by quantised weights.
    pub weight_only: bool,
    /// The grouped one.
    pub weight_only_experts: bool,
    /// Those two take int4.
    pub int4: bool,
    /// They take FP8 with a scale for each row.
    pub fp8: bool,
    /// The grouped one takes int4 in groups.
    pub expert_groups: bool,
    /// It takes a zero point for each group, and needs no offsets where there are none.
    pub expert_zero_points: bool,
    /// Both of FP8 by FP8, with a scale for each block.
    pub fp8_blocks: bool,
}

/// The properties of one family.
#[derive(Clone, Copy, Debug)]
pub struct Family {
    /// What its owners call it.
    pub name: &'static str,
    /// How the names of its chips begin.
    prefixes: &'static [&'static str],
    /// Its attention operators.
    pub attention: AttentionKind,
    /// Whether it computes in bfloat16.
    pub bf16: bool,
    /// The widths that its rope operator takes.
    pub rope_widths: &'static [usize],
    /// The block sizes that attention takes.
    pub block_sizes: &'static [usize],
    /// The most numbers that one head may have in a block, if that is bounded.
    pub block_numbers: Option<usize>,
    /// The most sequences in one attention call.
    pub max_sequences: usize,
    /// Its matmuls take NZ weights only.
    pub always_tiled: bool,
    /// Weights must become NZ through aclnnNpuFormatCast, and not on the host.
    pub tiles_on_device: bool,
    /// Whether it has aclnnAdd.
    pub add: bool,
    /// It can write to places that the device looks up, with aclnnInplaceIndexCopy, and it has aclnnDiv.
    pub scatters: bool,
    /// It has aclnnExp and aclnnAddcmul, and multiplies f32 matrices without rounding them to float16.
    pub full_math: bool,
    /// Whether it has aclnnLayerNorm.
    pub layer_norm: bool,
    /// It has the operators for a vision tower.
    sees_pictures: bool,
    /// Whether it has aclnnSoftplus.
    pub softplus: bool,
    /// Whether it has aclnnRecurrentGatedDeltaRule, with states of any type.
    pub delta_rule: bool,
    /// It has the gating operator, routing over a range of experts, and int8 in the common grouped matmul. Otherwise
    /// the groups must cover all rows, even those whose expert is on another rank.
    pub full_moe: bool,
    /// The inputs of SwiGLU and of an int8 matmul must be a multiple of this wide.
    pub width_multiple: usize,
    /// Its quantised matmuls.
    pub matmuls: Matmuls,
    /// Whether collectives run on its vector cores by default, if they can at all.
    pub hccl_aiv: Option<bool>,
    /// The L2 cache of its smallest chip, or zero if it cannot prefetch.
    pub cache_bytes: usize,
    /// Streams per device, which graphs draw on.
    streams: usize,
    /// Tokens in a step, by default.
    step_tokens: usize,
}

const A2: Family = Family {
    name: "A2",
    // A bare `Ascend910B` is the first generation.
    prefixes: &["Ascend910B1", "Ascend910B2", "Ascend910B3", "Ascend910B4"],
    attention: AttentionKind::Fused,
    bf16: true,
    rope_widths: &[64, 128],
    block_sizes: &[16, 32, 64, 128, 256, 512],
    block_numbers: None,
    max_sequences: 4096,
    always_tiled: false,
    tiles_on_device: false,
    add: true,
    scatters: true,
    full_math: true,
    layer_norm: true,
    sees_pictures: true,
    softplus: true,
    delta_rule: true,
    full_moe: true,
    width_multiple: 1,
    matmuls: Matmuls {
        int8_experts: true,
        weight_only: true,
        weight_only_experts: true,
        int4: true,
        fp8: false,
        expert_groups: true,
        expert_zero_points: false,
        fp8_blocks: false,
    },
    hccl_aiv: Some(true),
    cache_bytes: 96 << 20,
    streams: 1984,
    step_tokens: 4096,
};

const FAMILIES: [Family; 4] = [
    A2,
    Family { name: "A3", prefixes: &["Ascend910_93"], ..A2 },
    Family {
        name: "950",
        prefixes: &["Ascend950"],
        attention: AttentionKind::FusedV5,
        rope_widths: &[64, 80, 96, 112, 128, 160, 192, 256],
        tiles_on_device: true,
        matmuls: Matmuls { fp8: true, expert_groups: false, expert_zero_points: true, fp8_blocks: true, ..A2.matmuls },
        softplus: false,
        hccl_aiv: Some(false),
        ..A2
    },
    Family {
        name: "310P",
        prefixes: &["Ascend310P"],
        attention: AttentionKind::Atb,
        bf16: false,
        rope_widths: &[64, 128],
        block_sizes: &[64, 128],
        block_numbers: Some(128 * 128),
        // A decode step could have 8192, but not one with prefill.
        max_sequences: 2000,
        always_tiled: true,
        tiles_on_device: false,
        add: false,
        scatters: false,
        full_math: false,
        layer_norm: false,
        sees_pictures: true,
        softplus: true,
        delta_rule: false,
        full_moe: false,
        width_multiple: 32,
        matmuls: Matmuls { weight_only_experts: false, int4: false, ..A2.matmuls },
        hccl_aiv: None,
        cache_bytes: 0,
        streams: 1024,
        step_tokens: 2048,
    },
];

/// The GiB of memory that chips are sold with, by how their names begin. The first match counts. Some 310P and 950DT
/// have more.
const MEMORY: [(&str, usize); 7] = [
    ("Ascend910B4-1", 64),
    ("Ascend910B4", 32),
    ("Ascend910B", 64),
    ("Ascend910_93", 64),
    ("Ascend950PR", 128),
    ("Ascend950DT", 96),
    ("Ascend310P", 24),
];

/// The bytes of memory that the chip which CANN calls `soc` is usually sold with, for planning without a device.
pub fn memory_of(soc: &str) -> Option<usize> {
    MEMORY.iter().find(|(prefix, _)| soc.starts_with(prefix)).map(|(_, gibibytes)| gibibytes << 30)
}

/// Streams left to the decode graphs, to HCCL and to CANN itself.
const RESERVED_STREAMS: usize = 320;

impl Family {
    /// The family of the chip that CANN calls `soc`.
    pub fn of(soc: &str) -> Result<&'static Self> {
        FAMILIES.iter().find(|family| family.prefixes.iter().any(|prefix| soc.starts_with(prefix))).ok_or_else(|| {
            Error::Unsupported(format!(
                "the SoC {soc:?} is not one that Jumar knows. It runs on Ascend910B1 to B4 (A2), Ascend910_93* (A3), \
                 Ascend950* and Ascend310P*, or with --device cpu"
            ))
        })
    }

    /// The family as far as this CANN has operators for it.
    pub fn within(&self, install: &Install) -> &'static Self {
        let has = |feature: Feature| feature.missing(install, self).is_empty();
        let mut family = *self;
        family.matmuls.int8_experts &= has(Feature::Int8Experts);
        family.matmuls.weight_only &= has(Feature::WeightOnly);
        // The operator's document leaves the 310P out in 8.5.
        family.matmuls.weight_only &= !self.always_tiled || install.release() > Some(Release(8, 5));
        // The 950 has them from that release on.
        family.matmuls.expert_groups |= install.release() >= Some(Release(9, 2));
        family.matmuls.fp8_blocks &= install.api.has::<DynamicBlockQuant>();
        family.delta_rule &= install.api.has::<RecurrentGatedDeltaRule>();
        family.sees_pictures &= has(Feature::Pictures);
        // The documents of aclnnGeluV2 and aclnnAddLayerNorm list the 310P from 9.0 on.
        family.sees_pictures &= self.layer_norm || install.release().is_none_or(|release| release >= Release(9, 0));
        // A few hundred bytes for each engine, beside libraries that are never unloaded either.
        Box::leak(Box::new(family))
    }

    /// Its capabilities for a rank that belongs to that many HCCL groups.
    pub fn capabilities(&'static self, groups: usize) -> Capabilities {
        Capabilities {
            processor: Processor::Npu,
            memory: MemoryKind::Dedicated,
            footprint: self,
            needs_self_check: true,
            // The longest step takes seconds.
            step_timeout: Duration::from_mins(2),
            float_bytes: FLOAT_BYTES,
            alignment: ALIGNMENT,
            guard_bytes: GUARD_BYTES,
            // The other fused ops have no single operator here.
            fusions: Fusions { add_norm: true, ..Fusions::default() },
            cache_bytes: self.cache_bytes,
            side_streams_pay: true,
            fixed_shapes: true,
            // A piece takes a stream for the main one, for the alternate one, and for each group.
            piece_budget: Some((self.streams - RESERVED_STREAMS) / (2 + groups)),
            records_spread: self.attention != AttentionKind::Atb,
            chains_steps: true,
            sees_pictures: self.sees_pictures,
            block_size: 128,
            block_numbers: self.block_numbers,
            step_tokens: self.step_tokens,
        }
    }

    /// The type of the activations of a model that was saved in `saved`.
    pub fn activations(&self, saved: DType) -> DType {
        if self.bf16 && saved != DType::F16 { DType::BF16 } else { DType::F16 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_soc_name_gives_its_family() {
        let family = |soc| Family::of(soc).map(|family| family.name).ok();
        let known = ["Ascend910B2C", "Ascend910B4-1", "Ascend910_9362", "Ascend950DT_9582", "Ascend310P3vir04"];
        assert_eq!(known.map(family), ["A2", "A2", "A3", "950", "310P"].map(Some));
        assert_eq!(["Ascend910B", "Ascend910A", "Ascend310B1", "Ascend910_9599", ""].map(family), [None; 5]);
    }

    #[test]
    fn the_longest_name_gives_the_memory() {
        let gibibytes =
            ["Ascend910B4", "Ascend910B4-1", "Ascend950"].map(|soc| memory_of(soc).map(|bytes| bytes >> 30));
        assert_eq!(gibibytes, [Some(32), Some(64), None]);
    }
}
