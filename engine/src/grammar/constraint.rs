//! Holds one reply to a grammar, from the end of its thoughts on.
//!
//! Thoughts end here exactly where the reply's [`Parser`](crate::reply::Parser) ends them, so that all of the text
//! that a caller gets is the grammar's.

use std::sync::{Arc, Mutex, PoisonError};

use jumar_devices::sampling::{Constraint, SampleError, argmax};
use llguidance::Matcher;
use llguidance::toktrie::TokEnv;

use crate::TokenId;
use crate::reply::tags::{CALL, TagScanner};
use crate::reply::{Thoughts, ends_of_thoughts};

/// A compiled grammar in its first state, which all its replies share.
pub(crate) struct Grammar {
    pub(super) matcher: Mutex<Matcher>,
    pub(super) tokens: TokEnv,
    /// The token that opens thoughts.
    pub(super) think: Option<TokenId>,
    pub(super) thoughts: Thoughts,
    pub(super) calls: bool,
    /// Its [`Source`](super::Source), in JSON.
    pub(super) text: String,
}

impl Grammar {
    pub fn source_bytes(&self) -> usize {
        self.text.len()
    }

    pub fn constraint(self: &Arc<Self>) -> Box<dyn Constraint> {
        let phase = match self.thoughts {
            Thoughts::Never => Phase::Bound,
            Thoughts::Maybe => Phase::Opening,
            Thoughts::Begun => Phase::Thinking(TagScanner::default()),
        };
        Box::new(Guide { grammar: self.clone(), phase, matcher: None })
    }
}

enum Phase {
    /// The first token opens thoughts only if the model, left alone, would most likely open them.
    Opening,
    Thinking(TagScanner),
    Bound,
    /// Only end tokens follow, should the request ignore them.
    Ended,
}

struct Guide {
    grammar: Arc<Grammar>,
    phase: Phase,
    /// Copied when it is first needed, so that a choice in the queue costs little.
    matcher: Option<Box<Matcher>>,
}

impl Guide {
    fn matcher(&mut self) -> &mut Matcher {
        let first = &self.grammar.matcher;
        self.matcher.get_or_insert_with(|| Box::new(first.lock().unwrap_or_else(PoisonError::into_inner).deep_clone()))
    }

    /// Thoughts may not end the reply, nor end inside a token whose other bytes would escape the grammar.
    fn mask_thoughts(&self, held: &str, logits: &mut [f32]) {
        let trie = self.grammar.tokens.tok_trie();
        let mut banned = trie.eos_tokens().to_vec();
        for rest in ends_of_thoughts(self.grammar.calls).iter().filter_map(|tag| tag.strip_prefix(held)) {
            let mut nodes = Vec::from_iter(trie.child_at_bytes(trie.root(), rest.as_bytes()));
            while let Some(node) = nodes.pop() {
                nodes.extend(trie.node_children(node).inspect(|child| banned.extend(child.token_id())));
            }
        }
        for token in banned {
            logits[token as usize] = f32::NEG_INFINITY;
        }
    }
}

impl Constraint for Guide {
    fn mask(&mut self, logits: &mut [f32]) -> Result<(), SampleError> {
        let trie = self.grammar.tokens.tok_trie();
        let allowed = match (&self.phase, self.grammar.think) {
            (Phase::Opening, Some(think)) if argmax(logits) == Some(think) => trie.singleton_token_set(think),
            (Phase::Opening | Phase::Bound, _) => {
                self.phase = Phase::Bound;
                self.matcher().compute_mask_or_eos().map_err(failure)?
            }
            (Phase::Thinking(scanner), _) => {
                self.mask_thoughts(scanner.held(), logits);
                return Ok(());
            }
            (Phase::Ended, _) => trie.eos_token_set(),
        };
        for (logits, &bits) in logits.chunks_mut(32).zip(allowed.as_slice().iter().chain(std::iter::repeat(&0))) {
            if bits == 0 {
                logits.fill(f32::NEG_INFINITY);
                continue;
            }
            let mut banned = !bits;
            while let Some(logit) = logits.get_mut(banned.trailing_zeros() as usize) {
                *logit = f32::NEG_INFINITY;
                banned &= banned - 1;
            }
        }
        Ok(())
    }

    fn accept(&mut self, token: TokenId) -> Result<(), SampleError> {
        let trie = self.grammar.tokens.tok_trie();
        match &mut self.phase {
            Phase::Opening => self.phase = Phase::Thinking(TagScanner::default()),
            Phase::Thinking(_) if trie.is_special_token(token) => {}
            Phase::Thinking(scanner) => {
                let (ends, mut passed) = (ends_of_thoughts(self.grammar.calls), String::new());
                // The tags are ASCII, so it does no harm to read other bytes as Latin-1.
                if let Some(tag) =
                    trie.token(token).iter().find_map(|&byte| scanner.push(byte.into(), ends, &mut passed))
                {
                    let opening = trie.greedy_tokenize(if tag == CALL { CALL.as_bytes() } else { &[] });
                    self.phase = Phase::Bound;
                    self.matcher().consume_tokens(&opening).map_err(failure)?;
                }
            }
            Phase::Bound if trie.eos_tokens().contains(&token) => self.phase = Phase::Ended,
            Phase::Bound => self.matcher().consume_token(token).map_err(failure)?,
            Phase::Ended => {}
        }
        Ok(())
    }

    fn source(&self) -> String {
        self.grammar.text.clone()
    }
}

fn failure(error: impl std::fmt::Display) -> SampleError {
    SampleError(format!("the reply could not be held to its format: {}", super::explain(error)))
}
