//! A frame of each kind, for the tests and for the fuzzer to start from.

use std::sync::Arc;

use jumar_actors::scheduler::Intent;
use jumar_actors::{Demand, Failure, Finish, Launch, Request, SequenceId, Submission, SubmissionId, Update};
use jumar_devices::sampling::{Logprobs, Mask, Params, Sampled, Sampling, SpanMasks};
use jumar_devices::{Answer, BlockId, Digest, Parcel, Picture, Placed, PlanId, Rank, SamplerId, Shape, Span, Step};

use super::adapters::AdapterPart;
use super::portable::Portable;
use super::steps::Shipment;
use super::wire::Frame;
use crate::runtime::switchboard::Order;

pub(crate) fn frames() -> Vec<Frame> {
    let (rank, id) = (Rank::default(), SequenceId(7));
    let logprobs = Logprobs { chosen: -1.0, rank: 1, top: vec![(1, -1.0)] };
    let sampled = Sampled { token: 1, logprobs: Some(Box::new(logprobs)) };
    let updates = [Update::PromptScores(vec![sampled.clone()]), Update::Token(sampled.clone(), Some(Finish::Stop))];
    let masks = [Mask { bits: vec![5], exception: Some(1) }].into();
    vec![
        Frame::Ping,
        Frame::Notice("key".into(), vec![1, 2, 3]),
        Frame::Intent(Intent { replica: 1, round: 1, demand: Demand::NONE, streams: true, encodes: false }),
        showing(vec![1, 2, 3], 2),
        Frame::Order(1, Order::Cancel(id.alone(), Failure::Engine("why".into()))),
        Frame::Updates(updates.map(|update| (id, update)).into()),
        Frame::Stats(1, Box::default()),
        Frame::Step(rank, shipment()),
        Frame::Masks(1, SpanMasks { step: 1, span: 0, masks }),
        Frame::Completed(rank, vec![Ok(Answer::Sampled(vec![sampled])), Ok(Answer::Pooled(vec![0.5]))]),
        Frame::Rows(Parcel { from: rank, to: rank, numbers: vec![0.1, f32::NAN, -0.0] }),
        Frame::Adapter(AdapterPart::Whole { digest: Digest([3; 32]), float16: false }),
        Frame::Stop(Err("why".into())),
    ]
}

/// A prompt that shows a picture of one frame so many `times`.
pub(super) fn showing(pixels: Vec<u8>, times: usize) -> Frame {
    let picture = Picture { digest: Digest([9; 32]), width: 1, height: 1, tile: 1, frames: vec![pixels.into()] };
    let picture = Arc::new(picture);
    let pictures = (0..times).map(|position| Placed { position, picture: picture.clone() }).collect();
    let request = Request { pictures, ..Request::plain(vec![5; times + 1], Params::default(), 1) };
    Frame::Submit(1, Portable::new(Submission { id: SubmissionId(0), requests: vec![(SequenceId(0), request)] }))
}

fn shipment() -> Shipment {
    let sampling = Sampling { sampler: SamplerId::new(0), params: Arc::default(), history: None, masked: true };
    let spans = vec![Span::plain(0..2, 0, 0..1, sampling)];
    let step = Step { tokens: vec![1, 2], spans, blocks: vec![BlockId::new(0)], ..Step::default() };
    let shape = Shape { plan: PlanId::new(0), rows: 2, decode: false };
    Shipment::new(&Arc::new(step), Launch { shape, replay: Some(shape) })
}
