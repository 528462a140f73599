//! An engine's adapters, by name.
//!
//! A request takes hold of its adapter's numbers when it is prepared. So it runs to its end with those, even if the name
//! is unloaded or given to others meanwhile.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use jumar_devices::{Adapter, AdapterRoom, Change, DType, Graph, WeightSource};
use jumar_models::{AdapterOptions, AdapterReader, Model, OpenOptions};

use crate::load::name_of;
use crate::{ActivationType, AdapterInfo, AdapterSettings, Cluster, EngineBuilder, Error, Result, Settings};

/// More than an NPU could multiply every row by, and few enough that the size of its slots cannot overflow.
const MAX_ACTIVE: usize = 1024;
/// The bytes of a name, which every reply repeats.
const MAX_NAME: usize = 256;

pub(crate) struct Adapters {
    reader: AdapterReader,
    hub: OpenOptions,
    max_loaded: usize,
    loaded: Mutex<BTreeMap<String, Loaded>>,
    /// Held while one is read, which bounds the memory that this takes. Requests never wait for it.
    loading: Mutex<()>,
}

struct Loaded {
    source: String,
    adapter: Arc<Adapter>,
}

/// Declares in the `graph` of `model` any room that the settings ask for, and gives a reader of adapters that fit it.
pub(crate) fn make_room(graph: &mut Graph, model: &Model, settings: &Settings) -> Result<Option<AdapterReader>> {
    let Some(settings) = settings.adapters.clone() else { return Ok(None) };
    let AdapterSettings { max_active, max_rank, max_loaded, dtype, modules } = settings;
    let refuse = |fault: String| Err(Error::Startup(fault));
    if !(1..=MAX_ACTIVE).contains(&max_active) {
        return refuse(format!("--max-loras is {max_active}, and must be from 1 to {MAX_ACTIVE}"));
    }
    if !(1..=Change::MAX_RANK).contains(&max_rank) {
        return refuse(format!("--max-lora-rank is {max_rank}, and must be from 1 to {}", Change::MAX_RANK));
    }
    if max_loaded == Some(0) {
        return refuse("--max-cpu-loras must be at least 1".into());
    }
    let dtype = match dtype {
        ActivationType::Auto => None,
        ActivationType::Float16 => Some(DType::F16),
        ActivationType::BFloat16 => Some(DType::BF16),
        ActivationType::Float32 => return refuse("adapters have 16 bits; set --lora-dtype to auto".into()),
    };
    let reader = AdapterReader::new(model, &AdapterOptions { max_rank, dtype, modules })?;
    graph.adapters = Some(AdapterRoom { slots: max_active, rank: max_rank, tensors: reader.tensors() });
    Ok(Some(reader))
}

impl Adapters {
    /// Makes room in `graph` and loads the builder's adapters, if its settings ask for room.
    pub fn start(
        builder: &EngineBuilder,
        model: &Model,
        graph: &mut Graph,
        weights: &dyn WeightSource,
    ) -> Result<Option<Self>> {
        let Some(mut reader) = make_room(graph, model, &builder.settings)? else { return Ok(None) };
        let Settings { adapters: room, parallel, .. } = &builder.settings;
        reader.follow(weights)?;
        let adapters = Self {
            reader,
            hub: builder.load.for_model(),
            max_loaded: room.as_ref().and_then(|room| room.max_loaded).unwrap_or(usize::MAX),
            loaded: Mutex::default(),
            loading: Mutex::default(),
        };
        // The other hosts are sent the numbers.
        let takes_requests = parallel.cluster.as_ref().is_none_or(Cluster::takes_requests);
        for (name, source) in builder.adapters.iter().filter(|_| takes_requests) {
            let refusal = |error| Error::Startup(format!("the adapter {name:?}: {error}"));
            adapters.load(name, source, false).map_err(refusal)?;
        }
        Ok(Some(adapters))
    }

    /// Reads an adapter and gives it a name, which may be in use only if it is to `replace` that one. It blocks.
    pub fn load(&self, name: &str, source: &Path, replace: bool) -> Result<()> {
        if !(1..=MAX_NAME).contains(&name.len()) {
            return Err(Error::invalid("lora_name", format_args!("must have from 1 to {MAX_NAME} bytes")));
        }
        let _turn = lock(&self.loading);
        let (is_taken, count) = {
            let loaded = lock(&self.loaded);
            (loaded.contains_key(name), loaded.len())
        };
        if is_taken && !replace {
            return Err(Error::invalid("lora_name", format_args!("is {name:?}, which is loaded already")));
        }
        if !is_taken && count >= self.max_loaded {
            let problem = format!("would be one more than the {count} adapters that may be loaded (--max-cpu-loras)");
            return Err(Error::invalid("lora_name", problem));
        }
        let blame = |message: String| Error::InvalidRequest { field: "lora_path", message };
        let source = name_of(source).map_err(|error| blame(error.to_string()))?;
        let adapter = self.reader.read(source, &self.hub).map_err(|error| blame(error.to_string()))?;
        tracing::info!("Loaded the adapter {name:?} from {source:?}");
        lock(&self.loaded).insert(name.to_owned(), Loaded { source: source.to_owned(), adapter: Arc::new(adapter) });
        Ok(())
    }

    /// Whether there was one of that name.
    pub fn unload(&self, name: &str) -> bool {
        lock(&self.loaded).remove(name).is_some()
    }

    pub fn get(&self, name: &str) -> Option<Arc<Adapter>> {
        lock(&self.loaded).get(name).map(|loaded| loaded.adapter.clone())
    }

    pub fn list(&self) -> Vec<AdapterInfo> {
        let info =
            |(name, loaded): (&String, &Loaded)| AdapterInfo { name: name.clone(), source: loaded.source.clone() };
        lock(&self.loaded).iter().map(info).collect()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
