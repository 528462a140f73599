//! The routes of a model that embeds, and of a reranker.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jumar_tests::fixtures::ExpectedVectors;
use serde_json::{Value, json};

use crate::support::{COMPLETIONS, Server, list, with};

const EMBEDDINGS: &str = "/v1/embeddings";

fn vector(server: &Server, body: Value) -> Vec<f32> {
    list(&server.post(EMBEDDINGS, body).json()["data"][0]["embedding"])
}

#[test]
fn an_embedding_model_is_known_by_its_files_and_answers_in_every_form() {
    let server =
        Server::fixture("embedding/qwen3", r#"--max-model-len 512 --hf-overrides {"matryoshka_dimensions":[8]}"#);
    let expected = ExpectedVectors::of("embedding/qwen3");
    let reply = server.post(EMBEDDINGS, json!({"input": expected.texts})).json();
    let vectors: Vec<Vec<f32>> = list::<Value>(&reply["data"]).iter().map(|item| list(&item["embedding"])).collect();
    expected.assert_matches(&vectors, 1.0);
    assert_eq!(reply["usage"]["total_tokens"], expected.tokens);
    assert_eq!(server.metric_where("request_success_total", "stop"), vectors.len() as f64);

    let packed = server.post(EMBEDDINGS, json!({"input": "a", "encoding_format": "base64"})).json();
    let bytes = BASE64_STANDARD.decode(packed["data"][0]["embedding"].as_str().unwrap()).unwrap();
    assert_eq!(Vec::from_iter(bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word))), vectors[0]);
    let short = vector(&server, json!({"input": "a", "dimensions": 8}));
    assert!(short.len() == 8 && (short.iter().map(|x| x * x).sum::<f32>() - 1.0).abs() < 1e-5);

    // What is left of each text is "a", and the closing token that the model pools.
    let filler = "\nmore".repeat(600);
    assert_eq!(vector(&server, json!({"input": format!("a{filler}"), "truncate_prompt_tokens": 2})), vectors[0]);
    let from_the_left =
        json!({"input": format!("{filler}\na"), "truncate_prompt_tokens": 2, "truncation_side": "left"});
    assert_eq!(vector(&server, from_the_left), vectors[0]);
    let filled = server.post(EMBEDDINGS, json!({"input": filler, "truncate_prompt_tokens": -1})).json();
    assert_eq!(filled["usage"]["prompt_tokens"], 512);

    for (field, value) in [
        ("input", json!(filler)),
        ("input", json!(["a", ""])),
        ("input", json!([])),
        ("dimensions", json!(9)),
        ("encoding_format", json!("bytes")),
        ("embed_dtype", json!("float16")),
    ] {
        assert_eq!(
            server.post(EMBEDDINGS, with(json!({"input": "a"}), json!({field: value}))).error(400)["param"],
            field
        );
    }
    assert_eq!(server.post(COMPLETIONS, json!({"prompt": "a"})).error(400)["param"], "model");
}

#[test]
fn a_reranker_ranks_what_it_scores() {
    let overrides = r#"{"architectures":["Qwen3ForSequenceClassification"],"classifier_from_token":["n","y"],"is_original_qwen3_reranker":true}"#;
    let server = Server::fixture("qwen3", &format!("--runner pooling --hf_overrides {overrides}"));
    let documents = [" It snows.", " No.", " Two and two."];
    let scores = |body: Value| -> Vec<f64> {
        list::<Value>(&server.post("/v1/score", body).json()["data"])
            .iter()
            .map(|it| it["score"].as_f64().unwrap())
            .collect()
    };
    let wanted = scores(json!({"text_1": "Cold?", "text_2": documents}));
    let logit = scores(json!({"queries": ["Cold?"], "documents": documents[0], "use_activation": false}))[0];
    assert!((1.0 / (1.0 + (-logit).exp()) - wanted[0]).abs() < 1e-6);

    let mut order = [0, 1, 2];
    order.sort_by(|&a, &b| wanted[b].total_cmp(&wanted[a]));
    let best = |at: usize| json!({"index": at, "document": {"text": documents[at]}, "relevance_score": wanted[at]});
    let body = json!({"query": "Cold?", "documents": documents.map(|text| json!({"text": text})), "top_n": 2});
    for path in ["/rerank", "/v1/rerank", "/v2/rerank"] {
        assert_eq!(server.post(path, body.clone()).json()["results"], json!([best(order[0]), best(order[1])]));
    }
    let bare = server.post("/v1/rerank", with(body, json!({"return_documents": false}))).json();
    assert_eq!(bare["results"][0].get("document"), None);

    server.post("/v1/score", json!({"text_1": ["a", "b"], "text_2": documents})).error(400);
    server.post("/v1/rerank", json!({"query": "a", "documents": []})).error(400);
    assert_eq!(server.post(EMBEDDINGS, json!({"input": "a"})).error(400)["param"], "model");
}
