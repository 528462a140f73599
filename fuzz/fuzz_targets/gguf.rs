//! A GGUF file with a damaged header is opened or refused, and so are its tokenizer and its weights.
#![no_main]

use std::fs;

use jumar::{LoadOptions, Tokenizer};
use jumar_fuzz::fixture;
use jumar_models::{Model, OpenOptions};

const FIXTURES: [&str; 4] = ["qwen2-joined-yarn", "llama3-biases", "qwen3-next", "qwen3.5-moe-joined"];
/// Their headers are shorter than this.
const HEADER_BYTES: usize = 16 << 10;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&which, edits)) = bytes.split_first() else { return };
    let name = FIXTURES[usize::from(which) % FIXTURES.len()];
    let mut content = fs::read(fixture(&format!("gguf/{name}/model.gguf"))).expect("a fixture");
    for &[low, high, byte] in edits.as_chunks().0 {
        content[usize::from(u16::from_le_bytes([low, high])) % HEADER_BYTES] = byte;
    }
    let folder = tempfile::tempdir().expect("a folder");
    let path = folder.path().join("model.gguf");
    fs::write(&path, content).expect("room");

    drop(Tokenizer::open(&path, &LoadOptions::default()));
    let Ok(model) = Model::open(&path.display().to_string(), &OpenOptions::default()) else { return };
    let Ok(source) = model.weights() else { return };
    for tensor in model.graph().weights.iter().flat_map(|weight| &weight.parts) {
        drop(source.read(tensor));
    }
});
