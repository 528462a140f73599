//! Which features cannot be used together on any device. A back end refuses by itself what only it cannot do.

use jumar_models::Model;

use crate::{Error, Result, Settings};

/// Something that an engine has, by its model or by its settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Feature {
    Pooling,
    PromptLookup,
    Drafts,
    Adapters,
    PrefillContext,
    SecondTier,
    Transfers,
    NoPrefixCache,
    StagesOnHosts,
}

/// Each pair that is refused at start-up, and why.
const REFUSED: &[(Feature, Feature, &str)] = &[
    (Feature::Pooling, Feature::PromptLookup, "such a model generates nothing that could be drafted"),
    (Feature::Pooling, Feature::Drafts, "such a model generates nothing that could be drafted"),
    (Feature::PromptLookup, Feature::Drafts, "a step checks only one draft of each sequence"),
    (Feature::Adapters, Feature::PrefillContext, "an adapter is applied only to all the rows of a step"),
    (Feature::Pooling, Feature::Transfers, "such a model has no reply for another server to write"),
    (Feature::SecondTier, Feature::NoPrefixCache, "the tier holds only what the prefix cache has"),
    (Feature::SecondTier, Feature::StagesOnHosts, "a block is copied into the memory of one host"),
    (Feature::Transfers, Feature::StagesOnHosts, "a prompt's cache is gathered in the memory of one host"),
];

impl Feature {
    /// What users know it as.
    fn name(self) -> &'static str {
        match self {
            Self::Pooling => "a model that embeds or scores",
            Self::PromptLookup => "n-gram drafts (`prompt_lookup`)",
            Self::Drafts => "drafts from a head or a draft model",
            Self::Adapters => "LoRA adapters (--enable-lora)",
            Self::PrefillContext => "--prefill-context-parallel-size",
            Self::SecondTier => "a second tier (--kv-offloading-size)",
            Self::Transfers => "prefill apart from decode (--kv-transfer-config)",
            Self::NoPrefixCache => "--no-enable-prefix-caching",
            Self::StagesOnHosts => "a pipeline whose stages are on several hosts",
        }
    }

    fn is_on(self, model: &Model, settings: &Settings) -> bool {
        match self {
            Self::Pooling => model.pooling().is_some(),
            Self::PromptLookup => settings.scheduling.prompt_lookup.is_some(),
            Self::Drafts => settings.scheduling.drafts.is_some(),
            Self::Adapters => settings.adapters.is_some(),
            Self::PrefillContext => settings.parallel.prefill_context_parallel > 1,
            Self::SecondTier => settings.cache.host_bytes.is_some(),
            Self::Transfers => settings.transfer.is_some(),
            Self::NoPrefixCache => !settings.cache.prefix_caching,
            Self::StagesOnHosts => {
                let own = settings.parallel.cluster.as_ref().and_then(|cluster| cluster.stages.as_ref());
                own.is_some_and(|stages| stages.len() < settings.parallel.pipeline_parallel)
            }
        }
    }
}

/// Refuses the first pair of features that cannot work together, before any weight is loaded.
pub(crate) fn check(model: &Model, settings: &Settings) -> Result<()> {
    for &(first, second, reason) in REFUSED {
        if first.is_on(model, settings) && second.is_on(model, settings) {
            let pair = format!("{} cannot be combined with {}", first.name(), second.name());
            return Err(Error::Startup(format!("{pair}: {reason}")));
        }
    }
    Ok(())
}
