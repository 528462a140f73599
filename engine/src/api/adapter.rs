//! Which LoRA adapters an engine has room for, and which it has.

use crate::ActivationType;

/// The room for adapters, in [`Settings::adapters`](crate::Settings::adapters).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AdapterSettings {
    /// The most different adapters that a replica runs at a time. A request for one more waits. An NPU keeps a slot for
    /// each, and every step pays for all of them.
    pub max_active: usize,
    /// The largest rank of an adapter, up to 512.
    pub max_rank: usize,
    /// The most adapters that may be loaded. By default there is no limit.
    pub max_loaded: Option<usize>,
    /// The 16-bit type in which adapters are kept. By default float16 if the model has it, and otherwise bfloat16.
    pub dtype: ActivationType,
    /// The modules that adapters may change, such as `q_proj`. By default, all that Jumar can.
    pub modules: Option<Vec<String>>,
}

impl Default for AdapterSettings {
    fn default() -> Self {
        Self { max_active: 4, max_rank: 16, max_loaded: None, dtype: ActivationType::Auto, modules: None }
    }
}

/// An adapter that is loaded.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AdapterInfo {
    /// What requests call it.
    pub name: String,
    /// Its folder or hub id, as it was given.
    pub source: String,
}
