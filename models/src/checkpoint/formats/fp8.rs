//! FP8 (e4m3) as Qwen publishes it, with a scale for each block, and with one for each row or tensor.

use safetensors::Dtype;

use super::{Module, Reader, square_block, unsupported};
use crate::Result;
use crate::checkpoint::quantized::{Block, Description, Kind, Quantized};
use crate::json::Fields;

pub(super) const NAMES: &[&str] = &["fp8"];

#[derive(Debug)]
pub(super) struct Fp8 {
    block: Option<Block>,
}

impl Fp8 {
    pub fn parse(settings: Fields) -> Result<Self> {
        if let Some(kind) = settings.text("fmt")?.filter(|kind| !matches!(*kind, "e4m3" | "e4m3fn")) {
            return Err(unsupported(format_args!("FP8 of the kind \"{kind}\"")));
        } else if settings.get("kv_cache_scheme").is_some() {
            return Err(unsupported("a quantised KV cache (`kv_cache_scheme`)"));
        }
        Ok(Self { block: square_block(settings, "weight_block_size")? })
    }
}

impl Reader for Fp8 {
    fn names(&self) -> &'static [&'static str] {
        NAMES
    }

    fn bits(&self) -> u8 {
        8
    }

    fn expect(&self, _module: &str) -> Option<Description> {
        Some(Description { kind: Kind::Fp8, block: self.block.unwrap_or(Block::ROW), zero_points: false })
    }

    fn find(&self, module: &Module) -> Result<Option<Quantized>> {
        if module.find("weight").is_none_or(|weight| weight.dtype != Dtype::F8_E4M3) {
            return Ok(None);
        }
        // Despite its name, `weight_scale_inv` multiplies too.
        let names = ["weight_scale_inv", "weight_scale"];
        let name = names.into_iter().find(|name| module.has(name)).unwrap_or(names[usize::from(self.block.is_none())]);
        let unblocked = if module.get(name)?.fits([1, 1]) { Block::TENSOR } else { Block::ROW };
        Ok(Some(Quantized {
            numbers: module.bytes(Dtype::F8_E4M3)?,
            kind: Kind::Fp8,
            scales: module.scales(name, self.block.unwrap_or(unblocked))?,
            zero_points: None,
        }))
    }
}
