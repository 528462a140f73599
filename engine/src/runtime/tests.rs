//! A panic anywhere stops the engine, and leaves no caller waiting.

use jumar_actors::Terms;
use jumar_devices::TokenId;
use jumar_devices::sampling::{Params, SampleError, Sampler};
use serde_json::json;

use super::*;
use crate::DeviceKind;

/// Holds up its step until the other end is dropped, and then panics.
struct Fuse(flume::Receiver<()>);

impl Constraint for Fuse {
    fn mask(&mut self, _: &mut [f32]) -> Result<(), SampleError> {
        _ = self.0.recv();
        panic!("the fuse has blown");
    }

    fn accept(&mut self, _: TokenId) -> Result<(), SampleError> {
        Ok(())
    }

    fn source(&self) -> String {
        String::new()
    }
}

/// Lets `strike` at an engine with a running request and a waiting one, and demands that both fail with `words`.
fn assert_stops_with(words: &str, strike: impl FnOnce(&Runtime, &mut Option<flume::Sender<()>>)) {
    let (graph, weights) = jumar_models::random_model(&json!({
        "model_type": "llama", "num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64,
        "num_attention_heads": 2, "vocab_size": 64,
    }))
    .unwrap();
    let mut settings = Settings::default();
    (settings.device.kind, settings.device.threads) = (DeviceKind::Cpu, Some(2));
    (settings.cache.blocks, settings.scheduling.max_sequences) = (Some(8), 1);
    let runtime = Runtime::start(&graph, weights, 64, &settings, Arc::new(|_| unreachable!())).unwrap();
    let request = |constraint| Request {
        choices: vec![Sampler::new([1].into(), Params::default(), constraint)],
        terms: Terms { max_tokens: 1, stop_tokens: [].into(), priority: 0, cache_salt: None },
    };

    let (hold, held) = flume::bounded(0);
    let ticket = runtime.submit(vec![request(Some(Box::new(Fuse(held)))), request(None)], None).unwrap();
    assert!(matches!(ticket.updates.recv(), Ok((0, Update::Started { .. }))));
    let mut hold = Some(hold);
    strike(&runtime, &mut hold);
    let updates: Vec<_> = ticket.updates.iter().map(|(_, update)| update).collect();
    let names_it = |update: &Update| matches!(update, Update::Failed(Failure::Engine(why)) if why.contains(words));
    assert!(updates.len() == 2 && updates.iter().all(names_it), "{updates:?}");
    assert!(runtime.failure().is_some() && runtime.submit(vec![request(None)], None).is_err());
}

#[test]
fn a_workers_panic_fails_every_request() {
    assert_stops_with("a CPU worker panicked: the fuse has blown", |_, hold| *hold = None);
}

#[test]
fn a_schedulers_panic_fails_every_request() {
    let from_no_shard = Message::Completed { shard: 9, spans: Vec::new() };
    assert_stops_with("the Scheduler panicked", |runtime, _| runtime.board.tell(0, from_no_shard));
}
