//! From a model's [`Graph`] to each rank's [`Program`].
//!
//! A rank's graph is sharded once, and `sums` merges its all-reduces. Each plan that a route needs is then made by small passes, in this order:
//!
//! | Pass | What it does |
//! |---|---|
//! | `streams` | Keeps those of the graph's forks and prefetches that the plan is to use |
//! | `sink` | Picks the rows that need results before the last layer's projections, instead of after them |
//! | `flashcomm` | Splits each all-reduce, so that the norm between its halves runs on a slice of the tokens |
//! | `fuse` | Joins the ops for which the device has one kernel |
//! | `events` | Cuts the streams into segments, ordered as the dataflow demands |
//! | `memory` | Lets values share the arena where one is finished before the other begins |
//!
//! A subgraph goes through the same passes, to one plan on the main stream.
//!
//! The passes go by the dataflow and by what the graph declares, never by names. [`check`] trusts none of them.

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
mod streams;
mod sums;
#[cfg(test)]
mod tests;

use std::ops::Range;

use jumar_actors::Routes;
use jumar_devices::{Capabilities, Graph, Plan, Program, Purpose, Rank, Stream, Subgraph, Topology, Weight};

pub use self::check::check_collectives;
use self::dataflow::Dataflow;
pub use self::describe::describe;
use self::routes::{Recipe, Routing};
use crate::{Error, ExecutionMode, Result, Settings};

/// Compiles one model for one kind of device and one layout of ranks.
#[derive(Debug)]
pub struct Compiler<'a> {
    graph: &'a Graph,
    capabilities: Capabilities,
    topology: Topology,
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
        let cuts = graph.nodes.iter().filter(|node| node.op.cuts_recordings()).count();
        let routing = Routing::new(cuts, capabilities, topology.shards, settings)?;
        let fused = settings.execution.mode != ExecutionMode::Eager;
        Ok(Self {
            graph,
            capabilities: capabilities.clone(),
            topology: topology.clone(),
            subgraph_recipe: Recipe { decode: false, fused, fork: false, prefetch: false, flashcomm: false },
            carries: carries::place(graph, capabilities, routing.max_extent),
            routing,
        })
    }

    /// Which plan runs which step, on every rank.
    pub fn routes(&self) -> Routes {
        self.routing.routes.clone()
    }

    /// All that `rank` runs. Every plan in it has passed the checker.
    pub fn compile(&self, rank: Rank) -> Result<Program> {
        let shard::Shard { flows, weights, stores } = shard::shard(self.graph, &self.topology, rank);
        let Routing { recipes, max_extent, max_spans, .. } = &self.routing;
        let mut plans = Vec::with_capacity(recipes.len());
        for (part, mut flow) in self.graph.parts().iter().zip(flows) {
            sums::merge(&mut flow);
            let recipes = if part.purpose == Purpose::Step { recipes } else { &[self.subgraph_recipe][..] };
            for recipe in recipes {
                let plan = self.plan(part, flow.clone(), &weights, recipe);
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
            carries: self.carries.clone(),
            drafter: self.graph.drafter.clone(),
            dtype: self.graph.dtype,
            plans,
            max_extent: *max_extent,
            max_spans: *max_spans,
            tower: None,
        })
    }

    fn plan(&self, part: &Subgraph, mut flow: Dataflow, weights: &[Weight], recipe: &Recipe) -> Plan {
        streams::choose(&mut flow, recipe.fork, recipe.prefetch);
        if !recipe.decode {
            sink::sink_select(&mut flow);
        }
        if recipe.flashcomm {
            flashcomm::slice_tokens(&mut flow, self.topology.shards);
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
            row_multiple: recipe.row_multiple(self.topology.shards),
        }
    }
}
