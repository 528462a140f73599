//! Where a GGUF file keeps each tensor of a graph.
//!
//! llama.cpp's converter renames the tensors, stacks the experts, may join projections that share an input, and
//! reorders some rows and columns to suit its own kernels. It also adds the 1 to the hybrids' norms, as a graph wants.

use std::ops::Range;

use jumar_devices::{DeltaHeads, Heads};

use super::Gguf;
use super::architecture::Architecture;
use crate::views::Runs;

/// `(ours, the file's)`, for the tensors outside the layers.
const OUTER: [(&str, &str); 3] = [
    ("model.embed_tokens.weight", "token_embd.weight"),
    ("model.norm.weight", "output_norm.weight"),
    ("lm_head.weight", "output.weight"),
];

/// `(ours, the file's)`, for the modules of a layer that are only renamed.
const RENAMED: [(&str, &str); 13] = [
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.o_proj", "attn_output"),
    ("linear_attn.norm", "ssm_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
];

/// `(ours, the file's)`, for the tensors of an MTP head outside its layer. The file counts them to that layer.
const AROUND_DRAFT_LAYER: [(&str, &str); 4] = [
    ("fc.weight", "eh_proj"),
    ("pre_fc_norm_embedding.weight", "enorm"),
    ("pre_fc_norm_hidden.weight", "hnorm"),
    ("norm.weight", "shared_head_norm"),
];

/// The layer of an MTP head, which follows the model's, if the file has one.
pub(crate) fn draft_layer(gguf: &Gguf) -> Option<usize> {
    (0..gguf.block_count().ok()?).find(|layer| gguf.has(&format!("blk.{layer}.nextn.eh_proj.weight")))
}

/// A graph's tensor within a stored one.
pub(super) struct Place {
    pub name: String,
    /// How many matrices are stacked in the stored tensor, and which of them it lies in.
    pub matrices: usize,
    pub matrix: usize,
    /// The rows of such a matrix, if it holds other tensors too.
    pub height: Option<usize>,
    pub first_row: usize,
    pub rows: Order,
    pub columns: Order,
    /// The file holds `-exp(x)` for each of its numbers.
    pub negated_exponential: bool,
}

/// How a tensor's rows or its columns are arranged in a file.
#[derive(Clone, Copy)]
pub(super) enum Order {
    Same,
    /// Those of other tensors come between.
    Interleaved(Runs),
    /// Each table of `height` by `width` cells is stored column by column. A cell has `cell` of them.
    Transposed {
        height: usize,
        width: usize,
        cell: usize,
    },
}

impl Order {
    /// The stored ranges that make up `wanted`, one after the other.
    pub fn stored(self, wanted: &Range<usize>) -> Vec<Range<usize>> {
        match self {
            _ if wanted.is_empty() => Vec::new(),
            Order::Same => vec![wanted.clone()],
            Order::Interleaved(runs) => runs.stored(wanted.clone()).collect(),
            Order::Transposed { height, width, cell } => {
                let stored_cell = |index: usize| {
                    let within = index % (height * width);
                    let start = (index - within + within % width * height + within / width) * cell;
                    start + wanted.start.saturating_sub(index * cell)..start + cell.min(wanted.end - index * cell)
                };
                (wanted.start / cell..wanted.end.div_ceil(cell)).map(stored_cell).collect()
            }
        }
    }

    /// A power of two that divides this also divides every place at which the order breaks.
    pub fn grain(self) -> usize {
        match self {
            Order::Same => 0,
            Order::Interleaved(Runs { first, length, stride }) => first | length | stride,
            Order::Transposed { cell, .. } => cell,
        }
    }
}

impl Place {
    pub fn whole(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            matrices: 1,
            matrix: 0,
            height: None,
            first_row: 0,
            rows: Order::Same,
            columns: Order::Same,
            negated_exponential: false,
        }
    }

    /// Number `index` of the tensors with these `heights`, which the stored one holds one after another.
    fn part(self, index: usize, heights: &[usize]) -> Self {
        Self { height: Some(heights.iter().sum()), first_row: heights[..index].iter().sum(), ..self }
    }

    /// The same, but the stored rows come in equal `groups`, each with its share of every tensor.
    fn interleaved(self, groups: usize, index: usize, heights: &[usize]) -> Self {
        let height: usize = heights.iter().sum();
        let first = heights[..index].iter().sum::<usize>() / groups;
        let runs = Runs { first, length: heights[index] / groups, stride: height / groups };
        Self { height: self.height.or(Some(height)), rows: Order::Interleaved(runs), ..self }
    }
}

/// What decides the places of a model's tensors.
pub(super) struct Places<'a> {
    pub gguf: &'a Gguf,
    pub architecture: Architecture,
    pub heads: Heads,
    pub delta_heads: Option<DeltaHeads>,
}

impl Places<'_> {
    /// The place of the graph's tensor `name`, which has `rows` and is one of a weight's `matrices`.
    pub fn find(&self, name: &str, rows: usize, matrices: usize) -> Option<Place> {
        if let Some(within) = name.strip_prefix("mtp.") {
            let layer = draft_layer(self.gguf)?;
            return match within.strip_prefix("layers.0.") {
                Some(name) => self.find(&format!("model.layers.{layer}.{name}"), rows, matrices),
                None => {
                    Some(Place::whole(format!("blk.{layer}.nextn.{}.weight", renamed(&AROUND_DRAFT_LAYER, within)?)))
                }
            };
        }
        let Some(within) = name.strip_prefix("model.layers.") else { return renamed(&OUTER, name).map(Place::whole) };
        let (index, name) = within.split_once('.')?;
        // A view, such as `q_proj.weight[gate]`, is a part of a module.
        let (name, part) = name.strip_suffix(']').and_then(|name| name.split_once('[')).unwrap_or((name, ""));
        let (module, parameter) = name.rsplit_once('.')?;
        let layer = Layer { gguf: self.gguf, index, parameter };

        if let Some(module) = renamed(&RENAMED, module) {
            Some(layer.place(module))
        } else if module == "post_attention_layernorm" {
            Some(layer.place(if self.architecture.is_hybrid { "post_attention_norm" } else { "ffn_norm" }))
        } else if let Some(projection) = module.strip_prefix("self_attn.") {
            self.attention(layer, projection, part)
        } else if let Some(expert) = module.strip_prefix("mlp.experts.") {
            let (expert, projection) = expert.split_once('.')?;
            Some(Place { matrices, matrix: expert.parse().ok()?, ..of_experts(layer, projection, rows)? })
        } else {
            self.delta_net(layer, name.strip_prefix("linear_attn.")?, part)
        }
    }

    fn attention(&self, layer: Layer, projection: &str, part: &str) -> Option<Place> {
        let Heads { query, kv, width } = self.heads;
        let queries = query * width;
        let gates = if self.architecture.is_hybrid { queries } else { 0 };
        let index = position(["q_proj", "k_proj", "v_proj"], projection)?;
        let place = match layer.present("attn_qkv") {
            Some(joined) => joined.part(index, &[queries + gates, kv * width, kv * width]),
            None => layer.place(["attn_q", "attn_k", "attn_v"][index]),
        };
        Some(match position(["q", "gate"], part) {
            Some(part) => place.interleaved(query, part, &[queries, gates]),
            None if self.architecture.pairs_neighbours && projection != "v_proj" => {
                Place { rows: Order::Transposed { height: 2, width: width / 2, cell: 1 }, ..place }
            }
            None => place,
        })
    }

    fn delta_net(&self, layer: Layer, name: &str, part: &str) -> Option<Place> {
        let heads = self.delta_heads?;
        let keys = heads.key * heads.key_width;
        let values = heads.value * heads.value_width;
        let heights = [keys, keys, values, values];
        let channel = position(["q", "k", "v", "z"], part);
        // Of a tensor that has `cell` rows or columns for each value head.
        let value_order = |cell| match heads.group() {
            width if width > 1 && self.architecture.tiles_value_heads => {
                Order::Transposed { height: heads.key, width, cell }
            }
            _ => Order::Same,
        };
        let channel_order = |index| if index < 2 { Order::Same } else { value_order(heads.value_width) };

        let projection = |index: usize| {
            // The first files of Qwen3-Next kept transformers' order.
            if let Some(original) = layer.present("ssm_in") {
                return original.interleaved(heads.key, index, &heights);
            }
            let place = match layer.present("attn_qkv_gate") {
                Some(joined) => joined.part(index, &heights),
                None if index < 3 => layer.place("attn_qkv").part(index, &heights[..3]),
                None => layer.place("attn_gate"),
            };
            Place { rows: channel_order(index), ..place }
        };
        let steering = |index: usize| {
            let place = match layer.present("ssm_beta_alpha") {
                Some(joined) => joined.part(index, &[heads.value; 2]),
                None => layer.place(["ssm_beta", "ssm_alpha"][index]),
            };
            Place { rows: value_order(1), ..place }
        };
        let for_each_head =
            |name| Place { rows: value_order(1), ..Place::whole(format!("blk.{}.{name}", layer.index)) };

        Some(match name {
            "in_proj_qkv.weight" | "in_proj_qkvz.weight" => projection(channel?),
            "in_proj_z.weight" => projection(3),
            "in_proj_b.weight" => steering(0),
            "in_proj_a.weight" => steering(1),
            "in_proj_ba.weight" => {
                layer.place("ssm_ba").interleaved(heads.key, position(["b", "a"], part)?, &[heads.value; 2])
            }
            "conv1d.weight" => {
                Place { rows: channel_order(channel?), ..layer.place("ssm_conv1d").part(channel?, &heights[..3]) }
            }
            "A_log" => Place { negated_exponential: true, ..for_each_head("ssm_a") },
            "dt_bias" => for_each_head("ssm_dt.bias"),
            "out_proj.weight" => Place { columns: value_order(heads.value_width), ..layer.place("ssm_out") },
            _ => return None,
        })
    }
}

fn of_experts(layer: Layer, projection: &str, rows: usize) -> Option<Place> {
    let index = position(["gate_proj", "up_proj", "down_proj"], projection)?;
    Some(match layer.present("ffn_gate_up_exps") {
        Some(joined) if index < 2 => joined.part(index, &[rows; 2]),
        _ => layer.place(["ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"][index]),
    })
}

/// Names the weights, or the biases, of a layer's modules.
#[derive(Clone, Copy)]
struct Layer<'a> {
    gguf: &'a Gguf,
    index: &'a str,
    parameter: &'a str,
}

impl Layer<'_> {
    fn place(self, module: &str) -> Place {
        Place::whole(format!("blk.{}.{module}.{}", self.index, self.parameter))
    }

    fn present(self, module: &str) -> Option<Place> {
        Some(self.place(module)).filter(|place| self.gguf.has(&place.name))
    }
}

fn renamed(names: &[(&str, &'static str)], name: &str) -> Option<&'static str> {
    names.iter().find(|(ours, _)| *ours == name).map(|&(_, stored)| stored)
}

fn position<const N: usize>(names: [&str; N], name: &str) -> Option<usize> {
    names.iter().position(|&known| known == name)
}
