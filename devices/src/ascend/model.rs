//! A program as it lives on one device, unchanged from step to step.

use std::sync::Arc;

use super::Shared;
use super::attention::Version;
use super::blocks::Cut;
use super::cann::{Buffer, Context, DataType, Tensor};
use super::family::Family;
use super::needs::Needs;
use super::weights::{Constant, Loaded, Uploader};
use crate::{DType, Element, Error, Extent, Plan, Program, Result, ValueId, WeightId};

/// The program, its arena and its weights.
pub struct Model {
    /// What is run.
    pub program: Arc<Program>,
    /// The chip's family.
    pub family: &'static Family,
    /// What the ops add up to.
    pub needs: Needs,
    /// The type of the activations.
    pub dtype: DType,
    /// The blocks of its paged stores.
    pub cut: Cut,
    /// Its fused attention, if it has any.
    pub attention: Option<Version>,
    /// A step's tokens may be those that the step before leaves on the device.
    pub chained: bool,
    /// By id, as they are loaded.
    pub weights: Vec<Option<Loaded>>,
    /// A row of zeros as wide as any value or product, where the family adds with its norm operator.
    pub idle_gain: Option<Constant>,
    /// The same, where some experts are on other ranks.
    pub zero_row: Option<Constant>,
    arena: Buffer,
}

impl Model {
    /// Checks the program against the chip and allocates its arena.
    pub fn new(
        shared: &Shared,
        context: &Arc<Context>,
        uploader: &Uploader,
        program: Arc<Program>,
        block_size: usize,
    ) -> Result<Self> {
        if shared.topology.stages > 1 && program.drafter.as_ref().is_some_and(|drafter| !drafter.reads_hidden) {
            let refusal = "an NPU does not run a draft model with pipeline stages: use the method mtp, eagle3 or ngram";
            return Err(Error::Unsupported(refusal.into()));
        }
        let family = shared.family;
        let dtype = shared.options.dtype.unwrap_or(family.activations(program.dtype));
        let needs = |size| Needs::of(&program, size, shared.install, family);
        let attention = |size| Version::choose(&program.stores, size, dtype, shared.install, family);
        let is_accepted = |size| attention(size).is_ok() && needs(size).is_ok();
        let cut = Cut::new(block_size, program.spread, family.block_sizes, is_accepted);
        let needs = needs(cut.own_size)?;
        let attention = attention(cut.own_size)?;
        let zeros = || uploader.zeros(dtype.into(), &[2 * needs.width], "a constant");
        let idle_gain = (!family.add).then(zeros).transpose()?;
        let zero_row = needs.some_experts.then(zeros).transpose()?;
        let arena = Buffer::new(context, program.arena_bytes(), "a step's activations")?;
        let weights = program.weights.iter().map(|_| None).collect();
        // The last of several stages is given steps before it has sampled the ones before, as if they were chained.
        let runs_ahead = shared.options.chained || shared.topology.stages > 1;
        let chained = runs_ahead && program.plans[0].logits().is_some();
        Ok(Self { program, family, needs, dtype, cut, attention, chained, weights, idle_gain, zero_row, arena })
    }

    /// Whether some rows take their tokens from the device.
    pub fn keeps_tokens(&self) -> bool {
        self.chained || self.program.drafter.is_some()
    }

    /// The type of the activations, as CANN names it.
    pub fn float(&self) -> DataType {
        self.dtype.into()
    }

    /// A value in a step of that extent.
    pub fn value(&self, plan: &Plan, id: ValueId, extent: Extent) -> Tensor {
        let value = plan.value(id);
        let dtype = match value.element {
            Element::Float => self.float(),
            Element::Wide => DataType::F32,
            Element::Index => DataType::I32,
            Element::Count => DataType::I64,
        };
        Tensor::new(self.arena.address() + plan.offsets[id.index()], dtype, &[value.rows.count(extent), value.width])
    }

    /// The logits of the largest step and the size of the vocabulary, if the program has any. Each plan has its own
    /// place for them.
    pub fn logits(&self) -> Option<(Tensor, usize)> {
        let (plan, logits) = self.program.plans.iter().find_map(|plan| Some((plan, plan.logits()?)))?;
        Some((self.value(plan, logits.value, self.program.max_extent), logits.vocabulary))
    }

    /// A weight that has been loaded.
    pub fn weight(&self, id: WeightId) -> Result<&Loaded> {
        let name = self.program.weights[id.index()].name;
        self.weights[id.index()].as_ref().ok_or_else(|| Error::Fault(format!("the weight {name} was never loaded")))
    }
}
