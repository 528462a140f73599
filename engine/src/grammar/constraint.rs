//! Holds one reply to a grammar, from the end of its thoughts on.
//!
//! Thoughts end here exactly where the reply's [`Parser`](crate::reply::Parser) ends them, so that all of the text
//! that a caller gets is the grammar's.

use std::sync::{Arc, Mutex, PoisonError};

use jumar_actors::grammar::{Constraint, Interrupter};
use jumar_devices::sampling::Mask;
use llguidance::Matcher;
use llguidance::toktrie::{SimpleVob, TokEnv};

use super::budget::Budgeted;
use crate::TokenId;
use crate::reply::tags::{CALL, TagScanner};
use crate::reply::{Thoughts, ends_of_thoughts};

/// A compiled grammar in its first state, which all its replies share.
pub(crate) struct Grammar {
    /// None if only the length of the thoughts is bound.
    pub(super) matcher: Option<Mutex<Matcher>>,
    pub(super) tokens: TokEnv,
    /// The token that opens thoughts.
    pub(super) think: Option<TokenId>,
    pub(super) thoughts: Thoughts,
    /// The most tokens of the thoughts.
    pub(super) budget: Option<usize>,
    pub(super) calls: bool,
    /// Its [`Source`](super::Source), in JSON.
    pub(super) text: String,
}

impl Grammar {
    pub fn source_bytes(&self) -> usize {
        self.text.len()
    }

    /// Whether it holds tool calls to their form.
    pub fn has_calls(&self) -> bool {
        self.calls
    }
}

impl jumar_actors::grammar::Grammar for Grammar {
    fn start(self: Arc<Self>) -> Result<Box<dyn Constraint>, String> {
        let phase = match self.thoughts {
            Thoughts::Never => Phase::Bound,
            Thoughts::Maybe => Phase::Opening,
            Thoughts::Begun => Phase::Thinking(TagScanner::default()),
        };
        let guide = self.matcher.as_ref().map(|first| -> Box<dyn Constraint> {
            let matcher = first.lock().unwrap_or_else(PoisonError::into_inner).deep_clone().into_cancellable();
            Box::new(Guide { grammar: self.clone(), phase, matcher })
        });
        Ok(match (guide, self.budget) {
            (Some(guide), None) => guide,
            (guide, budget) => Box::new(Budgeted::new(self, budget.unwrap_or(usize::MAX), guide)),
        })
    }

    fn source(&self) -> &str {
        &self.text
    }
}

impl std::fmt::Debug for Grammar {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Grammar").finish_non_exhaustive()
    }
}

#[derive(Clone)]
enum Phase {
    /// The first token opens thoughts only if the model, left alone, would most likely open them.
    Opening,
    Thinking(TagScanner),
    Bound,
    /// Only end tokens follow, should the request ignore them.
    Ended,
}

#[derive(Clone)]
struct Guide {
    grammar: Arc<Grammar>,
    phase: Phase,
    matcher: Matcher,
}

impl Guide {
    /// Thoughts may not end the reply, nor end inside a token whose other bytes would escape the grammar.
    fn allowed_in_thoughts(&self, held: &str) -> SimpleVob {
        let trie = self.grammar.tokens.tok_trie();
        let mut banned = trie.eos_tokens().to_vec();
        for rest in ends_of_thoughts(self.grammar.calls).iter().filter_map(|tag| tag.strip_prefix(held)) {
            let mut nodes = Vec::from_iter(trie.child_at_bytes(trie.root(), rest.as_bytes()));
            while let Some(node) = nodes.pop() {
                nodes.extend(trie.node_children(node).inspect(|child| banned.extend(child.token_id())));
            }
        }
        let mut allowed = SimpleVob::alloc_ones(trie.vocab_size());
        for token in banned {
            allowed.disallow_token(token);
        }
        allowed
    }
}

impl Constraint for Guide {
    fn mask(&mut self) -> Result<Mask, String> {
        let mut allowed = match &self.phase {
            Phase::Opening | Phase::Bound => self.matcher.compute_mask_or_eos().map_err(failure)?,
            Phase::Thinking(scanner) => self.allowed_in_thoughts(scanner.held()),
            Phase::Ended => self.grammar.tokens.tok_trie().eos_token_set(),
        };
        let exception = self.grammar.think.filter(|_| matches!(self.phase, Phase::Opening));
        if let Some(think) = exception {
            // In this place it would open thoughts, even where the grammar could take it as text.
            allowed.disallow_token(think);
        }
        Ok(Mask { bits: allowed.as_slice().to_vec(), exception })
    }

    fn accept(&mut self, token: TokenId) -> Result<(), String> {
        let trie = self.grammar.tokens.tok_trie();
        match &mut self.phase {
            Phase::Opening if self.grammar.think == Some(token) => self.phase = Phase::Thinking(TagScanner::default()),
            Phase::Opening => {
                self.phase = Phase::Bound;
                self.accept(token)?;
            }
            Phase::Thinking(_) if trie.is_special_token(token) => {}
            Phase::Thinking(scanner) => {
                let ends = ends_of_thoughts(self.grammar.calls);
                let mut passed = String::new();
                // The tags are ASCII, so it does no harm to read other bytes as Latin-1.
                if let Some(tag) =
                    trie.token(token).iter().find_map(|&byte| scanner.push(byte.into(), ends, &mut passed))
                {
                    let opening = trie.greedy_tokenize(if tag == CALL { CALL.as_bytes() } else { &[] });
                    self.phase = Phase::Bound;
                    self.matcher.consume_tokens(&opening).map_err(failure)?;
                }
            }
            Phase::Bound if trie.eos_tokens().contains(&token) => self.phase = Phase::Ended,
            Phase::Bound => self.matcher.consume_token(token).map_err(failure)?,
            Phase::Ended => {}
        }
        Ok(())
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }

    fn interrupter(&self) -> Interrupter {
        let handle = self.matcher.cancellation_handle().expect("a guide's matcher is cancellable");
        Box::new(move || handle.cancel())
    }
}

impl std::fmt::Debug for Guide {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Guide").finish_non_exhaustive()
    }
}

/// Our own words for one of llguidance's errors, whose text may hold its translation of the grammar, or a backtrace.
fn failure(error: impl std::fmt::Display) -> String {
    if error.to_string().contains("NoExtension") {
        return "no token of this model can continue the reply within it".to_owned();
    }
    "too many ways through it are open at once; use fewer optional properties or alternatives, and left recursion in \
     place of right or ambiguous recursion"
        .to_owned()
}
