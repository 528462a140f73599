//! How compressed-tensors names, shapes and packs a model's tensors.

use std::collections::BTreeMap;

use jumar_devices::quantize::Scheme;
use jumar_devices::{DType, Encoding, Graph, Grouping, Role, Slab, Tensor, WeightSource};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::Result;

/// A tensor of the model, and those that it is saved as.
pub(super) struct Item<'a> {
    pub tensor: &'a Tensor,
    encoding: Encoding,
    scale_type: DType,
    pub outputs: Vec<Output>,
}

pub(super) struct Output {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl Output {
    pub fn bytes(&self) -> u64 {
        (self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8) as u64
    }
}

impl<'a> Item<'a> {
    pub fn all(graph: &'a Graph, source: &dyn WeightSource) -> Result<Vec<Self>> {
        // The scales are exact in bf16, but may be too small for f16.
        let scale_type = if graph.geometry.dtype == DType::BF16 { DType::BF16 } else { DType::F32 };
        let tensors = graph.weights.iter().flat_map(|weight| &weight.parts);
        tensors.map(|tensor| Ok(Self::new(tensor, source.encoding(tensor)?, scale_type))).collect()
    }

    fn new(tensor: &'a Tensor, encoding: Encoding, scale_type: DType) -> Self {
        let [rows, columns] = tensor.shape;
        let output = |suffix, dtype, shape: &[usize]| Output {
            name: format!("{}{suffix}", tensor.name),
            dtype,
            shape: shape.to_vec(),
        };
        let scales = output("_scale", stored_type(scale_type), &[rows, encoding.groups(columns)]);
        let outputs = match encoding {
            Encoding::Float(dtype) if tensor.role == Role::Vector => vec![output("", stored_type(dtype), &[rows])],
            Encoding::Float(dtype) => vec![output("", stored_type(dtype), &tensor.shape)],
            Encoding::Integer { bits: 4, .. } => {
                vec![
                    output("_packed", Dtype::I32, &[rows, columns.div_ceil(8)]),
                    scales,
                    output("_shape", Dtype::I64, &[2]),
                ]
            }
            _ => vec![output("", Dtype::I8, &tensor.shape), scales],
        };
        Self { tensor, encoding, scale_type, outputs }
    }

    pub fn bytes(&self) -> u64 {
        self.outputs.iter().map(Output::bytes).sum()
    }

    /// The bytes that `slab`, which starts at `first_row`, adds to each output, and their offsets there.
    pub fn encode(&self, slab: Slab, first_row: usize) -> Vec<(u64, Vec<u8>)> {
        let placed = |bytes: Vec<u8>| ((first_row * (bytes.len() / slab.rows)) as u64, bytes);
        let scales = placed(Slab::from_f32(&slab.scales, 1, self.scale_type).data);
        match self.encoding {
            Encoding::Float(_) => vec![placed(slab.data)],
            Encoding::Integer { bits: 4, .. } => {
                let shape = self.tensor.shape.iter().flat_map(|&size| (size as u64).to_le_bytes());
                vec![placed(pack(&slab.data, slab.columns)), scales, (0, shape.filter(|_| first_row == 0).collect())]
            }
            _ => vec![placed(slab.data), scales],
        }
    }

    fn module(&self) -> &str {
        self.tensor.name.trim_end_matches(".weight")
    }
}

fn stored_type(dtype: DType) -> Dtype {
    match dtype {
        DType::F32 => Dtype::F32,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
    }
}

/// Eight numbers to a word, the first lowest, each plus 8. A row ends on a whole word.
fn pack(numbers: &[u8], columns: usize) -> Vec<u8> {
    let row_bytes = 4 * columns.div_ceil(8);
    let mut packed = vec![0; numbers.len() / columns * row_bytes];
    let field = |number: u8| number.wrapping_add(8) & 0xf;
    for (bytes, row) in packed.chunks_mut(row_bytes).zip(numbers.chunks(columns)) {
        let (pairs, odd) = row.as_chunks();
        bytes.iter_mut().zip(pairs).for_each(|(byte, &[low, high])| *byte = field(low) | field(high) << 4);
        odd.iter().for_each(|&last| bytes[pairs.len()] = field(last));
    }
    packed
}

/// The `quantization_config` of a folder that holds `items`.
pub(super) fn settings(items: &[Item], scheme: Scheme) -> Value {
    let format = if scheme == Scheme::W4A8 { "pack-quantized" } else { "int-quantized" };
    // The modules that share a group size, embeddings apart, as they have no input to quantise.
    let mut alike = BTreeMap::<(bool, Option<usize>), Vec<&str>>::new();
    for item in items {
        let Encoding::Integer { group, .. } = item.encoding else { continue };
        let size = if let Grouping::Columns(size) = group { Some(size) } else { None };
        alike.entry((matches!(item.tensor.role, Role::Table | Role::TiedTable), size)).or_default().push(item.module());
    }
    let usual = alike.iter().max_by_key(|(_, modules)| modules.len()).map(|(&key, _)| key);

    let mut groups = serde_json::Map::new();
    for ((is_table, size), modules) in alike {
        let strategy = if size.is_some() { "group" } else { "channel" };
        let tokens = json!({"num_bits": 8, "type": "int", "symmetric": true, "strategy": "token", "dynamic": true});
        let group = json!({
            "targets": if usual == Some((is_table, size)) { vec!["Linear"] } else { modules },
            "format": format,
            "weights": {
                "num_bits": scheme.bits(), "type": "int", "symmetric": true, "strategy": strategy, "group_size": size,
            },
            "input_activations": if is_table { Value::Null } else { tokens },
        });
        groups.insert(format!("group_{}", groups.len()), group);
    }
    let tied = items.iter().find(|item| item.tensor.role == Role::TiedTable).map(|_| "lm_head");
    let routers = items.iter().filter(|item| item.tensor.role == Role::Router).map(Item::module);
    json!({
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": routers.chain(tied).collect::<Vec<_>>(),
    })
}
