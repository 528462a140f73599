//! What can be done with a described engine short of starting it.

use std::path::Path;

use jumar_devices::quantize::Scheme;
use jumar_devices::{ascend, cpu};
use jumar_models::{Model, OpenOptions};

use crate::compile::{Target, describe};
use crate::{DeviceKind, EngineBuilder, Error, Result, runtime};

/// The chip to plan for when the settings ask for an NPU and none is named.
const USUAL_SOC: &str = "Ascend910B3";

/// The GiB of memory that chips are sold with, by how their names begin. The first match counts.
const SOC_MEMORY: [(&str, usize); 6] = [
    ("Ascend910B4-1", 64),
    ("Ascend910B4", 32),
    ("Ascend910", 64),
    ("Ascend950PR", 128),
    ("Ascend950DT", 96),
    ("Ascend310P", 24),
];

impl EngineBuilder {
    /// Compiles and checks the plans that the engine would run, and describes them and each rank's memory in text.
    ///
    /// It needs the model's config, but neither its weights nor the device. `soc` names an NPU as CANN does, such as
    /// `Ascend910B3`; without it the plans are for this host's CPU, unless the settings ask for an NPU. `memory` is
    /// the bytes of one rank, by default all that such a device has. A model that does not fit is no error: the last
    /// line says so.
    pub fn plan(&self, soc: Option<&str>, memory: Option<usize>) -> Result<String> {
        let topology = runtime::topology(&self.settings.parallel)?;
        let soc = soc.or((self.settings.device.kind == DeviceKind::Ascend).then_some(USUAL_SOC));
        let capabilities = soc.map_or_else(|| Ok(cpu::capabilities()), ascend::capabilities_for)?;
        let memory = match (memory, soc) {
            (Some(bytes), _) => bytes,
            (None, None) => cpu::host_memory()?.total / topology.local_ranks().count(),
            (None, Some(soc)) => match SOC_MEMORY.iter().find(|(prefix, _)| soc.starts_with(prefix)) {
                Some((_, gibibytes)) => gibibytes << 30,
                None => return Err(Error::Startup(format!("the memory of {soc:?} is not known; give its size"))),
            },
        };
        // With made-up weights, a folder needs no file but its config.
        let options = OpenOptions { config_only: true, dummy_weights: true, ..self.load.for_model() };
        let model = Model::open(&self.model, &options)?;
        let device = soc.unwrap_or("the CPU").to_owned();
        let target =
            Target { device, capabilities, memory, context: model.context(), quantized_bits: model.quantized_bits() };
        describe(&model.graph(), &target, &topology, &self.settings)
    }

    /// Saves the model, quantised as [`LoadOptions::quantization`](crate::LoadOptions::quantization) says, into the
    /// new or empty folder `out`. It blocks, and shows its progress on standard error.
    pub fn quantize(&self, out: impl AsRef<Path>) -> Result<()> {
        let scheme = match self.load.quantization.as_deref().map(str::to_ascii_lowercase).as_deref() {
            Some("w8a8") => Scheme::W8A8,
            Some("w4a8") => Scheme::W4A8,
            _ => return Err(Error::Startup("to save a model, the quantisation must be w8a8 or w4a8".into())),
        };
        Ok(jumar_models::quantize(&self.model, &self.load.for_model(), out.as_ref(), scheme)?)
    }
}
