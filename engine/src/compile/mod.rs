//! From a model's [`Graph`] to each rank's [`Program`].
//!
//! A rank's graph is sharded once, and `sums` merges its all-reduces. Each plan that a route needs is then made by small passes, in this order:
//!
//! | Pass | What it does |
//! |---|---|
//! | `streams` | Keeps those of the graph's forks and prefetches that the plan is to use |
//! | `sink` | Picks the rows that need results before the last layer's projections, instead of after them |
//! | `flashcomm` | Splits each all-reduce, so that the norm between its halves runs on a slice of the tokens |
//! | `stages` | Keeps the rank's own layers, between a receive and a send |
//! | `adapt` | Puts the adapters behind the matmuls that they may change |
//! | `fuse` | Joins the ops for which the device has one kernel |
//! | `events` | Cuts the streams into segments, ordered as the dataflow demands |
//! | `memory` | Lets values share the arena where one is finished before the other begins |
//!
//! A subgraph goes through the same passes, to one plan on the main stream.
//!
//! The passes go by the dataflow and by what the graph declares, never by names. [`check`] trusts none of them.

mod adapt;
mod carries;
mod check;
mod dataflow;
mod describe;
mod events;
mod flashcomm;
mod fuse;
mod memory;
mod routes;
mod shard;
mod shares;
mod sink;
mod sizes;
mod stages;
mod streams;
mod sums;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::Range;

use jumar_actors::Routes;
use jumar_devices::{
    Capabilities, Graph, Plan, Program, Purpose, Rank, StoreId, StorePart, Stream, Subgraph, Topology, Weight,
};

use self::check::{check_collectives, check_hand_overs};
use self::dataflow::Dataflow;
pub use self::describe::describe;
use self::routes::{Recipe, Routing};
use self::shares::Shares;
use self::stages::Stages;
use crate::{Error, ExecutionMode, Result, Settings};

/// Compiles one model for one kind of device and one layout of ranks.
#[derive(Debug)]
pub struct Compiler<'a> {
    graph: &'a Graph,
    capabilities: Capabilities,
    topology: Topology,
    stages: Stages,
    routing: Routing,
    /// Which passes make the plan of a subgraph.
    subgraph_recipe: Recipe,
    carries: Vec<Range<usize>>,
}

impl<'a> Compiler<'a> {
    /// Refuses a layout over which the model cannot be split, and limits that leave no room for a step.
    pub fn new(
        graph: &'a Graph,
        capabilities: &Capabilities,
        topology: &Topology,
        settings: &Settings,
    ) -> Result<Self> {
        sizes::check(graph, topology)?;
        let stages = Stages::new(graph.layers(), topology.stages, settings.parallel.stage_layers.as_deref())?;
        stages.check_pictures(&graph.nodes)?;
        // One pass of a drafter is recorded with each step.
        let draft = graph.subgraphs.iter().find(|subgraph| subgraph.purpose == Purpose::Draft);
        let pieces = |draft: &Subgraph| 1 + draft.nodes.iter().filter(|node| node.op.cuts_recordings()).count();
        let cuts = stages.most_cuts(&graph.nodes) + draft.map_or(0, pieces);
        let mut settings = settings.clone();
        if !capabilities.records(topology.spread) {
            settings.execution.mode = ExecutionMode::Eager;
        }
        let routing = Routing::new(cuts, capabilities, topology.shards, &settings)?;
        let fused = settings.execution.mode != ExecutionMode::Eager;
        Ok(Self {
            graph,
            capabilities: capabilities.clone(),
            topology: topology.clone(),
            stages,
            subgraph_recipe: Recipe { decode: false, fused, fork: false, prefetch: false, flashcomm: false },
            carries: carries::place(graph, capabilities, routing.max_extent),
            routing,
        })
    }

    /// Which plan runs which step, on every rank.
    pub fn routes(&self) -> Routes {
        self.routing.routes.clone()
    }

    /// Each stage's layers.
    pub fn stage_layers(&self) -> &[Range<usize>] {
        self.stages.layers()
    }

    /// The programs of `ranks`, which are proved to agree with one another and with the stages that are not among them.
    pub fn compile_all(&self, ranks: &[Rank]) -> Result<Vec<Program>> {
        let programs = ranks.iter().map(|&rank| self.compile(rank)).collect::<Result<Vec<_>>>()?;
        let mut by_stage: BTreeMap<usize, Vec<&Program>> = BTreeMap::new();
        for (rank, program) in ranks.iter().zip(&programs) {
            by_stage.entry(rank.stage).or_default().push(program);
        }
        let absent = (0..self.topology.stages).filter(|stage| !by_stage.contains_key(stage));
        let absent = absent.map(|stage| Ok((stage, self.compile(Rank { stage, ..ranks[0] })?)));
        let absent = absent.collect::<Result<Vec<_>>>()?;
        by_stage.extend(absent.iter().map(|(stage, program)| (*stage, vec![program])));
        by_stage.values().try_for_each(|peers| check_collectives(peers))?;
        check_hand_overs(&Vec::from_iter(by_stage.values().map(|peers| peers[0])))?;
        Ok(programs)
    }

    /// All that `rank` runs. Every plan in it has passed the checker.
    pub fn compile(&self, rank: Rank) -> Result<Program> {
        if self.topology.stages == 1 {
            return self.program(rank, None);
        }
        let mut program = self.program(rank, Some(rank.stage))?;
        stages::drop_other_stages(&mut program);
        Ok(program)
    }

    /// Which part of the graph's stores each of those in [the program](Self::compile) of `rank` is.
    pub fn store_parts(&self, rank: Rank) -> Result<Vec<StorePart>> {
        let held = if self.topology.stages == 1 {
            Vec::from_iter(0..self.graph.stores.len())
        } else {
            stages::drop_other_stages(&mut self.program(rank, Some(rank.stage))?)
        };
        let shares = shares::Shares { topology: &self.topology, rank };
        let part = |index: usize| StorePart {
            whole: StoreId::new(index),
            own: shares.store(self.graph.stores[index]),
            first_head: shares.first_head(self.graph.stores[index]),
        };
        Ok(held.into_iter().map(part).collect())
    }

    /// What the first rank would run if it had all layers. It tells what no one stage can, such as whether the model has
    /// recurrent state.
    pub fn whole(&self) -> Result<Program> {
        self.program(Rank::default(), None)
    }

    fn program(&self, rank: Rank, stage: Option<usize>) -> Result<Program> {
        let shard::Shard { flows, weights, stores, tower } = shard::shard(self.graph, &self.topology, rank);
        let Routing { recipes, max_extent, max_spans, .. } = &self.routing;
        let mut plans = Vec::with_capacity(recipes.len());
        for (part, mut flow) in self.graph.parts().iter().zip(flows) {
            if stage.is_some_and(|stage| !self.stages.runs(stage, part.purpose)) {
                continue;
            }
            sums::merge(&mut flow);
            let recipes = if part.purpose == Purpose::Step { recipes } else { &[self.subgraph_recipe][..] };
            for recipe in recipes {
                let plan = self.plan(part, flow.clone(), &weights, recipe, rank, stage);
                let verdict = check::check(&plan, &self.capabilities, *max_extent, !recipe.decode);
                verdict
                    .and_then(|()| check::check_carries(&plan, &self.capabilities, *max_extent, &self.carries))
                    .map_err(|flaw| {
                        Error::Startup(format!(
                            "the plan `{}` of {rank} is unsound: {flaw}. This is a bug in Jumar; please report it",
                            plan.name
                        ))
                    })?;
                plans.push(plan);
            }
        }
        Ok(Program {
            weights,
            stores,
            spread: self.topology.spread_of(rank),
            carries: self.carries.clone(),
            drafter: self.graph.drafter.clone(),
            dtype: self.graph.dtype,
            plans,
            max_extent: *max_extent,
            max_spans: *max_spans,
            adapters: self.graph.adapters.clone(),
            tower,
        })
    }

    fn plan(
        &self,
        part: &Subgraph,
        mut flow: Dataflow,
        weights: &[Weight],
        recipe: &Recipe,
        rank: Rank,
        stage: Option<usize>,
    ) -> Plan {
        streams::choose(&mut flow, recipe.fork, recipe.prefetch);
        if !recipe.decode {
            sink::sink_select(&mut flow);
        }
        if recipe.flashcomm {
            flashcomm::slice_tokens(&mut flow, Shares { topology: &self.topology, rank }, weights);
        }
        if let Some(stage) = stage.filter(|_| part.purpose == Purpose::Step) {
            self.stages.cut(&mut flow, stage);
        }
        if let (Some(room), Purpose::Step) = (&self.graph.adapters, part.purpose) {
            adapt::adapt(&mut flow, weights, room);
        }
        if recipe.fused {
            fuse::fuse(&mut flow, weights, self.capabilities.fusions);
        }
        flow.drop_unused_values();
        let streams: Vec<Stream> = flow.nodes.iter().map(streams::stream).collect();
        let order = events::order(&flow, &streams);
        let max_extent = self.routing.max_extent;
        let arena = memory::assign(&flow, &streams, &order.clocks, &self.capabilities, max_extent, &self.carries);
        let name = if part.purpose == Purpose::Step {
            // A model without norms of Q and K has nothing to fork.
            Recipe { fork: streams.contains(&Stream::Alternate), ..*recipe }.to_string()
        } else {
            part.purpose.to_string()
        };
        let slices = flow.values.iter().map(|value| value.rows.over);
        let row_multiple = slices.fold(recipe.row_multiple(self.topology.shards), usize::max);
        Plan {
            name,
            purpose: part.purpose,
            rope: part.rope.clone(),
            nodes: order.nodes.iter().map(|&node| flow.nodes[node].clone()).collect(),
            values: flow.values,
            offsets: arena.offsets,
            segments: order.segments,
            events: order.events,
            inputs: flow.inputs,
            results: flow.results,
            arena_bytes: arena.bytes,
            row_multiple,
        }
    }
}
