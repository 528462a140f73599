//! How compressed-tensors names, shapes and packs a model's tensors.
//!
//! The format lets each group of modules be packed or not. We choose what transformers can load: it takes integer
//! experts only packed, and an embedding only unpacked. Numbers of 5 bits are not packed either.

use std::collections::{BTreeMap, BTreeSet};

use jumar_devices::{DType, Encoding, Grouping, Role, Slab, Tensor, WeightSource};
use safetensors::Dtype;
use serde_json::{Map, Value, json};

use crate::Result;
use crate::checkpoint::Unserved;

/// A tensor of the model, and those that it is saved as.
pub(super) struct Item<'a> {
    pub tensor: &'a Tensor,
    pub source: &'a dyn WeightSource,
    /// What the files call it.
    name: String,
    pub outputs: Vec<Output>,
    /// None for floats.
    group: Option<Group>,
}

pub(super) struct Output {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    content: Content,
}

#[derive(Clone, Copy)]
enum Content {
    Numbers,
    Packed { bits: u8 },
    Scales(DType),
    Shape,
}

/// What the modules of one of the `config_groups` have in common.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Group {
    /// An embedding has no input to quantise.
    table: bool,
    packed: bool,
    bits: u8,
    /// Columns that share a scale, unless all do.
    size: Option<usize>,
}

impl Output {
    pub fn bytes(&self) -> u64 {
        (self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8) as u64
    }

    /// What `slab`, the rows of `tensor` from `first_row`, adds to this output, and at which offset.
    pub fn encode(&self, tensor: &Tensor, first_row: usize, slab: &Slab) -> (u64, Vec<u8>) {
        let bytes = match self.content {
            Content::Numbers => slab.data.clone(),
            Content::Packed { bits } => pack(&slab.data, slab.columns, bits),
            Content::Scales(dtype) => Slab::from_f32(&slab.scales, 1, dtype).data,
            Content::Shape if first_row > 0 => Vec::new(),
            Content::Shape => tensor.shape.iter().flat_map(|&size| (size as u64).to_le_bytes()).collect(),
        };
        ((first_row * (bytes.len() / slab.rows)) as u64, bytes)
    }
}

impl<'a> Item<'a> {
    /// A tensor of a model whose type is `dtype`.
    pub fn new(tensor: &'a Tensor, source: &'a dyn WeightSource, name: String, dtype: DType) -> Result<Self> {
        // The scales are exact in bf16, but may be too small for f16.
        let scale_type = if dtype == DType::BF16 { DType::BF16 } else { DType::F32 };
        let (outputs, group) = Self::outputs(tensor, &name, source.encoding(tensor)?, scale_type);
        Ok(Self { tensor, source, name, outputs, group })
    }

    /// The tensors that are copied as they are.
    pub fn copies(unserved: &'a Unserved) -> impl Iterator<Item = Result<Self>> {
        unserved.tensors.iter().map(|(tensor, shape)| {
            let mut item = Self::new(tensor, &unserved.source, tensor.name.to_string(), DType::F32)?;
            item.outputs[0].shape.clone_from(shape);
            Ok(item)
        })
    }

    fn outputs(tensor: &Tensor, name: &str, encoding: Encoding, scale_type: DType) -> (Vec<Output>, Option<Group>) {
        let [rows, columns] = tensor.shape;
        let output = |name: &str, dtype, shape: &[usize], content| Output {
            name: name.into(),
            dtype,
            shape: shape.into(),
            content,
        };
        let (bits, grouping) = match encoding {
            Encoding::Float(dtype) => {
                let shape: &[usize] = match (tensor.role, columns) {
                    (Role::Vector, 1) => &[rows],
                    // The taps of a convolution, in which each channel has one input.
                    (Role::Vector, _) => &[rows, 1, columns],
                    _ => &[rows, columns],
                };
                return (vec![output(name, stored_type(dtype), shape, Content::Numbers)], None);
            }
            Encoding::Integer { bits, group, .. } => (bits, group),
            Encoding::Fp8 { .. } | Encoding::Blocks(_) => unreachable!("only a checkpoint of floats is quantised"),
        };

        let table = matches!(tensor.role, Role::Table | Role::TiedTable);
        let packed = tensor.role == Role::Expert || bits == 4 && !table;
        let scales = |name: &str| {
            output(name, stored_type(scale_type), &[rows, encoding.groups(columns)], Content::Scales(scale_type))
        };
        let mut outputs = vec![scales(&format!("{name}_scale"))];
        if packed {
            let words = columns.div_ceil(32 / usize::from(bits));
            outputs.push(output(&format!("{name}_packed"), Dtype::I32, &[rows, words], Content::Packed { bits }));
            outputs.push(output(&format!("{name}_shape"), Dtype::I64, &[2], Content::Shape));
        } else {
            outputs.push(output(name, Dtype::I8, &tensor.shape, Content::Numbers));
        }
        // transformers ties the head's numbers, but not its scales.
        outputs.extend((tensor.role == Role::TiedTable).then(|| scales("lm_head.weight_scale")));
        let size = if let Grouping::Columns(size) = grouping { Some(size) } else { None };
        (outputs, Some(Group { table, packed, bits, size }))
    }

    pub fn bytes(&self) -> u64 {
        self.outputs.iter().map(Output::bytes).sum()
    }

    /// How a config picks the module out.
    fn targets(&self) -> Vec<String> {
        let module = self.name.trim_end_matches(".weight");
        match self.tensor.role {
            Role::Expert => vec![format!(r"re:.*\.experts\.\d+\.{}$", last_word(module))],
            Role::TiedTable => vec![module.into(), "lm_head".into()],
            _ => vec![module.into()],
        }
    }
}

fn stored_type(dtype: DType) -> Dtype {
    match dtype {
        DType::F32 => Dtype::F32,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
    }
}

/// Numbers plus half their range, the first in the lowest bits. A row ends on a whole word of 32 bits.
fn pack(numbers: &[u8], columns: usize, bits: u8) -> Vec<u8> {
    let row_bytes = 4 * columns.div_ceil(32 / usize::from(bits));
    let mut packed = vec![0; numbers.len() / columns * row_bytes];
    let nibble = |number: u8| number.wrapping_add(8) & 0xf;
    for (bytes, row) in packed.chunks_mut(row_bytes).zip(numbers.chunks(columns)) {
        if bits == 8 {
            for (byte, number) in bytes.iter_mut().zip(row) {
                *byte = number.wrapping_add(128);
            }
        } else {
            let (pairs, odd) = row.as_chunks();
            for (byte, &[low, high]) in bytes.iter_mut().zip(pairs) {
                *byte = nibble(low) | nibble(high) << 4;
            }
            if let &[last] = odd {
                bytes[pairs.len()] = nibble(last);
            }
        }
    }
    packed
}

/// The `quantization_config` of a folder that holds `items`. Those whose names start with one of `copied` are floats.
pub(super) fn settings(items: &[Item], copied: &[&str]) -> Value {
    let mut targets = BTreeMap::<Group, BTreeSet<String>>::new();
    for (item, group) in items.iter().filter_map(|item| Some((item, item.group?))) {
        targets.entry(group).or_default().extend(item.targets());
    }
    // A class matches only the modules that no name does.
    let usual = items.iter().find(|item| item.tensor.role == Role::Linear).and_then(|item| item.group);
    let mut groups: Vec<_> = targets.into_iter().collect();
    groups.sort_by_key(|(group, _)| Some(*group) != usual);
    groups[0].1 = ["Linear".to_owned()].into();

    let describe = |(index, (group, targets)): (usize, (Group, BTreeSet<String>))| {
        let format = match group {
            Group { packed: true, .. } => "pack-quantized",
            Group { table: true, .. } => "naive-quantized",
            Group { .. } => "int-quantized",
        };
        let bits = group.bits;
        let strategy = if group.size.is_some() { "group" } else { "channel" };
        let weights =
            json!({"num_bits": bits, "type": "int", "symmetric": true, "strategy": strategy, "group_size": group.size});
        let tokens = json!({"num_bits": 8, "type": "int", "symmetric": true, "strategy": "token", "dynamic": true});
        let input = (!group.table).then_some(tokens);
        (
            format!("group_{index}"),
            json!({"targets": targets, "format": format, "weights": weights, "input_activations": input}),
        )
    };
    let routers = items.iter().filter(|item| item.tensor.role == Role::Router).flat_map(Item::targets);
    let is_there = |start: &&&str| items.iter().any(|item| item.name.starts_with(**start));
    // A reader may know a module under further first words, or fewer.
    let copied = copied.iter().filter(is_there).map(|start| format!(r"re:(.*\.)?{}\.", last_word(start)));
    json!({
        "quant_method": "compressed-tensors",
        "format": "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups.into_iter().enumerate().map(describe).collect::<Map<_, _>>(),
        "ignore": routers.chain(copied).collect::<Vec<_>>(),
    })
}

fn last_word(name: &str) -> &str {
    name.split_terminator('.').next_back().unwrap_or(name)
}
