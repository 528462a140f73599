//! A panic in an actor stops the engine and leaves no caller waiting. Whatever a grammar does fails only its own request.

use std::time::Duration;

use jumar_actors::grammar::{Constraint, Interrupter};
use jumar_actors::scheduler::Message;
use jumar_devices::TokenId;
use jumar_devices::sampling::{Mask, Params};
use serde_json::json;

use super::*;
use crate::DeviceKind;

/// Holds up its first mask until it is interrupted or set off, and then panics.
#[derive(Clone, Debug)]
struct Fuse {
    trigger: flume::Sender<()>,
    spark: flume::Receiver<()>,
}

impl Grammar for Fuse {
    fn start(self: Arc<Self>) -> Result<Box<dyn Constraint>, String> {
        Ok(self.fork())
    }

    fn source(&self) -> &str {
        ""
    }
}

impl Constraint for Fuse {
    fn mask(&mut self) -> Result<Mask, String> {
        _ = self.spark.recv();
        panic!("the fuse has blown");
    }

    fn accept(&mut self, _: TokenId) -> Result<(), String> {
        Ok(())
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }

    fn interrupter(&self) -> Interrupter {
        let trigger = self.trigger.clone();
        Box::new(move || _ = trigger.send(()))
    }
}

fn start(change: impl FnOnce(&mut Settings)) -> Runtime {
    let (graph, weights) = jumar_models::random_model(&json!({
        "model_type": "llama", "num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64,
        "num_attention_heads": 2, "vocab_size": 64,
    }))
    .unwrap();
    let mut settings = Settings::default();
    settings.device.kind = DeviceKind::Cpu;
    settings.device.threads = Some(2);
    settings.cache.blocks = Some(8);
    settings.scheduling.mask_timeout = Duration::from_secs(3600);
    change(&mut settings);
    Runtime::start(&graph, weights, 64, &settings, None).unwrap()
}

fn request() -> Request {
    Request::plain([1], Params::default(), 20)
}

/// Submits choices whose grammar hangs, and gives the means to set it off once the first has started.
fn submit_fused(runtime: &Runtime, choices: usize) -> (Ticket, flume::Sender<()>) {
    let (trigger, spark) = flume::unbounded();
    let grammar = Arc::new(Fuse { trigger: trigger.clone(), spark });
    let ticket = runtime.submit(vec![Request { choices, grammar: Some(grammar), ..request() }], None).unwrap();
    assert!(matches!(ticket.updates.recv(), Ok((0, Update::Started { .. }))));
    (ticket, trigger)
}

fn last_update(ticket: &Ticket) -> Update {
    ticket.updates.iter().last().unwrap().1
}

#[test]
fn a_grammar_that_hangs_and_then_panics_harms_no_other_request() {
    let runtime = start(|_| {});
    let (fused, trigger) = submit_fused(&runtime, 1);
    assert!(matches!(last_update(&runtime.submit(vec![request()], None).unwrap()), Update::Token(..)));
    trigger.send(()).unwrap();
    assert!(matches!(last_update(&fused), Update::Failed(Failure::Grammar(_))));
    assert!(runtime.failure().is_none());
}

#[test]
fn a_grammar_that_hangs_is_interrupted() {
    let runtime = start(|settings| settings.scheduling.mask_timeout = Duration::from_millis(10));
    let (fused, _) = submit_fused(&runtime, 1);
    assert!(matches!(last_update(&fused), Update::Failed(Failure::Grammar(why)) if why.contains("--mask-timeout")));
}

#[test]
fn a_caller_that_reads_gets_every_token_however_small_its_buffer() {
    let runtime = start(|settings| settings.scheduling.max_buffered_tokens = 4);
    let ticket = runtime.submit(vec![Request { choices: 30, ..request() }], None).unwrap();
    assert_eq!(ticket.updates.iter().filter(|(_, update)| matches!(update, Update::Token(..))).count(), 30 * 20);
}

#[test]
fn a_schedulers_panic_fails_every_request() {
    let runtime = start(|settings| settings.scheduling.max_sequences = 1);
    let (fused, _) = submit_fused(&runtime, 2);
    runtime.board.tell(0, Message::Completed { rank: 9, spans: Vec::new() });
    let updates: Vec<_> = fused.updates.iter().map(|(_, update)| update).collect();
    let names_it = |update: &Update| matches!(update, Update::Failed(Failure::Engine(why)) if why.contains("the Scheduler panicked"));
    assert!(updates.len() == 2 && updates.iter().all(names_it), "{updates:?}");
    assert!(runtime.failure().is_some() && runtime.submit(vec![request()], None).is_err());
}
