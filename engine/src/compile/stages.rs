//! One stage's part of a plan: a run of layers, between a receive from the stage before and a send to the next.
//!
//! The cut goes by the dataflow, so whatever crosses a stage's edge is handed on in the form that the earlier passes
//! gave it. Under FlashComm, that is each shard's slice of the tokens.

use std::collections::BTreeSet;
use std::ops::Range;

use jumar_devices::{Access, Drafter, Node, Op, Program, Purpose, StoreId, ValueId, WeightId};

use super::dataflow::{Dataflow, operands};
use crate::{Error, Result};

/// Each stage's layers.
#[derive(Debug)]
pub struct Stages(Vec<Range<usize>>);

impl Stages {
    /// Deals out the layers as `wanted` says, or else as vLLM does: evenly, with those that are left over going to the
    /// stages before the last, which also has the head.
    pub fn new(layers: usize, stages: usize, wanted: Option<&[usize]>) -> Result<Self> {
        let counts = match wanted {
            Some(counts) if is_partition(counts, layers, stages) => counts.to_vec(),
            Some(counts) => {
                return Err(Error::Startup(format!(
                    "VLLM_PP_LAYER_PARTITION is {counts:?}, but must give each of the {stages} stages of \
                     --pipeline-parallel-size at least one layer, and {layers} in all"
                )));
            }
            None if !(1..=layers.max(1)).contains(&stages) => {
                return Err(Error::Startup(format!(
                    "a pipeline-parallel size of {stages} cannot give each stage one of the model's {layers} layers; \
                     the sizes that work are 1 to {layers}"
                )));
            }
            None => {
                let longer = stages - 1 - layers % stages..stages - 1;
                (0..stages).map(|stage| layers / stages + usize::from(longer.contains(&stage))).collect()
            }
        };
        let mut end = 0;
        let next = |count: usize| {
            end += count;
            end - count..end
        };
        Ok(Self(counts.into_iter().map(next).collect()))
    }

    pub fn layers(&self) -> &[Range<usize>] {
        &self.0
    }

    /// Whether `stage` has plans for `purpose`. Pictures come before the first layer, and drafts after the sampling.
    pub fn runs(&self, stage: usize, purpose: Purpose) -> bool {
        match purpose {
            Purpose::Step => true,
            Purpose::Tower => stage == 0,
            Purpose::Draft | Purpose::Follow => stage + 1 == self.0.len(),
        }
    }

    /// Refuses a first stage that lacks a layer which takes rows from the vision tower.
    pub fn check_pictures(&self, nodes: &[Node]) -> Result<()> {
        let last = nodes.iter().rfind(|node| matches!(node.op, Op::Picture(_))).and_then(|node| node.layer);
        match last {
            Some(layer) if !self.0[0].contains(&layer) => Err(Error::Startup(format!(
                "the vision tower feeds the first {} layers, which must all be on the first stage; lower \
                 --pipeline-parallel-size, set VLLM_PP_LAYER_PARTITION, or give --language-model-only",
                layer + 1
            ))),
            _ => Ok(()),
        }
    }

    /// The most times that any stage's recordings with prefill are [cut](Op::cuts_recordings).
    pub fn most_cuts(&self, nodes: &[Node]) -> usize {
        let mut cuts = vec![0; self.0.len()];
        for (node, stage) in nodes.iter().zip(self.of_each(nodes)) {
            cuts[stage] += usize::from(node.op.cuts_recordings());
        }
        cuts.into_iter().max().unwrap_or(0)
    }

    /// Keeps the ops of `stage`, and adds the receives and sends of the values that cross its edges.
    pub fn cut(&self, flow: &mut Dataflow, stage: usize) {
        let stages = self.of_each(&flow.nodes);
        let last = self.0.len() - 1;
        // For each value, the stages from the one that writes it to the last that reads it.
        let mut journeys: Vec<Option<Range<usize>>> = vec![None; flow.values.len()];
        for (node, &at) in flow.nodes.iter().zip(&stages) {
            for (value, access) in operands(&node.op) {
                match &mut journeys[value.index()] {
                    Some(journey) => journey.end = at,
                    unwritten => *unwritten = (access == Access::Write).then_some(at..at),
                }
            }
        }
        for result in &flow.results {
            if let Some(journey) = &mut journeys[result.value().index()] {
                journey.end = last;
            }
        }
        let leaving = |stage: usize| {
            let leaves = move |journey: &Option<Range<usize>>| journey.as_ref().is_some_and(|it| it.contains(&stage));
            journeys.iter().enumerate().filter(move |(_, journey)| leaves(journey)).map(|(id, _)| ValueId::new(id))
        };

        let nodes = std::mem::take(&mut flow.nodes).into_iter().zip(stages);
        let mut own: Vec<Node> = nodes.filter(|&(_, at)| at == stage).map(|(node, _)| node).collect();
        // The stage's last layer may have warmed the weights of the next.
        let held: BTreeSet<WeightId> = own.iter().filter_map(|node| Some(node.op.factors()?.weight)).collect();
        own.retain(|node| !matches!(node.op, Op::Prefetch { weight } if !held.contains(&weight)));

        for out in stage.checked_sub(1).into_iter().flat_map(leaving) {
            flow.push(Op::Receive { out }, None);
        }
        flow.nodes.extend(own);
        for x in leaving(stage) {
            flow.push(Op::Send { x }, None);
        }
        if stage < last {
            flow.results.clear();
        }
    }

    /// Each node's stage. One that belongs to no layer, or that only warms a later one, stays with the node before it.
    fn of_each(&self, nodes: &[Node]) -> Vec<usize> {
        let mut stage = 0;
        let advance = |node: &Node| {
            if let Some(layer) = node.layer.filter(|_| !matches!(node.op, Op::Prefetch { .. })) {
                stage = self.0.partition_point(|layers| layers.end <= layer);
            }
            stage
        };
        nodes.iter().map(advance).collect()
    }
}

fn is_partition(counts: &[usize], layers: usize, stages: usize) -> bool {
    counts.len() == stages
        && counts.iter().all(|count| (1..=layers).contains(count))
        && counts.iter().sum::<usize>() == layers
}

/// Forgets the weights and the stores that no plan names, and numbers the rest anew, in the same order. Gives the
/// former numbers of the stores that are left.
pub fn drop_other_stages(program: &mut Program) -> Vec<usize> {
    let mut weights = BTreeSet::new();
    let mut stores = BTreeSet::new();
    for node in program.plans.iter_mut().flat_map(|plan| &mut plan.nodes) {
        weights.extend(node.op.weights_mut().into_iter().map(|id| id.index()));
        stores.extend(node.op.store_mut().map(|(id, _)| id.index()));
    }
    let weights = Vec::from_iter(weights);
    let stores = Vec::from_iter(stores);
    let place = |kept: &[usize], index: usize| kept.partition_point(|&other| other < index);
    for node in program.plans.iter_mut().flat_map(|plan| &mut plan.nodes) {
        for id in node.op.weights_mut() {
            *id = WeightId::new(place(&weights, id.index()));
        }
        if let Some((id, _)) = node.op.store_mut() {
            *id = StoreId::new(place(&stores, id.index()));
        }
    }
    let sees = program.plan_for(Purpose::Tower).is_some();
    program.tower.take_if(|_| !sees);
    let drafts = program.plan_for(Purpose::Draft).is_some();
    program.drafter.take_if(|_| !drafts);
    if let Some(Drafter { first_weight, .. }) = &mut program.drafter {
        *first_weight = WeightId::new(place(&weights, first_weight.index()));
    }
    program.weights = weights.iter().map(|&index| program.weights[index].clone()).collect();
    program.stores = stores.iter().map(|&index| program.stores[index]).collect();
    stores
}
