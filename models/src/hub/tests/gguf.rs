//! GGUF models from a [`Mock`] of a hub.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use super::mock::{BOTH_HUBS, MODEL, Mock};
use crate::hub::gguf::Name;
use crate::{Error, Gguf, OpenOptions, Result};

const PARTS: [&str; 2] = ["Q4_K_M/tiny-Q4_K_M-00001-of-00002.gguf", "Q4_K_M/tiny-Q4_K_M-00002-of-00002.gguf"];

/// A hub with a model in two parts, among others.
fn start() -> Mock {
    let hub = Mock::start();
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/gguf/qwen3-moe-split");
    for (number, name) in (1..).zip(PARTS) {
        let bytes = fs::read(fixture.join(format!("model-0000{number}-of-00002.gguf"))).unwrap();
        hub.state().files.insert(name.into(), bytes);
    }
    hub.state().files.extend(["tiny-Q8_0.gguf", "mmproj-Q4_K_M.gguf"].map(|name| (name.to_owned(), vec![0; 99])));
    hub
}

fn open(hub: &Mock, variables: &[(&str, &str)], tag: &str, options: &OpenOptions) -> Result<Arc<Gguf>> {
    let variables = hub.variables(variables);
    Name::parse(&variables, &format!("{MODEL}:{tag}")).unwrap().open(&variables, options, &|_| Ok(()))
}

fn is_cached(hub: &Mock) -> bool {
    open(hub, &[("HF_HUB_OFFLINE", "1")], "Q4_K_M", &OpenOptions::default()).is_ok()
}

#[test]
fn only_the_parts_of_the_chosen_model_are_fetched_and_only_once() {
    for variables in BOTH_HUBS {
        let hub = start();
        let gguf = open(&hub, variables, "q4_k_m", &OpenOptions::default()).unwrap();
        assert!(fs::read(gguf.path()).unwrap() == hub.state().files[PARTS[0]]);
        assert_eq!(hub.requests(&[]), 1 + hub.requests(&["tiny-q4_k_m"]));

        hub.state().requests.clear();
        assert_eq!(open(&hub, variables, "Q4_K_M", &OpenOptions::default()).unwrap().path(), gguf.path());
        assert_eq!(hub.requests(&[]), 0);

        fs::remove_file(gguf.path().with_file_name("tiny-Q4_K_M-00002-of-00002.gguf")).unwrap();
        assert!(!is_cached(&hub));
        open(&hub, variables, "Q4_K_M", &OpenOptions::default()).unwrap();
        assert!(is_cached(&hub));
    }
}

#[test]
fn a_plan_and_a_refusal_need_only_the_headers() {
    for variables in BOTH_HUBS {
        let hub = start();
        let gguf =
            open(&hub, variables, "Q4_K_M", &OpenOptions { config_only: true, ..OpenOptions::default() }).unwrap();
        assert_eq!(gguf.config().unwrap()["num_experts"], 3);
        assert_eq!(gguf.vocabulary().unwrap().tokens.len(), 384);

        let variables = hub.variables(variables);
        let name = format!("{MODEL}:Q4_K_M");
        let refuse = |_| Err(Error::new("no"));
        let refused = Name::parse(&variables, &name).unwrap().open(&variables, &OpenOptions::default(), &refuse);
        assert_eq!(refused.unwrap_err(), Error::new("no"));
        assert!(!hub.home.path().join(".cache").exists());
    }
}

#[test]
fn a_header_is_read_on_where_its_connection_broke() {
    let hub = start();
    // The mock sends the whole file again, whatever range is asked for.
    hub.state().scripted.push(("00001-of", "HTTP/1.1 200 OK\r\ncontent-length: 99999\r\n\r\nGGU".into()));
    open(&hub, &[], "Q4_K_M", &OpenOptions::default()).unwrap();
    assert_eq!(hub.requests(&["range: bytes=3-"]), 1);
}

#[test]
fn a_missing_or_unknown_tag_is_answered_with_the_files_there_are() {
    let hub = start();
    let unknown = open(&hub, &[], "Q5_K_M", &OpenOptions::default()).unwrap_err();
    hub.state().files.retain(|name, _| name.ends_with(".gguf"));
    for error in [unknown, hub.locate(&[]).unwrap_err()].map(|error| error.to_string()) {
        assert!(error.contains(MODEL) && error.contains("tiny-Q8_0.gguf") && !error.contains("mmproj"), "{error}");
    }
}
