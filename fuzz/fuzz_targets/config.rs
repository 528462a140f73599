//! A `config.json` is refused, or gives a graph.
#![no_main]

use std::sync::LazyLock;

use jumar_fuzz::{document, fixture};
use jumar_models::{Model, OpenOptions, read_json};
use serde_json::Value;

static CONFIGS: LazyLock<[Value; 6]> = LazyLock::new(|| {
    [
        "forms/moe-mixed",
        "forms/qwen3-yarn",
        "forms/llama3-f32",
        "forms/qwen2-f16-sharded",
        "hybrid/qwen3-next-mixed-odd",
        "hybrid/qwen3.5-moe-fused-odd",
    ]
    .map(|name| read_json(&fixture(name).join("config.json")).expect("a fixture"))
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&which, bytes)) = bytes.split_first() else { return };
    let folder = tempfile::tempdir().expect("a folder");
    let config = document(&CONFIGS[usize::from(which) % CONFIGS.len()], bytes);
    std::fs::write(folder.path().join("config.json"), config).expect("room");
    if let Ok(model) = Model::open(&folder.path().display().to_string(), &OpenOptions::default()) {
        model.graph();
    }
});
