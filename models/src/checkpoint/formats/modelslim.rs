//! Huawei's ModelSlim. A description gives each tensor's scheme, and W8A8 has int8 weights with a scale for each row.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use jumar_devices::InputScale;
use safetensors::Dtype;

use super::{Module, Reader};
use crate::Result;
use crate::checkpoint::quantized::{Block, Kind, Quantized, Scales};
use crate::error::bail;
use crate::json::{Fields, Object};

pub(super) const NAMES: &[&str] = &["ascend", "modelslim"];

#[derive(Debug)]
pub(super) struct ModelSlim {
    /// The quantised modules.
    schemes: HashMap<String, Scheme>,
}

#[derive(Clone, Copy, Debug)]
enum Scheme {
    Static,
    Dynamic,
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
                bail!(
                    "`{key}` is \"{kind}\", but a quantised KV cache is not supported; use a W8A8 checkpoint without it"
                );
            }
        }
        let mut schemes = HashMap::new();
        for (tensor, scheme) in &description {
            let Some(module) = tensor.strip_suffix(".weight") else { continue };
            let scheme = match scheme.as_str() {
                Some("FLOAT") => continue,
                Some("W8A8") => Scheme::Static,
                // A mixed module has the tensors of both, and its dynamic form is the more precise.
                Some("W8A8_DYNAMIC" | "W8A8_MIX") => Scheme::Dynamic,
                _ => bail!(
                    "`{tensor}` has the scheme {scheme}, which is not supported; of ModelSlim's schemes Jumar reads \
                     W8A8, W8A8_DYNAMIC and W8A8_MIX"
                ),
            };
            schemes.insert(module.to_owned(), scheme);
        }
        Ok(Self { schemes })
    }
}

impl Reader for ModelSlim {
    fn names(&self) -> &'static [&'static str] {
        NAMES
    }

    fn bits(&self) -> u8 {
        8
    }

    fn find(&self, module: &Module) -> Result<Option<Quantized>> {
        let (scales, input) = match self.schemes.get(module.stored_name()) {
            None => return Ok(None),
            Some(Scheme::Dynamic) => (module.scales("weight_scale", Block::ROW)?, InputScale::Dynamic),
            // Current releases store the weight's scale only within `deq_scale = input_scale * weight_scale`.
            Some(Scheme::Static) => {
                let scale = module.scalar("input_scale", false)?;
                let offset = module.scalar("input_offset", true)?;
                let grid = module.get("deq_scale")?.matrix(Block::ROW.grid(module.shape))?;
                if grid.stored.dtype != Dtype::I64 {
                    grid.float_type()?;
                }
                (Scales { grid, block: Block::ROW, factor: scale }, InputScale::Static { scale, offset })
            }
        };
        let kind = Kind::Integer { bits: 8, input };
        Ok(Some(Quantized { numbers: module.bytes(Dtype::I8)?, kind, scales, zero_points: None }))
    }
}
