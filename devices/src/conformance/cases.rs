//! A small graph for each op.

use std::ops::Range;
use std::sync::Arc;

use fastrand::Rng;

use super::{Spec, pictures};
use crate::reference::MemoryWeights;
use crate::{
    Adapter, AdapterRoom, Capabilities, Collective, Element, Encoding, Extent, Fusions, Graph, GraphResult, Group,
    Heads, Input, InputScale, LogitRows, Node, Norm, Op, Plan, Program, Purpose, Rank, Role, Rope, Rows, Slab, Spread,
    Store, StoreId, Tensor, Topology, Tower, Value, ValueId, Weight, WeightId,
};

const EXPERTS: usize = 8;
const CHOSEN: usize = 3;

/// Rounding to bf16 gives up to 0.007, and a typical number that is missing from a row of 256 gives 0.06.
const FLOAT_TOLERANCE: f32 = 0.02;
/// An adapted product is rounded four times, and one of a single column has no others to even that out.
const ADAPTED_TOLERANCE: f32 = 0.05;
/// An expert whose weights and inputs are all rounded to int8 reaches 0.03.
const QUANTISED_TOLERANCE: f32 = 0.05;
/// One whose inputs are rounded to FP8, as checkpoints in blocks ask, passes 0.05.
const FP8_BLOCKS_TOLERANCE: f32 = 0.1;

pub(super) struct Case {
    pub(super) name: String,
    pub(super) checked: Vec<ValueId>,
    pub(super) tolerance: f32,
    graph: Graph,
}

impl Case {
    pub(super) fn attends(&self) -> bool {
        self.graph.nodes.iter().any(|node| matches!(node.op, Op::Attention { .. }))
    }

    pub(super) fn reads(&self, input: Input) -> bool {
        self.graph.nodes.iter().any(|node| node.op.inputs().contains(&input))
    }
}

/// The cases of one rank. They share a list of weights, so that one program holds them all.
pub(super) struct Cases {
    pub(super) list: Vec<Case>,
    pub(super) source: MemoryWeights,
    weights: Vec<Weight>,
    pub(super) room: Option<AdapterRoom>,
    pub(super) adapters: Vec<Arc<Adapter>>,
    pub(super) spec: Spec,
    rng: Rng,
    /// The case that is being built.
    pub(super) graph: Graph,
    tolerance: f32,
    spread: Spread,
    tower: Option<(Tower, Graph)>,
}

impl Cases {
    pub(super) fn new(spec: &Spec, fusions: Fusions, topology: &Topology, rank: Rank) -> Self {
        let pairs = spec.rope_width.unwrap_or(spec.head_dim) / 2;
        let frequencies = (0..pairs).map(|pair| 1e4f32.powf(-(pair as f32) / pairs as f32)).collect();
        let mut graph = Graph::new(Rope { scale: 1.125, ..Rope::new(frequencies) }, spec.dtype);
        if spec.tower_head_dim.is_some() {
            pictures::interleave(&mut graph.rope);
        }
        let heads = Heads { query: spec.query_heads, kv: spec.kv_heads, width: spec.head_dim };
        graph.stores = vec![Store::Paged(heads); 2];
        let mut cases = Self {
            list: Vec::new(),
            source: MemoryWeights::default(),
            weights: Vec::new(),
            room: None,
            adapters: Vec::new(),
            spec: spec.clone(),
            rng: Rng::with_seed(topology.local_index(rank) as u64),
            graph,
            tolerance: FLOAT_TOLERANCE,
            spread: topology.spread_of(rank),
            tower: None,
        };
        cases.rows(fusions);
        cases.attention(fusions, topology.position_group());
        if let Some(heads) = spec.delta_heads {
            cases.gates();
            cases.wide_gains(fusions);
            cases.delta_net(heads);
        }
        if let Some(tower) = spec.tower_head_dim.map(pictures::tower) {
            let graph = cases.pictures(&tower);
            cases.tower = Some((tower, graph));
        }
        if topology.shards > 1 {
            cases.collectives(Group::Shards, topology.shards);
        }
        if topology.replicas_share_experts() {
            cases.collectives(Group::Replicas, topology.replicas);
        }
        if topology.stages > 1 {
            cases.hand_over(rank.stage > 0, rank.stage + 1 < topology.stages);
        }
        for &encoding in [Encoding::Float(spec.dtype)].iter().chain(&spec.encodings) {
            cases.tolerance = match encoding {
                Encoding::Float(_) => FLOAT_TOLERANCE,
                Spec::FP8_BLOCKS => FP8_BLOCKS_TOLERANCE,
                _ => QUANTISED_TOLERANCE,
            };
            cases.matmuls(encoding, fusions);
            if let Some(heads) = spec.delta_heads {
                cases.delta_projection(heads, encoding);
            }
            if spec.experts {
                cases.experts(encoding, 0..EXPERTS, true, false);
                cases.experts(encoding, if spec.expert_ranges { 2..5 } else { 0..EXPERTS }, false, false);
            }
            if spec.experts && fusions.matmul_swiglu {
                cases.experts(encoding, 0..EXPERTS, true, true);
            }
        }
        if spec.adapters {
            cases.tolerance = ADAPTED_TOLERANCE;
            cases.adapters();
        }
        cases
    }

    pub(super) fn stores(&self) -> &[Store] {
        &self.graph.stores
    }

    pub(super) fn tower(&self) -> Option<&Tower> {
        self.tower.as_ref().map(|(tower, _)| tower)
    }

    pub(super) fn program(&self, max_extent: Extent, device: &Capabilities) -> Program {
        let plans = self.list.iter().map(|case| Plan::sequential(&case.name, &case.graph, max_extent, device));
        let tower = self
            .tower
            .iter()
            .map(|(_, graph)| Plan { purpose: Purpose::Tower, ..Plan::sequential("tower", graph, max_extent, device) });
        Program {
            weights: self.weights.clone(),
            spread: self.spread,
            adapters: self.room.clone(),
            tower: self.tower().cloned(),
            ..Program::new(&self.graph, plans.chain(tower).collect(), max_extent, max_extent.outputs)
        }
    }

    fn rows(&mut self, fusions: Fusions) {
        let Spec { hidden, inner, head_dim, .. } = self.spec;
        let x = self.input(hidden);
        let out = self.graph.add_value(Value::floats("selected", Rows::OUTPUTS, hidden));
        self.finish("embed, select, sampling", Op::Select { x, out }, &[x, out]);

        let table = self.plain(Role::Table, &[hidden / 4], hidden);
        let out = self.value(hidden);
        self.finish("embed of a split vocabulary", Op::Embed { table, first_token: hidden as u32 / 4, out }, &[out]);

        for (name, width, run) in [("rms_norm", hidden, hidden), ("rms_norm of heads", 2 * head_dim, head_dim)] {
            let x = self.input(width);
            let norm = self.norm(run);
            let out = self.value(width);
            self.finish(name, Op::RmsNorm { x, norm, out }, &[out]);
        }

        let a = self.input(hidden);
        let b = self.input(hidden);
        let out = self.value(hidden);
        self.finish("add", Op::Add { a, b, out }, &[out]);

        let a = self.input(hidden);
        let b = self.input(inner);
        let out = self.value(hidden + inner);
        self.finish("join", Op::Join { a, b, out }, &[out]);

        let x = self.input(2 * inner);
        let out = self.value(inner);
        self.finish("swiglu", Op::SwiGlu { x, out }, &[out]);

        if fusions.add_norm {
            let a = self.input(hidden);
            let b = self.input(hidden);
            let norm = self.norm(hidden);
            let sum = self.value(hidden);
            let out = self.value(hidden);
            self.finish("add_rms_norm", Op::AddRmsNorm { a, b, norm, sum, out }, &[sum, out]);
        }
    }

    fn attention(&mut self, fusions: Fusions, group: Group) {
        let widths = self.qkv_widths();
        let q = self.input(widths[0]);
        let k = self.input(widths[1]);
        self.finish("rope", Op::Rope { q, k, head_width: self.spec.head_dim }, &[q, k]);

        let [q, k, v] = widths.map(|width| self.input(width));
        self.push(Op::KvWrite { k, v, store: StoreId(1) });
        let (op, out) = self.attend(q, StoreId(1), group);
        self.finish("kv_write, attention", op, &[out]);

        for (name, normed) in [("norm_rope_kv_write", true), ("norm_rope_kv_write without norms", false)] {
            if fusions.norm_rope_kv_write {
                let [q, k, v] = widths.map(|width| self.input(width));
                let norms = normed.then(|| [(); 2].map(|()| self.norm(self.spec.head_dim)));
                self.push(Op::NormRopeKvWrite { q, k, v, norms, store: StoreId(0) });
                let (op, out) = self.attend(q, StoreId(0), group);
                self.finish(name, op, &[q, out]);
            }
        }
    }

    /// The op that ends an attention, and its result. If the stores are spread over the `group`, that is the merge.
    fn attend(&mut self, q: ValueId, store: StoreId, group: Group) -> (Op, ValueId) {
        let Spec { query_heads, head_dim, .. } = self.spec;
        let out = self.value(query_heads / self.spread.ranks * head_dim);
        if self.spread == Spread::NONE {
            return (Op::Attention { q, store, out }, out);
        }
        let partial = Value::floats("partial", Rows::TOKENS, query_heads * (head_dim + 1));
        let x = self.graph.add_value(Value { element: Element::Wide, ..partial });
        self.push(Op::Attention { q, store, out: x });
        (Op::Collective { kind: Collective::MergeAttention { head_width: head_dim }, group, x, out }, out)
    }

    fn matmuls(&mut self, encoding: Encoding, fusions: Fusions) {
        let Spec { hidden, inner, .. } = self.spec.clone();
        let widths = self.qkv_widths();
        let x = self.input(hidden);
        let weight = self.weight(Role::Linear, encoding, 1, &widths, hidden);
        let bias = Some(self.plain(Role::Vector, &widths, 1));
        let outs = widths.map(|width| self.value(width));
        let op = Op::Matmul { x, weight, bias, outs: outs.to_vec() };
        self.finish(&format!("matmul into parts, with a bias ({encoding})"), op, &outs);

        let x = self.input(hidden);
        let weight = self.weight(Role::Linear, encoding, 1, &[inner; 2], hidden);
        let out = self.value(2 * inner);
        self.finish(&format!("matmul ({encoding})"), Op::Matmul { x, weight, bias: None, outs: vec![out] }, &[out]);

        if fusions.matmul_swiglu {
            let x = self.input(hidden);
            let out = self.value(inner);
            self.finish(&format!("matmul_swiglu ({encoding})"), Op::MatmulSwiGlu { x, weight, out }, &[out]);
        }

        // No checkpoint calibrates a tied table, and its rows are too small for the calibration of the other inputs.
        if matches!(encoding, Encoding::Integer { input: InputScale::Static { .. }, .. }) {
            return;
        }
        let weight = self.weight(Role::TiedTable, encoding, 1, &[hidden], hidden);
        let x = self.value(hidden);
        let out = self.value(hidden);
        self.push(Op::Embed { table: weight, first_token: 0, out: x });
        let op = Op::Matmul { x, weight, bias: None, outs: vec![out] };
        self.finish(&format!("embed and matmul of a tied table ({encoding})"), op, &[x, out]);
    }

    fn experts(&mut self, encoding: Encoding, held: Range<usize>, renormalise: bool, fused: bool) {
        let Spec { hidden, inner, .. } = self.spec;
        // The same numbers whatever cases came before, so that no model's self-check meets worse rounding than tests do.
        self.rng.seed(0);
        let x = self.input(hidden);
        let logits = self.input(EXPERTS);
        // Well apart, so that rounding cannot change which experts are chosen.
        let mut scores: Vec<f32> = (0..hidden * EXPERTS).map(|at| (at % EXPERTS) as f32 / 4.0).collect();
        for row in scores.chunks_mut(EXPERTS) {
            self.rng.shuffle(row);
        }
        self.overwrite(self.last_weight(), 0, &scores);

        let mut value = |rows, width, element| self.graph.add_value(Value { name: "routing", rows, width, element });
        let [experts, places] = [(); 2].map(|()| value(Rows::TOKENS, CHOSEN, Element::Index));
        let weights = value(Rows::TOKENS, CHOSEN, Element::Float);
        let counts = value(Rows::ONE, held.len(), Element::Count);
        let [sorted, both, gated, results] =
            [hidden, 2 * inner, inner, hidden].map(|width| value(Rows::TOKENS.times(CHOSEN), width, Element::Float));
        let gate_up = self.weight(Role::Expert, encoding, held.len(), &[inner; 2], hidden);
        let down = self.weight(Role::Expert, encoding, held.len(), &[hidden], inner);

        self.push(Op::Route { logits, renormalise, experts, weights });
        self.push(Op::Dispatch { x, experts, held: held.clone(), out: sorted, places, counts });
        if fused {
            self.push(Op::GroupedMatmulSwiGlu { x: sorted, counts, weight: gate_up, out: gated });
        } else {
            self.push(Op::GroupedMatmul { x: sorted, counts, weight: gate_up, out: both });
            self.push(Op::SwiGlu { x: both, out: gated });
        }
        self.push(Op::GroupedMatmul { x: gated, counts, weight: down, out: results });
        let out = self.value(hidden);
        let name = match (renormalise, fused) {
            (false, _) => format!("route without renormalising, dispatch to experts {held:?} ({encoding})"),
            (true, false) => format!("route, dispatch, grouped_matmul, combine ({encoding})"),
            (true, true) => format!("grouped_matmul_swiglu ({encoding})"),
        };
        self.finish(&name, Op::Combine { x: results, places, weights, out }, &[weights, out]);
    }

    /// The shards use every kind; the replicas only gather rows and scatter them again.
    fn collectives(&mut self, group: Group, ranks: usize) {
        let hidden = self.spec.hidden;
        let exchange = |kind, x, out| Op::Collective { kind, group, x, out };
        let x = self.input(hidden);
        let out = self.value(hidden);
        if group == Group::Replicas {
            let all = self.graph.add_value(Value::floats("all", Rows::TOKENS.times(ranks), hidden));
            self.push(exchange(Collective::AllGather, x, all));
            let op = exchange(Collective::ReduceScatter, all, out);
            return self.finish("all_gather, reduce_scatter over replicas", op, &[out]);
        }
        let slice = self.graph.add_value(Value::floats("slice", Rows::TOKENS.over(ranks), hidden));
        self.push(exchange(Collective::ReduceScatter, x, slice));
        self.finish("reduce_scatter, all_gather", exchange(Collective::AllGather, slice, out), &[out]);

        let x = self.input(hidden);
        let out = self.value(hidden);
        self.finish("all_reduce", exchange(Collective::AllReduce, x, out), &[out]);

        let x = self.input(hidden);
        let out = self.value(hidden * ranks);
        self.finish("all_gather_columns", exchange(Collective::AllGatherColumns, x, out), &[out]);
    }

    /// Each stage passes on its own rows, and adds those that it receives to them.
    fn hand_over(&mut self, receives: bool, sends: bool) {
        let x = self.input(self.spec.hidden);
        let mut received = x;
        if receives {
            received = self.value(self.spec.hidden);
            self.push(Op::Receive { out: received });
        }
        if sends {
            self.push(Op::Send { x });
        }
        let out = self.value(self.spec.hidden);
        self.finish("send, receive", Op::Add { a: x, b: received, out }, &[out]);
    }

    fn qkv_widths(&self) -> [usize; 3] {
        [self.spec.query_heads, self.spec.kv_heads, self.spec.kv_heads].map(|heads| heads * self.spec.head_dim)
    }

    pub(super) fn value(&mut self, width: usize) -> ValueId {
        self.graph.add_value(Value::floats("x", Rows::TOKENS, width))
    }

    /// Random rows, a different one for each token.
    pub(super) fn input(&mut self, width: usize) -> ValueId {
        let table = self.plain(Role::Table, &[self.spec.hidden], width);
        let out = self.value(width);
        self.push(Op::Embed { table, first_token: 0, out });
        out
    }

    pub(super) fn last_weight(&self) -> WeightId {
        WeightId::new(self.weights.len() - 1)
    }

    pub(super) fn norm(&mut self, width: usize) -> Norm {
        Norm { gain: self.plain(Role::Vector, &[width], 1), epsilon: 0.125 }
    }

    pub(super) fn plain(&mut self, role: Role, heights: &[usize], columns: usize) -> WeightId {
        self.weight(role, Encoding::Float(self.spec.dtype), 1, heights, columns)
    }

    pub(super) fn weight(
        &mut self,
        role: Role,
        encoding: Encoding,
        matrices: usize,
        heights: &[usize],
        columns: usize,
    ) -> WeightId {
        let id = WeightId::new(self.weights.len());
        let part = |(part, rows)| Tensor::whole(format!("self-check.{}.{part}", id.0), role, [rows, columns]);
        let parts: Vec<_> = heights.repeat(matrices).into_iter().enumerate().map(part).collect();
        for tensor in parts.iter() {
            self.source.insert_random(tensor, encoding, &mut self.rng);
        }
        self.weights.push(Weight { name: "self-check", parts, matrices });
        id
    }

    pub(super) fn parts(&self, weight: WeightId) -> &[Tensor] {
        &self.weights[weight.index()].parts
    }

    /// Gives a part of a weight other numbers than its random ones.
    pub(super) fn overwrite(&mut self, weight: WeightId, part: usize, numbers: &[f32]) {
        let part = &self.weights[weight.index()].parts[part];
        self.source.insert(part.name.clone(), Slab::from_f32(numbers, part.columns.len(), self.spec.dtype));
    }

    /// Gives a part of a weight random numbers of the model's own type.
    pub(super) fn leave_unquantised(&mut self, weight: WeightId, part: usize) {
        let part = &self.weights[weight.index()].parts[part];
        self.source.insert_random(part, Encoding::Float(self.spec.dtype), &mut self.rng);
    }

    pub(super) fn push(&mut self, op: Op) {
        self.graph.nodes.push(Node::new(op, None));
    }

    /// Ends the case with `last`, and with logits to sample from.
    pub(super) fn finish(&mut self, name: &str, last: Op, checked: &[ValueId]) {
        self.push(last);
        let x = self.input(self.spec.hidden);
        let vocabulary = self.spec.hidden;
        let value = self.graph.add_value(Value::floats("logits", Rows::OUTPUTS, vocabulary));
        self.push(Op::Select { x, out: value });
        self.graph.results.push(GraphResult::Logits(LogitRows { value, vocabulary }));
        let next = Graph { stores: self.graph.stores.clone(), ..Graph::new(self.graph.rope.clone(), self.graph.dtype) };
        let graph = std::mem::replace(&mut self.graph, next);
        self.list.push(Case { name: name.to_owned(), checked: checked.to_vec(), tolerance: self.tolerance, graph });
    }
}
