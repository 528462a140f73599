//! Reads peft's LoRA adapters for one model.
//!
//! Every tensor of an adapter is applied, or else the adapter is refused. An adapter speaks of the checkpoint as it is
//! stored, so its factors follow whatever loading does to the model's own: views, and rescaled rows and columns.

mod base;
mod config;
mod sites;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use jumar_devices::{Adapter, Change, DType, Digest, WeightSource};
use ring::digest::{Context, SHA256};
use serde_json::Value;

pub(crate) use self::base::RECIPE;
use self::base::Rescaled;
use self::config::Config;
use self::sites::Module;
use crate::checkpoint::{Floats, Names};
use crate::error::{At, bail};
use crate::json::{Fields, read_json};
use crate::{Error, Model, OpenOptions, Result, hub};

pub(crate) const CONFIG: &str = "adapter_config.json";
pub(crate) const WEIGHTS: &str = "adapter_model.safetensors";

/// What peft puts before a module's name, and after it for each of the two factors.
const PREFIX: &str = "base_model.model.";
const FACTORS: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];

/// The largest number of float16, in which an NPU may compute.
const LARGEST: f32 = 65504.0;

/// Which adapters are taken, and how they are kept.
#[derive(Clone, Debug)]
pub struct AdapterOptions {
    /// The largest rank.
    pub max_rank: usize,
    /// The type of their numbers. By default float16 for a model that has it, and otherwise bfloat16.
    pub dtype: Option<DType>,
    /// How the names end of the modules that they may change. By default, any that can be.
    pub modules: Option<Vec<String>>,
}

/// Turns peft's folders into adapters for one model.
pub struct AdapterReader {
    modules: BTreeMap<String, Module>,
    names: Names,
    rescaled: Option<Rescaled>,
    max_rank: usize,
    dtype: DType,
}

impl AdapterReader {
    /// Needs only the model's config. Unless it is told to [follow](Self::follow) them, it takes the model's weights to
    /// be loaded as they are stored.
    pub fn new(model: &Model, options: &AdapterOptions) -> Result<Self> {
        if is_saved_balanced(model) {
            bail!(
                "`jumar quantize` has rescaled the columns of this w4a8 folder, so adapters do not fit it; serve the \
                 original with --quantization w4a8, which gives the same model"
            );
        }
        let blueprint = model.blueprint();
        let usual = if blueprint.graph.dtype == DType::F16 { DType::F16 } else { DType::BF16 };
        Ok(Self {
            modules: sites::modules(&blueprint, options.modules.as_deref())?,
            names: model.names(),
            rescaled: Rescaled::of(model),
            max_rank: options.max_rank,
            dtype: options.dtype.unwrap_or(usual),
        })
    }

    /// The names of the graph's tensors that its adapters may change.
    pub fn tensors(&self) -> BTreeSet<Arc<str>> {
        let sites = self.modules.values().filter(|module| module.allowed).flat_map(|module| &module.sites);
        sites.map(|site| site.tensor.name.clone()).collect()
    }

    /// Learns how the model's `weights` are rescaled as they load.
    pub fn follow(&mut self, weights: &dyn WeightSource) -> Result<()> {
        for site in self.modules.values_mut().flat_map(|module| &mut module.sites) {
            site.rescaling = weights.rescaling(&site.tensor)?;
        }
        Ok(())
    }

    /// Reads a folder or a hub id, which is downloaded unless a cache has it.
    pub fn read(&self, source: &str, hub: &OpenOptions) -> Result<Adapter> {
        let folder = hub::locate_adapter(source, hub)?;
        let config_path = folder.join(CONFIG);
        let json = read_json(&config_path)?;
        let config = Config::read(Fields(&json)).at(&config_path)?;
        if let Some(rescaled) = &self.rescaled {
            rescaled.check(Fields(&json)).at(&config_path)?;
        }
        check_files(&folder)?;
        let file = Floats::of_file(&folder, WEIGHTS)?;
        let path = &folder.join(WEIGHTS);

        let mut changes = BTreeMap::new();
        let own_names = file.names().into_iter().map(|tensor| module_of(tensor).at(path));
        for own_name in own_names.collect::<Result<BTreeSet<_>>>()? {
            let name = own_name.strip_prefix(PREFIX).unwrap_or(own_name);
            let module = self.module(name).at(path)?;
            let (rank, scale) = config.rank_and_scale(name);
            if rank > self.max_rank {
                let problem =
                    format!("`{name}` has the rank {rank}, and the limit is {}; raise --max-lora-rank", self.max_rank);
                return Err(Error::at(&config_path, problem));
            }
            let [outputs, inputs] = module.shape;
            let a = file.read(&format!("{own_name}{}", FACTORS[0]), [rank, inputs])?;
            let b = file.read(&format!("{own_name}{}", FACTORS[1]), [outputs, rank])?;
            for site in &module.sites {
                let [down, up] = site.factors(&a, &b, scale);
                if !down.iter().chain(&up).all(|number| number.abs() <= LARGEST) {
                    return Err(Error::at(path, format_args!("`{name}` holds a NaN, or a number beyond {LARGEST}")));
                }
                if changes.insert(site.tensor.name.clone(), Change::new(self.dtype, rank, &down, &up)).is_some() {
                    return Err(Error::at(path, format_args!("changes `{name}` twice, under two names")));
                }
            }
        }
        if changes.is_empty() {
            return Err(Error::at(path, "holds no tensors; save the adapter again"));
        }
        Ok(Adapter { digest: digest(self.dtype, &changes), dtype: self.dtype, changes })
    }

    /// The module that an adapter calls `name`. That depends on the class it was trained on, which may have had a
    /// vision tower, or no head.
    fn module(&self, name: &str) -> Result<&Module> {
        let Names { body, text_model, .. } = self.names;
        let bare = [body, text_model, body].iter().fold(name, |rest, start| rest.strip_prefix(start).unwrap_or(rest));
        match self.modules.get(&format!("{body}{bare}")) {
            Some(module) if module.allowed => Ok(module),
            Some(_) => bail!("changes `{name}`, which --lora-target-modules leaves out"),
            None => bail!(
                "changes `{name}`, but adapters can change only the {} of this model's layers, and no routed experts; \
                 merge the adapter into the model with peft, and serve that",
                sites::kinds(&self.modules)
            ),
        }
    }
}

/// The module of which a tensor is a factor.
fn module_of(tensor: &str) -> Result<&str> {
    if let Some(module) = FACTORS.iter().find_map(|end| tensor.strip_suffix(end)) {
        return Ok(module);
    }
    let kind = if tensor.contains("lora_magnitude") {
        "DoRA"
    } else if tensor.contains("embed_tokens") || tensor.contains("lm_head") {
        "a changed embedding or head, as for added tokens"
    } else if tensor.ends_with(".bias") {
        "a trained bias"
    } else {
        "a module that was trained whole"
    };
    bail!(
        "has `{tensor}` ({kind}), which Jumar does not apply; merge the adapter into the model with peft, and serve that"
    )
}

fn check_files(folder: &Path) -> Result<()> {
    let has = |name: &str| folder.join(name).exists();
    if has("new_embeddings.safetensors") {
        return Err(Error::at(folder, "has added tokens (new_embeddings.safetensors), which Jumar does not apply"));
    }
    if !has(WEIGHTS) && has("adapter_model.bin") {
        return Err(Error::at(folder, "holds a PyTorch pickle, which Jumar does not read; save it again with peft"));
    }
    Ok(())
}

/// Whether the folder was saved by `jumar quantize` with balanced columns. Nothing else writes groups of five bits.
fn is_saved_balanced(model: &Model) -> bool {
    let groups = model.config().get("quantization_config").and_then(|settings| settings.get("config_groups"));
    groups
        .and_then(Value::as_object)
        .is_some_and(|groups| groups.values().any(|group| group["weights"]["num_bits"] == 5))
}

fn digest(dtype: DType, changes: &BTreeMap<Arc<str>, Change>) -> Digest {
    let mut hasher = Context::new(&SHA256);
    for (name, Change { rank, down, up }) in changes {
        hasher.update(format!("{name} {dtype:?} {rank}\n").as_bytes());
        for factor in [down, up] {
            hasher.update(Vec::from_iter(factor.iter().map(|bits| bits.to_le_bytes())).as_flattened());
        }
    }
    Digest::new(hasher.finish())
}
