//! A model, an adapter or a draft head with one damaged JSON file or safetensors header is read or refused.
#![no_main]

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use jumar_fuzz::{document, fixture};
use jumar_models::{AdapterOptions, AdapterReader, DraftSource, Model, OpenOptions, Result};

/// What a folder holds. An adapter and a head name the model that they are for.
enum Kind {
    Model,
    Adapter(&'static str),
    Head(&'static str),
}

const FOLDERS: [(&str, Kind); 16] = [
    ("forms/qwen2-f16-sharded", Kind::Model),
    ("embedding/qwen3-moe", Kind::Model),
    ("vision/qwen3-vl", Kind::Model),
    ("vision/qwen3.5-moe-odd", Kind::Model),
    ("quantized/awq-dense", Kind::Model),
    ("quantized/compressed-mixed-dense", Kind::Model),
    ("quantized/fp8-dense", Kind::Model),
    ("quantized/gptq-int4-dense", Kind::Model),
    ("quantized/modelslim-mxfp8-dense", Kind::Model),
    ("quantized/modelslim-static-dense", Kind::Model),
    ("quantized/modelslim-w4a8-dense", Kind::Model),
    ("released/w4a8", Kind::Model),
    ("adapters/qwen3-patterns", Kind::Adapter("qwen3")),
    ("adapters/qwen3.5", Kind::Adapter("hybrid/qwen3.5")),
    ("drafts/eagle3", Kind::Head("qwen3")),
    ("drafts/eagle3-speculators", Kind::Head("forms/moe-mixed")),
];

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&[folder, file], edits)) = bytes.split_first_chunk() else { return };
    let (name, kind) = &FOLDERS[usize::from(folder) % FOLDERS.len()];
    let mut files = files_of(name);
    let is_parsed = |path: &&PathBuf| path.extension().is_some_and(|end| end == "json" || end == "safetensors");
    let parsed = Vec::from_iter(files.iter().filter(is_parsed).cloned());
    let victim = &parsed[usize::from(file) % parsed.len()];
    files.retain(|path| path != victim);

    let copy = tempfile::tempdir().expect("a folder");
    let place = |path: &Path| copy.path().join(path.file_name().expect("a name"));
    for path in &files {
        symlink(path, place(path)).expect("room");
    }
    fs::write(place(victim), damaged(victim, edits)).expect("room");
    drop(read(copy.path(), kind));
});

/// Those that loading a model may read, in a fixed order.
fn files_of(name: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(fixture(name)).expect("a fixture").flatten();
    let mut files = Vec::from_iter(entries.map(|entry| entry.path()));
    files.retain(|path| !path.ends_with("expected.json") && !path.ends_with("tokenizer.json"));
    files.sort();
    files
}

fn damaged(path: &Path, edits: &[u8]) -> Vec<u8> {
    let content = fs::read(path).expect("a fixture");
    let damage = |json: &[u8]| document(&serde_json::from_slice(json).expect("a fixture"), edits);
    if path.extension().is_some_and(|end| end == "json") {
        return damage(&content);
    }
    let (length, rest) = content.split_first_chunk().expect("a header");
    let (header, tensors) = rest.split_at(u64::from_le_bytes(*length) as usize);
    let header = damage(header);
    [&(header.len() as u64).to_le_bytes(), &header[..], tensors].concat()
}

fn read(folder: &Path, kind: &Kind) -> Result<()> {
    let options = &OpenOptions::default();
    let open = |path: &Path| Model::open(&path.display().to_string(), options);
    let name = &folder.display().to_string();
    let model = match kind {
        Kind::Model => open(folder)?,
        Kind::Head(base) => open(&fixture(base))?.with_drafts(DraftSource::Detect(name), options)?,
        Kind::Adapter(base) => {
            let limits = AdapterOptions { max_rank: 64, dtype: None, modules: None };
            return AdapterReader::new(&open(&fixture(base))?, &limits)?.read(name, options).map(drop);
        }
    };
    if let Ok(preprocessor) = model.preprocessor() {
        preprocessor.max_tokens();
        preprocessor.picture_size([300, 200]);
        preprocessor.frame_size([300, 200], 5);
    }
    let source = model.weights()?;
    for tensor in model.graph().weights.iter().flat_map(|weight| &weight.parts) {
        source.read(tensor)?;
    }
    Ok(())
}
