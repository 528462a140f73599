//! Rewrites the spellings that vLLM's parser allows into the one that clap knows.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use clap::Arg;
use serde_json::Value;

use super::values::{Object, object};
use super::vocabulary::Vocabulary;

/// vLLM's short flags, most of which have more letters than clap allows.
const SHORT_FLAGS: &[(&str, &str)] = &[
    ("-ac", "attention-config"),
    ("-asc", "api-server-count"),
    ("-cc", "compilation-config"),
    ("-dc", "diffusion-config"),
    ("-dcp", "decode-context-parallel-size"),
    ("-dp", "data-parallel-size"),
    ("-dpa", "data-parallel-address"),
    ("-dpb", "data-parallel-backend"),
    ("-dpe", "data-parallel-external-lb"),
    ("-dph", "data-parallel-hybrid-lb"),
    ("-dpl", "data-parallel-size-local"),
    ("-dpm", "data-parallel-multi-port-external-lb"),
    ("-dpn", "data-parallel-rank"),
    ("-dpp", "data-parallel-rpc-port"),
    ("-dpr", "data-parallel-start-rank"),
    ("-ep", "enable-expert-parallel"),
    ("-n", "nnodes"),
    ("-pcp", "prefill-context-parallel-size"),
    ("-pp", "pipeline-parallel-size"),
    ("-r", "node-rank"),
    ("-sc", "speculative-config"),
    ("-tp", "tensor-parallel-size"),
];

/// Our flags for which vLLM reads `None` or an empty word as if the flag were not there.
const OPTIONAL: &[&str] = &[
    "chat-template",
    "download-dir",
    "gpu-memory-utilization",
    "kv-cache-memory-bytes",
    "max-num-queued-reqs",
    "mm-processor-kwargs",
    "num-gpu-blocks-override",
    "quantization",
    "reasoning-parser",
    "revision",
    "speculative-config",
    "ssl-ca-certs",
    "ssl-certfile",
    "ssl-ciphers",
    "ssl-keyfile",
    "tool-call-parser",
];

/// Gives each flag its whole name, and gathers `--flag.key value` into `--flag=JSON`.
///
/// # Errors
/// If an abbreviation is ambiguous.
pub fn normalise(words: impl IntoIterator<Item = OsString>, vocabulary: &Vocabulary) -> Result<Vec<OsString>, String> {
    let mut words = words.into_iter().peekable();
    let mut plain: Vec<OsString> = Vec::new();
    let mut objects = BTreeMap::<&str, Vec<(String, String)>>::new();
    while let Some(word) = words.next_if(|word| word != "--") {
        let text = word.to_str().unwrap_or_default();
        let (flag, value) = split(text, '=');
        let (flag, path) = split(flag, '.');
        let Some(name) = find(flag, vocabulary)?.and_then(Arg::get_long) else {
            // vLLM's `--help=TOPIC` shows a part of the help. clap refuses any other flag, and suggests the nearest.
            plain.push(if flag == "--help" { flag.into() } else { word });
            continue;
        };
        let is_unset = |value: &str| OPTIONAL.contains(&name) && matches!(value, "" | "None");
        match (path, value) {
            (None, Some(value)) if is_unset(value) => {}
            (None, Some(value)) => plain.push(format!("--{name}={value}").into()),
            (None, None) if words.next_if(|next| next.to_str().is_some_and(is_unset)).is_some() => {}
            (None, None) => plain.push(format!("--{name}").into()),
            (Some(path), value) => {
                let value = value.map(str::to_owned).or_else(|| words.next()?.into_string().ok());
                let value = value.ok_or_else(|| format!("--{name}.{path} needs a value"))?;
                objects.entry(name).or_default().push((path.to_owned(), value));
            }
        }
    }
    for (name, members) in objects {
        let mut json = last_value(&plain, name).and_then(|whole| object(whole.to_str()?).ok()).unwrap_or_default();
        for (path, value) in members {
            insert(&mut json, &path, &value);
        }
        plain.push(format!("--{name}={}", Value::Object(json)).into());
    }
    plain.extend(words);
    Ok(plain)
}

/// The value that the last `--name` among normalised `words` has.
pub fn last_value<'a>(words: &'a [OsString], name: &str) -> Option<&'a OsStr> {
    let flag = format!("--{name}");
    let flags = words.iter().take_while(|word| *word != "--").enumerate();
    let values = flags.filter_map(|(at, word)| match word.as_bytes().strip_prefix(flag.as_bytes())? {
        [] => words.get(at + 1).map(OsString::as_os_str),
        rest => rest.strip_prefix(b"=").map(OsStr::from_bytes),
    });
    values.last()
}

fn split(text: &str, separator: char) -> (&str, Option<&str>) {
    text.split_once(separator).map_or((text, None), |(before, after)| (before, Some(after)))
}

fn find<'a>(flag: &str, vocabulary: &Vocabulary<'a>) -> Result<Option<&'a Arg>, String> {
    let short = SHORT_FLAGS.iter().find(|(short, _)| *short == flag).map(|(_, name)| *name);
    match short.or(flag.strip_prefix("--")) {
        None | Some("") => Ok(None),
        Some(name) => vocabulary.find(name),
    }
}

/// Sets the member at a dotted `path`. A path that ends in `+` adds to a list.
fn insert(json: &mut Object, path: &str, value: &str) {
    if let Some((key, rest)) = path.split_once('.') {
        let mut inner = json.get(key).and_then(Value::as_object).cloned().unwrap_or_default();
        insert(&mut inner, rest, value);
        json.insert(key.to_owned(), inner.into());
    } else if let Some(key) = path.strip_suffix('+') {
        let mut items = json.get(key).and_then(Value::as_array).cloned().unwrap_or_default();
        items.extend(value.split(',').map(Value::from));
        json.insert(key.to_owned(), items.into());
    } else {
        json.insert(path.to_owned(), serde_json::from_str(value).unwrap_or_else(|_| value.into()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn normalised(line: &str) -> Result<String, String> {
        let command = crate::cli::command();
        let vocabulary = Vocabulary::new(&command, command.find_subcommand("serve").unwrap());
        let words = normalise(line.split(' ').map(OsString::from), &vocabulary)?;
        Ok(words.join(" ".as_ref()).into_string().unwrap())
    }

    #[track_caller]
    fn check(given: &str, expected: &str) {
        assert_eq!(normalised(given).unwrap(), expected);
    }

    #[test]
    fn only_the_names_of_flags_are_rewritten() {
        check(
            "my_model --max_model_len=4_0 -tp 2 -dp=2",
            "my_model --max-model-len=4_0 --tensor-parallel-size 2 --data-parallel-size=2",
        );
        check("--seed -1 -0.5 -- --my_model", "--seed -1 -0.5 -- --my_model");
    }

    #[test]
    fn dotted_keys_become_one_object() {
        check("-cc.a_b.c=1 m -cc.a_b.d NONE", r#"m --compilation-config={"a_b":{"c":1,"d":"NONE"}}"#);
        check("-cc.a+ 1 -cc.a+=2,3", r#"--compilation-config={"a":["1","2","3"]}"#);
    }

    #[test]
    fn dotted_keys_add_to_a_whole_object() {
        check(r#"-cc {"a":1} -cc.b 2"#, r#"--compilation-config {"a":1} --compilation-config={"a":1,"b":2}"#);
    }

    #[test]
    fn the_start_of_a_name_stands_for_its_only_flag() {
        check("--tensor 2 --gpu_mem=0.5", "--tensor-parallel-size 2 --gpu-memory-utilization=0.5");
        check("--disable-log-request --no-enable-prefix", "--disable-log-requests --no-enable-prefix-caching");
        check("--execution eager", "--execution-mode eager");
        assert!(normalised("--max-num 2").unwrap_err().contains("--max-num-seqs"));
    }

    #[test]
    fn a_flag_of_our_own_makes_no_abbreviation_ambiguous() {
        // vLLM has no `--rope-scaling` and no `--weight-layout`.
        check("--ro /a --weight {}", "--root-path /a --weight-transfer-config {}");
    }

    #[test]
    fn none_unsets_an_optional_flag_but_never_a_key() {
        check("--revision None m --tool-call-parser= --api-key=", "m --api-key=");
    }

    #[test]
    fn every_short_and_optional_flag_exists() {
        let command = crate::cli::command();
        let serve = command.find_subcommand("serve").unwrap();
        for name in SHORT_FLAGS.iter().map(|(_, name)| name).chain(OPTIONAL) {
            assert!(serve.get_arguments().any(|arg| arg.get_long() == Some(name)), "{name}");
        }
    }
}
