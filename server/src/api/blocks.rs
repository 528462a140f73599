//! Cuts a reply into a sequence of blocks, which Messages sends as content blocks and Responses as items.
//!
//! The line breaks that a model puts around its tags belong to no block. A chat template writes them again, and a
//! client would show a block of nothing else as an empty answer.

use jumar::{Chat, Delta, Finish, Prepared, Request, ToolChoice};

use super::fields::Fields;
use super::{Incoming, Result};

/// What a block holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Block {
    /// The model's thoughts.
    Thoughts,
    /// What it says.
    Text,
    /// The arguments of its call of this function.
    Call(String),
}

/// A change to the sequence of blocks.
#[derive(Debug, PartialEq, Eq)]
pub enum Change {
    /// An empty block is added.
    Open(Block),
    /// The last block gains this text.
    Grow(String),
    /// The last block gains no more.
    Close {
        /// Whether that is because the reply has run out of tokens.
        is_cut: bool,
    },
}

/// Turns the deltas of one choice into changes.
#[derive(Default)]
pub struct Cutter {
    /// The last block, which is open until the next one opens or the reply ends.
    last: Option<Block>,
    /// Whitespace that is part of a block only if more of that block follows.
    space: String,
    /// The model has opened its thoughts, even if they are blank.
    pub has_thought: bool,
    changes: Vec<Change>,
}

impl Cutter {
    /// What `delta` changes, in a reply that has or has not a block for its thoughts.
    pub fn cut(&mut self, delta: &Delta, shows_thoughts: bool) -> Vec<Change> {
        // The end of a call that is open comes before any text in the same token.
        let ending = delta.tool_calls.iter().take_while(|piece| piece.name.is_none()).count();
        let (ending, later) = delta.tool_calls.split_at(ending);
        self.changes.extend(ending.iter().map(|piece| Change::Grow(piece.arguments.clone())));
        if shows_thoughts {
            self.add_prose(Block::Thoughts, &delta.reasoning);
        }
        self.add_prose(Block::Text, &delta.text);
        for piece in later {
            if let Some(name) = &piece.name {
                self.open(Block::Call(name.clone()));
                self.space.clear();
            }
            self.changes.push(Change::Grow(piece.arguments.clone()));
        }
        if let Some(finish) = &delta.finish {
            self.end(*finish == Finish::Length);
        }
        std::mem::take(&mut self.changes)
    }

    fn add_prose(&mut self, block: Block, more: &str) {
        let (words, trailing) = more.split_at(more.trim_end().len());
        if !words.is_empty() {
            let mut text = std::mem::take(&mut self.space) + words;
            if self.last.as_ref() != Some(&block) {
                if self.last.is_some() || self.has_thought {
                    // The first line keeps its indent.
                    let leading = &text[..text.len() - text.trim_start().len()];
                    text.drain(..leading.rfind('\n').map_or(0, |at| at + 1));
                }
                self.open(block);
            }
            self.changes.push(Change::Grow(text));
        }
        self.space += trailing;
    }

    fn open(&mut self, block: Block) {
        if self.last.replace(block.clone()).is_some() {
            self.changes.push(Change::Close { is_cut: false });
        }
        self.changes.push(Change::Open(block));
    }

    fn end(&mut self, is_cut: bool) {
        if self.last.is_none() {
            // Clients read the first block without asking whether there is one.
            self.open(Block::Text);
        }
        if self.last == Some(Block::Text) && !self.space.is_empty() {
            self.changes.push(Change::Grow(std::mem::take(&mut self.space)));
        }
        self.changes.push(Change::Close { is_cut });
    }
}

/// Prepares a chat whose one reply is to be cut into blocks.
pub(super) fn prepare(
    incoming: &Incoming,
    fields: &Fields,
    request: &Request,
    mut chat: Chat,
) -> Result<Vec<Prepared>> {
    if request.choices != 1 {
        return Err(fields.invalid("n", "must be 1 here; /v1/chat/completions gives several choices"));
    }
    if request.prompt_logprobs.is_some() {
        return Err(fields.invalid("prompt_logprobs", "has no place in this reply; use /v1/chat/completions"));
    }
    // Under a grammar the engine's parser decides, or a model that never thinks would be offered the tag.
    let is_free = request.format.is_none() && matches!(chat.tool_choice, ToolChoice::Auto | ToolChoice::None);
    chat.separate_reasoning = is_free;
    chat.stream_tool_calls = fields.take_or_default("stream")?;
    Ok(incoming.service.engine.prepare_batch(request, [chat.into()])?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The blocks of a reply that comes in pieces of `size` characters.
    fn blocks(thoughts: &str, text: &str, size: usize) -> Vec<(Block, String)> {
        let pieces = |text: &str| Vec::from_iter(Vec::from_iter(text.chars()).chunks(size).map(String::from_iter));
        let mut cutter = Cutter { has_thought: !thoughts.is_empty(), ..Cutter::default() };
        let mut changes = Vec::new();
        let mut add = |reasoning, text, finish| {
            let mut delta = Delta::default();
            (delta.reasoning, delta.text, delta.finish) = (reasoning, text, finish);
            changes.extend(cutter.cut(&delta, true));
        };
        for piece in pieces(thoughts) {
            add(piece, String::new(), None);
        }
        for piece in pieces(text) {
            add(String::new(), piece, None);
        }
        add(String::new(), String::new(), Some(Finish::End));
        let mut blocks: Vec<(Block, String)> = Vec::new();
        for change in changes {
            match change {
                Change::Open(block) => blocks.push((block, String::new())),
                Change::Grow(more) => blocks.last_mut().unwrap().1 += &more,
                Change::Close { .. } => {}
            }
        }
        blocks
    }

    #[test]
    fn only_the_whitespace_between_blocks_is_dropped_however_the_reply_is_cut() {
        let thoughts = |text: &str| (Block::Thoughts, text.to_owned());
        let text = |text: &str| (Block::Text, text.to_owned());
        for size in 1..8 {
            assert_eq!(blocks("\na\n\nb\n", "\n\n  c d\n", size), [thoughts("a\n\nb"), text("  c d\n")]);
            assert_eq!(blocks("\n北\u{3000}", "\n\n", size), [thoughts("北")]);
            assert_eq!(blocks("\n\n", "\n\nc", size), [text("c")]);
            assert_eq!(blocks("", "\n c", size), [text("\n c")]);
            assert_eq!(blocks("", " ", size), [text(" ")]);
            assert_eq!(blocks("", "", size), [text("")]);
        }
    }
}
