//! The flags of `jumar plan`, `jumar doctor` and `jumar quantize`.

use std::path::PathBuf;

use clap::Args;
use jumar::{Engine, EngineBuilder, PlanOptions, Settings};

use super::model::HubArgs;
use super::settings::SettingsArgs;
use super::values::count;
use super::{EngineArgs, Environment};

/// The flags of `jumar plan`.
#[derive(Args, Debug)]
pub struct PlanArgs {
    /// Plan for this NPU, such as Ascend910B3 or Ascend310P3, which need not be here [default: this host's CPU; with --device ascend, Ascend910B3]
    #[arg(long, value_name = "NAME")]
    soc: Option<String>,
    /// The memory of one rank, such as 64G [default: all that such a device has]
    #[arg(long, value_name = "BYTES", value_parser = count)]
    device_memory: Option<usize>,
    /// The engine.
    #[command(flatten)]
    pub engine: EngineArgs,
}

impl PlanArgs {
    /// The device to plan for.
    pub fn options(&self) -> PlanOptions {
        let mut options = PlanOptions::default();
        options.soc = self.soc.clone();
        options.memory = self.device_memory;
        options
    }
}

/// The flags of `jumar doctor`.
#[derive(Args, Debug)]
pub struct DoctorArgs {
    /// Also time the settings that bear on speed, name the flags that win, and write it all to this file
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
    #[command(flatten)]
    settings: SettingsArgs,
}

impl DoctorArgs {
    /// The settings to examine. Adds to `notes` what the user should know of the flags.
    pub fn settings(&self, notes: &mut Vec<String>) -> Result<Settings, String> {
        let mut settings = Settings::default();
        self.settings.apply(&mut settings, None, notes)?;
        Ok(settings)
    }
}

/// The flags of `jumar quantize`.
#[derive(Args, Debug)]
pub struct QuantizeArgs {
    /// A 16-bit checkpoint's folder, or a hub id
    model: String,
    /// A new or empty folder for the result
    pub out: PathBuf,
    /// The bits of the weights and of the activations
    #[arg(long, short, value_name = "SCHEME", value_parser = ["w8a8", "w4a8"], default_value = "w8a8")]
    quantization: String,
    /// A text like those that the model will see. With it, w4a8 loses less
    #[arg(long, value_name = "FILE")]
    pub calibration: Option<PathBuf>,
    #[command(flatten)]
    hub: HubArgs,
}

impl QuantizeArgs {
    /// The model, with the scheme to apply.
    pub fn builder(&self, environment: &Environment) -> EngineBuilder {
        let mut load = self.hub.load_options(environment);
        load.quantization = Some(self.quantization.clone());
        Engine::builder(&self.model).load_options(load)
    }
}
