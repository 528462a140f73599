//! What this repository's simulation, benchmarks and fuzzers need. It is no part of the API.

pub use crate::compile::Compiler;
use crate::reply::Reply;
pub use crate::runtime::Runtime;
use crate::runtime::cluster::{samples, wire};
pub use crate::runtime::replica::scheduler_config;
pub use crate::runtime::transfer::rehearsal::Rehearsal;
use crate::{Choice, Event, Finish, Prepared, Result, Token, TokenId};

/// What a request's caller would get if the model wrote `tokens` and ran out of room.
pub fn read_reply(request: &Prepared, tokens: &[TokenId]) -> Result<Choice> {
    let mut reply = Reply::new(request.reading.clone());
    let mut choice = Choice::empty();
    for (index, &id) in tokens.iter().enumerate() {
        let finish = (index + 1 == tokens.len()).then_some(Finish::Length);
        choice.add(Event::Delta(reply.push(&request.tokenizer, Token { id, logprobs: None }, finish)?));
        if choice.finish != Finish::Length {
            break;
        }
    }
    Ok(choice)
}

/// Reads a control link's frames from `bytes` until one is bad, and counts them.
pub fn decode_control_frames(mut bytes: &[u8]) -> usize {
    std::iter::from_fn(|| wire::read_frame(&mut bytes).ok()).count()
}

/// A frame of each kind, as it goes over a control link.
pub fn sample_control_frames() -> Vec<Vec<u8>> {
    let encode = |frame| {
        let mut bytes = Vec::new();
        wire::write_frame(&mut bytes, frame).expect("a vector takes any frame");
        bytes
    };
    samples::frames().iter().map(encode).collect()
}
