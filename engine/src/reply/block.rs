//! A stretch of a reply that looks like calls, until it is known to be calls or text.
//!
//! Nothing of it is passed on before then, since a piece that has been streamed cannot be taken back. Only a call that
//! grows long, such as one that writes a file, may be passed on as it comes.

use super::calls::{Call, Machine, Step};
use crate::ToolCallDelta;

/// A block of this many bytes has taken so long that its reader should see it grow.
const LONG_BLOCK: usize = 1024;

#[derive(Debug)]
pub(super) struct Block {
    machine: Box<dyn Machine>,
    /// The calls that have not been passed on whole.
    calls: Vec<Call>,
    /// All of the block, for as long as it may turn out to be text.
    raw: Option<String>,
    /// The name of the first of `calls` has been passed on.
    announced: bool,
}

/// Numbers the calls of a reply as they are passed on.
#[derive(Debug, Default)]
pub(super) struct Calls {
    pub count: usize,
    /// Calls after the first are dropped.
    pub single: bool,
}

impl Block {
    /// A block that opened with `tag`.
    pub fn new(machine: impl Machine + 'static, tag: &str) -> Self {
        Self { machine: Box::new(machine), calls: vec![Call::default()], raw: Some(tag.to_owned()), announced: false }
    }

    pub fn push(&mut self, letter: char) -> Step {
        let step = self.machine.push(letter, &mut self.calls);
        if let (Some(raw), Step::Continues | Step::Ends) = (&mut self.raw, step) {
            raw.push(letter);
        }
        step
    }

    /// The reply has ended. Says whether the block is whole all the same.
    pub fn finish(&mut self) -> bool {
        self.calls.last_mut().is_some_and(|call| self.machine.finish(call))
    }

    /// Whether it has come as far as a function's name.
    pub fn is_named(&self) -> bool {
        self.calls[0].name.is_some()
    }

    pub fn is_long(&self) -> bool {
        self.is_named() && self.raw.as_ref().is_none_or(|raw| raw.len() > LONG_BLOCK)
    }

    /// Its text, unless it has been passed on as calls.
    pub fn into_text(self) -> Option<String> {
        self.raw
    }

    /// Passes on what is new in its calls.
    pub fn pass_on(&mut self, numbers: &mut Calls, pieces: &mut Vec<ToolCallDelta>) {
        self.raw = None;
        for (place, call) in self.calls.iter_mut().enumerate().take_while(|(_, call)| call.name.is_some()) {
            let name = call.name.clone().filter(|_| place > 0 || !self.announced);
            numbers.count += usize::from(name.is_some());
            let index = numbers.count - 1;
            let arguments = std::mem::take(&mut call.arguments);
            match pieces.last_mut() {
                _ if index > 0 && numbers.single => {}
                _ if name.is_none() && arguments.is_empty() => {}
                Some(last) if last.index == index => last.arguments += &arguments,
                _ => pieces.push(ToolCallDelta { index, name, arguments }),
            }
        }
        self.calls.drain(..self.calls.len() - 1);
        self.announced = self.is_named();
    }
}
