//! `Engine::score` gives a reranker's "yes" against its "no" without logits, or the cosine of two embeddings.

use std::path::Path;

use jumar::{Engine, EngineBuilder, Limits, LoadOptions, Request, ScoreRequest, Task};
use jumar_tests::fixtures;
use serde_json::{Value, json};

use super::{builder, builder_at, reply};

const QUERY: &str = "Is it cold?";
const DOCUMENTS: [&str; 3] = [" It snows.", " 北京 is far.", " No."];

fn reranker(model: &Path, tokens: Value) -> EngineBuilder {
    let mut load = LoadOptions::default();
    load.config_overrides.insert("architectures".into(), json!(["Qwen3ForSequenceClassification"]));
    load.config_overrides.insert("classifier_from_token".into(), tokens);
    builder_at(model, |_| {}).load_options(load)
}

fn scores(engine: &Engine, request: ScoreRequest) -> Vec<f32> {
    engine.score(request).unwrap().wait().unwrap().scores
}

#[test]
fn a_score_is_the_sigmoid_of_two_logits_difference() {
    for (model, tolerance) in [("qwen3", 1e-3), ("gguf/qwen3/model.gguf", 0.02)] {
        let model = fixtures::path(model);
        let generating = builder_at(&model, |_| {}).build().unwrap();
        let logprob = |document: &str, answer: &str| {
            let mut prompt = generating.tokenize(format!("{QUERY}{document}")).unwrap();
            prompt.extend(generating.tokenizer().id(answer));
            let mut request = Request::new(prompt).max_tokens(1);
            request.prompt_logprobs = Some(0);
            reply(&generating, request).scored_prompt.unwrap().pop().unwrap().logprobs.unwrap().logprob
        };
        let engine = reranker(&model, json!(["n", "y"])).build().unwrap();
        assert_eq!((engine.info().task, engine.info().embedding_width), (Task::Score, None));
        for (document, score) in DOCUMENTS.into_iter().zip(scores(&engine, ScoreRequest::new(QUERY, DOCUMENTS))) {
            let wanted = 1.0 / (1.0 + (logprob(document, "n") - logprob(document, "y")).exp());
            assert!((score - wanted).abs() < tolerance, "{score} where the logits give {wanted}");
        }
    }
}

#[test]
fn a_template_writes_the_pair_and_a_long_document_can_be_cut() {
    let start = || reranker(&fixtures::path("qwen3"), json!(["n", "y"]));
    let plain = start().build().unwrap();
    let template = "{{ instruction }}{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}";
    let mut request = ScoreRequest::new("a", ["b".to_owned() + &" and more".repeat(3000)]);
    request.template_arguments.insert("instruction".into(), "Judge. ".into());
    request.max_document_tokens = Some(1);
    assert!(plain.score(request.clone()).unwrap_err().to_string().contains("--chat-template"));
    let found = scores(&start().chat_template(template).build().unwrap(), request);
    assert_eq!(found, scores(&plain, ScoreRequest::new("Judge. query:a;", ["document:b;"])));
}

#[test]
fn an_embedding_model_scores_by_the_cosine() {
    let mut limits = Limits::default();
    limits.prompts = 2;
    let engine = builder("embedding/qwen3", |_| {}).limits(limits).build().unwrap();
    assert!(engine.score(ScoreRequest::new(QUERY, DOCUMENTS)).is_err_and(|error| error.to_string().contains("1 to 2")));
    let vectors = engine.embed([QUERY, DOCUMENTS[0]]).unwrap().wait().unwrap().vectors;
    let cosine: f32 = vectors[0].iter().zip(&vectors[1]).map(|(a, b)| a * b).sum();
    let found = scores(&engine, ScoreRequest::new(QUERY, [DOCUMENTS[0], QUERY]));
    assert!((found[0] - cosine).abs() < 1e-5 && (found[1] - 1.0).abs() < 1e-5, "{found:?}");
}

#[test]
fn a_reranker_that_cannot_give_one_score_is_refused() {
    for (tokens, words) in [
        (json!(["a", "b", "c"]), "two tokens"),
        (json!(["n", "no such token"]), "no such token"),
        (Value::Null, "score.weight"),
    ] {
        let refusal = reranker(&fixtures::path("qwen3"), tokens).build().unwrap_err().to_string();
        assert!(refusal.contains(words), "{refusal}");
    }
}
