//! GPTQ: `qweight [inputs, outputs]` packed along the inputs, `qzeros [groups, outputs]` packed along the outputs,
//! `scales [groups, outputs]`, and `g_idx` with each input's group.

use jumar_devices::InputScale;

use super::{ACTIVATION_ORDER, Module, Reader, group_block, integer_bits};
use crate::Result;
use crate::checkpoint::codes::{Axis, Packing};
use crate::checkpoint::quantized::{Block, Description, Kind, Quantized};
use crate::error::bail;
use crate::json::Fields;

pub(super) const NAMES: &[&str] = &["gptq", "gptq_marlin", "auto_gptq", "moe_wna16"];

#[derive(Debug)]
pub(super) struct Gptq {
    /// The usual width and groups, then those that `dynamic` gives some modules. Shapes tell which a module has.
    schemes: Vec<(u8, Block)>,
    /// The first version of the format stores each zero point less one.
    less: u8,
    /// What the settings say. A module's own zero points decide.
    symmetric: bool,
}

impl Gptq {
    pub fn parse(settings: Fields) -> Result<Self> {
        let marlin = (settings.flag("is_marlin_format")? == Some(true)).then_some("marlin");
        let less = match marlin.or(settings.text("checkpoint_format")?).or(settings.text("format")?) {
            None | Some("gptq") => 1,
            Some("gptq_v2") => 0,
            Some(other) => bail!("GPTQ in the layout \"{other}\" is not supported; use one in \"gptq\" or \"gptq_v2\""),
        };
        let bits = integer_bits(settings, &["bits"], "GPTQ")?;
        let block = group_block(settings, "group_size")?.unwrap_or(Block::ROW);
        let reordered = settings.flag("desc_act")? == Some(true) && settings.flag("static_groups")? != Some(true);
        if reordered && block != Block::ROW {
            bail!("`desc_act` is true, but {ACTIVATION_ORDER}");
        }
        let mut schemes = vec![(bits, block)];
        let overrides = settings.object("dynamic")?.into_iter().flat_map(|modules| modules.0.values());
        for own in overrides.filter_map(|own| own.as_object().map(Fields)) {
            let bits = if own.get("bits").is_some() { integer_bits(own, &["bits"], "GPTQ")? } else { bits };
            schemes.push((bits, group_block(own, "group_size")?.unwrap_or(block)));
        }
        Ok(Self { schemes, less, symmetric: settings.get("sym").is_none_or(|symmetric| symmetric != false) })
    }
}

impl Reader for Gptq {
    fn names(&self) -> &'static [&'static str] {
        NAMES
    }

    fn bits(&self) -> u8 {
        self.schemes[0].0
    }

    fn expect(&self, _module: &str) -> Option<Description> {
        let (bits, block) = self.schemes[0];
        Some(Description {
            kind: Kind::Integer { bits, input: InputScale::Float },
            block,
            zero_points: !self.symmetric,
        })
    }

    fn find(&self, module: &Module) -> Result<Option<Quantized>> {
        if !module.has("qweight") && !module.has("scales") {
            return Ok(None);
        }
        let weight = module.get("qweight")?;
        let scales = module.get("scales")?;
        let outputs = module.shape[0];
        let fits = |&&(bits, block): &&(u8, Block)| {
            weight.fits([Packing::plain(bits, Axis::Inputs).words(module.shape)[1], outputs])
                && scales.fits([block.grid(module.shape)[1], outputs])
        };
        let &(bits, block) = self.schemes.iter().find(fits).unwrap_or(&self.schemes[0]);
        module.refuse_activation_order("g_idx", block)?;

        let packing = Packing { less: self.less, ..Packing::plain(bits, Axis::Outputs) };
        let zero_points = module.transposed_codes("qzeros", block.grid(module.shape), packing)?;
        // A symmetric checkpoint still stores its zero points, and kernels are faster without them.
        let middle = if bits == 4 { 0x11 * (8 - self.less) } else { 128 - self.less };
        let symmetric = zero_points.matrix().all_bytes()?.iter().all(|&byte| byte == middle);
        Ok(Some(Quantized {
            numbers: module.transposed_codes("qweight", module.shape, Packing::plain(bits, Axis::Inputs))?,
            kind: Kind::Integer { bits, input: InputScale::Float },
            scales: module.transposed_scales(block)?,
            zero_points: (!symmetric).then_some(zero_points),
        }))
    }
}
