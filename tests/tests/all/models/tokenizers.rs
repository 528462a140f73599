//! A tokenizer's files, in every form that transformers has saved, give the tokens that transformers gives.

use std::fs;

use jumar::{LoadOptions, Tokenizer};
use jumar_tests::fixtures;
use serde_json::{Value, json};
use tempfile::TempDir;

fn open(files: &Value) -> Tokenizer {
    let folder = TempDir::new().unwrap();
    for (name, content) in files.as_object().unwrap() {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content.as_str().map_or_else(|| content.to_string(), String::from)).unwrap();
    }
    Tokenizer::open(folder.path(), &LoadOptions::default()).unwrap()
}

fn cases() -> Value {
    jumar_models::read_json(&fixtures::path("tokenizers.json")).unwrap()
}

#[test]
fn every_form_of_folder_gives_the_tokens_and_the_text_of_transformers() {
    let mut differences = Vec::new();
    for (name, case) in cases().as_object().unwrap() {
        let tokenizer = open(&case["files"]);
        for (key, expected) in case["config"].as_object().unwrap() {
            let found = tokenizer.config().get(key).unwrap_or(&Value::Null);
            if found != expected {
                differences.push(format!("{name}: {key} is {found}, not {expected}"));
            }
        }
        for expected in case["prompts"].as_array().unwrap() {
            let prompt = expected["prompt"].as_str().unwrap();
            let tokens = tokenizer.encode(prompt, true).unwrap();
            let found = json!({"prompt": prompt, "tokens": tokens, "text": tokenizer.decode(&tokens, true)});
            if found != *expected {
                differences.push(format!("{name}: {found}, not {expected}"));
            }
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[test]
fn an_added_token_that_the_config_leaves_out_is_kept() {
    let mut files = cases()["qwen2: flags of the config win"]["files"].take();
    let id = open(&files).id("<b>").unwrap();
    files["tokenizer_config.json"]["added_tokens_decoder"].as_object_mut().unwrap().remove(&id.to_string()).unwrap();
    assert_eq!(open(&files).encode("<b>", true).unwrap(), [id]);
}

#[test]
fn templates_in_files_replace_those_of_the_config() {
    let mut files = cases()["plain: flags of the config win"]["files"].take();
    files["tokenizer_config.json"]["chat_template"] = "configured".into();
    files["additional_chat_templates/tool_use.jinja"] = "tools".into();
    files["additional_chat_templates/._tool_use.jinja"] = "\0".into();
    let with_default =
        |source| json!([{"name": "default", "template": source}, {"name": "tool_use", "template": "tools"}]);
    assert_eq!(open(&files).config()["chat_template"], with_default("configured"));
    files["chat_template.jinja"] = "own".into();
    assert_eq!(open(&files).config()["chat_template"], with_default("own"));
}
