//! `Engine::embed` gives the vectors of sentence-transformers, however the work is divided.

use std::path::Path;

use jumar::{
    CacheType, EmbedRequest, Embeddings, Engine, Error, ExecutionMode, LoadOptions, PromptLookup, Settings, Switch,
    Task,
};
use jumar_tests::fixtures::{self, ExpectedVectors, edit_json};
use serde_json::json;

use super::{builder, shared};

const DENSE: &str = "embedding/qwen3";
const MOE: &str = "embedding/qwen3-moe";

fn start(fixture: &str, adjust: impl FnOnce(&mut Settings)) -> Engine {
    builder(fixture, adjust).build().unwrap()
}

fn start_in(folder: &Path, task: Task) -> jumar::Result<Engine> {
    let mut load = LoadOptions::default();
    load.task = task;
    builder(folder.to_str().unwrap(), |_| {}).load_options(load).build()
}

fn embed(engine: &Engine, request: impl Into<EmbedRequest>) -> Embeddings {
    engine.embed(request).unwrap().wait().unwrap()
}

fn field(error: Error) -> &'static str {
    match error {
        Error::InvalidRequest { field, .. } => field,
        other => panic!("{other:?}"),
    }
}

#[test]
fn vectors_are_those_of_sentence_transformers_on_one_rank_and_on_several() {
    let layouts: [fn(&mut Settings); 4] = [
        |_| {},
        |settings| settings.parallel.pipeline_parallel = 2,
        |settings| {
            settings.parallel.tensor_parallel = 2;
            settings.parallel.flashcomm = Switch::On;
        },
        |settings| {
            settings.parallel.tensor_parallel = 2;
            settings.parallel.data_parallel = 2;
            settings.parallel.expert_parallel = true;
        },
    ];
    for fixture in [DENSE, MOE] {
        let expected = ExpectedVectors::of(fixture);
        for layout in layouts {
            let engine = start(fixture, layout);
            let embeddings = embed(&engine, expected.texts.clone());
            expected.assert_matches(&embeddings.vectors, 1.0);
            assert_eq!(embeddings.usage.prompt_tokens, expected.tokens);
            assert_eq!(engine.info().embedding_width, Some(embeddings.vectors[0].len()));
        }
    }
}

#[test]
fn no_bit_depends_on_company_chunks_mode_or_the_cache() {
    let texts = ExpectedVectors::of(MOE).texts;
    let together = embed(&start(MOE, |settings| settings.cache.prefix_caching = false), texts.clone());
    let engine = start(MOE, |settings| {
        settings.scheduling.max_step_tokens = Some(7);
        settings.execution.mode = ExecutionMode::Eager;
    });
    let alone: Vec<Embeddings> = texts.iter().map(|text| embed(&engine, [text.as_str()])).collect();
    assert!(alone[4].usage.cached_tokens > 0);
    assert_eq!(alone.into_iter().flat_map(|embeddings| embeddings.vectors).collect::<Vec<_>>(), together.vectors);

    let mut salted = EmbedRequest::new([texts[4].as_str()]);
    salted.options.cache_salt = Some("another tenant".into());
    assert_eq!(embed(&engine, salted).usage.cached_tokens, 0);
}

#[test]
fn a_prompt_may_fill_the_context_and_bad_ones_are_refused() {
    let engine = start(DENSE, |settings| {
        settings.cache.max_model_len = Some(64);
        settings.cache.bytes = None;
        settings.cache.blocks = Some(2);
    });
    assert_eq!(embed(&engine, [vec![5; 64], vec![6; 64], vec![7]]).vectors.len(), 3);
    for prompts in [vec![vec![5; 65]], vec![vec![5], vec![]], vec![vec![384]], vec![]] {
        assert_eq!(field(engine.embed(prompts).unwrap_err()), "prompt");
    }
    assert_eq!(engine.stats()[0].prompt_tokens, 129);
}

#[test]
fn an_engine_either_embeds_or_generates() {
    assert_eq!(field(start(DENSE, |_| {}).generate("a").unwrap_err()), "model");
    assert_eq!(field(shared().embed(["a"]).unwrap_err()), "model");
    for fixture in [DENSE, MOE] {
        let refusal = start_in(&fixtures::path(fixture), Task::Generate).unwrap_err().to_string();
        assert!(refusal.contains("without a head"), "{refusal}");
    }
    let drafting = builder(DENSE, |settings| settings.scheduling.prompt_lookup = Some(PromptLookup::default()));
    assert!(drafting.build().unwrap_err().to_string().contains("prompt_lookup"));
}

#[test]
fn a_generating_model_embeds_when_told_to_and_its_plans_have_no_head() {
    let engine = start_in(&fixtures::path("qwen3"), Task::Embed).unwrap();
    let length: f32 = embed(&engine, ["a"]).vectors[0].iter().map(|x| x * x).sum();
    assert!((length - 1.0).abs() < 1e-5);

    let options = jumar_models::OpenOptions { task: jumar_models::Task::Embed, ..Default::default() };
    let graph = jumar_models::Model::open(fixtures::path("qwen3").to_str().unwrap(), &options).unwrap().graph();
    assert!(graph.values.iter().all(|value| value.name != "logits"));
    assert!(graph.weights.iter().all(|weight| weight.name != "lm_head"));
}

#[test]
fn pooling_that_we_do_not_compute_is_named() {
    let refusal = |change: &dyn Fn(&Path)| {
        let folder = fixtures::copy(DENSE);
        change(folder.path());
        start_in(folder.path(), Task::Auto).unwrap_err().to_string()
    };
    let write = |file: &str, json: serde_json::Value| {
        refusal(&|folder| std::fs::write(folder.join(file), json.to_string()).unwrap())
    };
    let modules =
        |path: &str, last: &str| json!([{"type": "Transformer"}, {"type": "Pooling", "path": path}, {"type": last}]);
    assert!(write("1_Pooling/config.json", json!({"pooling_mode": "cls"})).contains("cls"));
    assert!(write("sentence_bert_config.json", json!({"do_lower_case": true})).contains("do_lower_case"));
    let prompted = json!({"default_prompt_name": "query", "prompts": {"query": "Find: "}});
    assert!(write("config_sentence_transformers.json", prompted).contains("default_prompt_name"));
    assert!(write("modules.json", modules("1_Pooling", "Dense")).contains("Dense"));
    assert!(write("modules.json", modules("../1_Pooling", "Normalize")).contains("outside"));
    let also_mean = |folder: &Path| {
        edit_json(&folder.join("1_Pooling/config.json"), |settings| settings["pooling_mode_mean_tokens"] = true.into());
    };
    assert!(refusal(&also_mean).contains("mean_tokens"));
}

#[test]
fn a_quantised_copy_still_embeds() {
    let mut load = LoadOptions::default();
    load.quantization = Some("w8a8".into());
    let quantising = builder(DENSE, |_| {}).load_options(load);
    let copy = tempfile::tempdir().unwrap();
    quantising.quantize(copy.path()).unwrap();

    let expected = ExpectedVectors::of(DENSE);
    let vectors = embed(&start_in(copy.path(), Task::Auto).unwrap(), expected.texts.clone()).vectors;
    assert_eq!(vectors, embed(&quantising.build().unwrap(), expected.texts.clone()).vectors);
    // Another type of cache rounds the matmuls' inputs another way, and the worst text's error is a matter of luck.
    let in_floats = builder(copy.path().to_str().unwrap(), |settings| settings.cache.dtype = CacheType::Float16);
    expected.assert_matches(&embed(&in_floats.build().unwrap(), expected.texts.clone()).vectors, 5.0);
}
