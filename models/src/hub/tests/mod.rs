//! Downloads from a [`Mock`] of a hub.

mod gguf;
mod mock;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::json;

use self::mock::{BOTH_HUBS, COMMIT, MODEL, Mock, State, TEMPLATES, WEIGHTS, sha256};
use crate::hub::locate_in;
use crate::{Error, OpenOptions};

#[test]
fn a_download_has_the_layout_of_huggingface_hub_and_only_the_files_needed() {
    let hub = Mock::start();
    let folder = hub.download(&[]);
    assert_eq!(folder, hub.repository().join("snapshots").join(COMMIT));
    assert_eq!(fs::read_to_string(hub.repository().join("refs/main")).unwrap(), COMMIT);
    let blob = Path::new("../../blobs").join(sha256(&hub.state().files[WEIGHTS]));
    assert_eq!(folder.join(WEIGHTS).read_link().unwrap(), blob);
    assert_eq!(folder.read_dir().unwrap().count(), 4);
}

#[test]
fn a_warm_start_asks_no_hub_whichever_cache_has_the_model() {
    for variables in BOTH_HUBS {
        let hub = Mock::start();
        let folder = hub.download(variables);
        hub.state().requests.clear();
        assert!(BOTH_HUBS.iter().all(|variables| hub.download(variables) == folder));
        assert_eq!(hub.requests(&[]), 0);
    }
}

#[test]
fn every_layout_of_the_modelscope_cache_is_found() {
    let hub = Mock::start();
    let mut folder = hub.download(BOTH_HUBS[1]);
    let cache = hub.home.path().join(".cache/modelscope");
    assert_eq!(folder, cache.join("models/owner--tiny-0.1/snapshots/master"));
    for place in ["hub/models/owner/tiny-0___1", "models/owner/tiny-0___1", "hub/owner/tiny-0___1", "owner/tiny-0.1"] {
        fs::create_dir_all(cache.join(place)).unwrap();
        fs::rename(&folder, cache.join(place)).unwrap();
        folder = hub.download(&[("HF_HUB_OFFLINE", "1")]);
        assert_eq!(folder, cache.join(place));
    }
}

#[test]
fn a_connection_that_keeps_breaking_is_resumed_where_it_broke() {
    for variables in BOTH_HUBS {
        let hub = Mock::start();
        hub.state().cut_after = Some(5_000);
        hub.state().busy = 2;
        hub.download(variables);
        assert_eq!(hub.requests(&["get ", WEIGHTS]), 10);
    }
}

#[test]
fn a_download_that_was_cut_short_does_not_pass_for_whole_and_resumes() {
    for variables in BOTH_HUBS {
        let hub = Mock::start();
        hub.state().cut_after = Some(20_000);
        hub.state().refuse_from = Some(20_000);
        hub.refusal(variables, "500");
        hub.refusal(&[("HF_HUB_OFFLINE", "1")], "HF_HUB_OFFLINE");

        let files = hub.state().files.clone();
        *hub.state() = State { files, ..State::default() };
        hub.download(variables);
        assert_eq!((hub.requests(&["get ", WEIGHTS]), hub.requests(&["range: bytes=20000-"])), (1, 1));
    }
}

#[test]
fn some_of_several_files_do_not_pass_for_all_even_if_no_index_or_number_says_so() {
    for variables in BOTH_HUBS {
        let hub = Mock::start();
        let weights = hub.state().files.remove(WEIGHTS).unwrap();
        let names = ["head.safetensors", "layers-model.safetensors"];
        hub.state().files.extend(names.map(|name| (name.to_owned(), weights.clone())));
        hub.state().files.get_mut(names[0]).unwrap().pop();
        // The second file has the name that the mock breaks off.
        hub.state().cut_after = Some(0);
        hub.refusal(variables, "broke off");
        hub.refusal(&[("HF_HUB_OFFLINE", "1")], "HF_HUB_OFFLINE");

        hub.state().cut_after = None;
        let folder = hub.locate(variables).unwrap();
        assert!(names.iter().all(|name| fs::read(folder.join(name)).unwrap() == hub.state().files[*name]));
        assert_eq!(hub.locate(&[("HF_HUB_OFFLINE", "1")]).unwrap(), folder);
    }
}

#[test]
fn a_damaged_stump_or_a_server_without_ranges_means_starting_over() {
    for (stump, ignores_ranges) in [(100, false), (100, true), (60_000, false)] {
        let hub = Mock::start();
        fs::write(hub.partial_weights(), vec![7; stump]).unwrap();
        hub.state().ignores_ranges = ignores_ranges;
        hub.download(&[]);
    }
}

#[test]
fn a_server_that_always_breaks_off_and_has_no_ranges_is_given_up_on() {
    let hub = Mock::start();
    hub.state().cut_after = Some(5_000);
    hub.state().ignores_ranges = true;
    hub.refusal(&[], "broke off");
}

#[test]
fn a_file_with_the_wrong_checksum_is_discarded() {
    for variables in BOTH_HUBS {
        let hub = Mock::start();
        hub.state().corrupts = true;
        hub.refusal(variables, "checksum");
        hub.state().corrupts = false;
        hub.download(variables);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_is_reported_at_any_file_and_leaves_nothing_that_passes_for_whole() {
    for variables in BOTH_HUBS {
        for name in ["tokenizer.json", "config.json", WEIGHTS] {
            let hub = Mock::start();
            let partial = hub.download(variables).join(name).canonicalize().unwrap().with_added_extension("incomplete");
            fs::remove_dir_all(hub.home.path().join(".cache")).unwrap();
            fs::create_dir_all(partial.parent().unwrap()).unwrap();
            std::os::unix::fs::symlink("/dev/full", &partial).unwrap();
            hub.refusal(variables, "the disk is full");
            hub.refusal(&[("HF_HUB_OFFLINE", "1")], "HF_HUB_OFFLINE");
            fs::remove_file(partial).unwrap();
            hub.download(variables);
        }
    }
}

#[test]
fn downloads_at_the_same_time_fetch_the_weights_once() {
    for variables in BOTH_HUBS {
        let hub = Mock::start();
        std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| hub.download(variables)))));
        assert_eq!(hub.requests(&["get ", WEIGHTS]), 1);
    }
}

#[test]
fn a_token_goes_to_its_own_hub_and_not_along_a_redirect() {
    for (variables, own, other) in [(BOTH_HUBS[0], "hf_secret", "ms_secret"), (BOTH_HUBS[1], "ms_secret", "hf_secret")]
    {
        let hub = Mock::start();
        let store = Mock::start();
        hub.state().store = Some(store.address.clone());
        fs::write(hub.home.path().join("token"), "hf_secret\r\n").unwrap();
        hub.download(&[variables, &[("HF_HOME", "~/"), ("MODELSCOPE_API_TOKEN", "ms_secret")]].concat());
        assert_eq!((hub.requests(&[&format!("bearer {own}")]), hub.requests(&[other])), (hub.requests(&[]), 0));
        assert_eq!((store.requests(&[]), store.requests(&["secret"])), (1, 0));
    }
}

#[test]
fn a_relative_redirect_is_followed_with_the_token() {
    let hub = Mock::start();
    let address = hub.address.strip_prefix("http:").unwrap();
    hub.script("/revision/", "307 X\r\nlocation: ../revision/main#top");
    hub.script("/config.json", "307 X\r\nlocation: ./other/../config.json");
    hub.script(WEIGHTS, &format!("308 X\r\nlocation: {address}/a b/{MODEL}/resolve/{COMMIT}/{WEIGHTS}"));
    hub.download(&[("HF_TOKEN", "secret")]);
    assert_eq!(hub.requests(&["/a%20b/"]), 1);
    assert_eq!(hub.requests(&["bearer secret"]), hub.requests(&[]));
}

#[test]
fn a_store_is_not_asked_for_headers_that_the_redirect_to_it_has() {
    for tag in ["etag", "x-linked-etag"] {
        let hub = Mock::start();
        let store = Mock::start();
        let checksum = sha256(&hub.state().files[WEIGHTS]);
        hub.script(WEIGHTS, &format!("302 X\r\n{tag}: \"{checksum}\"\r\nlocation: {}/signed", store.address));
        hub.download(&[]);
        assert_eq!(store.requests(&[]), 0);
    }
}

#[test]
fn a_redirect_that_leads_nowhere_is_explained() {
    for (head, words) in [("302 X", "usable address"), ("302 X\r\nlocation: file:///x", "not https")] {
        let hub = Mock::start();
        hub.script("/revision/", head);
        hub.refusal(&[], words);
    }
}

#[test]
fn a_hub_that_limits_requests_is_given_the_time_that_it_asks_for() {
    for header in [r#"ratelimit: "pages";r=9;t=9999, "api"; r=0; t=0"#, "retry-after: 0"] {
        let hub = Mock::start();
        hub.state().limit = Some(header);
        hub.download(&[]);
        assert_eq!(hub.requests(&["/revision/"]), 2);
    }
    let hub = Mock::start();
    hub.state().limit = Some("retry-after: 86400");
    hub.refusal(&[], "86400 seconds");
}

#[test]
fn a_connection_that_drops_before_or_within_the_listing_is_made_again() {
    for variables in BOTH_HUBS {
        let hub = Mock::start();
        let cut = ["", "HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\n{", "HTTP/1.0 200 OK\r\n\r\n{"];
        hub.state().scripted.extend(cut.map(|answer| ("/api/", answer.to_owned())));
        hub.state().scripted.push((WEIGHTS, String::new()));
        hub.download(variables);
        assert!(hub.state().scripted.is_empty());
    }
}

#[test]
fn small_files_that_another_client_left_out_are_fetched_from_the_same_commit() {
    for variables in BOTH_HUBS {
        let hub = Mock::start();
        hub.add_templates();
        let folder = hub.download(variables);
        for name in TEMPLATES {
            fs::remove_file(folder.join(name)).unwrap();
        }
        hub.state().requests.clear();
        assert_eq!(hub.download(&[variables, &[("HF_HUB_OFFLINE", "1")]].concat()), folder);
        assert_eq!(hub.requests(&[]), 0);

        hub.state().busy = 2;
        assert_eq!(hub.download(variables), folder, "a hub that fails leaves the cache usable");
        assert!(!folder.join(TEMPLATES[0]).exists());

        hub.state().moved_on = true;
        assert_eq!(hub.download(variables), folder);
        assert!(TEMPLATES.iter().all(|name| fs::read(folder.join(name)).unwrap() == name.as_bytes()));
        assert_eq!(hub.requests(&[WEIGHTS]), 0);
    }
}

#[test]
fn a_cache_without_a_tokenizer_waits_for_a_busy_hub() {
    let hub = Mock::start();
    let tokenizer = hub.download(&[]).join("tokenizer.json");
    fs::remove_file(tokenizer.canonicalize().unwrap()).unwrap();
    hub.state().busy = 4;
    hub.download(&[]);
    assert!(tokenizer.is_file());
}

#[test]
fn a_hub_is_asked_only_once_about_files_that_it_lacks() {
    let hub = Mock::start();
    hub.download(&[]);
    let marks = hub.repository().join(".no_exist").join(COMMIT);
    fs::remove_file(marks.join("chat_template.jinja")).unwrap();
    hub.state().requests.clear();
    hub.download(&[]);
    hub.download(&[]);
    assert_eq!(hub.requests(&[]), 1);
}

#[test]
fn a_listing_that_huggingface_hub_stored_says_what_is_missing() {
    let hub = Mock::start();
    let folder = hub.download(&[]);
    fs::remove_dir_all(hub.repository().join(".no_exist")).unwrap();
    fs::create_dir(hub.repository().join("trees")).unwrap();
    let store_listing = || {
        let files: BTreeMap<_, _> = hub.state().files.keys().map(|name| (name.clone(), json!({}))).collect();
        let tree = json!({"format_version": 1, "files": files});
        fs::write(hub.repository().join(format!("trees/{COMMIT}.json")), tree.to_string()).unwrap();
    };
    store_listing();
    hub.state().requests.clear();
    hub.download(&[]);
    assert_eq!(hub.requests(&[]), 0);

    hub.state().files.insert("special_tokens_map.json".into(), vec![1]);
    store_listing();
    hub.download(&[]);
    assert!(folder.join("special_tokens_map.json").is_file());
}

#[test]
fn variables_within_the_path_of_a_cache_are_expanded() {
    let hub = Mock::start();
    let folder = hub.download(&[("HF_HUB_CACHE", "$HOME/${DISK}1/$UNSET"), ("DISK", "fast")]);
    assert!(folder.starts_with(hub.home.path().join("fast1/$UNSET")), "{}", folder.display());
}

#[test]
fn a_proxy_is_used_unless_the_host_is_exempt() {
    let hub = Mock::start();
    let proxy = Mock::start();
    hub.download(&[("HTTP_PROXY", &proxy.address), ("HF_HUB_CACHE", "~/proxied")]);
    assert!(hub.requests(&[]) == 0 && proxy.requests(&[WEIGHTS]) > 0);
    proxy.state().requests.clear();
    hub.download(&[("HTTP_PROXY", &proxy.address), ("no_proxy", "localhost, 127.0.0.1"), ("HF_HUB_CACHE", "~/exempt")]);
    hub.download(&[("HTTPS_PROXY", &proxy.address), ("HF_HUB_CACHE", "~/other-scheme")]);
    assert_eq!(proxy.requests(&[]), 0);
}

#[test]
fn names_in_a_listing_or_an_index_cannot_leave_the_cache() {
    for variables in BOTH_HUBS {
        let hub = Mock::start();
        let outside = hub.home.path().join("outside.safetensors");
        for name in ["../quant.json", "../../../../../../outside.safetensors", outside.to_str().unwrap()] {
            let index = json!({"weight_map": {"tensor": name}}).to_string();
            hub.state().files.extend([(name.into(), vec![1]), ("model.safetensors.index.json".into(), index.into())]);
            hub.refusal(variables, "not a file in its folder");
            fs::remove_dir_all(hub.home.path().join(".cache")).unwrap();
        }
        hub.state().files.remove("model.safetensors.index.json");
        hub.download(variables);
        assert_eq!(hub.requests(&["outside"]) + hub.requests(&["quant"]), 0);
    }
}

#[test]
fn no_weights_are_downloaded_for_a_config_that_is_refused_or_for_dummy_weights() {
    let hub = Mock::start();
    let refused = locate_in(&hub.variables(&[]), MODEL, &OpenOptions::default(), &|_| Err(Error::new("no")));
    assert_eq!(refused, Err(Error::new("no")));
    let dummy = OpenOptions { dummy_weights: true, ..OpenOptions::default() };
    assert!(locate_in(&hub.variables(&[]), MODEL, &dummy, &|_| Ok(())).unwrap().join("config.json").is_file());
    assert_eq!(hub.requests(&[WEIGHTS]), 0);
}

#[test]
fn a_name_that_is_nowhere_is_explained() {
    let hub = Mock::start();
    for (model, words) in
        [("owner/other", "404"), ("./missing", "no folder"), ("a/b/c", "no folder"), ("owner/..", "no folder")]
    {
        let error = locate_in(&hub.variables(&[]), model, &OpenOptions::default(), &|_| Ok(())).unwrap_err();
        assert!(error.to_string().contains(words), "{model}: {error}");
    }
}

#[test]
fn an_adapter_is_downloaded_once_and_a_model_does_not_pass_for_one() {
    for variables in BOTH_HUBS {
        let hub = Mock::start();
        let locate = || crate::hub::adapter::locate_in(&hub.variables(variables), MODEL, &OpenOptions::default());
        assert!(locate().unwrap_err().to_string().contains("no adapter"));

        let files = [crate::adapter::CONFIG, crate::adapter::WEIGHTS];
        hub.state().files.extend(files.map(|name| (name.to_owned(), name.into())));
        let folder = locate().unwrap();
        assert_eq!(files.map(|name| fs::read_to_string(folder.join(name)).unwrap()), files);
        hub.state().requests.clear();
        assert_eq!((locate().unwrap(), hub.requests(&[])), (folder, 0));
    }
}
