//! Holds a device's pages to what its ops wrote, so that a wrong idea of the cache's layout cannot garble a transfer.

use std::iter::zip;
use std::ops::Range;

use super::generation::{ROWS, program};
use super::steps::{prompt, push};
use super::{Rig, Spec, on_each_rank};
use crate::{
    Backend, BlockId, Error, Extent, Number, Op, PageFormat, Place, PlanId, Result, Shape, Slab, SpanState, Step,
    Topology,
};

/// Writes a few tokens into a block of one rank, exports them, and goes on from a copy in another block.
///
/// # Errors
/// If the page has other numbers than were written, if the copy gives other results than the block, or if a step fails.
pub fn check_pages(backend: &dyn Backend, spec: &Spec) -> Result<()> {
    let topology = &Topology::SINGLE;
    let checked = on_each_rank(&[backend], topology, |rank, notices, _| {
        let (program, source) = program(spec, backend.capabilities(), topology);
        let block_size = spec.block_size.unwrap_or(backend.capabilities().block_size_for(&program.stores));
        check(Rig::new(backend.open(rank, notices)?, program, &source, block_size, 3)?, block_size)
    });
    checked.map(drop)
}

fn check(mut rig: Rig, block_size: usize) -> Result<()> {
    let [original, copy] = [BlockId(2), BlockId(1)];
    let tokens = (ROWS - 1).min(block_size - 1);
    let place = |block| Place::Block { block, tokens };
    let plan = rig.program().plan(PlanId(0)).clone();
    let mut mover = rig.mover()?;
    let format = PageFormat { stores: rig.program().stores.clone(), types: mover.types() };

    let extent = run(&mut rig, original, 0..tokens)?;
    let mut page = vec![0; tokens * format.token_bytes()];
    mover.export(place(original), &mut page)?;
    // Scaled numbers are the CPU's own affair, and only the way back can vouch for them.
    if let (Number::Float(dtype), false) = (format.types.cell, format.types.scaled) {
        let written = plan.nodes.iter().find_map(|node| match node.op {
            Op::KvWrite { k, v, .. } => Some([k, v]),
            _ => None,
        });
        let [keys, values] = written.expect("the plan writes").map(|value| rig.rows(PlanId(0), value, extent));
        let records = zip(keys?, values?).flat_map(|(key, value)| [key, value]).flatten();
        let exported = Slab::floats(dtype, 1, page.len() / dtype.bytes(), page.clone());
        if !exported.to_f32().into_iter().eq(records) {
            return Err(Error::Fault("an exported block does not hold the keys and values that were written".into()));
        }
    }

    mover.import(place(copy), &page)?;
    let logits = plan.logits().expect("the plan has logits").value;
    let mut go_on = |block| {
        let extent = run(&mut rig, block, tokens..tokens + 1)?;
        rig.rows(PlanId(0), logits, extent)
    };
    if go_on(copy)? != go_on(original)? {
        return Err(Error::Fault("attention reads an imported block otherwise than the one that it came from".into()));
    }
    Ok(())
}

/// Runs some positions of a sequence that has one block.
fn run(rig: &mut Rig, block: BlockId, positions: Range<usize>) -> Result<Extent> {
    let mut step = Step::default();
    push(&mut step, positions.end, 0, positions.start, prompt(0, positions.end, ROWS), SpanState::default());
    step.blocks = vec![block];
    let extent = Extent { rows: positions.len(), outputs: step.outputs() };
    rig.run(step, Shape { plan: PlanId(0), rows: extent.rows, decode: extent.rows == 1 }, None)?;
    Ok(extent)
}
