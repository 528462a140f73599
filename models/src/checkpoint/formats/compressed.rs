//! compressed-tensors, which llm-compressor and `jumar quantize` write: `weight` in int8 or FP8, or `weight_packed`,
//! with `weight_scale` and perhaps `weight_zero_point`.
//!
//! The config's groups pick their modules by regular expressions and class names. Here a module takes the group that
//! its tensors' types and shapes fit, which comes to the same numbers.

use jumar_devices::InputScale;
use safetensors::Dtype;

use super::{ACTIVATION_ORDER, Module, Reader, group_block, square_block, unsupported};
use crate::Result;
use crate::checkpoint::codes::{Axis, Codes, Packing};
use crate::checkpoint::quantized::{Block, Description, Kind, Quantized};
use crate::error::bail;
use crate::json::{Fields, required};

pub(super) const NAMES: &[&str] = &["compressed-tensors", "compressed_tensors"];

const LAYOUTS: [&str; 7] =
    ["dense", "fakequant", "int-quantized", "float-quantized", "naive-quantized", "pack-quantized", "mixed-precision"];

#[derive(Debug)]
pub(super) struct Compressed {
    /// The widest first: where a byte's width is in doubt, 8 bits are never wrong.
    schemes: Vec<Scheme>,
    /// The targets of the groups with 5 bits, whose tensors can look just like those with 8.
    five_bits: Vec<String>,
}

#[derive(Debug)]
struct Scheme {
    float: bool,
    bits: u8,
    block: Block,
    symmetric: bool,
    /// The inputs are quantised too.
    rounds_input: bool,
    static_input: bool,
}

impl Compressed {
    pub fn parse(settings: Fields) -> Result<Self> {
        let sparsity = settings.object("sparsity_config")?.map(|it| it.text("format")).transpose()?.flatten();
        if let Some(layout) = sparsity.filter(|&layout| layout != "dense") {
            return Err(unsupported(format_args!("a sparse checkpoint (\"{layout}\")")));
        }
        // The first releases kept the quantisation's settings in an object beside the sparsity's.
        let settings = settings.object("quantization_config")?.unwrap_or(settings);
        if settings.get("kv_cache_scheme").is_some() {
            return Err(unsupported("a quantised KV cache (`kv_cache_scheme`)"));
        }
        for (key, what) in [("transform_config", "rotations"), ("moe_sparsity_config", "pruned experts")] {
            if settings.object(key)?.is_some_and(|it| !it.0.is_empty()) {
                return Err(unsupported(format_args!("a checkpoint with {what} (`{key}`)")));
            }
        }
        check_layout(settings)?;
        let mut schemes = Vec::new();
        let mut five_bits = Vec::new();
        if let Some(groups) = settings.object("config_groups")? {
            for (name, group) in groups.0 {
                // A group is a scheme, or a list of modules under the name of a preset.
                if group.is_array() {
                    schemes.extend(Scheme::preset(name)?);
                } else if let Some(group) = groups.object(name)? {
                    let scheme = Scheme::parse(group)?;
                    if scheme.as_ref().is_some_and(|scheme| scheme.bits == 5) {
                        let targets = group.get("targets").and_then(|targets| targets.as_array()).into_iter().flatten();
                        five_bits.extend(targets.filter_map(|target| target.as_str()).map(str::to_owned));
                    }
                    schemes.extend(scheme);
                }
            }
        }
        schemes.sort_by_key(|scheme| std::cmp::Reverse(scheme.bits));
        Ok(Self { schemes, five_bits })
    }
}

fn check_layout(settings: Fields) -> Result<()> {
    match settings.text("format")? {
        Some(layout) if !LAYOUTS.contains(&layout) => Err(unsupported(format_args!("the format \"{layout}\""))),
        _ => Ok(()),
    }
}

/// The member of one of the library's enums, which it reads in any case.
fn choice(arguments: Fields, key: &str) -> Option<String> {
    let value = arguments.get(key)?;
    Some(value.as_str().map_or_else(|| value.to_string(), str::to_lowercase))
}

fn bits(arguments: Fields) -> Result<usize> {
    Ok(arguments.size("num_bits", 64)?.unwrap_or(8))
}

/// The weights that share a scale.
fn block(weights: Fields) -> Result<Block> {
    match choice(weights, "strategy").as_deref() {
        None => Ok(group_block(weights, "group_size")?.unwrap_or(Block::TENSOR)),
        Some("tensor") => Ok(Block::TENSOR),
        Some("channel") => Ok(Block::ROW),
        Some("group") => required("group_size", group_block(weights, "group_size")?),
        Some("block") => required("block_structure", square_block(weights, "block_structure")?),
        Some(other) => Err(unsupported(format_args!("the strategy \"{other}\""))),
    }
}

/// Whether inputs are rounded to int8 by one scale that the checkpoint stores.
fn is_static_int8(input: Fields) -> Result<bool> {
    let is = |key, default: &str| choice(input, key).is_none_or(|value| value == default);
    Ok(bits(input)? == 8 && is("type", "int") && is("dynamic", "false") && block(input) == Ok(Block::TENSOR))
}

impl Scheme {
    /// Nothing for a group that leaves the weights alone.
    fn parse(group: Fields) -> Result<Option<Self>> {
        check_layout(group)?;
        let Some(weights) = group.object("weights")? else { return Ok(None) };
        let float = match choice(weights, "type").as_deref() {
            None | Some("int") => false,
            Some("float") => true,
            Some(other) => return Err(unsupported(format_args!("the weight type \"{other}\""))),
        };
        let input = group.object("input_activations")?;
        let weight_bits = bits(weights)?;
        let input_bits = input.map_or(Ok(16), bits)?;
        if input_bits < 8 || !matches!((float, weight_bits), (_, 8) | (false, 4 | 5)) {
            let kind = if float { format!(" in FP{weight_bits}") } else { format!(" with {weight_bits} bits") };
            return Err(unsupported(format_args!("the scheme W{weight_bits}A{input_bits}{kind}")));
        }
        if matches!(choice(weights, "actorder").as_deref(), Some("group" | "dynamic" | "true")) {
            bail!("{ACTIVATION_ORDER}");
        }
        if choice(weights, "scale_dtype").is_some_and(|dtype| dtype.ends_with("uint8")) {
            return Err(unsupported("a checkpoint whose scales are exponents (`scale_dtype` uint8)"));
        }
        Ok(Some(Self {
            float,
            bits: weight_bits as u8,
            block: block(weights)?,
            symmetric: weights.flag("symmetric")?.unwrap_or(true),
            // A table of 5 bits declares no input, but `jumar quantize` means it to round that of a tied head.
            rounds_input: input.is_some() || weight_bits == 5,
            static_input: input.map_or(Ok(false), is_static_int8)?,
        }))
    }

    /// One of the schemes that the library knows by name.
    fn preset(name: &str) -> Result<Option<Self>> {
        let rounds_input = !name.to_uppercase().contains("A16");
        let int4 =
            Self { float: false, bits: 4, block: Block([1, 128]), symmetric: true, rounds_input, static_input: false };
        let int8 = Self { bits: 8, ..int4 };
        let fp8 = Self { float: true, ..int8 };
        Ok(Some(match name.to_uppercase().as_str() {
            "UNQUANTIZED" => return Ok(None),
            "W4A16" | "W4A8" | "W4AFP8" => int4,
            "W4A16_ASYM" => Self { symmetric: false, ..int4 },
            "W8A16" => int8,
            "W8A8" | "INT8" => Self { block: Block::ROW, ..int8 },
            "FP8" => Self { block: Block::TENSOR, ..fp8 },
            "FP8_DYNAMIC" => Self { block: Block::ROW, ..fp8 },
            "FP8_BLOCK" => Self { block: Block([128, 128]), ..fp8 },
            _ => return Err(unsupported(format_args!("the scheme {name}"))),
        }))
    }

    fn packing(&self, along: Axis) -> Packing {
        Packing::plain(self.bits, along)
    }

    fn zero_points(&self, module: &Module) -> Result<Codes> {
        let stored = module.get("weight_zero_point")?;
        let grid = self.block.grid(module.shape);
        let packing = self.packing(Axis::Outputs);
        Ok(match stored.dtype {
            Dtype::I32 => Codes::Packed(stored.matrix(packing.words(grid))?, packing),
            _ => Codes::Bytes(stored.matrix(grid)?.of(Dtype::I8)?),
        })
    }

    fn uncalibrated_input(&self) -> InputScale {
        if self.rounds_input { InputScale::Dynamic } else { InputScale::Float }
    }

    fn input(&self, module: &Module) -> Result<InputScale> {
        if !self.static_input || !module.has("input_scale") {
            return Ok(self.uncalibrated_input());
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

    fn expect(&self, _module: &str) -> Option<Description> {
        let scheme = self.schemes.last()?;
        let kind = if scheme.float {
            Kind::Fp8
        } else {
            Kind::Integer { bits: scheme.bits, input: scheme.uncalibrated_input() }
        };
        Some(Description { kind, block: scheme.block, zero_points: !scheme.symmetric })
    }

    fn find(&self, module: &Module) -> Result<Option<Quantized>> {
        let packed = module.find("weight_packed");
        let small = || module.find("weight").filter(|weight| matches!(weight.dtype, Dtype::I8 | Dtype::F8_E4M3));
        let Some(weight) = packed.or_else(small) else { return Ok(None) };
        let float = weight.dtype == Dtype::F8_E4M3;
        let scales = module.get("weight_scale")?;

        let misfits = |scheme: &&Scheme| {
            let width = packed.is_some() && !weight.fits(scheme.packing(Axis::Inputs).words(module.shape));
            let groups = !scales.fits(scheme.block.grid(module.shape));
            (width, groups, scheme.symmetric == module.has("weight_zero_point"))
        };
        // Beside a vision tower, the files put a further word after `model.`.
        let bare = module.name.trim_start_matches("model");
        let has_five_bits = self.five_bits.iter().any(|target| target.ends_with(bare));
        let schemes = self.schemes.iter().filter(|scheme| scheme.float == float);
        let Some(scheme) = schemes.min_by_key(|scheme| (misfits(scheme), (scheme.bits == 5) != has_five_bits)) else {
            return Err(weight.error("is quantised in a way that none of the `config_groups` describes"));
        };
        if scheme.bits == 5 && (packed.is_some() || !scheme.symmetric) {
            return Err(unsupported("a checkpoint with 5 bits that are packed or have zero points"));
        }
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
