//! What the fuzz targets share.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use jumar::{DeviceKind, Engine, ReasoningParser, Settings};
use serde_json::{Value, json};

/// A tiny checkpoint of the tests.
pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures").join(name)
}

/// An engine on a tiny model.
pub fn engine() -> &'static Engine {
    static ENGINE: LazyLock<Engine> = LazyLock::new(|| {
        let mut settings = Settings::default();
        (settings.device.kind, settings.device.threads, settings.cache.blocks) = (DeviceKind::Cpu, Some(1), Some(8));
        let builder = Engine::builder(fixture("qwen3")).settings(settings);
        builder.reasoning_parser(ReasoningParser::Qwen3).build().expect("the fixture loads")
    });
    &ENGINE
}

/// The bytes as text, in which each byte from 0x80 up stands for one of `words`.
pub fn spell(bytes: &[u8], words: &[&str]) -> String {
    let word = |&byte: &u8| match byte.checked_sub(0x80) {
        Some(index) => words[usize::from(index) % words.len()].to_owned(),
        None => char::from(byte).to_string(),
    };
    bytes.iter().map(word).collect()
}

/// A document for the first byte to choose: the other bytes as they are, or `valid` with the edits that they describe.
/// Random bytes alone would seldom get past the JSON parser.
pub fn document(valid: &Value, bytes: &[u8]) -> Vec<u8> {
    let Some((&(0x10..), edits)) = bytes.split_first() else { return bytes.get(1..).unwrap_or_default().to_vec() };
    let odd = json!([
        null, true, false, 0, 1, 2, 3, -1, 0.5, 1e-300, 1e300, 255, 65_536, 4_294_967_296u64, u64::MAX, i64::MIN,
        "", "a", "\u{0}\n", "../a", "北", [], [0], [[]], [""], [1, 0], {}, {"": {}}, {"type": "object"},
    ]);
    let (odd, mut document) = (odd.as_array().expect("a list"), valid.clone());
    for edit in edits.chunks_exact(3).take(8) {
        let mut paths = Vec::new();
        list_paths(&document, String::new(), &mut paths);
        let path = |index: usize| &paths[index % paths.len()];
        let value = match usize::from(edit[2]) {
            index @ ..0x80 => odd[index % odd.len()].clone(),
            index => document.pointer(path(index)).cloned().unwrap_or_default(),
        };
        if let Some(place) = document.pointer_mut(path(usize::from(u16::from_le_bytes([edit[0], edit[1]])))) {
            *place = value;
        }
    }
    document.to_string().into_bytes()
}

fn list_paths(value: &Value, path: String, paths: &mut Vec<String>) {
    for (key, member) in value.as_object().into_iter().flatten() {
        list_paths(member, format!("{path}/{key}"), paths);
    }
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        list_paths(item, format!("{path}/{index}"), paths);
    }
    paths.push(path);
}
