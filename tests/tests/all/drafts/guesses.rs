//! Every head guesses what transformers' layers do, on the reference device and on the CPU.

use std::path::Path;
use std::time::Duration;

use jumar::internals::Compiler;
use jumar::{Settings, Switch};
use jumar_actors::Demand;
use jumar_devices::conformance::Rig;
use jumar_devices::cpu::{self, Cpu};
use jumar_devices::reference::Reference;
use jumar_devices::sampling::{Params, Sampling};
use jumar_devices::simd::Level;
use jumar_devices::{Answer, Backend, BlockId, Drafting, Guesses, Notices, Save, SlotId, Span, SpanState, Step};
use jumar_devices::{TokenId, Topology};
use jumar_models::{DraftSource, Model, OpenOptions};
use jumar_tests::drafts::Headed;
use jumar_tests::fixtures;

const BLOCK_SIZE: usize = 48;

/// The rows of one sequence in a step, and how many guesses it asks for.
struct Part<'a> {
    /// All that its sampler knows. The last is the token after the rows.
    tokens: &'a [TokenId],
    from: usize,
    guesses: usize,
}

fn step(parts: &[Part]) -> Step {
    let mut step = Step::default();
    for (index, &Part { tokens, from, guesses }) in parts.iter().enumerate() {
        let rows = step.tokens.len()..step.tokens.len() + tokens.len() - 1 - from;
        step.tokens.extend(&tokens[from..tokens.len() - 1]);
        step.blocks.push(BlockId::new(index));
        let slot = SlotId::new(index);
        let sampling = Sampling::start(index, tokens, Params::default());
        let state = SpanState { from: (from > 0).then_some(slot), saves: vec![Save { rows: rows.len(), slot }] };
        let plain = Span::plain(rows, from, index..index + 1, sampling);
        step.spans.push(Span { state, drafting: Drafting { guesses, ..Drafting::default() }, ..plain });
    }
    step
}

/// Runs the steps on every shard, and gives the guesses for each span of each.
fn run(backend: &dyn Backend, topology: &Topology, model: &Model, steps: &[Step]) -> Vec<Vec<Vec<TokenId>>> {
    let graph = model.graph();
    let weights = &*model.weights().unwrap();
    let mut settings = Settings::default();
    settings.scheduling.max_step_tokens = Some(128);
    settings.parallel.flashcomm = Switch::On;
    let compiler = &Compiler::new(&graph, backend.capabilities(), topology, &settings).unwrap();
    let guesses = |answer| match answer {
        Ok(Answer::Guessed { guesses: Guesses::Named(tokens), .. }) => tokens,
        answer => answer.map(|_| Vec::new()).unwrap(),
    };
    let on = |rank| {
        let device = backend.open(rank, &Notices::new(Duration::ZERO)).unwrap();
        let mut rig = Rig::new(device, compiler.compile(rank).unwrap(), weights, BLOCK_SIZE, 3).unwrap();
        let run = |step: &Step| {
            let shape = compiler.routes().launch(Demand::of(step)).shape;
            rig.run(step.clone(), shape, None).unwrap().spans.into_iter().map(guesses).collect()
        };
        steps.iter().map(run).collect()
    };
    std::thread::scope(|scope| {
        let shards: Vec<_> = topology.local_ranks().map(|rank| scope.spawn(move || on(rank))).collect();
        shards.into_iter().map(|shard| shard.join().unwrap()).collect::<Vec<_>>().swap_remove(0)
    })
}

/// The cases are ever longer beginnings of one text. Three sequences read it on from case to case, and take turns to
/// want no guess, fewer than the others, and all three.
fn check(name: &str, model: &Model, cases: &[(Vec<TokenId>, Vec<TokenId>)], backend: &dyn Backend, shards: usize) {
    assert!(cases.len() >= 5, "{name} has too few cases");
    let depths = |case: usize| [[3, 1, 0], [0, 0, 0], [1, 0, 3], [2, 3, 1]][case % 4];
    let mut from = 0;
    let mut steps = Vec::new();
    for (case, (tokens, _)) in cases.iter().enumerate() {
        steps.push(step(&depths(case).map(|guesses| Part { tokens, from, guesses })));
        from = tokens.len() - 1;
    }
    let found = run(backend, &Topology { shards, ..Topology::SINGLE }, model, &steps);
    for (case, (found, (_, guesses))) in found.iter().zip(cases).enumerate() {
        assert_eq!(*found, depths(case).map(|depth| &guesses[..depth]), "case {case} of {name} on {shards} shards");
    }
}

fn open(model: &Path, source: DraftSource) -> Model {
    let options = OpenOptions::default();
    Model::open(model.to_str().unwrap(), &options).unwrap().with_drafts(source, &options).unwrap()
}

fn check_every_head(backend: impl Fn(&Topology) -> Box<dyn Backend>, is_chosen: impl Fn(&str) -> bool) {
    for name in fixtures::group("drafts").iter().filter(|name| is_chosen(name)) {
        let headed = Headed::of(name);
        let source =
            if name.contains("mtp") { DraftSource::Mtp } else { DraftSource::Detect(headed.head.to_str().unwrap()) };
        let model = open(headed.model.path(), source);
        for shards in [1, if model.hidden_size() == 37 { 3 } else { 2 }] {
            check(name, &model, &headed.cases, &*backend(&Topology { shards, ..Topology::SINGLE }), shards);
        }
    }
}

#[test]
fn the_small_heads_guess_as_transformers_on_the_reference() {
    let is_small = |name: &str| !["drafts/eagle3", "drafts/mtp-dense"].contains(&name);
    check_every_head(|topology| Box::new(Reference::new(topology)), is_small);
}

#[test]
fn every_head_guesses_as_transformers_on_the_cpu() {
    let options = |topology: &Topology| cpu::Options { threads: Some(topology.shards), ..cpu::Options::default() };
    // The cases' guesses lead by less than rounding the activations to bf16 can move them.
    let rounds = |level: &Level| matches!(level, Level::Avx512Bf16 | Level::NeonBf16);
    let level = Level::available().into_iter().rfind(|level| !rounds(level)).unwrap();
    check_every_head(|topology| Box::new(Cpu::at_level(level, options(topology), topology).unwrap()), |_| true);
}

#[test]
fn the_head_in_a_gguf_file_guesses_the_same() {
    let headed = Headed::of("drafts/mtp-fused");
    let model = open(&headed.head.join("model.gguf"), DraftSource::Mtp);
    check("GGUF", &model, &headed.cases, &Reference::new(&Topology::SINGLE), 1);
}

#[test]
fn a_draft_model_takes_in_what_it_missed_even_beside_a_full_step() {
    let folder = fixtures::path("forms/qwen3-odd");
    let model = open(&folder, DraftSource::Model(folder.to_str().unwrap()));
    let text: Vec<TokenId> = (0..44).map(|at| at * 37 % 380).collect();
    let parts = |from, end| [3, 2, 3].map(|guesses| Part { tokens: &text[..end], from, guesses });
    let reference = Reference::new(&Topology::SINGLE);
    let at_once = run(&reference, &Topology::SINGLE, &model, &[step(&parts(0, 41)), step(&parts(40, 44))]);
    assert_eq!(at_once[1].iter().map(Vec::len).collect::<Vec<_>>(), [3, 2, 3]);

    // The three sequences have 132 tokens for it, and a pass holds 128.
    let mut steps = [step(&parts(0, 31)), step(&parts(30, 44))];
    for span in &mut steps[0].spans {
        span.drafting = Drafting { skipped: true, ..Drafting::default() };
    }
    for span in &mut steps[1].spans {
        span.drafting.missed = text[..30].to_vec();
    }
    assert_eq!(run(&reference, &Topology::SINGLE, &model, &steps)[1], at_once[1]);
}
