//! The Ascend back end on the CANN emulator, which fails any call that breaks a documented rule.

mod adapters;
mod context;
mod drafts;
mod embeddings;
mod faults;
mod hybrid;
mod ops;
mod recurrent;
mod sampling;
mod serving;
mod stages;
mod start;
mod transfers;
mod vision;
mod weights;

use jumar::{Engine, LoadOptions, Request, Result, Settings, TokenId};
use jumar_tests::emulator;
use jumar_tests::fixtures;

/// Makes a test of each family from every function that takes a SoC's name.
macro_rules! on_every_family {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            crate::ascend::on_every_family!(@ $test: a2 0, a3 1, a950 2, a310p 3);
        }
    )*};
    (@ $test:ident: $($family:ident $index:literal),*) => {$(
        #[test]
        fn $family() {
            let soc = jumar_tests::emulator::SOCS[$index];
            jumar_tests::emulator::isolated(&[("SOC", soc)], || super::$test(soc));
        }
    )*};
}
use on_every_family;

fn on(soc: &str, body: impl FnOnce()) {
    emulator::isolated(&[("SOC", soc)], body);
}

fn start(fixture: &str, settings: Settings) -> Result<Engine> {
    start_with(fixture, settings, LoadOptions::default())
}

fn start_with(fixture: &str, settings: Settings, options: LoadOptions) -> Result<Engine> {
    let folder = fixtures::copy(fixture);
    Engine::builder(folder.path().to_str().unwrap()).settings(settings).load_options(options).build()
}

/// A greedy request for exactly that many tokens.
fn greedy(prompt: &[TokenId], tokens: usize) -> Request {
    let mut request = Request::new(prompt.to_vec()).temperature(0.0).max_tokens(tokens);
    request.stopping.ignore_eos = true;
    request
}

/// The log-probability of each token after the first.
fn score(engine: &Engine, tokens: &[TokenId]) -> Vec<f32> {
    let mut request = greedy(tokens, 1);
    request.prompt_logprobs = Some(0);
    let choice = engine.generate(request).unwrap().wait().unwrap().choices.remove(0);
    choice.scored_prompt.unwrap().iter().filter_map(|token| Some(token.logprobs.as_ref()?.logprob)).collect()
}
