//! A GGUF file that is damaged, or that asks for what Jumar does not compute, is refused by name.

use std::fs;
use std::path::Path;

use jumar_devices::quantize::Scheme;
use jumar_models::{Model, OpenOptions};
use tempfile::TempDir;

use super::{file, open, tensors};

const SMALL: &str = "gguf/qwen2-joined-yarn";

/// Opens a model and reads all its weights.
fn load(path: &Path) -> Result<Model, String> {
    let model = open(path, &OpenOptions::default()).map_err(|error| error.to_string())?;
    let source = model.weights().map_err(|error| error.to_string())?;
    for tensor in tensors(&model) {
        source.read(&tensor).map_err(|error| error.to_string())?;
    }
    Ok(model)
}

fn load_changed(name: &str, change: impl FnOnce(&mut Vec<u8>)) -> Result<Model, String> {
    let folder = TempDir::new().unwrap();
    let mut bytes = fs::read(file(name)).unwrap();
    change(&mut bytes);
    fs::write(folder.path().join("changed.gguf"), bytes).unwrap();
    load(&folder.path().join("changed.gguf"))
}

#[track_caller]
fn refused(name: &str, words: &[&str], change: impl FnOnce(&mut Vec<u8>)) {
    let error = load_changed(name, change).unwrap_err();
    assert!(error.contains("changed.gguf") && words.iter().all(|word| error.contains(word)), "{error}");
}

fn find(bytes: &[u8], text: &str) -> usize {
    bytes.windows(text.len()).position(|window| window == text.as_bytes()).unwrap()
}

/// Gives a key another name of the same length.
fn renaming(old: &str, new: &str) -> impl FnOnce(&mut Vec<u8>) {
    move |bytes| {
        let start = find(bytes, old);
        bytes[start..][..old.len()].copy_from_slice(new.as_bytes());
    }
}

/// Writes `new` so many bytes after the end of the first `text`.
fn after(text: &str, distance: usize, new: impl AsRef<[u8]>) -> impl FnOnce(&mut Vec<u8>) {
    move |bytes| {
        let end = find(bytes, text) + text.len();
        bytes[end + distance..][..new.as_ref().len()].copy_from_slice(new.as_ref());
    }
}

/// Changes the value of a key, which follows its type.
fn setting(key: &str, value: u32) -> impl FnOnce(&mut Vec<u8>) {
    after(key, 4, value.to_le_bytes())
}

/// What follows a matrix's name: the number of its dimensions, their sizes, its type and its start.
const MATRIX_TYPE: usize = 4 + 2 * 8;
const MATRIX_START: usize = MATRIX_TYPE + 4;

#[test]
fn a_file_that_is_cut_short_or_is_no_gguf_is_named() {
    let size = file(SMALL).metadata().unwrap().len() as usize;
    for kept in [0, 3, 10, 24, 5000, size / 2, size - 40] {
        refused(SMALL, &["truncated"], |bytes| bytes.truncate(kept));
    }
    refused(SMALL, &["not a GGUF file"], |bytes| *bytes = "<html>Please log in</html>".into());
    refused(SMALL, &["git lfs pull"], |bytes| *bytes = "version https://git-lfs.github.com/spec/v1".into());
    refused(SMALL, &["version 1"], after("GGUF", 0, 1u32.to_le_bytes()));
    refused(SMALL, &["big-endian"], after("GGUF", 0, 3u32.to_be_bytes()));
}

#[test]
fn no_count_or_length_is_trusted() {
    let huge = (1u64 << 40).to_le_bytes();
    refused(SMALL, &["damaged", "tensors"], after("GGUF", 4, huge));
    refused(SMALL, &["damaged", "keys"], after("GGUF", 12, huge));
    refused(SMALL, &["damaged", "bytes in a text"], after("GGUF", 20, huge));
    refused(SMALL, &["damaged", "items in a list"], after("tokenizer.ggml.tokens", 8, huge));
    refused(SMALL, &["token_embd", "dimensions"], after("token_embd.weight", 0, [9]));
    refused(SMALL, &["truncated"], after("token_embd.weight", MATRIX_START, huge));
    refused(SMALL, &["not aligned"], after("token_embd.weight", MATRIX_START, [1]));
    refused(SMALL, &["overlaps"], after("blk.1.ffn_up.weight", MATRIX_START, [0; 8]));
}

#[test]
fn metadata_that_does_not_fit_the_tensors_is_named() {
    refused(SMALL, &["blk.1.", "has no place"], setting("qwen2.block_count", 1));
    refused(SMALL, &["has no tensor `blk.2."], setting("qwen2.block_count", 3));
    refused(SMALL, &["ffn_gate", "[96, 64]", "[128, 64]"], setting("qwen2.feed_forward_length", 128));
    refused(SMALL, &["attn_qkv", "shape"], setting("qwen2.attention.head_count_kv", 4));
    refused(SMALL, &["`qwen2.context_length` is missing"], after("qwen2.context_", 0, "L"));
    refused(SMALL, &["whole blocks of Q4_K"], after("token_embd.weight", MATRIX_TYPE, [12]));
    refused("gguf/qwen3-next", &["shape"], setting("qwen3next.expert_count", 2));
}

#[test]
fn what_jumar_does_not_compute_is_named() {
    refused(SMALL, &["blk.1.ffn_up.weight", "IQ2_XXS"], after("blk.1.ffn_up.weight", MATRIX_TYPE, [16]));
    refused(SMALL, &["number 200"], after("blk.1.ffn_up.weight", MATRIX_TYPE, [200]));
    refused(SMALL, &["\"gemma\" is not supported"], after("general.architecture", 12, "gemma"));
    refused(SMALL, &["\"yawn\""], after("qwen2.rope.scaling.type", 12, "yawn"));
    refused(SMALL, &["`qwen2.attention.clamp_kqv` is 96"], renaming("feed_forward_length", "attention.clamp_kqv"));

    let out = TempDir::new().unwrap();
    let saved = jumar_models::quantize("owner/name:BF16", &OpenOptions::default(), out.path(), Scheme::W8A8);
    assert!(saved.unwrap_err().to_string().contains("GGUF"));
}

#[test]
fn only_pooling_by_the_last_token_makes_embeddings() {
    let pooling = |kind| {
        move |bytes: &mut Vec<u8>| {
            renaming("general.sampling.top_k", "qwen3next.pooling_type")(bytes);
            setting("qwen3next.pooling_type", kind)(bytes);
        }
    };
    assert!(load_changed("gguf/qwen3-next", pooling(3)).unwrap().pooling().is_some());
    assert!(load_changed("gguf/qwen3-next", pooling(0)).unwrap().pooling().is_none());
    refused("gguf/qwen3-next", &["pooling by the mean"], pooling(1));
}

#[test]
fn a_scale_that_is_not_finite_is_named() {
    refused("gguf/qwen3", &["not finite"], |bytes| bytes[100_000..110_000].fill(0xff));
}

#[test]
fn the_parts_of_a_model_must_belong_together() {
    let first = file("gguf/qwen3-moe-split");
    let second = first.with_file_name("model-00002-of-00002.gguf");
    let names = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"];
    for (copies, words) in [
        (&[(&first, names[0])][..], "m-00002-of-00002.gguf: is missing"),
        (&[(&first, names[0]), (&first, names[1])], "is part 1 of 2"),
        (&[(&second, names[0]), (&first, names[1])], "is part 2 of 2"),
        (&[(&first, "renamed.gguf")], "NAME-00001-of-00002.gguf"),
    ] {
        let folder = TempDir::new().unwrap();
        for (from, name) in copies {
            fs::copy(from, folder.path().join(name)).unwrap();
        }
        let error = load(&folder.path().join(copies[0].1)).unwrap_err();
        assert!(error.contains(words), "{error}");
    }
}

/// A short run of what the fuzz target `gguf` does.
#[test]
fn a_header_with_any_bytes_changed_is_opened_or_refused() {
    let mut random = fastrand::Rng::with_seed(21);
    let mut refusals = 0;
    for name in [SMALL, "gguf/qwen3-next"].repeat(100) {
        let loaded = load_changed(name, |bytes| {
            // The vocabulary lies between the settings and the list of tensors.
            let tensor_list = find(bytes, "blk.");
            let at = [0, tensor_list][random.usize(..2)] + random.usize(..1200);
            bytes[at] = [0, 1, 0xff, random.u8(..)][random.usize(..4)];
        });
        refusals += usize::from(loaded.is_err());
    }
    assert!((50..200).contains(&refusals), "{refusals}");
}
