//! Draft heads and draft models guess as they should, never change a reply, and are refused where they do not fit.

mod exactness;
mod guesses;
mod refusals;

use std::path::Path;

use jumar::{DeviceKind, Drafts, Engine, EngineBuilder, Settings};

fn builder(model: &Path, drafts: Option<Drafts>, adjust: impl FnOnce(&mut Settings)) -> EngineBuilder {
    let mut settings = Settings::default();
    settings.device.kind = DeviceKind::Cpu;
    settings.device.threads = Some(1);
    settings.cache.bytes = Some(32 << 20);
    settings.scheduling.max_sequences = 8;
    settings.scheduling.drafts = drafts;
    adjust(&mut settings);
    Engine::builder(model).settings(settings)
}
