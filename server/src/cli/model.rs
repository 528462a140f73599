//! The flags that find a checkpoint and say how it is read.

use std::path::{Path, PathBuf};

use clap::Args;
use jumar::LoadOptions;

use super::Environment;
use super::notes::note_idle;
use super::pooling::TaskArgs;
use super::values::{Object, object};

/// Which checkpoint, and how it is read.
#[derive(Args, Debug)]
#[command(next_help_heading = "Model")]
pub struct ModelArgs {
    /// A checkpoint's folder, a GGUF file, or a hub id such as Qwen/Qwen3-0.6B or Qwen/Qwen3-8B-GGUF:Q4_K_M
    #[arg(value_name = "MODEL", help_heading = None)]
    folder_or_id: Option<String>,
    /// The same as MODEL
    #[arg(long)]
    model: Option<String>,
    /// A YAML file of flags, with lines such as `port: 8000`; the command line wins over it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    hub: HubArgs,
    #[command(flatten)]
    task: TaskArgs,
    /// w8a8 or w4a8 to quantise while loading, or the checkpoint's own scheme, such as ascend
    #[arg(long, short, value_name = "SCHEME")]
    quantization: Option<String>,
    /// auto, or dummy for random weights
    #[arg(long, value_name = "FORMAT", default_value = "auto")]
    load_format: String,
    /// Members that replace those of config.json
    #[arg(long, value_name = "JSON", value_parser = object)]
    hf_overrides: Option<Object>,
    /// The same as rope_scaling in --hf-overrides
    #[arg(long, value_name = "JSON", value_parser = object)]
    rope_scaling: Option<Object>,
    /// Leave the vision tower unloaded, and refuse pictures
    #[arg(long)]
    language_model_only: bool,
    /// A folder, GGUF file or hub id with the tokenizer to use in place of the checkpoint's
    #[arg(long, value_name = "MODEL")]
    tokenizer: Option<PathBuf>,
}

/// Where a hub id is fetched from, and to.
#[derive(Args, Debug)]
pub struct HubArgs {
    /// The branch, tag or commit of a hub id
    #[arg(long)]
    revision: Option<String>,
    /// The cache to download into [default: the hub's usual one]
    #[arg(long, value_name = "FOLDER")]
    download_dir: Option<PathBuf>,
    /// The hub's access token [default: HF_TOKEN, or the saved one]
    #[arg(long, value_name = "TOKEN", num_args = 0..=1)]
    hf_token: Option<String>,
}

impl HubArgs {
    /// Options that find the checkpoint, and change nothing in it.
    pub fn load_options(&self, environment: &Environment) -> LoadOptions {
        let mut load = LoadOptions::default();
        load.revision.clone_from(&self.revision);
        load.download_dir.clone_from(&self.download_dir);
        load.hub_token = self.hf_token.clone().map(Into::into);
        load.hub = environment.hub();
        load
    }
}

impl ModelArgs {
    /// The path or hub id.
    pub fn name(&self) -> Result<&str, &'static str> {
        let given = self.folder_or_id.as_deref().or(self.model.as_deref());
        given.ok_or("name a model, as a folder or as a hub id such as Qwen/Qwen3-0.6B")
    }

    /// Adds to `notes` what the user should know of the flags.
    pub fn load_options(&self, environment: &Environment, notes: &mut Vec<String>) -> Result<LoadOptions, String> {
        let mut load = self.hub.load_options(environment);
        load.task = self.task.task()?;
        self.note_idle_flags(notes)?;
        match self.load_format.as_str() {
            "auto" | "safetensors" | "hf" | "gguf" => {}
            "dummy" => load.dummy_weights = true,
            "sharded_state" => {
                return Err("--load-format sharded_state is not supported: those files are cut for vLLM's ranks. \
                            Serve the original checkpoint, of which each rank reads only its slice"
                    .to_owned());
            }
            other => notes.push(format!("--load-format {other} has no effect here: the model's files decide")),
        }
        load.quantization = self.quantization.clone().filter(|name| !name.eq_ignore_ascii_case("none"));
        load.language_model_only = self.language_model_only;
        load.tokenizer.clone_from(&self.tokenizer);
        load.config_overrides = self.hf_overrides.clone().unwrap_or_default();
        if let Some(scaling) = &self.rope_scaling {
            let replaced = load.config_overrides.insert("rope_scaling".to_owned(), scaling.clone().into());
            if replaced.is_some() {
                notes.push("--hf-overrides rope_scaling has no effect here: --rope-scaling wins over it".to_owned());
            }
        }
        Ok(load)
    }

    fn note_idle_flags(&self, notes: &mut Vec<String>) -> Result<(), String> {
        let name = self.name()?;
        if self.model.as_ref().is_some_and(|model| model != name) {
            notes.push(format!("--model has no effect here: the model is {name:?}, which was given without a flag"));
        }
        if !Path::new(name).exists() {
            return Ok(());
        }
        let downloads_tokenizer = self.tokenizer.as_ref().is_some_and(|tokenizer| !tokenizer.exists());
        let flags = [
            ("--revision", self.hub.revision.is_some()),
            ("--download-dir", self.hub.download_dir.is_some() && !downloads_tokenizer),
            ("--hf-token", self.hub.hf_token.is_some() && !downloads_tokenizer),
        ];
        note_idle(flags, "the model is on this machine, and is not downloaded", notes);
        Ok(())
    }
}
