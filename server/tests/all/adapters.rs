//! Adapters as models of the server.

use std::net::TcpListener;

use jumar_tests::fixtures;
use serde_json::{Value, json};

use crate::support::{COMPLETIONS, Server, refusal, serve, wait_for};

pub const LOAD: &str = "/v1/load_lora_adapter";
const UNLOAD: &str = "/v1/unload_lora_adapter";

/// The flags that load `adapters/qwen3-all` under the name `all`.
pub fn modules() -> String {
    format!("--enable-lora --lora-modules all={}", fixtures::path("adapters/qwen3-all").display())
}

/// The body that loads the other adapter for `qwen3` under that name.
pub fn other(name: &str, in_place: bool) -> Value {
    json!({"lora_name": name, "lora_path": fixtures::path("adapters/qwen3-patterns"), "load_inplace": in_place})
}

pub fn question(model: &str) -> Value {
    json!({"model": model, "prompt": "Hello", "temperature": 0, "logprobs": 0, "max_tokens": 3})
}

#[test]
fn an_adapter_is_a_model_and_cannot_be_changed_by_default() {
    let server = Server::fixture("qwen3", &modules());
    let models = server.get("/v1/models").json()["data"].take();
    assert_eq!([&models[0]["id"], &models[1]["id"], &models[1]["parent"]], ["m", "all", "m"]);
    assert_eq!(server.get("/v1/models/all").json(), models[1]);
    let [base, all] = ["m", "all"].map(|model| server.post(COMPLETIONS, question(model)).json());
    assert!(all["model"] == "all" && all["choices"] != base["choices"]);
    server.post(COMPLETIONS, question("none")).error(404);
    server.post(LOAD, other("b", false)).error(404);
    server.post(UNLOAD, json!({"lora_name": "all"})).error(404);
    let named_alike = format!("{} --served-model-name all", modules());
    assert!(refusal(&mut serve(fixtures::path("qwen3"), &named_alike)).contains("own name"));
}

#[test]
fn adapters_come_and_go_when_that_is_switched_on() {
    let server =
        Server::start(serve(fixtures::path("qwen3"), &modules()).env("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "True"));
    let reply = |model| server.post(COMPLETIONS, question(model)).json()["choices"].take();
    assert!(server.post(LOAD, other("b", false)).text().starts_with("Success"));
    assert_ne!(reply("all"), reply("b"));
    for name in ["all", "m", ""] {
        assert_eq!(server.post(LOAD, other(name, false)).error(400)["param"], "lora_name");
    }
    let missing = json!({"lora_name": "c", "lora_path": fixtures::path("qwen3")});
    assert_eq!(server.post(LOAD, missing).error(400)["param"], "lora_path");
    assert_eq!(server.post(LOAD, other("all", true)).status, 200);
    assert_eq!(reply("all"), reply("b"));
    assert_eq!([(); 2].map(|()| server.post(UNLOAD, json!({"lora_name": "b"})).status), [200, 404]);
    server.post(COMPLETIONS, question("b")).error(404);
}

#[test]
fn requests_are_served_while_more_loads_than_there_are_threads_wait_for_a_silent_hub() {
    let hub = TcpListener::bind("127.0.0.1:0").unwrap();
    hub.set_nonblocking(true).unwrap();
    let cache = tempfile::tempdir().unwrap();
    let mut command = serve(fixtures::path("qwen3"), &modules());
    command.env("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1").env("HF_HUB_OFFLINE", "0").env("no_proxy", "127.0.0.1");
    command.env("HF_ENDPOINT", format!("http://{}", hub.local_addr().unwrap())).env("HF_HOME", cache.path());
    let server = Server::start(&mut command);
    let body = json!({"lora_name": "b", "lora_path": "owner/adapter"});
    let _loads: Vec<_> = (0..40).map(|_| server.raw_post(LOAD, &body)).collect();
    let _download = wait_for("a download", || hub.accept().ok());
    assert_eq!(server.post(COMPLETIONS, question("all")).json()["model"], "all");
}
