//! A language model made of hashes.
//!
//! A row of activations is one [`Digest`] of all that went into it, so a stale, shared or unwritten cache slot changes
//! every token after it. The device computes digests op by op from its own memory; [`Solo`] computes them from the
//! tokens alone.

use jumar_actors::scheduler::Proposer;
use jumar_actors::{Finish, Terms};
use jumar_devices::TokenId;
use jumar_devices::sampling::{Constraint, Logits, SampleError, Sampled, Sampler, argmax};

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

pub fn logits(row: Digest) -> [f32; VOCABULARY] {
    row.to_le_bytes().map(|byte| f32::from(byte) / 64.0)
}

/// One sequence's forward pass, a token at a time. For each layer, it keeps a digest of the keys so far.
struct Forward(Vec<Digest>);

impl Forward {
    fn feed(&mut self, token: TokenId) -> [f32; VOCABULARY] {
        logits(self.0.iter_mut().fold(embed(token), |hidden, keys| {
            *keys = mix(*keys, hidden);
            let attended = mix(hidden, mix(hidden, *keys));
            mix(attended, attended)
        }))
    }
}

/// What a sequence gets when it has the engine to itself.
#[derive(Debug)]
pub struct Solo {
    pub scores: Vec<Sampled>,
    pub tokens: Vec<Sampled>,
    /// None if its sampler fails.
    pub finish: Option<Finish>,
}

impl Solo {
    pub fn run(layers: usize, sampler: &Sampler, terms: &Terms) -> Self {
        let (mut forward, prompt) = (Forward(vec![0; layers]), sampler.prompt());
        let mut solo = Self { scores: Vec::new(), tokens: Vec::new(), finish: None };
        let mut token = prompt[0];
        for position in 1.. {
            let Ok(sampled) = sampler.sample(position, Logits::Full(&mut forward.feed(token))) else { break };
            token = sampled.token;
            if position < prompt.len() {
                solo.scores.extend(sampler.params().prompt_logprobs.map(|_| sampled));
                continue;
            }
            solo.tokens.push(sampled);
            let stop = terms.stop_tokens.contains(&token).then_some(Finish::Stop);
            solo.finish = stop.or((solo.tokens.len() == terms.max_tokens).then_some(Finish::Length));
            if solo.finish.is_some() {
                break;
            }
        }
        solo
    }
}

/// Drafts what greedy sampling will choose, but for an occasional slip, so that long drafts are accepted too.
pub struct Clairvoyant {
    pub layers: usize,
}

impl Proposer for Clairvoyant {
    fn propose(&self, tokens: &[TokenId], limit: usize) -> Vec<TokenId> {
        let mut forward = Forward(vec![0; self.layers]);
        let mut row = tokens.iter().map(|&token| forward.feed(token)).fold([0.0; VOCABULARY], |_, row| row);
        let guess = |_| {
            let token = if row[0] < 0.6 { 0 } else { argmax(&row).expect("logits are numbers") };
            row = forward.feed(token);
            token
        };
        (0..limit).map(guess).collect()
    }
}

/// A grammar that allows any text of so many tokens, and then fails.
pub struct Brittle(pub usize);

impl Constraint for Brittle {
    fn mask(&mut self, _: &mut [f32]) -> Result<(), SampleError> {
        if self.0 == 0 { Err(SampleError("the grammar allows nothing more".into())) } else { Ok(()) }
    }

    fn accept(&mut self, _: TokenId) -> Result<(), SampleError> {
        self.0 -= 1;
        Ok(())
    }

    fn source(&self) -> String {
        self.0.to_string()
    }
}
