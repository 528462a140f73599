//! Ends a reply's thoughts once they have had their tokens, by allowing nothing but the closing tag.
//!
//! It reads the reply as text, as the [`Parser`](crate::reply::Parser) does, so it does not matter in which tokens the
//! model spells a tag.

use std::sync::Arc;

use jumar_actors::grammar::{Constraint, Interrupter};
use jumar_devices::sampling::Mask;
use llguidance::toktrie::SimpleVob;

use super::Grammar;
use crate::TokenId;
use crate::reply::Thoughts;
use crate::reply::tags::{CALL, END_CALL, END_THINK, THINK, TagScanner};

/// Holds one reply to its budget, and to the rest of its grammar if there is more.
#[derive(Debug)]
pub(super) struct Budgeted {
    meter: Meter,
    rest: Option<Box<dyn Constraint>>,
}

#[derive(Clone, Debug)]
struct Meter {
    grammar: Arc<Grammar>,
    stage: Stage,
    scanner: TagScanner,
    /// The tokens that the thoughts may still have.
    left: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// So many bytes of the opening tag have come, after nothing but whitespace.
    Opening(usize),
    Thinking,
    /// After the tag of a call, which the thoughts may only be mentioning.
    Tagged,
    /// In a call within the thoughts. It may end first, or the closing tag could become a part of its arguments.
    Calling,
    Over,
}

impl Budgeted {
    pub fn new(grammar: Arc<Grammar>, tokens: usize, rest: Option<Box<dyn Constraint>>) -> Self {
        let stage = match grammar.thoughts {
            Thoughts::Never => Stage::Over,
            Thoughts::Maybe => Stage::Opening(0),
            Thoughts::Begun => Stage::Thinking,
        };
        Self { meter: Meter { grammar, stage, scanner: TagScanner::default(), left: tokens }, rest }
    }
}

impl Meter {
    fn accept(&mut self, token: TokenId) {
        if !matches!(self.stage, Stage::Opening(_)) {
            self.left = self.left.saturating_sub(1);
        }
        let tokens = self.grammar.tokens.clone();
        let trie = tokens.tok_trie();
        if trie.is_special_token(token) {
            return;
        }
        // The tags are ASCII, so it does no harm to read other bytes as Latin-1.
        for &byte in trie.token(token) {
            self.stage = self.after(byte.into());
        }
    }

    fn after(&mut self, letter: char) -> Stage {
        match self.stage {
            Stage::Opening(0) if letter.is_ascii_whitespace() => Stage::Opening(0),
            Stage::Opening(matched) if THINK[matched..].starts_with(letter) => {
                if matched + 1 == THINK.len() {
                    Stage::Thinking
                } else {
                    Stage::Opening(matched + 1)
                }
            }
            Stage::Opening(_) | Stage::Over => Stage::Over,
            stage => match self.scanner.push(letter, &[END_THINK, CALL, END_CALL], &mut String::new()) {
                Some(CALL) if !self.grammar.calls => Stage::Tagged,
                Some(END_CALL) => Stage::Thinking,
                Some(_) => Stage::Over,
                None if stage != Stage::Tagged || letter.is_ascii_whitespace() => stage,
                None if matches!(letter, '{' | '<') => Stage::Calling,
                None => Stage::Thinking,
            },
        }
    }

    /// The next token of the closing tag, if it is time for that.
    fn due(&self) -> Option<TokenId> {
        if self.stage != Stage::Thinking || self.left > 0 {
            return None;
        }
        let spell = |text: &str| self.grammar.tokens.tok_trie().greedy_tokenize(text.as_bytes());
        match spell(END_THINK)[..] {
            [whole] => Some(whole),
            _ => spell(END_THINK.strip_prefix(self.scanner.held()).unwrap_or(END_THINK)).first().copied(),
        }
    }
}

impl Constraint for Budgeted {
    fn mask(&mut self) -> Result<Mask, String> {
        let vocabulary = self.meter.grammar.tokens.tok_trie().vocab_size();
        let mut mask = match &mut self.rest {
            Some(rest) => rest.mask()?,
            None => Mask { bits: SimpleVob::alloc_ones(vocabulary).as_slice().to_vec(), exception: None },
        };
        if let Some(token) = self.meter.due().filter(|&token| mask.may_allow(token)) {
            mask.bits.fill(0);
            mask.bits[token as usize / 32] = 1 << (token % 32);
        }
        Ok(mask)
    }

    fn accept(&mut self, token: TokenId) -> Result<(), String> {
        self.meter.accept(token);
        self.rest.as_mut().map_or(Ok(()), |rest| rest.accept(token))
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(Self { meter: self.meter.clone(), rest: self.rest.as_ref().map(|rest| rest.fork()) })
    }

    fn interrupter(&self) -> Interrupter {
        match &self.rest {
            Some(rest) => rest.interrupter(),
            None => Box::new(|| {}),
        }
    }
}
