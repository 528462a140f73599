//! No bytes from another host make the control link's decoder panic.
#![no_main]

use std::sync::LazyLock;

use jumar::internals::{decode_control_frames, sample_control_frames};
use jumar_fuzz::document;

static FRAMES: LazyLock<Vec<Vec<u8>>> = LazyLock::new(sample_control_frames);

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    decode_control_frames(bytes);
    let Some((&which, edits)) = bytes.split_first() else { return };
    let (length, rest) = FRAMES[usize::from(which) % FRAMES.len()].split_first_chunk().expect("a length");
    let (json, payload) = rest.split_at(u64::from_be_bytes(*length) as usize);
    let json = document(&serde_json::from_slice(json).expect("a frame begins with JSON"), edits);
    decode_control_frames(&[&(json.len() as u64).to_be_bytes(), &json[..], payload].concat());
});
