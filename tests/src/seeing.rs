//! Runs the prompt of a fixture in `vision` on a back end, through the compiler but without the actors.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use jumar::Settings;
use jumar::internals::Compiler;
use jumar_actors::{Demand, Routes};
use jumar_devices::conformance::Rig;
use jumar_devices::sampling::{Params, Sampling};
use jumar_devices::{
    Backend, BlockId, Digest, Encode, Extent, Grid, Notices, Picture, Placed, Save, Sight, SlotId, Span, SpanState,
    Step, TokenId, Topology, Tower,
};
use jumar_models::{Model, OpenOptions};
use serde_json::Value;

use crate::fixtures::{self, Expected};

const BLOCK_SIZE: usize = 128;

/// How the work is cut into steps.
#[derive(Clone, Copy, Debug)]
pub struct Cuts {
    /// The most rows of the prompt in a step, and the most patches in a pass.
    pub rows: usize,
    /// The most effort in a step.
    pub effort: usize,
    /// The first picture's place on the shelf.
    pub place: usize,
}

impl Cuts {
    /// All pictures in one step, and the prompt in the next.
    pub const NONE: Self = Self { rows: 160, effort: usize::MAX, place: 0 };
}

/// The pictures of a fixture's prompt, with the noise that `scripts/vision.py` gave them.
pub fn pictures(name: &str, tile: usize) -> Vec<Placed> {
    let json: Value = jumar_models::read_json(&fixtures::path(name).join("expected.json")).expect("expected numbers");
    let place = |(index, picture): (usize, &Value)| {
        let number = |key: &str| picture[key].as_u64().expect("a number") as usize;
        let width = number("columns") * tile;
        let height = number("rows") * tile;
        let noise =
            |seed: usize| (0..3 * width * height).map(|at| ((7 * at * at + 13 * at + 29 * seed) % 251) as u8).collect();
        let frames = (0..number("frames")).map(|frame| noise(2 * index + frame)).collect();
        let picture = Picture { digest: Digest([index as u8; 32]), width, height, tile, frames };
        Placed { position: number("position"), picture: Arc::new(picture) }
    };
    json["pictures"].as_array().expect("a list").iter().enumerate().map(place).collect()
}

/// The log-probability of each token of a fixture's prompt after the first.
pub fn score(name: &str, backend: &dyn Backend, topology: &Topology, settings: &Settings, cuts: Cuts) -> Vec<f32> {
    let model = Model::open(fixtures::path(name).to_str().expect("UTF-8"), &OpenOptions::default()).expect("it opens");
    let graph = model.graph();
    let weights = &*model.weights().expect("it has its weights");
    let tower = graph.tower.as_ref().expect("it has a tower");
    let prompt = &Expected::of(name).prompt;
    let steps = &steps(prompt, &pictures(name, tower.token_side()), tower, cuts);

    let mut settings = settings.clone();
    settings.scheduling.max_step_tokens = Some(cuts.rows);
    settings.scheduling.max_sequences = 1;
    let compiler = &Compiler::new(&graph, backend.capabilities(), topology, &settings).expect("the ranks can share it");
    let notices = &Notices::new(Duration::from_secs(60));
    let run_rank = |rank| {
        let program = compiler.compile(rank).expect("its plans are sound");
        let device = backend.open(rank, notices).expect("the device opens");
        let rig = Rig::new(device, program, weights, BLOCK_SIZE, prompt.len().div_ceil(BLOCK_SIZE));
        logits(&mut rig.expect("the model loads"), &compiler.routes(), steps)
    };
    let mut ranks: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = topology.local_ranks().map(|rank| scope.spawn(move || run_rank(rank))).collect();
        threads.into_iter().map(|thread| thread.join().expect("no rank fails")).collect()
    });
    let score = |(logits, &token): (Vec<f32>, &TokenId)| {
        logits[token as usize] - logits.iter().map(|logit| logit.exp()).sum::<f32>().ln()
    };
    ranks.swap_remove(0).into_iter().zip(&prompt[1..]).map(score).collect()
}

/// Records what the routes want recorded, and runs the steps.
fn logits(rig: &mut Rig, routes: &Routes, steps: &[Step]) -> Vec<Vec<f32>> {
    for shape in routes.recordings() {
        rig.record(shape).expect("it is recorded");
    }
    let mut rows = Vec::new();
    for step in steps {
        let launch = routes.launch(Demand::of(step));
        rig.run(step.clone(), launch.shape, launch.replay).expect("the step runs");
        if step.outputs() > 0 {
            let plan = launch.shape.plan;
            let logits = rig.program().plan(plan).logits().expect("it generates");
            let extent = Extent { rows: launch.shape.rows, outputs: step.outputs() };
            let padded = rig.rows(plan, logits.value, extent).expect("the logits are there");
            rows.extend(padded.into_iter().map(|row| row[..logits.vocabulary].to_vec()));
        }
    }
    rows
}

/// Steps that encode all pictures side by side, and then steps for the prompt.
fn steps(prompt: &[TokenId], pictures: &[Placed], tower: &Tower, cuts: Cuts) -> Vec<Step> {
    let place = |placed: &Placed| {
        let before = pictures.iter().take_while(|other| other.position < placed.position);
        cuts.place + before.map(|other| Grid::of(&other.picture).room()).sum::<usize>()
    };
    let mut steps: Vec<Step> = Vec::new();
    for placed in pictures {
        for (turn, effort) in pieces(tower.effort(Grid::of(&placed.picture)), cuts.effort).enumerate() {
            steps.resize_with(steps.len().max(turn + 1), Step::default);
            steps[turn].encodes.push(Encode { picture: placed.picture.clone(), place: place(placed), effort });
        }
    }
    for positions in pieces(prompt.len(), cuts.rows) {
        let rows = positions.len();
        let blocks: Vec<BlockId> = (0..positions.end.div_ceil(BLOCK_SIZE)).map(BlockId::new).collect();
        let saves = vec![Save { rows, slot: SlotId(0) }];
        let sampling = Sampling::start(0, prompt, Params::default());
        let plain = Span::plain(0..rows, positions.start, 0..blocks.len(), sampling);
        let span = Span {
            state: SpanState { from: (positions.start > 0).then_some(SlotId(0)), saves },
            sight: Sight::of(pictures, positions.clone(), place),
            outputs: rows,
            ..plain
        };
        steps.push(Step { tokens: prompt[positions].to_vec(), spans: vec![span], blocks, ..Step::default() });
    }
    steps
}

fn pieces(length: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    (0..length).step_by(most).map(move |start| start..length.min(start.saturating_add(most)))
}
