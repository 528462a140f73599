//! A checkpoint with a damaged index, or a damaged header in a shard, is opened or refused.
#![no_main]

use std::fs;

use jumar_fuzz::{document, fixture};
use jumar_models::{Model, OpenOptions};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&which, bytes)) = bytes.split_first() else { return };
    let folder = tempfile::tempdir().expect("a folder");
    let damage = |json: &[u8]| document(&serde_json::from_slice(json).expect("a fixture"), bytes);
    for entry in fs::read_dir(fixture("forms/qwen2-f16-sharded")).expect("a fixture").flatten() {
        let mut content = fs::read(entry.path()).expect("a fixture");
        match (entry.file_name().to_str(), which % 2) {
            (Some("model.safetensors.index.json"), 0) => content = damage(&content),
            (Some("model-00001-of-00002.safetensors"), 1) => {
                let (length, rest) = content.split_first_chunk().expect("a header");
                let (header, tensors) = rest.split_at(u64::from_le_bytes(*length) as usize);
                let header = damage(header);
                content = [&(header.len() as u64).to_le_bytes(), &header[..], tensors].concat();
            }
            _ => {}
        }
        fs::write(folder.path().join(entry.file_name()), content).expect("room");
    }
    let model = Model::open(&folder.path().display().to_string(), &OpenOptions::default()).expect("a sound config");
    drop(model.weights());
});
