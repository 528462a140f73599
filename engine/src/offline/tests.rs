//! What a plan says of memory.

use serde_json::{Value, json};

use crate::{Cluster, Engine, ExecutionMode, LoadOptions, PlanOptions, PromptLookup, Result, Settings, Switch};

const A2: Option<&str> = Some("Ascend910B3");

/// Its projections have 232 × 2^20 numbers, and its embedding and head 2^19 together.
fn dense() -> Value {
    json!({
        "model_type": "qwen3", "num_hidden_layers": 1, "hidden_size": 4096, "intermediate_size": 16_384,
        "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 64,
        "max_position_embeddings": 2000, "torch_dtype": "bfloat16",
    })
}

/// Its state takes 12.5 MiB, and a token's keys and values 4 KiB.
fn hybrid() -> Value {
    json!({
        "model_type": "qwen3_5_text", "num_hidden_layers": 5, "full_attention_interval": 4, "hidden_size": 256,
        "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 256, "vocab_size": 64,
        "linear_num_key_heads": 16, "linear_num_value_heads": 48, "max_position_embeddings": 262_144, "dtype": "bfloat16",
    })
}

fn plan(config: Value, soc: Option<&str>, change: impl FnOnce(&mut Settings, &mut LoadOptions)) -> Result<String> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let mut settings = Settings::default();
    let mut load = LoadOptions::default();
    // One plan for each kind of step keeps an unoptimised build quick, and the arena is as large.
    settings.execution.mode = ExecutionMode::Eager;
    change(&mut settings, &mut load);
    let options = PlanOptions { soc: soc.map(Into::into), memory: Some(64 << 30) };
    Engine::builder(&folder).settings(settings).load_options(load).plan(&options)
}

#[track_caller]
fn assert_says(plan: Result<String>, words: &str) {
    let text = plan.unwrap_or_else(|refusal| format!("refused: {refusal}"));
    assert!(text.contains(words), "no {words:?} in {text}");
}

#[test]
fn qwen3_235b_fits_8_and_16_devices_of_64_gib_and_not_4() {
    let config = json!({
        "model_type": "qwen3_moe", "num_hidden_layers": 94, "hidden_size": 4096, "intermediate_size": 12_288,
        "num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151_936,
        "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536,
        "max_position_embeddings": 40_960, "torch_dtype": "bfloat16",
    });
    let over = |shards, replicas| {
        plan(config.clone(), A2, |settings, _| {
            settings.parallel.tensor_parallel = shards;
            settings.parallel.data_parallel = replicas;
            settings.parallel.expert_parallel = replicas > 1;
        })
    };
    assert_says(over(8, 1), "It fits");
    assert_says(over(8, 2), "It fits");
    assert_says(over(4, 1), "It does not fit: the model needs 109.9");
}

/// The tokens that each replica caches.
fn cached(plan: Result<String>) -> usize {
    let text = plan.unwrap();
    text.split_once("each replica caches ")
        .unwrap_or_else(|| panic!("{text}"))
        .1
        .split(' ')
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

#[test]
fn replicas_with_ports_of_their_own_cache_as_much_as_those_behind_one() {
    let config = json!({
        "model_type": "qwen3_moe", "num_hidden_layers": 2, "hidden_size": 4096, "intermediate_size": 64,
        "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 64, "num_experts": 128,
        "num_experts_per_tok": 8, "moe_intermediate_size": 8192, "max_position_embeddings": 2000, "dtype": "bfloat16",
    });
    let over = |replicas, cluster| {
        cached(plan(config.clone(), A2, |settings, _| {
            settings.parallel.data_parallel = replicas;
            settings.parallel.expert_parallel = true;
            settings.parallel.cluster = cluster;
        }))
    };
    let sharing = over(2, Some(Cluster { first_replica: 1, serves_own: true, ..Cluster::new("127.0.0.1", 1) }));
    assert_eq!(sharing, over(2, None));
    assert!(sharing > 2 * over(1, None));
}

#[test]
fn the_pool_leaves_an_npu_its_memory_for_sampling() {
    let mut config = dense();
    config["vocab_size"] = 151_936.into();
    let sampling = |switch| plan(config.clone(), A2, |settings, _| settings.device.sampling = switch);
    assert_says(sampling(Switch::Auto), "Sampling: 204.");
    // That is 408 blocks of 128 tokens, of which each takes 4 KiB.
    let lost = cached(sampling(Switch::Off)) - cached(sampling(Switch::Auto));
    assert!((408 * 128..=409 * 128).contains(&lost), "{lost}");
}

#[test]
fn the_stage_with_the_most_layers_decides_the_cache() {
    let mut deep = dense();
    deep["num_hidden_layers"] = 6.into();
    let over = |stages, layers: Option<&[usize]>| {
        plan(deep.clone(), A2, |settings, _| {
            settings.parallel.pipeline_parallel = stages;
            settings.parallel.stage_layers = layers.map(Vec::from);
        })
    };
    assert_says(over(4, None), "The stages have the layers 0 to 0, 1 to 2, 3 to 4, 5 to 5.");
    let [whole, halves, lopsided] = [over(1, None), over(2, None), over(2, Some(&[1, 5]))].map(cached);
    assert!(halves > 2 * whole && (whole * 6 / 5..whole * 5 / 4).contains(&lopsided), "{whole}, {halves}, {lopsided}");
}

#[test]
fn a_stage_without_attention_or_without_state_bounds_only_what_it_has() {
    let over = |stages| plan(hybrid(), A2, |settings, _| settings.parallel.pipeline_parallel = stages);
    assert!(cached(over(5)) > cached(over(1)));
    assert_says(over(5), "for 256 running sequences");
}

/// A deployment from vllm-ascend's tutorials: W8A8, on NPUs of 64 GiB.
struct Tutorial {
    shards: usize,
    replicas: usize,
    sequences: usize,
    length: usize,
    step_tokens: usize,
}

impl Tutorial {
    /// For the config of a Qwen3.5 whose text model has those `sizes`.
    fn plan(&self, model_type: &str, mut sizes: Value) -> Result<String> {
        let has_experts = sizes.get("num_experts").is_some();
        sizes["vocab_size"] = 248_320.into();
        sizes["max_position_embeddings"] = 262_144.into();
        plan(json!({"model_type": model_type, "text_config": sizes}), A2, |settings, load| {
            load.quantization = Some("ascend".into());
            settings.parallel.tensor_parallel = self.shards;
            settings.parallel.data_parallel = self.replicas;
            settings.parallel.expert_parallel = has_experts;
            settings.scheduling.max_sequences = self.sequences;
            settings.scheduling.max_step_tokens = Some(self.step_tokens);
            settings.cache.max_model_len = Some(self.length);
        })
    }
}

#[test]
fn qwen3_5_27b_fits_two_devices_with_its_whole_context() {
    let sizes = json!({
        "num_hidden_layers": 64, "hidden_size": 5120, "intermediate_size": 17_408,
        "num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48,
    });
    let tutorial = Tutorial { shards: 2, replicas: 1, sequences: 32, length: 262_144, step_tokens: 16_384 };
    assert_says(tutorial.plan("qwen3_5", sizes), "It fits");
}

#[test]
fn qwen3_5_397b_fits_16_devices_in_one_replica_or_two_and_not_4() {
    let sizes = json!({
        "num_hidden_layers": 60, "hidden_size": 4096,
        "num_attention_heads": 32, "num_key_value_heads": 2, "linear_num_value_heads": 64,
        "num_experts": 512, "num_experts_per_tok": 10,
        "moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024,
    });
    let one_host = Tutorial { shards: 16, replicas: 1, sequences: 128, length: 133_000, step_tokens: 16_384 };
    let two_hosts = Tutorial { shards: 8, replicas: 2, sequences: 16, length: 32_768, step_tokens: 4096 };
    assert_says(one_host.plan("qwen3_5_moe", sizes.clone()), "It fits");
    assert_says(two_hosts.plan("qwen3_5_moe", sizes.clone()), "It fits");
    assert_says(Tutorial { shards: 4, ..one_host }.plan("qwen3_5_moe", sizes), "It does not fit: the model needs 9");
}

#[test]
fn a_context_that_was_asked_for_must_fit_the_pool() {
    let of_length = |length| plan(dense(), A2, |s, _| (s.cache.blocks, s.cache.max_model_len) = (Some(5), length));
    assert_says(of_length(Some(1000)), "It does not fit: the KV pool holds 640 tokens");
    assert_says(of_length(None), "a sequence may have 640");
}

#[test]
fn what_a_start_would_refuse_is_not_said_to_fit() {
    assert_says(plan(dense(), A2, |s, _| s.cache.max_model_len = Some(2001)), "refused: --max-model-len 2001");
    let lookup = PromptLookup { min_match: 0, ..PromptLookup::default() };
    assert_says(plan(dense(), A2, |s, _| s.scheduling.prompt_lookup = Some(lookup)), "refused: prompt_lookup_min");
}

#[test]
fn a_cpu_is_given_the_pool_that_it_would_take_and_not_all_its_memory() {
    let plan = plan(dense(), None, |s, _| (s.cache.block_size, s.scheduling.max_sequences) = (Some(100), 3));
    assert_says(plan, "each replica caches 12000 tokens");
}

#[test]
fn an_npu_keeps_four_bits_and_holds_floats_as_sixteen() {
    let mut deep = dense();
    deep["num_hidden_layers"] = 3.into();
    let in_four_bits = |soc| plan(deep.clone(), soc, |_, load| load.quantization = Some("w4a8".into()));
    assert_says(in_four_bits(None), " 467.");
    assert_says(in_four_bits(A2), " 476.");
    let mut wide = dense();
    wide["torch_dtype"] = "float32".into();
    assert_says(plan(wide.clone(), None, |_, _| {}), " 930.");
    assert_says(plan(wide, A2, |_, _| {}), " 465.");
}

fn quantized(mut config: Value, settings: Value) -> Value {
    config["quantization_config"] = settings;
    config
}

#[test]
fn qwen3_32b_in_four_bits_takes_under_21_gb_on_a_910b4() {
    let config = json!({
        "model_type": "qwen3", "num_hidden_layers": 64, "hidden_size": 5120, "intermediate_size": 25_600,
        "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151_936,
        "max_position_embeddings": 40_960, "torch_dtype": "float16", "tie_word_embeddings": false,
    });
    let gigabytes = |plan: &str| {
        let row = plan.lines().skip_while(|line| !line.contains("KV tokens")).nth(1).unwrap();
        let [_, _, size, "GiB", ..] = row.split_whitespace().collect::<Vec<_>>()[..] else { panic!("{plan}") };
        size.parse::<f64>().unwrap() * f64::from(1 << 30) / 1e9
    };
    for settings in [
        json!({"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": true, "version": "gemm"}),
        json!({"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": true}),
        json!({"quant_method": "compressed-tensors", "config_groups": {"W4A16": ["Linear"]}}),
    ] {
        let plan = plan(quantized(config.clone(), settings), Some("Ascend910B4"), |_, _| {}).unwrap();
        assert!((19.0..21.0).contains(&gigabytes(&plan)) && !plan.contains("Converted"), "{plan}");
    }
    let plan = plan(config, Some("Ascend910B4"), |_, load| load.quantization = Some("w4a8".into())).unwrap();
    assert!((19.0..21.0).contains(&gigabytes(&plan)), "{plan}");
}

#[test]
fn a_plan_says_what_its_family_converts() {
    let fp8 = quantized(dense(), json!({"quant_method": "fp8", "weight_block_size": [128, 128]}));
    assert_says(plan(fp8.clone(), A2, |_, _| {}), ": fp8 in groups of 128 is rounded to int8");
    assert!(!plan(fp8, Some("Ascend950PR_9579"), |_, _| {}).unwrap().contains("Converted"));
    let awq = quantized(dense(), json!({"quant_method": "awq", "bits": 4, "group_size": 128}));
    assert_says(plan(awq, Some("Ascend310P3"), |_, _| {}), "int4 in groups of 128 keeps its values in 8 bits");
}

/// The plan of [`hybrid`] on a CPU, with a cache of `mebibytes`.
fn plan_states(mebibytes: usize, change: impl FnOnce(&mut Settings)) -> Result<String> {
    plan(hybrid(), None, |settings, _| {
        settings.cache.bytes = Some(mebibytes << 20);
        change(settings);
    })
}

#[test]
fn states_and_snapshots_each_get_a_quarter_of_the_cache_or_what_they_can_use() {
    assert_says(plan_states(1000, |_| {}), "for 20 running sequences and 20 snapshots");
    assert_says(plan_states(1000, |s| s.cache.prefix_caching = false), "for 36 running sequences and 4 snapshots");
    assert_says(plan_states(1000, |s| s.cache.snapshots = Some(7)), "and 7 snapshots");
    assert_says(plan_states(9000, |s| s.scheduling.max_sequences = 2), "for 2 running sequences and 64 snapshots");
    let drafting = |s: &mut Settings| s.scheduling.prompt_lookup = Some(PromptLookup::default());
    assert_says(plan_states(1000, drafting), "for 5 running sequences");
}

#[test]
fn states_give_way_to_a_context_that_was_asked_for_and_blocks_to_seats_that_were() {
    assert_says(plan_states(1000, |s| s.cache.max_model_len = Some(230_000)), "a sequence may have 230000");
    assert_says(plan_states(1000, |s| s.scheduling.max_sequences = 48), "for 48 running sequences");
    assert_says(plan_states(1000, |s| s.scheduling.max_sequences = 99), "--max-num-seqs is cut to 53");
}

#[test]
fn too_little_memory_for_states_is_named() {
    assert_says(plan_states(30, |_| {}), "It does not fit: the recurrent state of one sequence needs");
    assert_says(plan_states(45, |_| {}), "The prefix cache cannot hit");
    assert_says(plan_states(1000, |s| s.cache.snapshots = Some(usize::MAX)), "lower --state-snapshots");
}

#[test]
fn a_second_tier_holds_whole_tokens_however_the_model_is_split() {
    for shards in [1, 16] {
        let with_a_tier = |settings: &mut Settings, _: &mut LoadOptions| {
            settings.parallel.tensor_parallel = shards;
            settings.cache.host_bytes = Some(1 << 30);
        };
        assert_says(
            plan(dense(), A2, with_a_tier),
            "Second tier: 1.00 GiB of host memory for each replica, which holds 262016 tokens",
        );
    }
}
