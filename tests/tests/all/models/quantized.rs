//! Quantised checkpoints, made by each format's own library, and those that `jumar quantize` writes.

use jumar_devices::quantize::Scheme;
use jumar_devices::{Encoding, Role, Tensor};
use jumar_models::{Model, OpenOptions};
use jumar_tests::fixtures::{self, Expected};
use safetensors::Dtype;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::tensors::{Owned, Tensors, edit_tensors, weights_file};
use super::{open, overriding, quantizing, reference_scores};

pub fn tensors(model: &Model) -> Vec<Tensor> {
    model.graph().weights.into_iter().flat_map(|weight| weight.parts).collect()
}

#[test]
fn every_format_gives_the_numbers_of_transformers_on_the_reference() {
    for name in fixtures::group("quantized") {
        let model = open(&fixtures::path(&name), &OpenOptions::default()).unwrap();
        let expected = Expected::of(&name);
        let errors = expected.errors(&reference_scores(&model, &expected.prompt));
        // Undoing a shift also drops the share of the weights' rounding error that the shift brought in.
        assert!(errors.p95 < if name.contains("shifted") { 0.02 } else { 1e-4 }, "{name}: {errors:?}");
    }
}

#[test]
fn every_spelling_of_a_compressed_tensors_scheme_gives_the_same_numbers() {
    let preset = |name: &str| json!({"config_groups": {name: ["Linear"]}});
    let weights = |weights: Value| json!({"format": "fakequant", "config_groups": {"group": {"weights": weights}}});
    for (name, mut settings) in [
        ("w8a8-moe", preset("W8A8")),
        ("w8a8-moe", json!({"quantization_config": preset("int8"), "sparsity_config": {"format": "dense"}})),
        ("w8a8-moe", weights(json!({"group_size": -1}))),
        ("w8a8-moe", weights(json!({"type": "INT", "strategy": "Channel", "group_size": 0}))),
        ("w4a16-moe", weights(json!({"num_bits": 4, "group_size": 64, "actorder": "STATIC"}))),
        ("w4a16-moe", weights(json!({"num_bits": 4, "strategy": "block", "block_structure": "1x64"}))),
        ("fp8-moe", weights(json!({"type": "FLOAT", "strategy": "CHANNEL"}))),
        ("fp8-moe", preset("FP8_DYNAMIC")),
        ("fp8-dense", preset("FP8")),
    ] {
        let name = format!("quantized/compressed-{name}");
        settings["quant_method"] = "compressed-tensors".into();
        let model = open(&fixtures::path(&name), &overriding(json!({"quantization_config": settings}))).unwrap();
        let expected = Expected::of(&name);
        let errors = expected.errors(&reference_scores(&model, &expected.prompt));
        assert!(errors.p95 < 1e-4, "{settings}: {errors:?}");
    }
}

#[test]
fn weights_keep_their_own_width() {
    for name in fixtures::group("quantized").iter().filter(|name| !name.contains("mixed")) {
        let model = open(&fixtures::path(name), &OpenOptions::default()).unwrap();
        let source = model.weights().unwrap();
        let bits = match name {
            // FP4 is kept as whole numbers, which take one more.
            _ if name.contains("mxfp4") => 5,
            _ if name.contains('4') || name.contains("awq") => 4,
            _ => 8,
        };
        for tensor in tensors(&model).iter().filter(|tensor| matches!(tensor.role, Role::Linear | Role::Expert)) {
            assert_eq!(source.encoding(tensor).unwrap().bits(), bits, "{name}: {}", tensor.name);
        }
    }
}

#[test]
fn a_rectangle_holds_the_same_numbers_as_the_whole_tensor() {
    let dummy = OpenOptions { dummy_weights: true, ..OpenOptions::default() };
    let stored = ["quantized", "forms", "hybrid", "hybrid-quantized"].map(fixtures::group).concat();
    let mut random = fastrand::Rng::with_seed(8);
    for (name, options) in
        stored.into_iter().map(|name| (name, OpenOptions::default())).chain([("qwen3".into(), dummy)])
    {
        let model = open(&fixtures::path(&name), &options).unwrap();
        let source = model.weights().unwrap();
        for tensor in tensors(&model).iter().filter(|tensor| !tensor.name.contains("experts.1")) {
            let [height, width] = tensor.shape;
            let whole = source.read(tensor).unwrap();
            let step =
                whole.encoding.group_columns(width).filter(|&group| group <= width && group % 32 == 0).unwrap_or(1);
            let mut range = |length: usize, step: usize| {
                let start = random.usize(0..length / step);
                start * step..random.usize(start + 1..=length / step) * step
            };
            let part = Tensor { rows: range(height, 1), columns: range(width, step), ..tensor.clone() };
            let whole = whole.to_f32();
            let wanted: Vec<f32> =
                part.rows.clone().flat_map(|row| &whole[row * width..][part.columns.clone()]).copied().collect();
            source.page_in(&part);
            assert!(source.read(&part).unwrap().to_f32() == wanted, "{name}: {part:?}");
            assert!(source.read(&Tensor { rows: height..height, ..part }).unwrap().to_f32().is_empty());
        }
    }
}

#[test]
fn a_split_may_cut_a_group_into_multiples_of_32_and_no_finer() {
    for name in ["awq-dense", "fp8-dense", "modelslim-w8a16-dense"] {
        let source =
            open(&fixtures::path(&format!("quantized/{name}")), &OpenOptions::default()).unwrap().weights().unwrap();
        let down = Tensor::whole("model.layers.0.mlp.down_proj.weight", Role::Linear, [128, 256]);
        let whole = source.read(&down).unwrap().to_f32();
        for columns in [128..256, 64..128, 96..192, 160..256] {
            let wanted: Vec<f32> = whole.chunks(256).flat_map(|row| &row[columns.clone()]).copied().collect();
            assert!(source.read(&Tensor { columns, ..down.clone() }).unwrap().to_f32() == wanted, "{name}");
        }
        let error = source.encoding(&Tensor { columns: 48..96, ..down }).unwrap_err().to_string();
        assert!(["down_proj", "groups of", "--tensor-parallel-size"].iter().all(|it| error.contains(it)), "{error}");
    }
}

/// The form of ModelSlim's older tool: a byte for each number, and scales for rows and for groups that multiply.
#[test]
fn four_bits_in_two_levels_give_the_same_numbers() {
    let name = "quantized/modelslim-w4a8-dense";
    let folder = fixtures::copy(name);
    let module = "model.layers.0.mlp.up_proj";
    let up = Tensor::whole(format!("{module}.weight"), Role::Linear, [256, 128]);
    let read =
        || open(folder.path(), &OpenOptions::default()).unwrap().weights().map(|source| source.read(&up).unwrap());
    let packed = read().unwrap();
    let store = |offset: u8| {
        edit_tensors(folder.path(), |tensors| {
            let second = [0.5f32, 4.0].map(f32::to_le_bytes).concat().repeat(256);
            for (tensor, dtype, columns, data) in [
                ("weight", Dtype::I8, 128, packed.data.clone()),
                ("weight_scale_second", Dtype::F32, 2, second),
                ("weight_offset_second", Dtype::I64, 2, vec![offset; 256 * 2 * 8]),
            ] {
                tensors.insert(format!("{module}.{tensor}"), Owned { dtype, shape: vec![256, columns], data });
            }
        });
    };
    store(0);
    let factor = |index: usize| if index % 128 < 64 { 0.5 } else { 4.0 };
    let wanted: Vec<f32> = packed.to_f32().iter().enumerate().map(|(index, number)| number * factor(index)).collect();
    assert!(read().unwrap().to_f32() == wanted);
    store(1);
    assert!(read().unwrap_err().to_string().contains("weight_offset_second"));
}

#[test]
fn the_settings_alone_foretell_the_size_of_a_checkpoint() {
    for name in fixtures::group("quantized").iter().filter(|name| !name.contains("mixed") && !name.contains("w8a16")) {
        let folder = fixtures::copy(name);
        let sizes = || {
            let model = open(folder.path(), &OpenOptions { dummy_weights: true, ..OpenOptions::default() }).unwrap();
            let encoding = model.encodings().unwrap();
            let size = |tensor: &Tensor| {
                let encoding = encoding(tensor).unwrap();
                (encoding.bits(), encoding.groups(tensor.shape[1]), encoding.to_string().contains("asymmetric"))
            };
            tensors(&model).iter().filter(|tensor| tensor.role != Role::Vector).map(size).collect::<Vec<_>>()
        };
        let stored = sizes();
        std::fs::remove_file(weights_file(folder.path())).unwrap();
        assert_eq!(sizes(), stored, "{name}");
    }
}

/// Other releases of a writer store the same model in other ways.
#[test]
fn other_spellings_of_a_format_give_the_same_numbers() {
    let check = |name: &str, change: &dyn Fn(&std::path::Path)| {
        let folder = fixtures::copy(name);
        let expected = Expected::of(name);
        change(folder.path());
        let model = open(folder.path(), &OpenOptions::default()).unwrap();
        let errors = expected.errors(&reference_scores(&model, &expected.prompt));
        assert!(errors.p95 < 0.02, "{name}: {errors:?}");
    };
    check("quantized/gptq-int4-moe", &|folder| {
        let renumber = |tensors: &mut Tensors| {
            let zeros = tensors.iter_mut().filter(|(name, _)| name.ends_with("qzeros"));
            for (_, tensor) in zeros {
                tensor.data.fill(0x88);
            }
        };
        edit_tensors(folder, renumber);
        fixtures::edit_json(&folder.join("config.json"), |config| {
            let mut settings = config.remove("quantization_config").unwrap();
            settings["checkpoint_format"] = json!("gptq_v2");
            std::fs::write(folder.join("quantize_config.json"), settings.to_string()).unwrap();
        });
    });
    check("quantized/modelslim-shifted-qwen2", &|folder| {
        edit_tensors(folder, |tensors| tensors.retain(|name, _| !name.ends_with("_proj.bias")));
        let description = folder.join("quant_model_description.json");
        std::fs::rename(description, folder.join("quant_model_description_w8a8.json")).unwrap();
        let stale = json!({"weight_map": {"model.norm.weight": "model-00001-of-00002.safetensors"}});
        std::fs::write(folder.join("model.safetensors.index.json"), stale.to_string()).unwrap();
    });
}

#[test]
fn a_format_is_checked_against_its_name() {
    let accepts =
        |name: &str, flag| open(&fixtures::path(name), &quantizing(flag)).map(drop).map_err(|it| it.to_string());
    for (name, flag) in [
        ("modelslim-static-moe", "ascend"),
        ("modelslim-static-moe", "w8a8"),
        ("compressed-fp8-moe", "compressed-tensors"),
        ("fp8-moe", "fp8"),
        ("awq-moe", "awq_marlin"),
        ("gptq-int4-moe", "GPTQ"),
    ] {
        assert_eq!(accepts(&format!("quantized/{name}"), flag), Ok(()));
        assert!(accepts("quantized/awq-dense", flag).is_err() || flag.starts_with("awq"));
    }
    assert!(accepts("qwen3", "ascend").unwrap_err().contains("not quantised"));
    assert!(accepts("qwen3", "bitsandbytes").unwrap_err().contains("bitsandbytes is not supported"));
}

#[test]
fn a_saved_model_has_the_bits_of_one_quantised_while_it_loads() {
    let plain = ["qwen3-moe", "forms/qwen2-f16-sharded", "forms/moe-fused-odd", "forms/llama-biases-linear-rope"];
    let hybrid = ["hybrid/qwen3.5", "hybrid/qwen3-next-mixed-odd", "hybrid/qwen3.5-text-yarn-odd"];
    for name in plain.into_iter().chain(hybrid) {
        for (scheme, flag) in [(Scheme::W8A8, "w8a8"), (Scheme::W4A8, "w4a8")] {
            let source = fixtures::copy(name);
            let out = TempDir::new().unwrap();
            jumar_models::quantize(source.path().to_str().unwrap(), &OpenOptions::default(), out.path(), scheme)
                .unwrap();
            let [live, saved] = [source.path(), out.path()].map(|folder| open(folder, &quantizing(flag)).unwrap());
            assert!(live.graph() == saved.graph() && saved.format() == Some("compressed-tensors"));
            assert!(out.path().join("tokenizer.json").is_file());
            let [live_weights, saved_weights] = [&live, &saved].map(|model| model.weights().unwrap());
            for tensor in tensors(&live) {
                let slab = saved_weights.read(&tensor).unwrap();
                assert!(slab == live_weights.read(&tensor).unwrap(), "{name} as {flag}: {}", tensor.name);
                assert!(tensor.role != Role::Linear || matches!(slab.encoding, Encoding::Integer { .. }));
            }
        }
    }
}

#[test]
fn saving_overwrites_nothing_and_a_failure_leaves_nothing() {
    let source = fixtures::copy("qwen3");
    let scratch = TempDir::new().unwrap();
    let save = |source: &std::path::Path, out: &std::path::Path| {
        jumar_models::quantize(source.to_str().unwrap(), &OpenOptions::default(), out, Scheme::W8A8)
            .unwrap_err()
            .to_string()
    };
    assert!(save(source.path(), source.path()).contains("nothing is overwritten"));
    assert!(save(source.path(), &source.path().join("config.json")).contains("nothing is overwritten"));
    assert!(save(&fixtures::path("quantized/awq-dense"), &scratch.path().join("out")).contains("already quantised"));
    edit_tensors(source.path(), |tensors| tensors.get_mut("lm_head.weight").unwrap().data.fill(0xff));
    assert!(save(source.path(), &scratch.path().join("out")).contains("NaN"));
    assert_eq!(scratch.path().read_dir().unwrap().count(), 0);
}
