//! Launch lines, and what they become.

use std::collections::BTreeSet;

use jumar::{ExecutionMode, Switch, WeightLayout};

use super::table::{Arity, Group, VLLM_FLAGS};
use super::*;

/// Splits a line as a shell does, for words in single quotes.
fn words(line: &str) -> Vec<OsString> {
    let pieces = line.split('\'').enumerate();
    let words =
        pieces.flat_map(|(at, piece)| if at % 2 == 1 { vec![piece] } else { piece.split_whitespace().collect() });
    words.map(OsString::from).collect()
}

fn serve_args(line: &str) -> Result<ServeArgs, String> {
    match parse(words(line)).map_err(|error| error.to_string())?.command {
        Command::Serve(args) => Ok(*args),
        other => panic!("not serve: {other:?}"),
    }
}

fn launch_in(variables: &[(&str, &str)], flags: &str) -> Result<LaunchLine, String> {
    let environment = variables.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect();
    serve_args(&format!("jumar serve {flags}"))?.engine.launch(&environment, None)
}

fn launch(flags: &str) -> Result<LaunchLine, String> {
    launch_in(&[], flags)
}

fn with_config(bytes: &[u8], flags: &str) -> Result<ServeArgs, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    serve_args(&format!("jumar serve {flags} --config '{}'", file.path().display()))
}

#[test]
fn the_flags_are_consistent() {
    command().debug_assert();
}

#[test]
fn no_flags_give_the_engines_defaults() {
    let launch = launch("m").unwrap();
    assert_eq!((launch.settings, launch.notes), (jumar::Settings::default(), notes::Notes::default()));
}

#[test]
fn the_published_launch_line_is_understood() {
    let LaunchLine { model, settings, notes, .. } = launch(
        r#"--model MODEL --tensor-parallel-size 8 --gpu-memory-utilization 0.9 --max-num-batched-tokens 32768
        --max-num-seqs=200 --block-size 128 --max-model-len 6656 --trust-remote-code --disable-log-requests
        --served-model-name qwen --no-enable-prefix-caching
        --additional-config '{"xlite_graph_config": {"enabled": true, "full_mode": true}, "enable_cpu_binding": true}'
        --compilation-config '{"cudagraph_capture_sizes":[1, 16, 200], "cudagraph_mode": "FULL_DECODE_ONLY"}'
        --async-scheduling"#,
    )
    .unwrap();
    assert_eq!((model.as_str(), settings.parallel.tensor_parallel), ("MODEL", 8));
    assert_eq!((settings.scheduling.max_sequences, settings.scheduling.max_step_tokens), (200, Some(32_768)));
    assert_eq!((settings.cache.prefix_caching, settings.scheduling.asynchronous), (false, true));
    assert_eq!((settings.execution.mode, settings.device.cpu_binding), (ExecutionMode::Full, Switch::On));
    assert_eq!(settings.execution.batch_buckets, Some(vec![1, 16, 200]));
    assert!(
        notes.translations.contains(&"--additional-config xlite_graph_config became --execution-mode full".to_owned())
    );
    assert!(notes.warnings[0].starts_with("--trust-remote-code has no effect here"));
}

#[test]
fn the_scheduling_flags_reach_the_engine() {
    let LaunchLine { settings, notes, .. } =
        launch("m --scheduling-policy priority --long-prefill-token-threshold 2K --mask-timeout 0.5").unwrap();
    assert_eq!(settings.scheduling.policy, jumar::SchedulingPolicy::Priority);
    assert_eq!(settings.scheduling.max_chunk_tokens, Some(2048));
    assert_eq!(settings.scheduling.mask_timeout.as_millis(), 500);
    assert_eq!(notes, notes::Notes::default());
    assert_eq!(launch("m --long-prefill-token-threshold 0").unwrap().settings, jumar::Settings::default());
}

#[test]
fn a_tutorials_launch_line_is_understood() {
    let variables = [("VLLM_ASCEND_ENABLE_NZ", "2"), ("OMP_NUM_THREADS", "1"), ("JUMAR_CLUSTER_KEY", "secret")];
    let LaunchLine { settings, notes, .. } = launch_in(
        &variables,
        r#"m --host 0.0.0.0 --headless -tp 8 -dp=2 --data_parallel_size_local 1 --data-parallel-start-rank 1
        --data-parallel-address 192.0.2.1 --data-parallel-rpc-port 13389 --enable_expert_parallel --seed 1024
        --quantization ascend --max-model-len 40K --distributed-executor-backend mp --dtype float16 --swap-space 4
        --speculative-config '{"method": "eagle3", "model": "draft", "num_speculative_tokens": 3}'"#,
    )
    .unwrap();
    let cluster = settings.parallel.cluster.unwrap();
    assert_eq!((cluster.first_replica, cluster.local_replicas, cluster.port), (1, 1, 13_389));
    assert_eq!((cluster.key, settings.cache.max_model_len), (Some("secret".into()), Some(40_960)));
    assert_eq!((settings.device.weight_layout, settings.device.threads), (WeightLayout::Nz, None));
    assert_eq!(settings.scheduling.drafts, Some(jumar::Drafts::new(jumar::DraftSource::Eagle3("draft".into()))));
    for name in ["OMP_NUM_THREADS", "--swap-space", "--distributed-executor-backend"] {
        assert_eq!(
            notes.warnings.iter().filter(|note| note.starts_with(&format!("{name} has no effect"))).count(),
            1,
            "{name}"
        );
    }
}

#[test]
fn the_overlap_of_a_shared_expert_is_the_alternate_stream() {
    let overlap = |value: &str| {
        let flags = format!("m --additional-config.multistream_overlap_shared_expert {value}");
        launch_in(&[], &flags).unwrap().settings.execution.multi_stream
    };
    assert_eq!([overlap("true"), overlap("false")], [Switch::Auto, Switch::Off]);
}

#[test]
fn our_flags_win_over_json_and_json_over_variables() {
    let layout = |flags| launch_in(&[("VLLM_ASCEND_ENABLE_NZ", "2")], flags).unwrap().settings.device.weight_layout;
    assert_eq!(layout("m --additional-config.weight_nz_mode 0"), WeightLayout::Nd);
    assert_eq!(layout("m --weight-layout auto --additional-config.weight_nz_mode 0"), WeightLayout::Auto);
}

#[test]
fn the_later_of_a_switch_and_its_opposite_wins() {
    let caching = |flags| launch(flags).unwrap().settings.cache.prefix_caching;
    assert!(caching("m --no-enable-prefix-caching --enable-prefix-caching"));
    assert!(!caching("m --enable-prefix-caching --no-enable-prefix-caching"));
}

#[test]
fn enable_and_disable_undo_each_other() {
    assert!(!launch("m --disable-prefix-caching").unwrap().settings.cache.prefix_caching);
    let is_quiet = |flags: &str| serve_args(&format!("jumar serve m {flags}")).unwrap().server.disable_log_requests;
    assert!(is_quiet("--no-enable-log-requests") && is_quiet("--enable-log-requests --disable-log-requests"));
    assert!(!is_quiet("") && !is_quiet("--disable-log-requests --enable-log-requests"));
}

#[test]
fn vllms_fastest_mode_is_ours_and_xlite_keeps_its_meaning() {
    let mode = |flags: &str| launch(&format!("m {flags}")).unwrap().settings.execution.mode;
    assert_eq!(mode("-cc.cudagraph_mode FULL_DECODE_ONLY"), ExecutionMode::Full);
    assert_eq!(mode("--additional-config.xlite_graph_config.enabled true"), ExecutionMode::DecodeOnly);
}

/// A flag with as many words as it takes.
fn with_values(name: &str, arity: Arity, value: &str) -> String {
    match arity {
        Arity::Switch => format!("--{name}"),
        Arity::Value => format!("--{name} '{value}'"),
        Arity::List => format!("--{name} '{value}' '{value}'"),
    }
}

#[test]
fn every_harmless_flag_is_taken_with_one_note() {
    let flags = Vec::from_iter(VLLM_FLAGS.harmless.iter().flat_map(Group::flags));
    let line = Vec::from_iter(flags.iter().map(|&(name, arity)| with_values(name, arity, "1"))).join(" ");
    let LaunchLine { model, settings, notes, .. } = launch(&format!("m {line}")).unwrap();
    assert_eq!((model.as_str(), settings), ("m", jumar::Settings::default()));
    let noted = notes.warnings.iter().map(|note| note[2..].split_once(" has no effect here: ").unwrap().0);
    assert_eq!(Vec::from_iter(noted), Vec::from_iter(flags.iter().map(|(name, _)| *name)));
}

#[test]
fn every_refused_flag_is_named_unless_it_is_neutral() {
    let mut neutral = String::from("m");
    for group in &VLLM_FLAGS.refused {
        for (name, arity) in group.flags() {
            let error = launch(&format!("m {}", with_values(name, arity, "7"))).unwrap_err();
            assert!(error.contains(&format!("--{name} is not supported: {}", group.why)), "{error}");
            neutral += &match arity {
                Arity::Switch => format!(" --no-{name}"),
                _ => format!(" {}", with_values(name, arity, group.unless.first().map_or("None", String::as_str))),
            };
        }
    }
    launch(&neutral).unwrap();
    launch("m -ac.backend FLASH_ATTN -n 1 -r 0 -dcp 1").unwrap();
}

#[test]
fn every_flag_that_the_table_calls_ours_is_declared() {
    let command = command();
    let vocabulary = Vocabulary::new(&command, command.find_subcommand("serve").unwrap());
    for name in &VLLM_FLAGS.ours {
        let arg = vocabulary.find(name).unwrap().unwrap_or_else(|| panic!("{name}"));
        assert!(arg.get_long() == Some(name) || arg.get_all_aliases().unwrap().contains(&name.as_str()), "{name}");
        assert!(VLLM_FLAGS.groups().flat_map(Group::flags).all(|(foreign, _)| foreign != name), "{name}");
    }
}

#[test]
fn hosts_take_equal_shares_of_the_replicas_or_of_their_stages() {
    let share = |flags: &str| {
        let cluster = launch(&format!("m {flags} --master-addr a")).unwrap().settings.parallel.cluster.unwrap();
        (cluster.first_replica, cluster.local_replicas, cluster.takes_requests(), cluster.stages)
    };
    assert_eq!(share("-pp 4 --nnodes 2"), (0, 1, true, Some(0..2)));
    assert_eq!(share("-pp 4 --nnodes 2 --node-rank 1"), (0, 1, false, Some(2..4)));
    assert_eq!(share("-pp 2 -dp 2 --nnodes 4 --node-rank 2"), (1, 1, false, Some(0..1)));
    assert_eq!(share("-pp 2 -dp 4 --nnodes 2 --node-rank 1"), (2, 2, false, None));
    assert_eq!(share("-dp 4 -ep --data-parallel-rank 3"), (3, 1, true, None));
    let partitioned = launch_in(&[("VLLM_PP_LAYER_PARTITION", "32, 29")], "m -pp 2").unwrap();
    assert_eq!(partitioned.settings.parallel.stage_layers, Some(vec![32, 29]));
}

#[test]
fn what_is_passed_over_is_noted() {
    let folder = env!("CARGO_MANIFEST_DIR");
    for (flags, idle) in [
        (format!("'{folder}' --revision v2"), "--revision"),
        ("m --model other".to_owned(), "--model"),
        ("m --cluster-join-timeout 5".to_owned(), "--cluster-join-timeout"),
        ("m -dp 2 -dpn 1 -dpa 192.0.2.1".to_owned(), "--data-parallel-address"),
        ("m --hf-overrides.rope_scaling {} --rope-scaling {}".to_owned(), "--hf-overrides rope_scaling"),
        (
            "m --additional-config.weight_prefetch_config.ratio 1".to_owned(),
            "--additional-config weight_prefetch_config.ratio",
        ),
    ] {
        let warnings = launch(&flags).unwrap().notes.warnings;
        assert!(warnings.iter().any(|note| note.starts_with(&format!("{idle} has no effect"))), "{warnings:?}");
    }
    let warnings = launch_in(&[("VLLM_LOGGING_LEVEL", "loud")], "m").unwrap().notes.warnings;
    assert_eq!(warnings, ["VLLM_LOGGING_LEVEL has no effect here"]);
}

#[test]
fn the_members_of_the_speculative_config_have_flags_of_their_own() {
    let settings = launch("m --spec-method ngram --spec-tokens 5").unwrap().settings;
    assert_eq!(settings.scheduling.prompt_lookup.unwrap().draft_tokens, 5);
}

#[test]
fn prompt_lookup_takes_either_bound_alone() {
    let lookup = |members: &str| {
        let launch = launch(&format!(r#"m --speculative-config '{{"method": "ngram", {members}}}'"#)).unwrap();
        let lookup = launch.settings.scheduling.prompt_lookup.unwrap();
        (lookup.draft_tokens, lookup.min_match, lookup.max_match)
    };
    assert_eq!(lookup(r#""num_speculative_tokens": 5, "prompt_lookup_max": 1"#), (5, 1, 1));
    assert_eq!(lookup(r#""prompt_lookup_min": 8"#), (3, 8, 8));
}

#[test]
fn a_line_without_a_subcommand_serves() {
    assert_eq!(serve_args("jumar --port 1 --model m").unwrap().server.port, 1);
    assert_eq!(serve_args("jumar --model m --served-model-name chat").unwrap().server.served_model_name, ["chat"]);
}

#[test]
fn a_subcommand_after_the_log_level_is_not_taken_for_the_model() {
    for start in ["--log-level debug serve", "--log-level=debug serve", "--log-level debug"] {
        assert_eq!(serve_args(&format!("jumar {start} --model m")).unwrap().engine.model_name(), Some("m"), "{start}");
    }
    assert!(matches!(parse(words("jumar --log-level debug bench --model m")).unwrap().command, Command::Bench(_)));
}

#[test]
fn an_adapter_may_not_have_the_name_that_the_model_is_served_under() {
    let is_taken = |flags: &str| {
        let args = serve_args(&format!("jumar serve m {flags}")).unwrap();
        args.engine.check_adapter_names(&args.server.served_model_name).is_ok()
    };
    assert!(is_taken("--lora-modules a=b") && is_taken("--lora-modules m=b --served-model-name a"));
    assert!(!is_taken("--lora-modules m=b") && !is_taken("--lora-modules a=b --served-model-name a"));
}

#[test]
fn the_vendors_line_for_a_prefill_server_gives_its_role_address_and_port() {
    let config = r#"{"kv_connector": "MooncakeConnectorV1", "kv_role": "kv_producer", "kv_port": "30000",
        "engine_id": "0", "kv_connector_extra_config": {"prefill": {"dp_size": 2, "tp_size": 8}}}"#;
    let variables = [("HCCL_IF_IP", "192.0.2.1"), ("VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT", "60")];
    let flags = format!("m --kv-offloading-size 0.5 --data-parallel-rank 3 --kv-transfer-config '{config}'");
    let launch = launch_in(&variables, &flags).unwrap();
    let transfer = launch.settings.transfer.unwrap();
    assert_eq!((transfer.hands_over, transfer.takes_over, transfer.lifetime.as_secs()), (true, false, 60));
    assert_eq!(format!("{}:{}", transfer.address, transfer.port), "192.0.2.1:30003");
    assert_eq!(launch.settings.cache.host_bytes, Some(1 << 29));
    assert_eq!(launch.notes.warnings.iter().filter(|note| note.contains("has no effect")).count(), 2);
}

#[test]
fn a_bad_line_is_told_why() {
    for (flags, reason) in [
        ("m --tensor-paralel-size 2", "--tensor-parallel-size"),
        ("m --kv-transfer-config.kv_role kv_both", "needs a kv_connector"),
        ("m --kv-transfer-config.kv_role kv_both --kv-transfer-config.kv_connector UCMConnector", "no outside store"),
        ("m --kv-offloading-size much", "a number of GiB"),
        ("m --load-format sharded_state", "original checkpoint"),
        ("m --enable-lora --lora-modules a=b c", "NAME=FOLDER"),
        ("m --enable-lora --enable-tower-connector-lora", "vision tower"),
        ("m --runner generate --convert embed", "contradict"),
        (r#"m --pooler-config '{"pooling_type": "MEAN"}'"#, "last token"),
        ("m -tp 16 --nnodes 2 --master-addr a", "keep to one host"),
        ("m -pp 3 --nnodes 2 --master-addr a", "equally many"),
        ("m -pp 2 --nnodes 2", "--master-addr"),
        ("m -pp 2 --node-rank 1", "below --nnodes"),
        ("m -dp 2 -ep --data-parallel-rank 2", "below --data-parallel-size"),
        ("m --uds /run/a.sock", "TCP port"),
        ("m --middleware auth.Check", "Python code"),
        ("m --enable-return-routed-experts", "chosen experts"),
        ("m -ac.use_non_causal true", "always causal"),
        ("m --max-num 2", "ambiguous"),
        ("m --max-num-seqs 0", "at least 1"),
        ("m --gpu-memory-utilization 90", "at most 1"),
        ("m --additional-config '{a: 1}'", "JSON object"),
        ("m --additional-config.enable_cpu_binding maybe", "enable_cpu_binding: expected true or false"),
        ("m --enforce-eager --execution-mode full", "contradicts"),
        ("m --api-key ''", "the key is empty"),
        ("m -dp 2 --data-parallel-size-local 1", "--data-parallel-address"),
        ("m -dp 2 --data-parallel-start-rank 2", "do not fit"),
        ("m --headless", "--data-parallel-start-rank"),
        ("m --chat-template missing.jinja", "missing.jinja"),
        ("--port 1", "name a model"),
    ] {
        let error = launch(flags).unwrap_err();
        assert!(error.contains(reason), "{flags}: {error}");
    }
}

const CONFIG: &str = "model: other
port: 9000
max_model_len: 4K
enable-prefix-caching: false
enforce-eager: yes
revision:
additional-config:
  enable_cpu_binding: false
served-model-name: [one, 模型]
";

#[test]
fn a_config_file_gives_the_same_settings_however_it_was_saved() {
    let windows = format!("\u{feff}{}", CONFIG.replace('\n', "\r\n"));
    let wide: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [CONFIG.as_bytes(), windows.as_bytes(), &wide] {
        let args = with_config(bytes, "").unwrap();
        assert_eq!((args.server.port, args.server.served_model_name), (9000, vec!["one".into(), "模型".into()]));
        let LaunchLine { model, settings, .. } = args.engine.launch(&Environment::from_iter([]), None).unwrap();
        assert_eq!((model.as_str(), settings.cache.max_model_len), ("other", Some(4096)));
        assert_eq!((settings.cache.prefix_caching, settings.device.cpu_binding), (false, Switch::Off));
        assert_eq!(settings.execution.mode, ExecutionMode::Eager);
    }
}

#[test]
fn the_command_line_wins_over_a_config_file() {
    let args = with_config(CONFIG.as_bytes(), "m --port 1 --enable-prefix-caching --served-model-name two").unwrap();
    assert_eq!((args.server.port, args.server.served_model_name), (1, vec!["two".to_owned()]));
    let LaunchLine { model, settings, .. } = args.engine.launch(&Environment::from_iter([]), None).unwrap();
    assert_eq!((model.as_str(), settings.cache.prefix_caching), ("m", true));
}

#[test]
fn no_list_on_the_command_line_adds_to_that_of_a_config_file() {
    for arg in serve_flags() {
        assert!(!matches!(arg.get_action(), clap::ArgAction::Append), "{}", arg.get_id());
    }
}

#[test]
fn a_config_file_has_the_spellings_of_a_command_line() {
    let text = "tensor: 2\ndisable-prefix-caching: true\ncompilation-config.cudagraph_mode: NONE\nhf-token: true\n\
                served-model-name: []\nallowed-media-domains: [a, b]";
    let args = with_config(text.as_bytes(), "m").unwrap();
    let LaunchLine { settings, builder, .. } = args.engine.launch(&Environment::from_iter([]), None).unwrap();
    assert_eq!((settings.parallel.tensor_parallel, settings.execution.mode), (2, ExecutionMode::Eager));
    assert!(!settings.cache.prefix_caching);
    assert!(format!("{builder:?}").contains("hub_token: None"), "`true` is no token");
}

#[test]
fn a_bad_config_file_is_told_why() {
    for (text, reason) in [
        ("prot: 1", "--port"),
        ("- port", "one mapping"),
        ("port: [", "not valid YAML"),
        ("host: a\nport:\u{a0}1\nseed: 2", "no-break spaces of line 2"),
        ("headless: perhaps", "true or false"),
        ("api-key:", "`api-key` is empty"),
        ("api_key: []", "`api-key` is empty"),
        ("config: again.yaml", "cannot name another"),
    ] {
        let error = with_config(text.as_bytes(), "m").unwrap_err();
        assert!(error.contains(reason), "{text}: {error}");
    }
}

fn serve_flags() -> Vec<clap::Arg> {
    let command = command();
    let flags = command.find_subcommand("serve").unwrap().get_arguments().chain(command.get_arguments());
    flags.filter(|arg| arg.get_long().is_some() && !arg.is_hide_set()).cloned().collect()
}

#[test]
fn the_defaults_in_the_help_are_the_engines() {
    let engine = |flags: &str| format!("{:?}", launch(flags).unwrap().builder);
    let mut checked = 0;
    for arg in serve_flags() {
        let help = arg.get_help().unwrap().to_string();
        let Some((_, default)) = help.trim_end_matches(']').split_once("[default: ") else { continue };
        if default.starts_with(|c: char| c.is_ascii_digit()) && !default.contains(' ') {
            let name = arg.get_long().unwrap();
            let transfers = r#"m --kv-transfer-config '{"kv_connector":"MooncakeConnectorV1","kv_role":"kv_both"}'"#;
            let line = if name.starts_with("kv-transfer-") { transfers } else { "m" };
            assert_eq!(engine(&format!("{line} --{name} {default}")), engine(line), "{name}");
            checked += 1;
        }
    }
    assert!(checked > 10);
}

#[test]
fn the_manual_lists_every_flag_under_its_fate() {
    let manual = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/launch-lines.md")).unwrap();
    // The flags in the first column of the table under a heading.
    let listed = |heading: &str| -> BTreeSet<String> {
        let section = manual.split_once(heading).unwrap().1.lines().take_while(|line| !line.starts_with('#'));
        let cells = section.filter_map(|line| line.strip_prefix("| ")?.split('|').next());
        cells.flat_map(|cell| cell.split('`')).filter_map(|code| code.strip_prefix("--")).map(str::to_owned).collect()
    };
    let names = |groups: &[Group]| groups.iter().flat_map(Group::flags).map(|(name, _)| name.to_owned()).collect();
    let ours: BTreeSet<_> = serve_flags().iter().map(|arg| arg.get_long().unwrap().to_owned()).collect();
    for (heading, flags) in [
        ("## Supported flags", ours),
        ("## Flags without effect", names(&VLLM_FLAGS.harmless)),
        ("## Refused flags", names(&VLLM_FLAGS.refused)),
    ] {
        assert_eq!(flags.symmetric_difference(&listed(heading)).collect::<Vec<_>>(), [""; 0], "{heading}");
    }
}
