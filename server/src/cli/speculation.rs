//! Translates vLLM's `--speculative-config`. Each of its keys sets something, is refused, or is noted as having no effect.

use jumar::{DraftSource, Drafts, PromptLookup, SchedulingSettings};
use serde_json::Value;

use super::members::count;
use super::notes::Notes;
use super::values::Object;

const METHODS: &str = "the methods are mtp, eagle3, draft_model and ngram";

/// Sets the drafts that `config` asks for.
pub(super) fn apply(config: &Object, settings: &mut SchedulingSettings, notes: &mut Notes) -> Result<(), String> {
    let mut keys = Keys(config.iter().filter(|(_, value)| !value.is_null()).collect());
    let method = keys.text("method")?;
    let model = keys.text("model")?;
    let draft_tokens = keys.count("num_speculative_tokens")?;
    refuse_other_outputs(config)?;

    let summary = if matches!(method.or(model), Some("ngram" | "[ngram]" | "ngram_gpu")) {
        let lookup = lookup(draft_tokens, &mut keys)?;
        settings.prompt_lookup = Some(lookup);
        format!("{} tokens, after a match of {} to {}", lookup.draft_tokens, lookup.min_match, lookup.max_match)
    } else {
        let (source, description) = source(method, model)?;
        let mut drafts = Drafts::new(source);
        drafts.draft_tokens = draft_tokens.unwrap_or(drafts.draft_tokens);
        drafts.quantization = keys.text("quantization")?.map(str::to_owned);
        if drafts.source != DraftSource::Mtp {
            drafts.revision = keys.text("revision")?.map(str::to_owned);
        } else if model.is_some() {
            notes.warnings.push("--speculative-config model has no effect here: the head is the served model's".into());
        }
        let summary = format!("{} tokens, from {description}", drafts.draft_tokens);
        settings.drafts = Some(drafts);
        summary
    };
    notes.translations.push(format!("--speculative-config became drafts of up to {summary}"));
    for (key, _) in keys.0 {
        let reason = reason(key).map_or(String::new(), |reason| format!(": {reason}"));
        notes.warnings.push(format!("--speculative-config {key} has no effect here{reason}"));
    }
    Ok(())
}

/// The members that have not been read.
struct Keys<'a>(Vec<(&'a String, &'a Value)>);

impl<'a> Keys<'a> {
    fn take(&mut self, key: &str) -> Option<&'a Value> {
        let index = self.0.iter().position(|(name, _)| *name == key)?;
        Some(self.0.remove(index).1)
    }

    fn text(&mut self, key: &str) -> Result<Option<&'a str>, String> {
        let text = |value: &'a Value| value.as_str().ok_or_else(|| format!("{key}: expected a string, not {value}"));
        self.take(key).map(text).transpose()
    }

    fn count(&mut self, key: &str) -> Result<Option<usize>, String> {
        self.take(key).map(|value| count(value).map_err(|expected| format!("{key}: {expected}"))).transpose()
    }
}

/// Some ways of accepting drafts change what is generated on purpose, which Jumar never does.
fn refuse_other_outputs(config: &Object) -> Result<(), String> {
    match config.get("rejection_sample_method").and_then(Value::as_str) {
        Some(method @ ("synthetic" | "fly")) => Err(format!(
            "rejection_sample_method {method:?} is not supported: a draft is accepted only where the model samples it"
        )),
        _ => Ok(()),
    }
}

fn lookup(draft_tokens: Option<usize>, keys: &mut Keys) -> Result<PromptLookup, String> {
    let min = keys.count("prompt_lookup_min")?;
    let max = keys.count("prompt_lookup_max")?;
    let mut lookup = PromptLookup::default();
    lookup.draft_tokens = draft_tokens.unwrap_or(lookup.draft_tokens);
    lookup.max_match = max.unwrap_or(lookup.max_match.max(min.unwrap_or(0)));
    lookup.min_match = min.unwrap_or(lookup.min_match.min(lookup.max_match));
    if lookup.min_match > lookup.max_match {
        return Err("prompt_lookup_min is above prompt_lookup_max".to_owned());
    }
    Ok(lookup)
}

/// The network that drafts, and a few words for it.
fn source(method: Option<&str>, model: Option<&str>) -> Result<(DraftSource, String), String> {
    match (method, model) {
        // vLLM also takes the `model_type` of each family's head, such as `qwen3_5_mtp`, for "mtp".
        (Some(method), _) if method == "mtp" || method.ends_with("_mtp") => {
            Ok((DraftSource::Mtp, "the model's MTP head".into()))
        }
        (Some("eagle3"), Some(model)) => Ok((DraftSource::Eagle3(model.into()), format!("the EAGLE-3 head {model}"))),
        (Some("draft_model"), Some(model)) => Ok((DraftSource::Model(model.into()), format!("the model {model}"))),
        (None, Some(model)) => Ok((DraftSource::Detect(model.into()), model.into())),
        (Some(method @ ("eagle3" | "draft_model")), None) => {
            Err(format!("the method {method} needs a \"model\", which is a folder or a hub id"))
        }
        (Some(method), _) => Err(format!("the method {method:?} is not supported; {METHODS}")),
        (None, None) => Err(format!("name a method, as in {{\"method\": \"mtp\"}}; {METHODS}")),
    }
}

/// Why Jumar has no use for one of vLLM's keys.
fn reason(key: &str) -> Option<&'static str> {
    Some(match key {
        "enforce_eager" => "drafts run as --execution-mode says",
        "draft_tensor_parallel_size" | "tensor_parallel_size" => "a drafter is split over the same ranks as the model",
        "max_model_len" | "num_speculative_tokens_per_batch_size" | "disable_by_batch_size" => {
            "the scheduler drafts less by itself wherever drafts do not pay"
        }
        "draft_sample_method" | "rejection_sample_method" => {
            "a draft is the likeliest token, and is accepted where the model samples it"
        }
        "kv_cache_dtype" => "a drafter's cache has the type of the model's",
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(config: Value) -> Result<(Drafts, Vec<String>), String> {
        let mut settings = SchedulingSettings::default();
        let mut notes = Notes::default();
        apply(config.as_object().unwrap(), &mut settings, &mut notes)?;
        Ok((settings.drafts.unwrap(), notes.warnings))
    }

    #[test]
    fn every_spelling_of_a_method_finds_its_source() {
        let source = |config| read(config).unwrap().0.source;
        for method in ["mtp", "qwen3_5_mtp", "qwen3_next_mtp", "deepseek_mtp"] {
            assert_eq!(source(json!({ "method": method })), DraftSource::Mtp);
        }
        assert_eq!(source(json!({ "method": "eagle3", "model": "a/b" })), DraftSource::Eagle3("a/b".into()));
        assert_eq!(source(json!({ "method": "draft_model", "model": "a/b" })), DraftSource::Model("a/b".into()));
        assert_eq!(source(json!({ "method": null, "model": "a/b" })), DraftSource::Detect("a/b".into()));
    }

    #[test]
    fn each_key_is_used_or_noted() {
        let config = json!({
            "model": "a/b", "num_speculative_tokens": "2", "revision": "v1", "quantization": "w8a8",
            "enforce_eager": true, "prompt_lookup_max": 4,
        });
        let (drafts, warnings) = read(config).unwrap();
        assert_eq!((drafts.draft_tokens, drafts.revision.unwrap()), (2, "v1".into()));
        assert_eq!(drafts.quantization.unwrap(), "w8a8");
        let keys: Vec<&str> = warnings.iter().map(|warning| warning.split(' ').nth(1).unwrap()).collect();
        assert_eq!(keys, ["enforce_eager", "prompt_lookup_max"]);
        assert_eq!(read(json!({ "method": "mtp", "model": "a/b", "revision": "v1" })).unwrap().1.len(), 2);
    }

    #[test]
    fn what_cannot_be_done_is_refused_by_name() {
        for (config, words) in [
            (json!({ "method": "dflash", "model": "a/b" }), "\"dflash\" is not supported"),
            (json!({ "method": "eagle3" }), "needs a \"model\""),
            (json!({ "method": "mtp", "num_speculative_tokens": 0 }), "num_speculative_tokens"),
            (json!({ "method": "mtp", "rejection_sample_method": "synthetic" }), "\"synthetic\" is not supported"),
            (json!({ "model": 3 }), "model: expected a string"),
            (json!({}), "name a method"),
        ] {
            let error = read(config).unwrap_err();
            assert!(error.contains(words), "{error}");
        }
    }
}
