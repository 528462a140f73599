//! What the actors' own tests share.

use jumar_devices::{
    DType, Digest, EventId, Extent, Graph, Node, Op, Picture, Placed, Plan, PlanId, Program, Purpose, Rope, Segment,
    Shape, Stream, ValueId, WeightId,
};

use crate::{Machine, Time};

pub const SHAPE: Shape = Shape { plan: PlanId(0), rows: 4, decode: true };

/// What an actor does about one message.
pub fn effects_of<M: Machine>(machine: &mut M, message: M::Message) -> Vec<M::Effect> {
    let mut effects = Vec::new();
    machine.handle(message, Time::ZERO, &mut effects);
    effects
}

/// A segment's stream, its waits, the weights of its ops, and its record.
type Sketch<'a> = (Stream, &'a [u32], &'a [u32], Option<u32>);

/// A program of one plan.
pub fn program(segments: &[Sketch]) -> Program {
    let mut nodes = Vec::new();
    let segment = |&(stream, waits, weights, record): &Sketch| {
        let op = |weight| match stream {
            Stream::Prefetch => Op::Prefetch { weight },
            _ => Op::Embed { table: weight, first_token: 0, out: ValueId(0) },
        };
        let first = nodes.len();
        let waits = waits.iter().copied().map(EventId).collect();
        nodes.extend(weights.iter().map(|&weight| Node::new(op(WeightId(weight)), None)));
        Segment { stream, waits, nodes: first..nodes.len(), record: record.map(EventId) }
    };
    let segments: Vec<_> = segments.iter().map(segment).collect();
    let graph = Graph::new(Rope::new(Vec::new()), DType::BF16);
    let max_extent = Extent { rows: SHAPE.rows, outputs: SHAPE.rows };
    let plan = Plan {
        name: String::new(),
        purpose: Purpose::Step,
        rope: graph.rope.clone(),
        inputs: Vec::new(),
        values: Vec::new(),
        offsets: Vec::new(),
        nodes,
        events: segments.len(),
        segments,
        results: Vec::new(),
        arena_bytes: 0,
        row_multiple: 1,
    };
    Program::new(&graph, vec![plan], max_extent, SHAPE.rows)
}

/// One row of `tokens` from `position` on, without pixels. Pictures with the same `number` are the same.
pub(crate) fn placed(position: usize, tokens: usize, number: u8) -> Placed {
    let picture = Picture { digest: Digest([number; 32]), width: tokens, height: 1, tile: 1, frames: Vec::new() };
    Placed { position, picture: picture.into() }
}
