//! A language model made of hashes.
//!
//! A row of activations is one [`Digest`] of all that went into it, so a stale, shared or unwritten cache slot or state
//! changes every token after it. The device computes digests op by op from its own memory; [`Solo`] computes them from
//! the tokens alone.

use std::sync::Arc;

use jumar_actors::grammar::{Constraint, Grammar, Interrupter};
use jumar_actors::scheduler::Proposer;
use jumar_actors::{Failure, Finish, Request};
use jumar_devices::sampling::{Logits, Mask, Params, Sampled, Sampler, Tokens, argmax};
use jumar_devices::{Adapter, Graph, Op, Placed, TokenId};

use crate::pictures::row_alone;

pub type Digest = u64;

/// Few enough that prompts repeat themselves, and that stop tokens come up.
pub const VOCABULARY: usize = 8;

pub fn mix(a: Digest, b: Digest) -> Digest {
    let product = u128::from(a ^ 0x9e37_79b9_7f4a_7c15) * u128::from(b ^ 0xd1b5_4a32_d192_ed03);
    (product >> 64) as u64 ^ product as u64
}

pub fn embed(token: TokenId) -> Digest {
    mix(1, token.into())
}

/// What an adapter makes of a row. Doing it twice changes no more, so the number of projections does not matter.
pub fn adapt(row: Digest, adapter: Option<&Adapter>) -> Digest {
    adapter.map_or(row, |adapter| row & !0xff | Digest::from(adapter.digest.0[0]))
}

pub fn logits(row: Digest) -> [f32; VOCABULARY] {
    row.to_le_bytes().map(|byte| f32::from(byte) / 64.0)
}

/// All of a graph that bears on its digests.
#[derive(Clone, Debug)]
pub struct Layers(Vec<Layer>);

#[derive(Clone, Copy, Debug, Default)]
struct Layer {
    /// One for attention, and two for a delta net.
    stores: usize,
    /// Two to the residual, and one more for a shared expert.
    adds: usize,
    routes: bool,
}

impl Layers {
    pub fn of(graph: &Graph) -> Self {
        let mut layers = vec![Layer::default(); graph.layers()];
        for node in &graph.nodes {
            let Some(layer) = node.layer.map(|layer| &mut layers[layer]) else { continue };
            layer.stores +=
                usize::from(matches!(node.op, Op::Attention { .. } | Op::Convolve { .. } | Op::DeltaRule { .. }));
            layer.adds += usize::from(matches!(node.op, Op::Add { .. }));
            layer.routes |= node.routed;
        }
        Self(layers)
    }
}

/// One sequence's forward pass, a token at a time.
struct Forward<'a> {
    layers: &'a Layers,
    adapter: Option<&'a Adapter>,
    /// By store: a digest of all that it has taken in.
    stores: Vec<Digest>,
    pictures: &'a [Placed],
    position: usize,
}

impl<'a> Forward<'a> {
    fn new(layers: &'a Layers, adapter: Option<&'a Adapter>) -> Self {
        Self {
            layers,
            adapter,
            stores: vec![0; layers.0.iter().map(|layer| layer.stores).sum()],
            pictures: &[],
            position: 0,
        }
    }

    fn feed(&mut self, token: TokenId) -> [f32; VOCABULARY] {
        let mut stores = self.stores.iter_mut();
        let mut hidden = row_alone(self.pictures, self.position, token);
        self.position += 1;
        let project = |row| adapt(row, self.adapter);
        for layer in &self.layers.0 {
            let recalled = stores.by_ref().take(layer.stores).fold(project(hidden), |row, store| recall(store, row));
            hidden = mix(hidden, project(recalled));
            let from_mlp = if layer.routes { hidden } else { project(hidden) };
            hidden = mix(hidden, if layer.adds > 2 { mix(from_mlp, project(hidden)) } else { from_mlp });
        }
        logits(hidden)
    }
}

/// Adds a row to what a store remembers, and gives the row mixed with all of that.
pub fn recall(memory: &mut Digest, row: Digest) -> Digest {
    *memory = mix(*memory, row);
    mix(row, *memory)
}

/// The row that a model which pools gives for a prompt.
pub fn pooled(layers: &Layers, Request { prompt, pictures, terms, .. }: &Request) -> Vec<f32> {
    let mut forward = Forward { pictures, ..Forward::new(layers, terms.adapter.as_deref()) };
    let mut row = [0.0; VOCABULARY];
    for &token in prompt.iter() {
        row = forward.feed(token);
    }
    row.into()
}

/// What a sequence gets when it has the engine to itself.
#[derive(Debug)]
pub struct Solo {
    pub scores: Vec<Sampled>,
    pub tokens: Vec<Sampled>,
    pub end: Result<Finish, Failure>,
}

impl Solo {
    pub fn run(layers: &Layers, request: &Request, choice: usize) -> Self {
        let mut scores = Vec::new();
        let mut tokens = Vec::new();
        let end = generate(layers, request, choice, &mut scores, &mut tokens);
        Self { scores, tokens, end }
    }
}

fn generate(
    layers: &Layers,
    Request { prompt, pictures, params, grammar, terms, .. }: &Request,
    choice: usize,
    scores: &mut Vec<Sampled>,
    tokens: &mut Vec<Sampled>,
) -> Result<Finish, Failure> {
    let params = Params { seed: params.seed + choice as u64, ..params.clone() };
    let mut forward = Forward { pictures, ..Forward::new(layers, terms.adapter.as_deref()) };
    let mut sampler = Sampler::new(Tokens::new(prompt.clone()));
    let mut row = forward.feed(prompt[0]);
    for position in 1..prompt.len() {
        let scored = sampler.sample(&params, position, Logits::Full(&mut row), None).expect("logits are numbers");
        scores.extend(params.prompt_logprobs.filter(|_| choice == 0).map(|_| scored));
        row = forward.feed(prompt[position]);
    }
    let mut constraint = grammar.clone().map(Grammar::start).transpose().map_err(Failure::Grammar)?;
    loop {
        let mask = constraint.as_mut().map(|constraint| constraint.mask()).transpose().map_err(Failure::Grammar)?;
        let sampled = sampler.sample(&params, sampler.tokens().end(), Logits::Full(&mut row), mask.as_ref());
        let sampled = sampled.map_err(|_| Failure::NothingAllowed)?;
        let token = sampled.token;
        tokens.push(sampled);
        if terms.stop_tokens.contains(&token) {
            return Ok(Finish::Stop);
        }
        if tokens.len() == terms.max_tokens {
            return Ok(Finish::Length);
        }
        if let Some(constraint) = &mut constraint {
            constraint.accept(token).map_err(Failure::Grammar)?;
        }
        row = forward.feed(token);
    }
}

/// Drafts what greedy sampling will choose, but for an occasional slip, so that long drafts are accepted too.
pub struct Clairvoyant {
    pub layers: Layers,
}

impl Proposer for Clairvoyant {
    fn propose(&self, tokens: &Tokens, limit: usize) -> Vec<TokenId> {
        let tokens = tokens.slice(0..tokens.end());
        let mut forward = Forward::new(&self.layers, None);
        let mut row = tokens.iter().map(|&token| forward.feed(token)).fold([0.0; VOCABULARY], |_, row| row);
        let guess = |_| {
            let token = if row[0] < 0.6 { 0 } else { argmax(&row).expect("logits are numbers") };
            row = forward.feed(token);
            token
        };
        (0..limit).map(guess).collect()
    }
}

/// A grammar whose every mask depends on all the tokens before it, so a mask that is stale or another's shows.
#[derive(Clone, Copy, Debug)]
pub struct Picky {
    pub state: Digest,
    /// It fails after so many more tokens.
    pub life: usize,
    /// It allows nothing after this token.
    pub last: Option<TokenId>,
}

impl Grammar for Picky {
    fn start(self: Arc<Self>) -> Result<Box<dyn Constraint>, String> {
        Ok(self.fork())
    }

    fn source(&self) -> &str {
        unreachable!("the simulation has no other hosts")
    }
}

impl Constraint for Picky {
    fn mask(&mut self) -> Result<Mask, String> {
        if self.life == 0 {
            return Err("the grammar is too large".into());
        }
        // Three tokens in four, so that drafts often pass.
        Ok(Mask { bits: vec![(self.state | self.state >> 32) as u32], exception: None })
    }

    fn accept(&mut self, token: TokenId) -> Result<(), String> {
        assert!(self.mask()?.may_allow(token), "a grammar was given a token that its mask forbids");
        self.state = if self.last == Some(token) { 0 } else { mix(self.state, token.into()) };
        self.life -= 1;
        Ok(())
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(*self)
    }

    fn interrupter(&self) -> Interrupter {
        Box::new(|| {})
    }
}
