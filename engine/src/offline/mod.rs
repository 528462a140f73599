//! What can be done with a described engine short of starting it.

mod fit;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::path::Path;

use jumar_devices::quantize::Scheme;
use jumar_devices::{Rank, ascend, cpu, host};
use jumar_models::{Model, OpenOptions};

use self::fit::Fit;
use crate::compile::{Compiler, describe};
use crate::load::{name_of, with_drafts};
use crate::runtime::{self, sizing};
use crate::{DeviceKind, EngineBuilder, Error, Result, Tokenizer, adapters, combinations};

/// The chip to plan for when the settings ask for an NPU and none is named.
const USUAL_SOC: &str = "Ascend910B3";

/// The device that [`EngineBuilder::plan`] plans for, which need not be at hand.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct PlanOptions {
    /// An NPU as CANN names it. By default this host's CPU, or `Ascend910B3` if the settings ask for an NPU.
    pub soc: Option<String>,
    /// The bytes of memory that one rank has. By default, all that such a device has.
    pub memory: Option<usize>,
}

impl EngineBuilder {
    /// Compiles and checks the plans that the engine would run, and describes them and each rank's memory. The text is
    /// for people, and may change.
    ///
    /// It needs the model's config, but neither its weights nor the device. A model that does not fit is no error: the
    /// last line says so.
    ///
    /// # Errors
    /// [`Error::Startup`] if the config cannot be read, or if the device cannot run it with these settings.
    pub fn plan(&self, options: &PlanOptions) -> Result<String> {
        let settings = &self.settings;
        let topology = runtime::topology(&settings.parallel)?;
        let soc = options.soc.as_deref().or((settings.device.kind == DeviceKind::Ascend).then_some(USUAL_SOC));
        let device = soc.unwrap_or("the CPU");
        let cache = runtime::backend::cpu_options(settings).cache;
        let capabilities = &soc.map_or_else(|| Ok(cpu::capabilities(cache)), ascend::capabilities_for)?;
        let memory = match (options.memory, soc) {
            (Some(bytes), _) => bytes,
            (None, None) => host::memory()?.total / topology.local_ranks().count(),
            (None, Some(soc)) => ascend::memory_of(soc)
                .ok_or_else(|| Error::Startup(format!("the memory of {soc:?} is not known; give --device-memory")))?,
        };
        // With made-up weights, a folder needs no file but its config.
        let load = OpenOptions { config_only: true, dummy_weights: true, ..self.load.for_model() };
        let model = Model::open(name_of(&self.model)?, &load)?;
        combinations::check(&model, settings)?;
        let model = &with_drafts(model, settings.scheduling.drafts.as_ref(), &load)?;
        runtime::check(settings, model.context())?;

        let mut graph = model.graph();
        adapters::make_room(&mut graph, model, settings)?;
        let topology = runtime::topology_for(&graph, &settings.parallel)?;
        let text = graph.without_tower();
        let mut compiler = Compiler::new(&graph, capabilities, &topology, settings)?;
        // Replicas that share nothing are all alike.
        let distinct = if topology.replicas_share_experts() { topology.replicas } else { 1 };
        let ranks: Vec<Rank> = topology.all_ranks().filter(|rank| rank.replica < distinct).collect();
        let mut programs = compiler.compile_all(&ranks)?;
        let drops_tower = !fit::affords_tower(model, settings, &programs, capabilities, memory)?;
        if drops_tower {
            compiler = Compiler::new(&text, capabilities, &topology, settings)?;
            programs = compiler.compile_all(&ranks)?;
        }
        let whole = &compiler.whole()?;
        runtime::idle::warn(settings, capabilities, whole);

        let layers = graph.layers();
        let size = sizing::bytes(memory);
        let layout = sizing::layout(&settings.parallel);
        let experts = if topology.expert_parallel { ", expert parallel" } else { "" };
        let mut lines = vec![format!("{layers} layers on {device} with {size}: {layout}{experts}")];
        if topology.stages > 1 {
            let own = |layers: &Range<usize>| format!("{} to {}", layers.start, layers.end - 1);
            let stages = Vec::from_iter(compiler.stage_layers().iter().map(own)).join(", ");
            lines.push(format!("The stages have the layers {stages}. The plans below are the first stage's"));
        }
        lines.extend(describe(&programs[0], &compiler.routes()));
        lines.push(String::new());
        lines.extend(drops_tower.then(|| format!("{}.", sizing::NO_ROOM_FOR_TOWER)));
        lines.extend(Fit { model, whole, settings, capabilities, memory }.describe(&ranks, &programs)?);
        Ok(lines.join("\n") + "\n")
    }

    /// Saves the model, quantised as [`LoadOptions::quantization`](crate::LoadOptions::quantization) says, into the
    /// new or empty folder `out`. It blocks, and shows its progress on standard error.
    ///
    /// # Errors
    /// [`Error::Startup`] if the quantisation is neither `w8a8` nor `w4a8`, if the model is in GGUF or cannot be read,
    /// or if `out` is not empty or cannot be written.
    pub fn quantize(&self, out: impl AsRef<Path>) -> Result<()> {
        Ok(jumar_models::quantize(name_of(&self.model)?, &self.load.for_model(), out.as_ref(), self.scheme()?)?)
    }

    /// Like [`Self::quantize`] with `w4a8`, but first runs the model on the CPU over the file `text`, to learn which
    /// weights matter most. The result is as large and as fast, and loses less.
    ///
    /// # Errors
    /// As for [`Self::quantize`], and [`Error::Startup`] if the quantisation is not `w4a8`, or if the text cannot be
    /// read or has fewer than 128 tokens.
    pub fn quantize_calibrated(&self, out: impl AsRef<Path>, text: impl AsRef<Path>) -> Result<()> {
        if self.scheme()? != Scheme::W4A8 {
            return Err(Error::Startup("only w4a8 is calibrated; give --quantization w4a8, or no text".into()));
        }
        let text = jumar_models::read_text(text.as_ref())?;
        let tokens = Tokenizer::open(&self.model, &self.load)?.encode(&text, false)?;
        Ok(jumar_models::quantize_calibrated(name_of(&self.model)?, &self.load.for_model(), out.as_ref(), &tokens)?)
    }

    fn scheme(&self) -> Result<Scheme> {
        match self.load.quantization.as_deref().map(str::to_ascii_lowercase).as_deref() {
            Some("w8a8") => Ok(Scheme::W8A8),
            Some("w4a8") => Ok(Scheme::W4A8),
            _ => Err(Error::Startup("to save a model, the quantisation must be w8a8 or w4a8".into())),
        }
    }
}
