//! Translates vLLM's and vllm-ascend's variables and JSON flags into [`Settings`], and notes what each became.
//!
//! The later of these wins: variables, `--compilation-config`, `--additional-config`, and last our own flags.

use clap::Args;
use jumar::{ExecutionMode, Settings, Switch, WeightLayout};
use serde_json::Value;

use super::members::{boolean, count, text};
use super::notes::Notes;
use super::settings::{LAYOUTS, MODES};
use super::values::{self, Object, SWITCH, name_of, object};
use super::{Environment, speculation};

/// Variables of PyTorch, OpenMP and vllm-ascend, beside those that start with `VLLM_`.
const VARIABLES: &[&str] = &[
    "CPU_AFFINITY_CONF",
    "DYNAMIC_EPLB",
    "GLOO_SOCKET_IFNAME",
    "NPU_MEMORY_FRACTION",
    "OMP_NUM_THREADS",
    "OMP_PROC_BIND",
    "PYTORCH_NPU_ALLOC_CONF",
    "TASK_QUEUE_ENABLE",
    "TP_SOCKET_IFNAME",
];

/// vLLM's flags that take JSON.
#[derive(Args, Debug)]
#[command(next_help_heading = "vLLM's JSON settings")]
pub struct VllmArgs {
    /// Draft tokens ahead: '{"method": "mtp", "num_speculative_tokens": 3}'; the other methods are ngram, and eagle3 and draft_model with a "model"
    #[arg(long, value_name = "JSON", value_parser = object)]
    speculative_config: Option<Object>,
    /// The same as method in --speculative-config
    #[arg(long, value_name = "METHOD")]
    spec_method: Option<String>,
    /// The same as model in --speculative-config
    #[arg(long, value_name = "MODEL")]
    spec_model: Option<String>,
    /// The same as num_speculative_tokens in --speculative-config
    #[arg(long, value_name = "N")]
    spec_tokens: Option<String>,
    /// cudagraph_mode and cudagraph_capture_sizes set the execution mode and the batch buckets
    #[arg(long, value_name = "JSON", value_parser = object)]
    compilation_config: Option<Object>,
    /// vllm-ascend's keys for xlite, CPU binding, NZ weights, prefetch and FlashComm set our own
    #[arg(long, value_name = "JSON", value_parser = object)]
    additional_config: Option<Object>,
}

/// What a key became, as our own flag; none if it has no effect. An error says what value was expected.
type Translation = Result<Option<String>, String>;

impl VllmArgs {
    /// Writes the variables and these flags over `settings`.
    pub fn apply(&self, settings: &mut Settings, variables: &Environment, notes: &mut Notes) -> Result<(), String> {
        let mut note = |source: String, translation: Translation| {
            match translation.map_err(|expected| format!("{source}: {expected}"))? {
                Some(flag) => notes.translations.push(format!("{source} became {flag}")),
                None => notes.warnings.push(format!("{source} has no effect here")),
            }
            Ok::<(), String>(())
        };
        for (name, value) in variables.iter() {
            // These are read where they apply.
            let is_read_elsewhere = match name.as_str() {
                "VLLM_API_KEY" => true,
                "VLLM_USE_MODELSCOPE" | "VLLM_ENABLE_RESPONSES_API_STORE" | "VLLM_ALLOW_RUNTIME_LORA_UPDATING" => {
                    values::boolean(value).is_some()
                }
                "VLLM_LOGGING_LEVEL" => super::log_level(value).is_ok(),
                _ => false,
            };
            if !is_read_elsewhere && (name.starts_with("VLLM_") || VARIABLES.contains(&name.as_str())) {
                note(name.clone(), variable(name, value, settings))?;
            }
        }
        for (key, value) in members(&self.compilation_config) {
            note(format!("--compilation-config {key}"), compilation(key, value, settings))?;
        }
        for (key, value) in members(&self.additional_config) {
            note(format!("--additional-config {key}"), additional(key, value, settings))?;
            for member in unread_members(key, value) {
                note(format!("--additional-config {key}.{member}"), Ok(None))?;
            }
        }
        if let Some(config) = &self.speculative_config() {
            speculation::apply(config, &mut settings.scheduling, notes)
                .map_err(|cause| format!("--speculative-config: {cause}"))?;
        }
        Ok(())
    }

    /// `--speculative-config`, with the flags that stand for its members.
    fn speculative_config(&self) -> Option<Object> {
        let mut config = self.speculative_config.clone();
        let shorthands =
            [("method", &self.spec_method), ("model", &self.spec_model), ("num_speculative_tokens", &self.spec_tokens)];
        for (key, value) in shorthands {
            if let Some(value) = value {
                config.get_or_insert_default().insert(key.to_owned(), value.as_str().into());
            }
        }
        config
    }
}

fn members(object: &Option<Object>) -> impl Iterator<Item = (&String, &Value)> {
    object.iter().flatten().filter(|(_, value)| !value.is_null())
}

fn variable(name: &str, text: &str, settings: &mut Settings) -> Translation {
    let value = Value::from(text);
    match name {
        "VLLM_ASCEND_ENABLE_NZ" => layout(&value, settings),
        "VLLM_ASCEND_ENABLE_FLASHCOMM" | "VLLM_ASCEND_ENABLE_FLASHCOMM1" => flashcomm(&value, settings),
        "VLLM_ASCEND_ENABLE_PREFETCH_MLP" => switch("prefetch", &value, &mut settings.execution.prefetch),
        "VLLM_ASCEND_MLP_GATE_UP_PREFETCH_SIZE" | "VLLM_ASCEND_MLP_DOWN_PREFETCH_SIZE" => {
            // The two are never warm together, so the budget is the larger.
            let bytes = values::count(text)?.max(settings.execution.prefetch_bytes.unwrap_or(0));
            settings.execution.prefetch_bytes = Some(bytes);
            Ok(Some(format!("--prefetch-bytes {bytes}")))
        }
        "VLLM_PP_LAYER_PARTITION" => {
            let layers = text.split(',').map(|layers| values::count(layers.trim())).collect::<Result<_, _>>()?;
            settings.parallel.stage_layers = Some(layers);
            Ok(Some(format!("stages of {text} layers")))
        }
        "VLLM_CPU_KVCACHE_SPACE" => {
            settings.cache.bytes = Some(values::count(&format!("{text}G"))?);
            Ok(Some(format!("--kv-cache-memory-bytes {text}G")))
        }
        _ => Ok(None),
    }
}

fn compilation(key: &str, value: &Value, settings: &mut Settings) -> Translation {
    match key {
        "cudagraph_mode" => match value.as_str().map(str::to_uppercase).as_deref() {
            Some("NONE") => mode(ExecutionMode::Eager, settings),
            // Operators write FULL_DECODE_ONLY to get vLLM's fastest mode, so it too gets ours.
            Some("FULL" | "FULL_DECODE_ONLY" | "PIECEWISE" | "FULL_AND_PIECEWISE") => {
                mode(ExecutionMode::Full, settings)
            }
            _ => Err(format!("expected NONE, PIECEWISE, FULL, FULL_DECODE_ONLY or FULL_AND_PIECEWISE, not {value}")),
        },
        "cudagraph_capture_sizes" => {
            let sizes = value.as_array().ok_or_else(|| format!("expected a list of batch sizes, not {value}"))?;
            let sizes = sizes.iter().map(count).collect::<Result<Vec<_>, _>>()?;
            if sizes.is_empty() {
                return Ok(None);
            }
            let listed = sizes.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
            settings.execution.batch_buckets = Some(sizes);
            Ok(Some(format!("--batch-buckets {listed}")))
        }
        _ => Ok(None),
    }
}

fn additional(key: &str, value: &Value, settings: &mut Settings) -> Translation {
    let member = |name: &str| match value {
        Value::Object(members) => members.get(name).filter(|value| !value.is_null()).map_or(Ok(false), boolean),
        _ => Err(format!("expected an object, not {value}")),
    };
    match key {
        "xlite_graph_config" if member("enabled")? => {
            mode(if member("full_mode")? { ExecutionMode::Full } else { ExecutionMode::DecodeOnly }, settings)
        }
        "weight_prefetch_config" => switch("prefetch", &member("enabled")?.into(), &mut settings.execution.prefetch),
        "enable_cpu_binding" => switch("cpu-binding", value, &mut settings.device.cpu_binding),
        "enable_flashcomm1" => flashcomm(value, settings),
        "multistream_overlap_shared_expert" => {
            where_it_pays("multi-stream", value, &mut settings.execution.multi_stream)
        }
        "weight_nz_mode" => layout(value, settings),
        _ => Ok(None),
    }
}

/// The members that [`additional`] passes over in an object that it translates.
fn unread_members<'a>(key: &str, value: &'a Value) -> Vec<&'a String> {
    let read: &[&str] = match key {
        "xlite_graph_config" => &["enabled", "full_mode"],
        "weight_prefetch_config" => &["enabled"],
        _ => return Vec::new(),
    };
    value.as_object().into_iter().flat_map(Object::keys).filter(|member| !read.contains(&member.as_str())).collect()
}

fn mode(mode: ExecutionMode, settings: &mut Settings) -> Translation {
    settings.execution.mode = mode;
    Ok(Some(format!("--execution-mode {}", name_of(MODES, &mode))))
}

fn layout(value: &Value, settings: &mut Settings) -> Translation {
    settings.device.weight_layout = match text(value).as_str() {
        "0" => WeightLayout::Nd,
        "1" => WeightLayout::Auto,
        "2" => WeightLayout::Nz,
        _ => return Err(format!("expected 0, 1 or 2, not {value}")),
    };
    Ok(Some(format!("--weight-layout {}", name_of(LAYOUTS, &settings.device.weight_layout))))
}

/// Switched on, vllm-ascend still keeps to a threshold of tokens, as our `auto` does.
fn flashcomm(value: &Value, settings: &mut Settings) -> Translation {
    where_it_pays("flashcomm", value, &mut settings.parallel.flashcomm)
}

fn where_it_pays(flag: &str, value: &Value, setting: &mut Switch) -> Translation {
    *setting = if boolean(value)? { Switch::Auto } else { Switch::Off };
    Ok(Some(format!("--{flag} {}", name_of(SWITCH, setting))))
}

fn switch(flag: &str, value: &Value, setting: &mut Switch) -> Translation {
    *setting = if boolean(value)? { Switch::On } else { Switch::Off };
    Ok(Some(format!("--{flag} {}", name_of(SWITCH, setting))))
}
