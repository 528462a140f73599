//! The public API of the crate `jumar`, on the fixtures.
//!
//! Their weights are random, so a test that needs a certain reply forces it with a format or a bias.

mod chats;
mod embeddings;
mod exactness;
mod lifecycle;
mod pictures;
mod replies;
mod scores;
pub(crate) mod transfers;
mod validation;

use std::path::Path;
use std::sync::LazyLock;

use jumar::{Choice, DeviceKind, Engine, EngineBuilder, ReasoningParser, Request, Settings, TokenId};
use jumar_tests::fixtures;

fn builder(fixture: &str, adjust: impl FnOnce(&mut Settings)) -> EngineBuilder {
    builder_at(&fixtures::path(fixture), adjust)
}

fn builder_at(folder: &Path, adjust: impl FnOnce(&mut Settings)) -> EngineBuilder {
    let mut settings = Settings::default();
    settings.device.kind = DeviceKind::Cpu;
    settings.device.threads = Some(1);
    settings.cache.bytes = Some(16 << 20);
    adjust(&mut settings);
    Engine::builder(folder).settings(settings)
}

/// One engine for the tests that do not mind company.
fn shared() -> &'static Engine {
    static ENGINE: LazyLock<Engine> =
        LazyLock::new(|| builder("qwen3", |_| {}).reasoning_parser(ReasoningParser::Qwen3).build().unwrap());
    &ENGINE
}

/// A request for exactly `tokens` tokens.
fn endless(prompt: impl Into<jumar::Prompt>, tokens: usize) -> Request {
    let mut request = Request::new(prompt).max_tokens(tokens);
    request.stopping.ignore_eos = true;
    request
}

fn with(mut request: Request, change: impl FnOnce(&mut Request)) -> Request {
    change(&mut request);
    request
}

fn reply(engine: &Engine, request: Request) -> Choice {
    engine.generate(request).unwrap().wait().unwrap().choices.remove(0)
}

fn ids(choice: &Choice) -> Vec<TokenId> {
    choice.tokens.iter().map(|token| token.id).collect()
}
