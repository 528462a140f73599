//! The flags of LoRA adapters.

use std::path::PathBuf;

use clap::{ArgAction, Args};
use jumar::{ActivationType, AdapterSettings, EngineBuilder, Settings};
use serde::Deserialize;

use super::notes::note_idle;
use super::values::{count, one_of, set};

const DTYPES: &[(&str, ActivationType)] =
    &[("auto", ActivationType::Auto), ("bfloat16", ActivationType::BFloat16), ("float16", ActivationType::Float16)];

/// Which adapters are served, and how many at once.
#[derive(Args, Debug)]
#[command(next_help_heading = "LoRA adapters")]
pub struct AdapterArgs {
    /// Make room for adapters; --lora-modules does so too
    #[arg(long)]
    enable_lora: bool,
    /// Adapters that requests can name as their model, each with its folder or hub id
    #[arg(long, value_name = "NAME=SOURCE", num_args = 1.., action = ArgAction::Set, value_parser = module)]
    lora_modules: Vec<Module>,
    /// The most different adapters that run at once; on an NPU every step pays for them all [default: 4]
    #[arg(long, value_name = "N", value_parser = count)]
    max_loras: Option<usize>,
    /// The largest rank of an adapter, up to 512 [default: 16]
    #[arg(long, value_name = "N", value_parser = count)]
    max_lora_rank: Option<usize>,
    /// The most adapters that may be loaded [default: no limit]
    #[arg(long, value_name = "N", value_parser = count)]
    max_cpu_loras: Option<usize>,
    /// The type in which adapters are kept [default: float16 if the model has it, else bfloat16]
    #[arg(long, value_name = "TYPE", value_parser = one_of(DTYPES))]
    lora_dtype: Option<ActivationType>,
    /// Make room only in these modules, such as qkv_proj or o_proj, and refuse adapters that change others
    #[arg(long, value_name = "MODULE", num_args = 1.., action = ArgAction::Set)]
    lora_target_modules: Option<Vec<String>>,
}

/// One of `--lora-modules`, in vLLM's JSON form.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Module {
    name: String,
    path: PathBuf,
    /// There is only one model that it can belong to.
    #[serde(default, rename = "base_model_name")]
    _base: Option<String>,
    /// It concerns only routed experts, which are refused by their tensors.
    #[serde(default, rename = "is_3d_lora_weight")]
    _stacked: bool,
}

fn module(text: &str) -> Result<Module, String> {
    if text.trim_start().starts_with('{') {
        return serde_json::from_str(text).map_err(|error| format!("expected a name and a path: {error}"));
    }
    let (name, path) = text.split_once('=').ok_or("expected NAME=FOLDER or NAME=HUB_ID")?;
    Ok(Module { name: name.to_owned(), path: path.into(), _base: None, _stacked: false })
}

impl AdapterArgs {
    /// Writes the flags into `settings`, and adds to `notes` what the user should know of them.
    pub fn apply(&self, settings: &mut Settings, notes: &mut Vec<String>) {
        let mut room = AdapterSettings::default();
        set(&mut room.max_active, self.max_loras);
        set(&mut room.max_rank, self.max_lora_rank);
        set(&mut room.dtype, self.lora_dtype);
        room.max_loaded = self.max_cpu_loras;
        room.modules.clone_from(&self.lora_target_modules);
        if self.enable_lora || !self.lora_modules.is_empty() {
            settings.adapters = Some(room);
            return;
        }
        let flags = [
            ("--max-loras", self.max_loras.is_some()),
            ("--max-lora-rank", self.max_lora_rank.is_some()),
            ("--max-cpu-loras", self.max_cpu_loras.is_some()),
            ("--lora-dtype", self.lora_dtype.is_some()),
            ("--lora-target-modules", self.lora_target_modules.is_some()),
        ];
        note_idle(flags, "there are no adapters without --enable-lora", notes);
    }

    /// Gives `builder` the adapters to load.
    pub fn load(&self, builder: EngineBuilder) -> EngineBuilder {
        self.lora_modules.iter().fold(builder, |builder, module| builder.adapter(&module.name, &module.path))
    }

    /// The names of the adapters to load.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.lora_modules.iter().map(|module| module.name.as_str())
    }
}
