//! Puts all the flags and variables that describe an engine together.

use clap::Args;
use jumar::{Cluster, Engine, EngineBuilder, Settings};

use super::Environment;
use super::adapters::AdapterArgs;
use super::foreign::ForeignArgs;
use super::limits::LimitArgs;
use super::media::MediaArgs;
use super::model::ModelArgs;
use super::notes::Notes;
use super::settings::SettingsArgs;
use super::text::TextArgs;
use super::transfer::TransferArgs;
use super::vllm::VllmArgs;

/// Everything that an engine is built from.
#[derive(Args, Debug)]
pub struct EngineArgs {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    text: TextArgs,
    #[command(flatten)]
    settings: SettingsArgs,
    #[command(flatten)]
    adapters: AdapterArgs,
    #[command(flatten)]
    transfer: TransferArgs,
    #[command(flatten)]
    limits: LimitArgs,
    #[command(flatten)]
    media: MediaArgs,
    #[command(flatten)]
    vllm: VllmArgs,
    #[command(flatten)]
    foreign: ForeignArgs,
}

/// A launch line, understood.
#[derive(Debug)]
pub struct LaunchLine {
    /// The folder or hub id, as it was given.
    pub model: String,
    /// The settings that `builder` has.
    pub settings: Settings,
    /// The engine, ready to be built.
    pub builder: EngineBuilder,
    /// What became of each flag and variable that is not simply one of ours.
    pub notes: Notes,
}

impl LaunchLine {
    /// Whether this host takes requests, or only works for a leader.
    pub fn takes_requests(&self) -> bool {
        self.settings.parallel.cluster.as_ref().is_none_or(Cluster::takes_requests)
    }
}

impl EngineArgs {
    /// The model that was named, if one was.
    pub fn model_name(&self) -> Option<&str> {
        self.model.name().ok()
    }

    /// Refuses an adapter that no request could name, as the model itself is `served` under that name.
    pub fn check_adapter_names(&self, served: &[String]) -> Result<(), String> {
        let is_models = |name: &&str| match served {
            [] => self.model_name() == Some(*name),
            served => served.iter().any(|own| own == name),
        };
        match self.adapters.names().find(is_models) {
            Some(name) => Err(format!("--lora-modules has {name:?}, which is the model's own name")),
            None => Ok(()),
        }
    }

    /// Puts the flags and the variables together. Hosts that have no key of their own use `api_key` among themselves.
    pub fn launch(&self, environment: &Environment, api_key: Option<&str>) -> Result<LaunchLine, String> {
        let model = self.model.name()?;
        let mut notes = Notes { warnings: self.foreign.notes.clone(), ..Notes::default() };
        let mut settings = Settings::default();
        self.vllm.apply(&mut settings, &environment.without(|name| self.transfer.reads(name)), &mut notes)?;
        let cluster_key = environment.get("JUMAR_CLUSTER_KEY").or(api_key);
        self.settings.apply(&mut settings, cluster_key.map(Into::into), &mut notes.warnings)?;
        self.transfer.apply(&mut settings, environment, self.settings.router_rank(), &mut notes)?;
        self.adapters.apply(&mut settings, &mut notes.warnings);
        let mut load = self.model.load_options(environment, &mut notes.warnings)?;
        let mut limits = self.limits.limits();
        let media = self.media.apply(&mut limits, &mut load, &mut notes.warnings)?;
        let builder = self
            .adapters
            .load(Engine::builder(model))
            .settings(settings.clone())
            .load_options(load)
            .limits(limits)
            .media(media);
        Ok(LaunchLine { model: model.to_owned(), settings, builder: self.text.apply(builder)?, notes })
    }
}
