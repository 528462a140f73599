//! What a program needs of CANN and of the chip, and the refusals where that is not there.

use std::ops::{Range, RangeInclusive};

use super::cann::Install;
use super::family::Family;
use super::features::Feature;
use super::recurrent::Sizes;
use super::weights::Wide;
use crate::{Error, Heads, Input, Op, PictureOp, Plan, Program, Result, Weight, WeightId};

/// The head sizes that attention takes on every family.
const HEAD_DIMS: RangeInclusive<usize> = 64..=256;

/// How the ops use a weight, which decides the forms in which it is stored.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// Its rows are looked up.
    pub table: bool,
    /// Activations are multiplied by it.
    pub matmul: bool,
    /// A bit for each part with which one of a matmul's outputs begins.
    pub cuts: u64,
    /// It is a stack of experts.
    pub grouped: bool,
    /// It is a vector that its operator may take in f32.
    pub wide: Option<Wide>,
}

/// What a program's ops add up to.
#[derive(Debug, Default)]
pub struct Needs {
    /// For each weight.
    pub usage: Vec<Usage>,
    /// The tokens of each distinct embedding table on this rank.
    pub windows: Vec<Range<usize>>,
    /// No table has a token at or above this, and no logit stands for one.
    pub tokens: usize,
    /// The experts of a layer, on all ranks together.
    pub experts: usize,
    /// Some experts are on other ranks.
    pub some_experts: bool,
    /// The fewest experts that this rank holds of any layer.
    fewest_held: Option<usize>,
    /// The widest value.
    pub width: usize,
    /// Some op uses the KV cache.
    pub attends: bool,
    /// Some op is one that only hybrid models have.
    hybrid: bool,
}

impl Needs {
    /// Looks through a program, and refuses it if the family or this CANN cannot run it.
    pub fn of(program: &Program, block_size: usize, install: &Install, family: &Family) -> Result<Self> {
        let inputs = program.inputs();
        let mut needs = Self {
            usage: vec![Usage::default(); program.weights.len()],
            attends: inputs.contains(&Input::BlockTables),
            ..Self::default()
        };
        for plan in &program.plans {
            needs.tokens = needs.tokens.max(plan.logits().map_or(0, |logits| logits.vocabulary));
            needs.width = plan.values.iter().map(|value| value.width).fold(needs.width, usize::max);
            for node in &plan.nodes {
                needs.note(&node.op, plan, program, family)?;
            }
        }
        needs.some_experts = needs.fewest_held.is_some_and(|held| held < needs.experts);
        needs.check(program, block_size, family)?;
        Sizes::of(program)?;
        let features = [
            (Feature::Experts, needs.experts > 0),
            (Feature::ExpertRanges, needs.some_experts),
            (Feature::Hybrid, needs.hybrid),
            (Feature::Spread, program.spread.ranks > 1),
            (Feature::Adapters, inputs.contains(&Input::Adapters)),
            (Feature::Pictures, program.tower.is_some()),
        ];
        for (feature, needed) in features {
            if needed {
                feature.require(install, family)?;
            }
        }
        Ok(needs)
    }

    #[deny(clippy::wildcard_enum_match_arm)]
    fn note(&mut self, op: &Op, plan: &Plan, program: &Program, family: &Family) -> Result<()> {
        match *op {
            Op::Embed { table, first_token, .. } => {
                self.usage[table.index()].table = true;
                let window = first_token as usize..first_token as usize + program.weights[table.index()].rows();
                self.tokens = self.tokens.max(window.end);
                if !self.windows.contains(&window) {
                    self.windows.push(window);
                }
            }
            Op::Matmul { weight, ref outs, .. } => {
                self.usage[weight.index()].matmul = true;
                let widths = outs.iter().map(|&out| plan.value(out).width);
                self.usage[weight.index()].cuts |= cuts(&program.weights[weight.index()], widths);
            }
            Op::MatmulSwiGlu { weight, out, .. } => {
                self.usage[weight.index()].matmul = true;
                check_mlp_width(plan.value(out).width, family)?;
            }
            Op::GroupedMatmul { weight, .. } => self.usage[weight.index()].grouped = true,
            Op::GroupedMatmulSwiGlu { weight, out, .. } => {
                self.usage[weight.index()].grouped = true;
                check_mlp_width(plan.value(out).width, family)?;
            }
            Op::SwiGlu { out, .. } => check_mlp_width(plan.value(out).width, family)?,
            Op::RmsNorm { norm, .. } | Op::AddRmsNorm { norm, .. } => self.widen(norm.gain, Wide::Gain),
            Op::NormRopeKvWrite { norms, .. } => {
                for norm in norms.into_iter().flatten() {
                    self.widen(norm.gain, Wide::Gain);
                }
            }
            Op::Convolve { taps, .. } => self.widen(taps, Wide::Taps),
            Op::DeltaRule { decay, .. } => {
                self.hybrid = true;
                self.widen(decay.log_rate, Wide::Rate);
                self.widen(decay.bias, Wide::Bias);
            }
            Op::Gate { .. } => self.hybrid = true,
            Op::Picture(PictureOp::Locate { table, .. }) => self.usage[table.index()].table = true,
            Op::Route { logits, .. } => self.experts = self.experts.max(plan.value(logits).width),
            Op::Dispatch { ref held, .. } => {
                self.experts = self.experts.max(held.end);
                self.fewest_held = Some(held.len().min(self.fewest_held.unwrap_or(usize::MAX)));
            }
            Op::Add { .. }
            | Op::Join { .. }
            | Op::Adapt { .. }
            | Op::Rope { .. }
            | Op::KvWrite { .. }
            | Op::Attention { .. }
            | Op::Select { .. }
            | Op::Combine { .. }
            | Op::Collective { .. }
            | Op::Send { .. }
            | Op::Receive { .. }
            | Op::Picture(_)
            | Op::Prefetch { .. } => {}
        }
        Ok(())
    }

    fn widen(&mut self, vector: WeightId, purpose: Wide) {
        self.usage[vector.index()].wide = Some(purpose);
    }

    fn check(&self, program: &Program, block_size: usize, family: &Family) -> Result<()> {
        let name = family.name;
        let head_dims = || Heads::distinct(&program.stores).into_iter().map(|heads| heads.width);
        let is_offered = |width: &usize| HEAD_DIMS.contains(width) && width.is_multiple_of(16);
        let mut block_sizes = family.block_sizes.to_vec();
        block_sizes
            .retain(|size| head_dims().all(|width| family.block_numbers.is_none_or(|most| size * width <= most)));
        let refusal = if let Some(head_dim) = head_dims().find(|width| !is_offered(width)) {
            format!(
                "this model's head size is {head_dim}, and attention on the Ascend {name} takes multiples of 16 from {} \
                 to {}. Use --device cpu",
                HEAD_DIMS.start(),
                HEAD_DIMS.end()
            )
        } else if self.attends && !block_sizes.contains(&block_size) {
            format!(
                "the Ascend {name} cannot use a block size of {block_size} with this model: set --block-size to {}",
                listed(&block_sizes)
            )
        } else if program.max_spans >= family.max_sequences {
            format!(
                "attention on the Ascend {name} takes fewer than {} sequences: lower --max-num-seqs",
                family.max_sequences
            )
        } else {
            return Ok(());
        };
        Err(Error::Unsupported(refusal))
    }
}

/// See [`Usage::cuts`].
fn cuts(weight: &Weight, widths: impl Iterator<Item = usize>) -> u64 {
    weight.deal(widths).iter().fold(0, |cuts, parts| cuts | 1 << parts.end)
}

fn check_mlp_width(width: usize, family: &Family) -> Result<()> {
    if (2 * width).is_multiple_of(family.width_multiple) {
        return Ok(());
    }
    Err(Error::Unsupported(format!(
        "a rank's share of the MLP is {width} wide, and SwiGLU on the Ascend {} takes multiples of {}. Lower \
         --tensor-parallel-size, or use --device cpu",
        family.name,
        family.width_multiple / 2
    )))
}

fn listed(sizes: &[usize]) -> String {
    sizes.iter().map(usize::to_string).collect::<Vec<_>>().join(" or ")
}
