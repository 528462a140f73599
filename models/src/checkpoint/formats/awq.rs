//! AWQ in AutoAWQ's GEMM layout: `qweight [inputs, outputs]` and `qzeros [groups, outputs]`, both packed along the
//! outputs and interleaved, and `scales [groups, outputs]`.

use jumar_devices::InputScale;

use super::{Module, Reader, group_block, integer_bits};
use crate::Result;
use crate::checkpoint::codes::{Axis, Packing};
use crate::checkpoint::quantized::{Block, Description, Kind, Quantized};
use crate::error::bail;
use crate::json::{Fields, required};

pub(super) const NAMES: &[&str] = &["awq", "awq_marlin", "auto_awq", "moe_wna16"];

#[derive(Debug)]
pub(super) struct Awq {
    bits: u8,
    block: Block,
    zero_points: bool,
}

impl Awq {
    pub fn parse(settings: Fields) -> Result<Self> {
        let layout = settings.text("version")?.or(settings.text("format")?);
        if let Some(layout) = layout.filter(|layout| !layout.eq_ignore_ascii_case("gemm")) {
            bail!("AWQ in the layout \"{layout}\" is not supported; use a checkpoint in the usual one, \"gemm\"");
        }
        let block = group_block(settings, "group_size")?.or(group_block(settings, "q_group_size")?);
        Ok(Self {
            bits: integer_bits(settings, &["bits", "w_bit"], "AWQ")?,
            block: required("group_size", block)?,
            zero_points: settings.flag("zero_point")?.unwrap_or(true),
        })
    }
}

impl Reader for Awq {
    fn names(&self) -> &'static [&'static str] {
        NAMES
    }

    fn bits(&self) -> u8 {
        self.bits
    }

    fn expect(&self, _module: &str) -> Option<Description> {
        let kind = Kind::Integer { bits: self.bits, input: InputScale::Float };
        Some(Description { kind, block: self.block, zero_points: self.zero_points })
    }

    fn find(&self, module: &Module) -> Result<Option<Quantized>> {
        if !module.has("qweight") && !module.has("scales") {
            return Ok(None);
        }
        let packing = Packing { interleaved: true, ..Packing::plain(self.bits, Axis::Outputs) };
        let zero_points = || module.transposed_codes("qzeros", self.block.grid(module.shape), packing);
        Ok(Some(Quantized {
            numbers: module.transposed_codes("qweight", module.shape, packing)?,
            kind: Kind::Integer { bits: self.bits, input: InputScale::Float },
            scales: module.transposed_scales(self.block)?,
            zero_points: (self.zero_points || module.has("qzeros")).then(zero_points).transpose()?,
        }))
    }
}
