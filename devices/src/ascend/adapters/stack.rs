//! The factors of all slots for one output of a matmul.
//!
//! An output may take several tensors, as a gate's and an up projection's. Each has its own rows in a slot, and its rows
//! of `up` are zeros in the columns of the others. That costs memory, and saves a matmul and a copy for each tensor.

use std::collections::BTreeMap;
use std::iter::zip;

use crate::ascend::cann::Tensor;
use crate::ascend::footprint::FLOAT_BYTES;
use crate::ascend::weights::{Constant, Uploader, narrow};
use crate::{Adapter, DType, Op, Program, Result, WeightId};

/// The cube unit multiplies tiles of this side, so a rank is padded to a multiple of it.
const TILE: usize = 16;

/// The shape of a [`Stack`].
pub struct Layout {
    /// The tensors that adapters may change, each with its first column in the output.
    tensors: Vec<(crate::Tensor, usize)>,
    slots: usize,
    rank: usize,
    inputs: usize,
    outputs: usize,
}

/// Those of a program, by the weight and the number of the output.
pub fn layouts(program: &Program) -> BTreeMap<(WeightId, usize), Layout> {
    let mut layouts = BTreeMap::new();
    let Some(room) = &program.adapters else { return layouts };
    for (plan, node) in program.plans.iter().flat_map(|plan| plan.nodes.iter().map(move |node| (plan, node))) {
        let Op::Adapt { weight: id, ref outs, .. } = node.op else { continue };
        let weight = &program.weights[id.index()];
        for (output, parts) in weight.deal(outs.iter().map(|&out| plan.value(out).width)).into_iter().enumerate() {
            let mut tensors = Vec::new();
            let mut outputs = 0;
            for tensor in &weight.parts[parts] {
                if room.tensors.contains(&tensor.name) {
                    tensors.push((tensor.clone(), outputs));
                }
                outputs += tensor.rows.len();
            }
            if !tensors.is_empty() {
                let rank = room.rank.next_multiple_of(TILE);
                let layout = Layout { tensors, slots: room.slots, rank, inputs: weight.columns(), outputs };
                layouts.insert((id, output), layout);
            }
        }
    }
    layouts
}

impl Layout {
    /// What both factors take.
    pub fn bytes(&self) -> usize {
        self.slots * self.slot_rows() * (self.inputs + self.outputs) * FLOAT_BYTES
    }

    fn slot_rows(&self) -> usize {
        self.tensors.len() * self.rank
    }
}

/// Two matrices with the same rows: those of one slot after another.
pub struct Stack {
    layout: Layout,
    down: Constant,
    up: Constant,
}

impl Stack {
    /// All zeros.
    pub fn new(layout: Layout, dtype: DType, uploader: &Uploader) -> Result<Self> {
        let rows = layout.slots * layout.slot_rows();
        let zeros = |columns| uploader.zeros(dtype.into(), &[rows, columns], "the adapters (--max-loras)");
        Ok(Self { down: zeros(layout.inputs)?, up: zeros(layout.outputs)?, layout })
    }

    /// The right-hand sides of the two matmuls.
    pub fn factors(&self) -> [Tensor; 2] {
        [self.down.tensor.swapped(0, 1), self.up.tensor]
    }

    /// Queues the copy of an adapter into a slot, with zeros wherever it changes nothing.
    pub fn fill(&self, slot: usize, adapter: &Adapter, dtype: DType, uploader: &mut Uploader) -> Result<()> {
        let Layout { ref tensors, rank, inputs, outputs, .. } = self.layout;
        let mut down = vec![[0; FLOAT_BYTES]; self.layout.slot_rows() * inputs];
        let mut up = vec![[0; FLOAT_BYTES]; self.layout.slot_rows() * outputs];
        let put = |bits: &[u16], target: &mut [[u8; FLOAT_BYTES]]| {
            if adapter.dtype == dtype {
                zip(target, bits).for_each(|(target, bits)| *target = bits.to_le_bytes());
            } else {
                let numbers = Vec::from_iter(bits.iter().map(|&bits| adapter.number(bits)));
                target[..bits.len()].as_flattened_mut().copy_from_slice(&narrow(&numbers, dtype));
            }
        };
        for (index, (tensor, column)) in tensors.iter().enumerate() {
            let Some(change) = adapter.changes.get(&tensor.name) else { continue };
            for (own, row) in (0..change.rank).zip(index * rank..) {
                put(change.down_row(tensor, own), &mut down[row * inputs..]);
                put(change.up_row(tensor, own), &mut up[row * outputs + column..]);
            }
        }
        for (factor, numbers) in [(&self.down, down), (&self.up, up)] {
            let bytes = numbers.as_flattened();
            uploader.write(factor.tensor.address + slot * bytes.len(), bytes)?;
        }
        Ok(())
    }
}
