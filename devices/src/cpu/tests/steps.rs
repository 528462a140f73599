//! Steps from `Begin` to their completion: sampling, chaining, timing and failing.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use super::cpu;
use super::model::*;
use crate::sampling::{Mask, Params, SpanMasks};
use crate::simd::Level;
use crate::*;

/// A device whose steps are queued without waiting.
struct Queue {
    device: Box<dyn Device>,
    results: mpsc::Receiver<Result<StepOutput>>,
}

impl Queue {
    fn new(model: &Model, backend: &dyn Backend, shard: usize) -> Self {
        let mut device = backend.open(Rank { shard, ..Rank::default() }, &Notices::new(Duration::ZERO)).unwrap();
        let (sender, results) = mpsc::channel();
        device.install(Arc::new(model.program.clone()), 16, Box::new(move |result| drop(sender.send(result)))).unwrap();
        for id in 0..model.program.weights.len() {
            device.load_weight(WeightId::new(id), &model.source).unwrap();
        }
        device.allocate_cache(CacheSize { blocks: 4, slots: 0, max_length: 64, pictures: 0 }).unwrap();
        Self { device, results }
    }

    fn push(&mut self, step: Step) {
        let begin = Command::Begin { shape: shape(FUSED, &step, 0), step: Arc::new(step) };
        for command in [begin, Command::Run(SegmentId(0)), Command::End] {
            self.device.submit(command).unwrap();
        }
    }

    fn pop(&self) -> Result<StepOutput> {
        self.results.recv_timeout(Duration::from_secs(120)).expect("the step hangs")
    }

    /// The last token of the next step's first span, if it gives any.
    fn pop_token(&self) -> Option<TokenId> {
        Some(self.pop().unwrap().spans.first()?.as_ref().ok()?.sampled().last()?.token)
    }
}

fn shards(shards: usize) -> Topology {
    Topology { shards, ..Topology::SINGLE }
}

fn greedy(blocks: std::ops::Range<usize>) -> Sequence {
    Sequence::new(5..10, blocks, Params::default())
}

/// The tokens that follow a prompt, with two steps in flight on each shard.
fn generate(model: &Model, topology: &Topology, threads: usize, params: Params) -> Vec<Option<TokenId>> {
    let backend = cpu(Level::current(), threads, topology);
    let sequence = Sequence::new(5..10, 0..2, params);
    let mut queues: Vec<_> = (0..topology.shards).rev().map(|shard| Queue::new(model, &backend, shard)).collect();
    let mut prompt = sequence.step(0..5);
    prompt.spans[0].outputs = 1;
    for queue in queues.iter_mut() {
        queue.push(prompt.clone());
    }
    // Shard 0 comes last.
    let token = |queues: &[Queue]| queues.iter().map(Queue::pop_token).collect::<Vec<_>>().pop().unwrap();
    let mut tokens = Vec::new();
    for position in 5..30 {
        for queue in queues.iter_mut() {
            queue.push(sequence.step(position..position + 1));
        }
        tokens.push(token(&queues));
    }
    tokens.push(token(&queues));
    let last_logits = |queue: &mut Queue| {
        let extent = Extent { rows: 1, outputs: 1 };
        let logits = queue.device.read_value(FUSED, model.program.plan(FUSED).logits().unwrap().value, extent).unwrap();
        logits.into_iter().map(f32::to_bits).collect::<Vec<_>>()
    };
    let logits: Vec<_> = queues.iter_mut().map(last_logits).collect();
    assert!(logits.iter().all(|shard| *shard == logits[0]), "the shards saw different tokens");
    tokens
}

#[test]
fn queued_steps_wait_for_the_token_that_shard_0_samples() {
    let model = Model::new();
    let params = Params { temperature: 1.0, ..Params::default() };
    let alone = generate(&model, &shards(1), 1, params.clone());
    assert!(alone.iter().all(Option::is_some));
    assert_eq!(generate(&model, &shards(4), 4, params), alone);
}

#[test]
fn a_shortlist_gives_the_tokens_of_the_whole_row() {
    let plain = Model::new();
    let mut tied = Model::new();
    let mut broken = Model::new();
    tied.edit("head", |head| {
        for at in 0..head.len() {
            head[at] = head[at % (3 * head.len() / VOCAB)];
        }
    });
    broken.edit("head", |head| head[head.len() / 2] = f32::NAN);
    for (model, sound) in [(plain, true), (tied, true), (broken, false)] {
        for params in [Params::default(), Params { temperature: 2.0, top_k: 20, top_p: 0.95, ..Params::default() }] {
            // Log-probabilities need the whole row.
            let whole = generate(&model, &shards(1), 1, Params { logprobs: Some(0), ..params.clone() });
            assert_eq!(whole[0].is_some(), sound);
            assert_eq!(generate(&model, &shards(1), 3, params), whole);
        }
    }
}

#[test]
fn a_step_waits_for_a_mask_only_as_long_as_it_is_told_to() {
    let mut queue = Queue::new(&Model::new(), &cpu(Level::current(), 2, &Topology::SINGLE), 0);
    let step = |number, positions, patience| {
        let mut step = Step { number, patience, ..greedy(0..1).step(positions) };
        step.spans[0].outputs = 1;
        step.spans[0].sampling.masked = true;
        step
    };
    let only = |step, token: TokenId| {
        let masks = Arc::new([Mask { bits: vec![1 << token], exception: None }]);
        Command::Masks(SpanMasks { step, span: 0, masks })
    };
    queue.push(step(1, 0..5, Duration::ZERO));
    queue.push(step(2, 5..6, Duration::ZERO));
    assert_eq!([queue.pop_token(), queue.pop_token()], [None, None]);

    queue.push(step(3, 4..5, Duration::from_secs(100)));
    for masks in [only(1, 7), only(4, 9), only(3, 8)] {
        queue.device.submit(masks).unwrap();
    }
    queue.push(step(4, 5..6, Duration::ZERO));
    assert_eq!([queue.pop_token(), queue.pop_token()], [Some(8), Some(9)]);
}

#[test]
fn a_timed_step_reports_every_stream_between_the_fork_and_the_join() {
    let mut rig = Model::new().rig(&cpu(Level::current(), 2, &Topology::SINGLE), 16);
    let step = Step { timed: true, ..greedy(0..1).step(0..5) };
    let shape = shape(FORKED, &step, 0);
    rig.record(Shape { rows: 64, ..shape }).unwrap();
    let timeline = rig.run(step, shape, Some(Shape { rows: 64, ..shape })).unwrap().timeline;
    let [before, queries, prefetch, keys, after] = <[_; 5]>::try_from(timeline).unwrap().map(|(_, time)| time);
    assert!([queries, keys].iter().all(|norm| before.end <= norm.start && norm.end <= after.start));
    assert!(before.end <= prefetch.start && prefetch.end <= after.end);
}

#[test]
fn a_workers_panic_fails_its_step_the_later_ones_and_the_peers_that_wait() {
    let model = Model::new();
    let backend = cpu(Level::current(), 4, &shards(2));
    let [mut failing, mut peer] = [0, 1].map(|shard| Queue::new(&model, &backend, shard));
    peer.push(greedy(0..1).step(5..6));
    failing.push(greedy(99..100).step(0..5));
    failing.push(greedy(0..1).step(0..5));
    for _ in 0..2 {
        assert!(matches!(failing.pop(), Err(Error::Fault(text)) if text.contains("block 99 is outside the pool")));
    }
    assert!(matches!(peer.pop(), Err(Error::Fault(_))));
}

#[test]
fn a_rank_that_waits_for_an_absent_peer_can_be_aborted_or_dropped() {
    let waiting = |backend: &dyn Backend| {
        let mut queue = Queue::new(&Model::new(), backend, 1);
        queue.push(greedy(0..1).step(5..6));
        queue
    };
    let backend = cpu(Level::current(), 2, &shards(2));
    let queue = waiting(&backend);
    backend.abort();
    assert!(queue.pop().is_err());

    let Queue { device, results } = waiting(&cpu(Level::current(), 2, &shards(2)));
    drop(device);
    assert!(results.recv().unwrap().is_err());
}

#[test]
fn a_plan_whose_output_overlaps_its_input_is_refused() {
    let mut program = Model::new().program;
    program.plans[0].offsets[1] = program.plans[0].offsets[0];
    let backend = cpu(Level::current(), 1, &Topology::SINGLE);
    let mut device = backend.open(Rank::default(), &Notices::new(Duration::ZERO)).unwrap();
    assert!(device.install(Arc::new(program), 16, Box::new(drop)).unwrap_err().to_string().contains("overlap"));
}
