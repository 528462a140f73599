//! The engine that a case asks for.

use jumar::{
    AdapterSettings, CacheType, DeviceKind, DraftSource, Drafts, Engine, ExecutionMode, LoadOptions, PromptLookup,
    Settings, Switch, TransferSettings,
};
use jumar_tests::drafts::Headed;
use jumar_tests::{emulator, fixtures};

use super::features::Case;
use super::parts;

pub const ADAPTERS: [&str; 2] = ["first", "second"];

/// A family's fixture, and that of its draft head if it has one.
pub fn fixtures_of(case: &Case) -> (&'static str, Option<&'static str>) {
    match case.choice("Family") {
        "dense" => ("qwen3", Some("drafts/eagle3")),
        "MoE" => ("qwen3-moe", None),
        "hybrid" => ("hybrid/qwen3.5", Some("drafts/mtp-dense")),
        "hybrid MoE" => ("hybrid/qwen3-next", None),
        "dense with pictures" => ("vision/qwen3-vl", None),
        _ => ("vision/qwen3.5", None),
    }
}

fn kv_heads(case: &Case) -> usize {
    if case.has("dense") || case.has("MoE") { 2 } else { 1 }
}

pub fn has_pictures(case: &Case) -> bool {
    case.choice("Family").ends_with("with pictures")
}

/// Whether the pool is too small for the requests, so that they are preempted and their prefixes evicted.
pub fn is_pressed(case: &Case) -> bool {
    case.has("preemption") || case.has("second tier")
}

pub fn start(case: &Case) -> jumar::Result<Engine> {
    let (fixture, head) = fixtures_of(case);
    let mut settings = settings(case);
    // The dense model's own head has too few attention heads for four ranks.
    let fits = !(case.has("dense") && case.has("decode context"));
    let headed = head.filter(|_| case.has("draft head") && fits).map(Headed::of);
    let smaller = fixtures::copy(if kv_heads(case) == 2 { "qwen3" } else { "vision/qwen3-vl" });
    let random_head = parts::eagle3(if has_pictures(case) { 64 } else { 128 });
    settings.scheduling.drafts = match (case.choice("Drafts"), &headed) {
        ("draft head", Some(headed)) => Some(headed.drafts()),
        ("draft head", None) => Some(Drafts::new(DraftSource::Eagle3(random_head.path().into()))),
        ("draft model", _) => Some(Drafts::new(DraftSource::Model(smaller.path().into()))),
        _ => None,
    };
    let mut load = LoadOptions::default();
    load.quantization = Some(case.choice("Weights").to_owned()).filter(|_| !case.has("floats"));
    load.tokenizer = has_pictures(case).then(|| fixtures::path("pictures"));

    let model = headed.map_or_else(|| fixtures::copy(fixture), |headed| headed.model);
    let mut builder = Engine::builder(model.path()).settings(settings).load_options(load);
    let adapters = [1, 2].map(|seed| parts::adapter(&fixtures::path(fixture), seed));
    for (name, folder) in ADAPTERS.iter().zip(&adapters).filter(|_| case.has("adapters")) {
        builder = builder.adapter(*name, folder.path());
    }
    builder.build()
}

fn settings(case: &Case) -> Settings {
    let mut settings = emulator::settings();
    if case.has("CPU") {
        settings.device = Default::default();
        settings.device.kind = DeviceKind::Cpu;
        settings.device.threads = Some(1);
    }
    settings.execution.mode = match case.choice("Execution mode") {
        "eager" => ExecutionMode::Eager,
        "decode-only" => ExecutionMode::DecodeOnly,
        _ => ExecutionMode::Full,
    };
    settings.scheduling.max_sequences = 4;
    settings.scheduling.max_step_tokens = Some(48);
    settings.scheduling.prompt_lookup = case.has("n-gram drafts").then(|| {
        let mut lookup = PromptLookup::default();
        lookup.min_match = 1;
        lookup
    });
    settings.adapters = case.has("adapters").then(|| {
        let mut room = AdapterSettings::default();
        room.max_active = ADAPTERS.len();
        room
    });
    settings.transfer = case.has("prefill apart").then(|| {
        let mut transfer = TransferSettings::default();
        transfer.port = 0;
        transfer
    });

    let cache = &mut settings.cache;
    cache.dtype = if case.has("int8 cache") { CacheType::Int8 } else { CacheType::Auto };
    // The smallest that the device takes for the family's heads, and that has room for a chat with a picture.
    cache.block_size = Some(match case.choice("Device") {
        "950" if case.choice("Family").contains("hybrid") => 128,
        "310P" => 64,
        _ => 32,
    });
    cache.blocks = Some(if is_pressed(case) { 4 } else { 48 });
    cache.max_model_len = None;
    cache.prefix_caching = !case.has("no prefix cache");
    cache.host_bytes = case.has("second tier").then_some(64 << 20);

    let parallel = &mut settings.parallel;
    match case.choice("Ranks of a layer") {
        "one rank" => {}
        "prefill context" => parallel.prefill_context_parallel = 2,
        "decode context" => (parallel.tensor_parallel, parallel.decode_context_parallel) = (2 * kv_heads(case), 2),
        _ => parallel.tensor_parallel = 2,
    }
    parallel.flashcomm = if case.has("FlashComm") { Switch::On } else { Switch::Auto };
    parallel.pipeline_parallel = if case.has("stages") { 2 } else { 1 };
    parallel.data_parallel = if case.has("one replica") { 1 } else { 2 };
    parallel.expert_parallel = case.has("shared experts");
    settings
}
