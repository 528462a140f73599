//! Huawei's ModelSlim. A description gives each tensor's scheme, and the shapes of its scales give its groups.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use jumar_devices::InputScale;
use safetensors::Dtype;

use super::{MAX_GROUP, Module, Reader};
use crate::Result;
use crate::checkpoint::codes::Codes;
use crate::checkpoint::quantized::{Block, Description, Kind, Quantized, Scales};
use crate::error::bail;
use crate::json::{Fields, Object};

pub(super) const NAMES: &[&str] = &["ascend", "modelslim"];

/// The numbers that share a scale in the microscaling (MX) schemes.
const MX_BLOCK: Block = Block([1, 32]);

#[derive(Debug)]
pub(super) struct ModelSlim {
    /// Every module, with nothing for one in floats.
    schemes: HashMap<String, Option<Scheme>>,
    narrowest: Option<Scheme>,
    /// The groups of the schemes that can have any, as the description gives them.
    block: Block,
    is_rotated: bool,
}

/// The narrowest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Scheme {
    W4A8,
    MxFp4,
    MxFp8,
    W8A16,
    Dynamic,
    Static,
}

/// The folder's description. Older releases add the scheme to its name.
pub(super) fn description(folder: &Path) -> Option<PathBuf> {
    let names = folder.read_dir().ok()?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    let name = names.filter(|name| name.starts_with("quant_model_description") && name.ends_with(".json")).min()?;
    Some(folder.join(name))
}

impl ModelSlim {
    pub fn parse(description: Object) -> Result<Self> {
        for key in ["kv_cache_type", "kv_quant_type", "fa_quant_type"] {
            if let Some(kind) = Fields(&description).text(key)?.filter(|kind| !kind.is_empty()) {
                bail!("`{key}` is \"{kind}\", but a quantised KV cache is not supported; use a checkpoint without it");
            }
        }
        let mut schemes = HashMap::new();
        for (tensor, scheme) in &description {
            let Some(module) = tensor.strip_suffix(".weight") else { continue };
            let scheme = match scheme.as_str() {
                Some("FLOAT") => None,
                Some("W8A8") => Some(Scheme::Static),
                // A mixed module has the tensors of both, and its dynamic form is the more precise.
                Some("W8A8_DYNAMIC" | "W8A8_MIX") => Some(Scheme::Dynamic),
                Some("W8A16") => Some(Scheme::W8A16),
                // The weights are the same, and no device rounds a matmul's inputs to 4 bits.
                Some("W4A8_DYNAMIC" | "W4A4_DYNAMIC") => Some(Scheme::W4A8),
                Some("W8A8_MXFP8") => Some(Scheme::MxFp8),
                Some("W4A4_MXFP4") => Some(Scheme::MxFp4),
                _ => bail!(
                    "`{tensor}` has the scheme {scheme}, which is not supported; of ModelSlim's schemes Jumar reads \
                     W8A8, W8A8_DYNAMIC, W8A8_MIX, W8A16, W4A8_DYNAMIC, W4A4_DYNAMIC, W8A8_MXFP8 and W4A4_MXFP4"
                ),
            };
            schemes.insert(module.to_owned(), scheme);
        }
        let group = description.get("group_size").and_then(|size| size.as_u64()).map_or(0, |size| size as usize);
        let block = if (1..=MAX_GROUP).contains(&group) { Block([1, group]) } else { Block::ROW };
        let is_rotated = description.get("optional").is_some_and(|optional| optional.get("quarot").is_some());
        Ok(Self { narrowest: schemes.values().flatten().min().copied(), schemes, block, is_rotated })
    }
}

impl Scheme {
    fn kind(self) -> Kind {
        match self {
            Scheme::W4A8 => Kind::Integer { bits: 4, input: InputScale::Dynamic },
            Scheme::MxFp4 => Kind::Integer { bits: 5, input: InputScale::Float },
            Scheme::MxFp8 => Kind::Fp8,
            Scheme::W8A16 => Kind::Integer { bits: 8, input: InputScale::Float },
            Scheme::Dynamic | Scheme::Static => Kind::Integer { bits: 8, input: InputScale::Dynamic },
        }
    }
}

impl Reader for ModelSlim {
    fn names(&self) -> &'static [&'static str] {
        NAMES
    }

    fn bits(&self) -> u8 {
        if matches!(self.narrowest, Some(Scheme::W4A8 | Scheme::MxFp4)) { 4 } else { 8 }
    }

    fn expect(&self, module: &str) -> Option<Description> {
        let scheme = self.schemes.get(module).copied().unwrap_or(self.narrowest)?;
        let block = match scheme {
            Scheme::W4A8 | Scheme::W8A16 => self.block,
            Scheme::MxFp4 | Scheme::MxFp8 => MX_BLOCK,
            Scheme::Dynamic | Scheme::Static => Block::ROW,
        };
        Some(Description { kind: scheme.kind(), block, zero_points: false })
    }

    fn is_rotated(&self) -> bool {
        self.is_rotated
    }

    fn find(&self, module: &Module) -> Result<Option<Quantized>> {
        let Some(&Some(scheme)) = self.schemes.get(module.stored_name()) else { return Ok(None) };
        let plain = |scales| -> Result<_> {
            Ok(Quantized { numbers: module.bytes(Dtype::I8)?, kind: scheme.kind(), scales, zero_points: None })
        };
        Ok(Some(match scheme {
            Scheme::Dynamic => plain(module.scales("weight_scale", Block::ROW)?)?,
            // Current releases store the weight's scale only within `deq_scale = input_scale * weight_scale`.
            Scheme::Static => {
                let scale = module.scalar("input_scale", false)?;
                let offset = module.scalar("input_offset", true)?;
                let grid = module.get("deq_scale")?.matrix(Block::ROW.grid(module.shape))?;
                if grid.stored.dtype != Dtype::I64 {
                    grid.float_type()?;
                }
                let kind = Kind::Integer { bits: 8, input: InputScale::Static { scale, offset } };
                Quantized { kind, ..plain(Scales { grid, block: Block::ROW, factor: scale, of_rows: None })? }
            }
            Scheme::W8A16 => {
                let scales = grouped_scales(module, "weight_scale")?;
                Quantized { zero_points: zero_points(module, scales.block)?, ..plain(scales)? }
            }
            Scheme::W4A8 => Quantized {
                numbers: four_bits(module)?,
                kind: scheme.kind(),
                scales: two_levels(module)?,
                zero_points: None,
            },
            Scheme::MxFp8 => Quantized {
                numbers: module.bytes(Dtype::F8_E4M3)?,
                kind: scheme.kind(),
                scales: exponents(module)?,
                zero_points: None,
            },
            Scheme::MxFp4 => {
                let [outputs, inputs] = module.shape;
                let pairs = module.get("weight")?.matrix([outputs, inputs.div_ceil(2)])?.of(Dtype::U8)?;
                let scales = Scales { factor: 2.0, ..exponents(module)? };
                Quantized { numbers: Codes::DoubledFp4(pairs), kind: scheme.kind(), scales, zero_points: None }
            }
        }))
    }
}

/// The scales of an MX scheme, which are powers of two.
fn exponents(module: &Module) -> Result<Scales> {
    let grid = module.get("weight_scale")?.matrix(MX_BLOCK.grid(module.shape))?.of(Dtype::U8)?;
    Ok(Scales { grid, block: MX_BLOCK, factor: 1.0, of_rows: None })
}

/// Scales for each row, or for each of as many groups as the tensor's size implies.
fn grouped_scales(module: &Module, tensor: &str) -> Result<Scales> {
    let [outputs, inputs] = module.shape;
    let groups = module.get(tensor)?.shape.iter().product::<usize>() / outputs;
    module.scales(
        tensor,
        if groups > 1 && inputs.is_multiple_of(groups) { Block([1, inputs / groups]) } else { Block::ROW },
    )
}

/// A symmetric checkpoint still stores its zero points, and kernels are faster without them.
fn zero_points(module: &Module, block: Block) -> Result<Option<Codes>> {
    let offsets = module.get("weight_offset")?.matrix(block.grid(module.shape))?;
    Ok(offsets.all_numbers()?.iter().any(|&offset| offset != 0.0).then_some(Codes::Floats(offsets)))
}

/// Version 1.0.0 of the format packs two rows into one. Earlier ones give each number a byte.
fn four_bits(module: &Module) -> Result<Codes> {
    let [outputs, inputs] = module.shape;
    let weight = module.get("weight")?;
    if weight.fits(module.shape) {
        return module.bytes(Dtype::I8);
    }
    Ok(Codes::RowPairs(weight.matrix([outputs.div_ceil(2), inputs])?.of(Dtype::I8)?))
}

/// Weights that were rounded to int8 by rows, and then to int4 by groups, have both scales.
fn two_levels(module: &Module) -> Result<Scales> {
    let first = grouped_scales(module, "weight_scale")?;
    if !module.has("weight_scale_second") {
        return Ok(first);
    }
    let of_rows = Some(module.scales("weight_scale", Block::ROW)?.grid);
    Ok(Scales { of_rows, ..grouped_scales(module, "weight_scale_second")? })
}
