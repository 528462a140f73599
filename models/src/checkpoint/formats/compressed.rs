//! compressed-tensors, which llm-compressor and `jumar quantize` write: `weight` in int8 or FP8, or `weight_packed`,
//! with `weight_scale` and perhaps `weight_zero_point`.
//!
//! The config's groups pick their modules by regular expressions and class names. Here a module takes the group that
//! its tensors' types and shapes fit, which comes to the same numbers.

use jumar_devices::InputScale;
use safetensors::Dtype;

use super::{ACTIVATION_ORDER, Module, Reader, group_block, integer_bits, square_block, unsupported};
use crate::Result;
use crate::checkpoint::codes::{Axis, Codes, Packing};
use crate::checkpoint::quantized::{Block, Kind, Quantized};
use crate::error::bail;
use crate::json::{Fields, required};

pub(super) const NAMES: &[&str] = &["compressed-tensors", "compressed_tensors"];

const LAYOUTS: [&str; 6] =
    ["dense", "int-quantized", "float-quantized", "naive-quantized", "pack-quantized", "mixed-precision"];

#[derive(Debug)]
pub(super) struct Compressed {
    /// The widest first: where a byte's width is in doubt, 8 bits are never wrong.
    schemes: Vec<Scheme>,
}

#[derive(Debug)]
struct Scheme {
    float: bool,
    bits: u8,
    block: Block,
    symmetric: bool,
    static_input: bool,
}

impl Compressed {
    pub fn parse(settings: Fields) -> Result<Self> {
        let sparsity = settings.object("sparsity_config")?.map(|it| it.text("format")).transpose()?.flatten();
        if let Some(layout) = sparsity.filter(|&layout| layout != "dense") {
            return Err(unsupported(format_args!("a sparse checkpoint (\"{layout}\")")));
        } else if settings.get("kv_cache_scheme").is_some() {
            return Err(unsupported("a quantised KV cache (`kv_cache_scheme`)"));
        } else if settings.object("transform_config")?.is_some_and(|transforms| !transforms.0.is_empty()) {
            return Err(unsupported("a checkpoint with rotations (`transform_config`)"));
        }
        check_layout(settings)?;
        let mut schemes = Vec::new();
        if let Some(groups) = settings.object("config_groups")? {
            for name in groups.0.keys() {
                schemes.extend(groups.object(name)?.map(Scheme::parse).transpose()?.flatten());
            }
        }
        schemes.sort_by_key(|scheme| std::cmp::Reverse(scheme.bits));
        Ok(Self { schemes })
    }
}

fn check_layout(settings: Fields) -> Result<()> {
    match settings.text("format")? {
        Some(layout) if !LAYOUTS.contains(&layout) => Err(unsupported(format_args!("the format \"{layout}\""))),
        _ => Ok(()),
    }
}

impl Scheme {
    /// Nothing for a group that leaves the weights alone.
    fn parse(group: Fields) -> Result<Option<Self>> {
        check_layout(group)?;
        let Some(weights) = group.object("weights")? else { return Ok(None) };
        let (bits, input) =
            (integer_bits(weights, &["num_bits"], "compressed-tensors")?, group.object("input_activations")?);
        let float = weights.text("type")? == Some("float");
        let input_bits = input.map(|input| input.required_size("num_bits", 64)).transpose()?.unwrap_or(16);
        if input_bits < 8 || float && bits != 8 {
            let kind = if float { " in FP4" } else { "" };
            return Err(unsupported(format_args!("the scheme W{bits}A{input_bits}{kind}")));
        } else if weights.get("actorder").is_some_and(|order| order == "group" || order == "dynamic" || order == true) {
            bail!("{ACTIVATION_ORDER}");
        }
        let groups = group_block(weights, "group_size")?;
        let block = match weights.text("strategy")? {
            None => groups.unwrap_or(Block::TENSOR),
            Some("tensor") => Block::TENSOR,
            Some("channel") => Block::ROW,
            Some("group") => required("group_size", groups)?,
            Some("block") => required("block_structure", square_block(weights, "block_structure")?)?,
            Some(other) => return Err(unsupported(format_args!("the strategy \"{other}\""))),
        };
        let static_input = input.is_some_and(|input| {
            let is = |key, usual: &str| input.get(key).is_none_or(|value| value == usual);
            is("type", "int") && is("strategy", "tensor") && input.get("dynamic").is_none_or(|dynamic| dynamic == false)
        });
        Ok(Some(Self { float, bits, block, symmetric: weights.flag("symmetric")?.unwrap_or(true), static_input }))
    }

    fn packing(&self, along: Axis) -> Packing {
        Packing::plain(self.bits, along)
    }

    fn zero_points(&self, module: &Module) -> Result<Codes> {
        let (stored, grid) = (module.get("weight_zero_point")?, self.block.grid(module.shape));
        let packing = self.packing(Axis::Outputs);
        Ok(match stored.dtype {
            Dtype::I32 => Codes::Packed(stored.matrix(packing.words(grid))?, packing),
            _ => Codes::Bytes(stored.matrix(grid)?.of(Dtype::I8)?),
        })
    }

    fn input(&self, module: &Module) -> Result<InputScale> {
        if !self.static_input || !module.has("input_scale") {
            return Ok(InputScale::Dynamic);
        }
        let offset = if module.has("input_zero_point") { module.scalar("input_zero_point", true)? } else { 0.0 };
        Ok(InputScale::Static { scale: module.scalar("input_scale", false)?, offset })
    }
}

impl Reader for Compressed {
    fn names(&self) -> &'static [&'static str] {
        NAMES
    }

    fn bits(&self) -> u8 {
        self.schemes.last().map_or(16, |scheme| scheme.bits)
    }

    fn find(&self, module: &Module) -> Result<Option<Quantized>> {
        let packed = module.find("weight_packed");
        let small = || module.find("weight").filter(|weight| matches!(weight.dtype, Dtype::I8 | Dtype::F8_E4M3));
        let Some(weight) = packed.or_else(small) else { return Ok(None) };
        let (float, scales) = (weight.dtype == Dtype::F8_E4M3, module.get("weight_scale")?);

        let misfits = |scheme: &&Scheme| {
            let width = packed.is_some() && !weight.fits(scheme.packing(Axis::Inputs).words(module.shape));
            let groups = !scales.fits(scheme.block.grid(module.shape));
            (width, groups, scheme.symmetric == module.has("weight_zero_point"))
        };
        let Some(scheme) = self.schemes.iter().filter(|scheme| scheme.float == float).min_by_key(misfits) else {
            return Err(weight.error("is quantised in a way that none of the `config_groups` describes"));
        };
        module.refuse_activation_order("weight_g_idx", scheme.block)?;

        let packing = scheme.packing(Axis::Inputs);
        let numbers = match packed {
            Some(packed) => Codes::Packed(packed.matrix(packing.words(module.shape))?.of(Dtype::I32)?, packing),
            None => module.bytes(weight.dtype)?,
        };
        Ok(Some(Quantized {
            numbers,
            kind: if float { Kind::Fp8 } else { Kind::Integer { bits: scheme.bits, input: scheme.input(module)? } },
            scales: module.scales("weight_scale", scheme.block)?,
            zero_points: (!scheme.symmetric && !float).then(|| scheme.zero_points(module)).transpose()?,
        }))
    }
}
