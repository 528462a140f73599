//! Measures the input of each column of each matrix, on a text.
//!
//! The float model runs on the CPU one layer at a time, over the whole text. So memory holds one layer's weights and
//! the rows that enter its matrices, however many layers the model has.

use std::collections::{BTreeSet, HashMap};
use std::iter::zip;
use std::sync::Arc;
use std::time::Duration;

use super::trends::{Moments, moments};
use crate::conformance::Rig;
use crate::cpu::{Cpu, Options};
use crate::sampling::{Params, Sampling};
use crate::{
    Access, Backend, BlockId, DType, Encoding, Error, Extent, Factors, Graph, Node, Notices, Op, Plan, PlanId, Program,
    Resource, Result, Role, Rows, Shape, Slab, Span, Step, Tensor, TokenId, Topology, ValueId, Weight, WeightSource,
};

/// For matrices by name, the input of each column.
pub type Calibration = HashMap<Arc<str>, Arc<[Moments]>>;

/// A matrix that fewer tokens reach is left out, and so is rounded as it is without calibration.
const MIN_ROWS: usize = 16;

/// The table from which a layer takes the rows of the one before it.
const CARRIED: &str = "carried rows";

const PLAN: PlanId = PlanId(0);

/// Runs `graph` on each of the `windows` of tokens, and calls `report` before each layer.
pub fn calibrate(
    graph: &Graph,
    source: &dyn WeightSource,
    windows: &[&[TokenId]],
    report: &dyn Fn(usize),
) -> Result<Calibration> {
    let cpu = Cpu::new(Options::default(), &Topology::SINGLE)?;
    let mut nodes = graph.nodes.clone();
    nodes.retain(|node| !matches!(node.op, Op::Prefetch { .. }));
    let Op::Embed { table, .. } = nodes.remove(0).op else { unreachable!("a graph starts by embedding its tokens") };
    let table = &graph.weight(table).parts[0];
    let mut carried = Vec::new();
    for &token in windows.iter().copied().flatten() {
        carried.extend(table.read(source, token as usize..token as usize + 1)?.to_f32());
    }

    let mut calibration = Calibration::new();
    let mut stages = nodes.chunk_by(|a, b| a.layer == b.layer).peekable();
    while let Some(stage) = stages.next() {
        stage[0].layer.into_iter().for_each(report);
        let products = stage.iter().filter_map(|node| node.op.factors());
        let mut meters: Vec<Meter> = products.map(|factors| Meter::new(graph, stage, factors)).collect();
        let output = stages.peek().map(|next| input_of(next));
        let rows = Carried { rows: std::mem::take(&mut carried), width: table.shape[1], others: source };
        let mut rig = load(&cpu, graph, stage, &rows, windows)?;
        let mut first = 0;
        for window in windows {
            let extent = Extent { rows: window.len(), outputs: window.len() };
            let step = step(first, window.len(), cpu.capabilities().block_size);
            rig.run(step, Shape { plan: PLAN, rows: extent.rows, decode: false }, None)?;
            meters.iter_mut().try_for_each(|meter| meter.read(&mut rig, extent))?;
            if let Some(output) = output {
                carried.extend(rig.rows(PLAN, output, extent)?.concat());
            }
            first += window.len();
        }
        meters.into_iter().try_for_each(|meter| meter.report(graph, &mut calibration))?;
    }
    Ok(calibration)
}

/// The one value that a stage takes from the stage before it.
fn input_of(stage: &[Node]) -> ValueId {
    let mut written = BTreeSet::new();
    let mut inputs = BTreeSet::new();
    for (resource, access) in stage.iter().flat_map(|node| node.op.accesses()) {
        match resource {
            Resource::Value(value) if access == Access::Write => _ = written.insert(value),
            Resource::Value(value) if !written.contains(&value) => _ = inputs.insert(value),
            Resource::Value(_) | Resource::Store(_) => {}
        }
    }
    assert_eq!(inputs.len(), 1, "only the residual stream passes from layer to layer");
    *inputs.first().expect("there is one")
}

/// A device that runs one stage, whose tokens are the numbers of `carried` rows.
fn load(cpu: &Cpu, graph: &Graph, stage: &[Node], carried: &Carried, windows: &[&[TokenId]]) -> Result<Rig> {
    let mut part = Graph { nodes: Vec::new(), results: Vec::new(), ..graph.clone() };
    let rows = Tensor::whole(CARRIED, Role::Table, [carried.rows.len() / carried.width, carried.width]);
    let table = part.add_weight(Weight { name: CARRIED, parts: vec![rows], matrices: 1 });
    part.nodes.push(Node::new(Op::Embed { table, first_token: 0, out: input_of(stage) }, None));
    // Only the head's input is wanted, so it need not run.
    let is_head = |node: &Node| node.layer.is_none() && node.op.factors().is_some();
    part.nodes.extend(stage.iter().filter(|node| !is_head(node)).cloned());

    let used: BTreeSet<Resource> = part.nodes.iter().flat_map(|node| node.op.accesses()).map(|(it, _)| it).collect();
    for (index, value) in part.values.iter_mut().enumerate() {
        if !used.contains(&Resource::Value(ValueId::new(index))) {
            value.rows = Rows::ONE;
        }
    }
    let matrices: BTreeSet<_> = part.nodes.iter().filter_map(|node| Some(node.op.factors()?.weight)).collect();
    let wanted = |id| id == table || matrices.contains(&id) || part.weight(id).role() == Role::Vector;

    let capabilities = cpu.capabilities();
    let longest = windows.iter().map(|window| window.len()).max().unwrap_or(1);
    let extent = Extent { rows: longest, outputs: longest };
    let program = Program::new(&part, vec![Plan::sequential("calibration", &part, extent, capabilities)], extent, 1);
    let rank = Topology::SINGLE.local_ranks().next().expect("there is one rank");
    let device = cpu.open(rank, &Notices::new(Duration::ZERO))?;
    let block_size = capabilities.block_size;
    Rig::with_weights(device, program, (carried, wanted), block_size, longest.div_ceil(block_size))
}

/// A new sequence of so many carried rows, from `first` on.
fn step(first: usize, rows: usize, block_size: usize) -> Step {
    let tokens: Vec<TokenId> = (first..first + rows).map(|row| row as TokenId).collect();
    let blocks: Vec<BlockId> = (0..rows.div_ceil(block_size)).map(BlockId::new).collect();
    let sampling = Sampling::start(0, tokens.clone(), Params::default());
    let span = Span { outputs: rows, ..Span::plain(0..rows, 0, 0..blocks.len(), sampling) };
    Step { tokens, spans: vec![span], blocks, ..Step::default() }
}

/// The rows that enter a stage, as the table [`CARRIED`], beside the model's own tensors.
struct Carried<'a> {
    rows: Vec<f32>,
    width: usize,
    others: &'a dyn WeightSource,
}

impl WeightSource for Carried<'_> {
    fn encoding(&self, tensor: &Tensor) -> Result<Encoding> {
        if &*tensor.name == CARRIED { Ok(Encoding::Float(DType::F32)) } else { self.others.encoding(tensor) }
    }

    fn read(&self, tensor: &Tensor) -> Result<Slab> {
        if &*tensor.name != CARRIED {
            return self.others.read(tensor);
        }
        let numbers = &self.rows[tensor.rows.start * self.width..tensor.rows.end * self.width];
        Ok(Slab::from_f32(numbers, self.width, DType::F32))
    }
}

/// What one matmul has been given so far.
struct Meter {
    factors: Factors,
    /// For all its matrices, or for each expert: the rows, end to end.
    inputs: Vec<Vec<f32>>,
}

impl Meter {
    fn new(graph: &Graph, stage: &[Node], mut factors: Factors) -> Self {
        // The experts' first matrices all read the same columns, so each learns from every token.
        for node in stage {
            if let Op::Dispatch { x, out, .. } = node.op
                && out == factors.x
            {
                factors = Factors { x, counts: None, ..factors };
            }
        }
        let weight = graph.weight(factors.weight);
        let runs = if factors.counts.is_some() { weight.matrices } else { 1 };
        Self { factors, inputs: vec![Vec::new(); runs] }
    }

    fn read(&mut self, rig: &mut Rig, extent: Extent) -> Result<()> {
        let rows = rig.rows(PLAN, self.factors.x, extent)?;
        let counts = match self.factors.counts {
            Some(counts) => rig.rows(PLAN, counts, extent)?.concat().iter().map(|&count| count as usize).collect(),
            None => vec![rows.len()],
        };
        let mut rows = rows.iter();
        for (inputs, count) in zip(&mut self.inputs, counts) {
            inputs.extend(rows.by_ref().take(count).flatten());
        }
        Ok(())
    }

    fn report(self, graph: &Graph, calibration: &mut Calibration) -> Result<()> {
        let weight = graph.weight(self.factors.weight);
        let columns = weight.columns();
        for (parts, inputs) in zip(weight.parts.chunks(weight.parts.len() / self.inputs.len()), self.inputs) {
            let squares: f64 = inputs.iter().map(|&number| f64::from(number).powi(2)).sum();
            if !squares.is_finite() {
                return Err(Error::Checkpoint(format!(
                    "the input of {} is NaN or infinite, so a weight before it is damaged. Download the checkpoint again",
                    parts[0].name
                )));
            }
            if inputs.len() >= MIN_ROWS * columns && squares > 0.0 {
                let found: Arc<[Moments]> = moments(&inputs, columns, squares / inputs.len() as f64).into();
                calibration.extend(parts.iter().map(|part| (part.name.clone(), found.clone())));
            }
        }
        Ok(())
    }
}
