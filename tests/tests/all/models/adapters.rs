//! Adapters give peft's numbers on every kind of base, leave other requests alone, and are applied whole or refused.

use std::path::Path;

use jumar::{
    AdapterSettings, DeviceKind, Engine, EngineBuilder, Error, ExecutionMode, LoadOptions, Request, Settings, Switch,
    Task,
};
use jumar_tests::drafts::Headed;
use jumar_tests::fixtures::{self, Expected, edit_json};
use serde_json::json;
use tempfile::TempDir;

use super::tensors::{Tensors, edit_numbers, edit_tensors};

const ALL: &str = "adapters/qwen3-all";
const PATTERNS: &str = "adapters/qwen3-patterns";

fn builder(model: &Path, adjust: impl FnOnce(&mut Settings)) -> EngineBuilder {
    let mut settings = Settings::default();
    settings.device.kind = DeviceKind::Cpu;
    settings.device.threads = Some(2);
    settings.cache.block_size = Some(16);
    settings.cache.blocks = Some(64);
    adjust(&mut settings);
    Engine::builder(model).settings(settings)
}

fn with_both(adjust: impl FnOnce(&mut Settings)) -> EngineBuilder {
    [ALL, PATTERNS]
        .into_iter()
        .fold(builder(&fixtures::path("qwen3"), adjust), |it, name| it.adapter(name, fixtures::path(name)))
}

fn room(change: impl FnOnce(&mut AdapterSettings)) -> Option<AdapterSettings> {
    let mut room = AdapterSettings::default();
    change(&mut room);
    Some(room)
}

fn quantising(scheme: &str) -> LoadOptions {
    let mut load = LoadOptions::default();
    load.quantization = Some(scheme.into());
    load
}

fn request(adapter: Option<&str>, prompt: &[u32], tokens: usize) -> Request {
    let mut request = Request::new(prompt.to_vec()).temperature(0.0).max_tokens(tokens).logprobs(0);
    request.adapter = adapter.map(Into::into);
    request.stopping.ignore_eos = true;
    request
}

fn logprobs(tokens: &[jumar::Token]) -> Vec<f32> {
    tokens.iter().filter_map(|token| Some(token.logprobs.as_ref()?.logprob)).collect()
}

fn score(engine: &Engine, adapter: Option<&str>, prompt: &[u32]) -> Vec<f32> {
    let mut request = request(adapter, prompt, 1);
    request.prompt_logprobs = Some(0);
    logprobs(&engine.generate(request).unwrap().wait().unwrap().choices.remove(0).scored_prompt.unwrap())
}

/// The log-probabilities of a reply for each of `adapters`, which are submitted together.
fn replies(engine: &Engine, adapters: &[Option<&str>]) -> Vec<Vec<f32>> {
    let prompt = &Expected::of(ALL).prompt[..37];
    let requests = adapters.iter().map(|&adapter| engine.prepare(request(adapter, prompt, 5)).unwrap());
    engine.submit(requests).unwrap().wait().unwrap().choices.iter().map(|choice| logprobs(&choice.tokens)).collect()
}

fn edited(fixture: &str, edit: impl FnOnce(&mut Tensors)) -> TempDir {
    let folder = fixtures::copy(fixture);
    edit_tensors(folder.path(), edit);
    folder
}

/// Multiplies each number of the tensors whose names hold `part`, by a factor that follows from its place.
fn scale(tensors: &mut Tensors, part: &str, factor: impl Fn(usize) -> f32) {
    for (_, tensor) in tensors.iter_mut().filter(|(name, _)| name.contains(part)) {
        edit_numbers(tensor, |numbers| numbers.iter_mut().enumerate().for_each(|(at, x)| *x *= factor(at)));
    }
}

#[test]
fn every_family_gives_the_numbers_of_peft_on_one_rank_and_on_several() {
    let layouts: [fn(&mut Settings); 2] = [
        |settings| settings.execution.mode = ExecutionMode::Eager,
        |settings| {
            settings.parallel.tensor_parallel = 2;
            settings.parallel.flashcomm = Switch::On;
            settings.execution.multi_stream = Switch::On;
        },
    ];
    for (model, adapter) in [
        ("qwen3", ALL),
        ("qwen3", PATTERNS),
        ("hybrid/qwen3.5", "adapters/qwen3.5"),
        ("hybrid/qwen3-next", "adapters/qwen3-next"),
    ] {
        let folder = fixtures::copy(model);
        let expected = Expected::of(adapter);
        for layout in layouts {
            let engine = builder(folder.path(), layout).adapter("a", fixtures::path(adapter)).build().unwrap();
            expected.assert_matches(&score(&engine, Some("a"), &expected.prompt), adapter);
        }
    }
}

#[test]
fn a_gguf_file_whose_rows_are_reordered_takes_an_adapter_in_the_order_of_transformers() {
    for name in ["llama3-biases", "qwen3.5"] {
        let adapter = format!("adapters/gguf-{name}");
        let expected = Expected::of(&adapter);
        let file = fixtures::path(&format!("gguf/{name}/model.gguf"));
        let engine = builder(&file, |_| {}).adapter("a", fixtures::path(&adapter)).build().unwrap();
        let [with, without] = [Some("a"), None].map(|it| expected.errors(&score(&engine, it, &expected.prompt)).median);
        assert!(with < 0.05 && without > 0.5, "{name}: {with} with the adapter, and {without} without");
    }
}

#[test]
fn an_adapter_follows_values_that_are_scaled_to_fit_the_cache() {
    let huge = 2f32.powi(20);
    let model = edited("qwen3", |tensors| {
        scale(tensors, "v_proj", |_| huge);
        scale(tensors, "o_proj", |_| huge.recip());
    });
    let adapter = edited(ALL, |tensors| {
        scale(tensors, "v_proj.lora_B", |_| huge);
        scale(tensors, "o_proj.lora_B", |_| huge.recip());
    });
    let engine = builder(model.path(), |_| {}).adapter("a", adapter.path()).build().unwrap();
    let expected = Expected::of(ALL);
    expected.assert_matches(&score(&engine, Some("a"), &expected.prompt), "rescaled values");
}

#[test]
fn an_adapter_follows_columns_that_are_balanced_for_four_bits() {
    // The same model and adapter, with every fourth input of a projection 8 times as large. Balancing undoes that.
    let large = |at: usize| if at.is_multiple_of(4) { 8.0 } else { 1.0 };
    let readers = ["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "down_proj"];
    let model = edited("qwen3", |tensors| {
        scale(tensors, "layernorm", large);
        scale(tensors, "up_proj", |at| large(at / 128));
        readers.iter().for_each(|reader| scale(tensors, reader, |at| 1.0 / large(at)));
    });
    let adapter = edited(ALL, |tensors| {
        scale(tensors, "up_proj.lora_B", |at| large(at / 4));
        readers.iter().for_each(|reader| scale(tensors, &format!("{reader}.lora_A"), |at| 1.0 / large(at)));
    });
    let quantised = builder(model.path(), |_| {}).load_options(quantising("w4a8"));
    let engine = quantised.clone().adapter("a", adapter.path()).build().unwrap();
    let (base, adapted) = (Expected::of("qwen3"), Expected::of(ALL));
    let of_base = base.errors(&score(&engine, None, &base.prompt)).median;
    let of_adapter = adapted.errors(&score(&engine, Some("a"), &adapted.prompt)).median;
    println!("{of_base} without the adapter, and {of_adapter} with it");
    assert!(of_adapter < 1.5 * of_base, "{of_base} without the adapter, and {of_adapter} with it");

    let saved = TempDir::new().unwrap();
    quantised.quantize(saved.path()).unwrap();
    let refusal = builder(saved.path(), |_| {}).adapter("a", adapter.path()).build().unwrap_err().to_string();
    assert!(refusal.contains("--quantization w4a8"), "{refusal}");
}

#[test]
fn a_rescaled_checkpoint_takes_only_adapters_that_were_trained_on_it() {
    let start = |model: &Path, adapter: &Path| builder(model, |_| {}).adapter("a", adapter).build();
    let smoothed = fixtures::copy("qwen3");
    let recipe = "stage:\n  modifiers:\n    SmoothQuantModifier: {smoothing_strength: 0.8}\n";
    std::fs::write(smoothed.path().join("recipe.yaml"), recipe).unwrap();
    let awq = fixtures::copy("quantized/awq-dense");
    for (model, method) in [(&smoothed, "SmoothQuant"), (&awq, "AWQ")] {
        let refusal = start(model.path(), &fixtures::path(ALL)).unwrap_err().to_string();
        assert!(refusal.contains(method) && refusal.contains("base_model_name_or_path"), "{refusal}");
    }
    let own = fixtures::copy(ALL);
    edit_json(&own.path().join("adapter_config.json"), |config| {
        config["base_model_name_or_path"] = json!(smoothed.path())
    });
    assert!(start(smoothed.path(), own.path()).unwrap().has_adapter("a"));
}

#[test]
fn no_bit_depends_on_company_chunks_threads_or_the_cache() {
    let choices = [None, Some(ALL), Some(PATTERNS)];
    for scheme in ["none", "w4a8"] {
        let start = |builder: EngineBuilder| builder.load_options(quantising(scheme)).build().unwrap();
        let plain = replies(&start(builder(&fixtures::path("qwen3"), |_| {})), &[None]);
        let engine = start(with_both(|settings| {
            settings.device.threads = Some(1);
            settings.cache.prefix_caching = false;
        }));
        let alone = choices.map(|choice| replies(&engine, &[choice]).remove(0));
        assert!(alone[0] == plain[0] && alone[0] != alone[1] && alone[1] != alone[2]);

        for max_active in [1, 2] {
            let engine = start(with_both(|settings| {
                settings.scheduling.max_step_tokens = Some(23);
                settings.adapters = room(|room| room.max_active = max_active);
            }));
            assert_eq!(replies(&engine, &choices.repeat(2)), [alone.clone(), alone.clone()].concat());
        }
    }
}

#[test]
fn drafts_change_no_bit_even_if_the_adapter_follows_balanced_columns() {
    for (head, adapter) in [("drafts/eagle3", ALL), ("drafts/mtp-dense", "adapters/qwen3.5")] {
        let headed = Headed::of(head);
        let [with, without] = [Some(headed.drafts()), None].map(|drafts| {
            let builder = builder(headed.model.path(), |settings| settings.scheduling.drafts = drafts);
            let engine =
                builder.load_options(quantising("w4a8")).adapter("a", fixtures::path(adapter)).build().unwrap();
            replies(&engine, &[Some("a"), None])
        });
        assert_eq!(with, without, "{head}");
    }
}

#[test]
fn a_name_that_is_given_to_another_adapter_brings_neither_its_cache_nor_its_requests() {
    let engine = with_both(|settings| settings.parallel.data_parallel = 2).build().unwrap();
    let wanted = replies(&engine, &[Some(PATTERNS)]);
    assert!(engine.unload_adapter(PATTERNS) && !engine.unload_adapter(PATTERNS));
    assert!(matches!(
        engine.prepare(request(Some(PATTERNS), &[5], 1)),
        Err(Error::InvalidRequest { field: "model", .. })
    ));

    let before = replies(&engine, &[Some(ALL)]);
    let prepared = engine.prepare(request(Some(ALL), &Expected::of(ALL).prompt[..37], 5)).unwrap();
    assert!(engine.load_adapter(ALL, fixtures::path(PATTERNS)).is_err());
    assert!(engine.replace_adapter(ALL, fixtures::path("qwen3")).is_err());
    engine.replace_adapter(ALL, fixtures::path(PATTERNS)).unwrap();
    assert_eq!(replies(&engine, &[Some(ALL)]), wanted);
    assert_eq!(logprobs(&engine.submit([prepared]).unwrap().wait().unwrap().choices[0].tokens), before[0]);
}

#[test]
fn an_adapter_changes_embeddings_whatever_class_it_was_trained_on() {
    let headless = edited(ALL, |tensors| {
        *tensors = std::mem::take(tensors)
            .into_iter()
            .map(|(name, it)| (name.replace("model.layers", "layers"), it))
            .collect();
    });
    let mut load = LoadOptions::default();
    load.task = Task::Embed;
    let engine = with_both(|_| {}).adapter("headless", headless.path()).load_options(load).build().unwrap();
    let [base, all, headless] = [None, Some(ALL), Some("headless")].map(|adapter| {
        let mut request = jumar::EmbedRequest::new(["a text"]);
        request.options.adapter = adapter.map(Into::into);
        engine.embed(request).unwrap().wait().unwrap().vectors
    });
    assert!(base != all && all == headless);
}

#[test]
fn what_cannot_be_applied_is_named() {
    const LAYER: &str = "base_model.model.model.layers.0";
    let engine = builder(&fixtures::path("qwen3"), |settings| settings.adapters = room(|_| {})).build().unwrap();
    let refusal = |folder: &Path| engine.load_adapter("a", folder).unwrap_err().to_string();
    let factor = format!("{LAYER}.mlp.up_proj.lora_A.weight");
    for (extra, words) in [
        (format!("{LAYER}.mlp.up_proj.lora_magnitude_vector"), "DoRA"),
        ("base_model.model.model.embed_tokens.lora_embedding_A".into(), "added tokens"),
        ("base_model.model.lm_head.lora_A.weight".into(), "lm_head"),
        (format!("{LAYER}.mlp.experts.3.up_proj.lora_A.weight"), "experts.3.up_proj"),
        (format!("{LAYER}.self_attn.q_proj.base_layer.bias"), "bias"),
        (format!("{LAYER}0.mlp.up_proj.lora_A.weight"), "layers.00"),
    ] {
        let folder = edited(ALL, |tensors| drop(tensors.insert(extra, tensors[&factor].clone())));
        assert!(refusal(folder.path()).contains(words), "{}", refusal(folder.path()));
    }
    assert!(refusal(edited(ALL, |tensors| drop(tensors.remove(&factor))).path()).contains(&factor));
    assert!(refusal(edited(ALL, |tensors| scale(tensors, "k_proj", |_| f32::NAN)).path()).contains("NaN"));
    assert!(refusal(&fixtures::path("adapters/gguf-llama3-biases")).contains("shape"));
    let too_high = fixtures::copy(ALL);
    edit_json(&too_high.path().join("adapter_config.json"), |config| config["r"] = json!(32));
    assert!(refusal(too_high.path()).contains("--max-lora-rank"));
    assert!(engine.adapters().is_empty());

    let with_room =
        |change: fn(&mut AdapterSettings)| with_both(|it| it.adapters = room(change)).build().unwrap_err().to_string();
    assert!(
        with_room(|room| room.modules = Some(vec!["qkv_proj".into()])).contains("--lora-target-modules leaves out")
    );
    assert!(with_room(|room| room.modules = Some(vec!["lm_head".into()])).contains("lm_head"));
    assert!(with_room(|room| room.max_loaded = Some(1)).contains("--max-cpu-loras"));
}
