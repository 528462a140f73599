//! Several hosts, as processes on loopback.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;

use jumar_tests::{emulator, fixtures};
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::adapters::{LOAD, modules, other, question};
use crate::support::{Answer, COMPLETIONS, Process, Server, endless, refusal, serve};

/// The launch lines of hosts that run one replica each.
pub struct Hosts {
    model: PathBuf,
    flags: String,
}

impl Hosts {
    pub fn new(model: &Path, replicas: usize, flags: &str) -> Self {
        let link = format!("--data-parallel-address 127.0.0.1 --data-parallel-rpc-port {}", free_port());
        Self { model: model.into(), flags: format!("-dp {replicas} --data-parallel-size-local 1 {link} {flags}") }
    }

    pub fn command(&self, replica: usize) -> Command {
        let role = if replica == 0 { "" } else { "--headless" };
        let mut command = serve(&self.model, &format!("{} --data-parallel-start-rank {replica} {role}", self.flags));
        command.env("JUMAR_CLUSTER_KEY", "secret");
        command
    }

    pub fn spawn(&self, replica: usize) -> Process {
        Process::spawn(&mut self.command(replica))
    }
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// The leader and the others of `count` hosts that take equal shares.
fn nodes(fixture: &str, count: usize, flags: &str) -> (Server, Vec<Process>) {
    let flags = format!("{flags} --nnodes {count} --master-addr 127.0.0.1 --master-port {}", free_port());
    let command = |rank: usize| serve(fixtures::path(fixture), &format!("{flags} --node-rank {rank}"));
    let others = (1..count).map(|rank| Process::spawn(&mut command(rank))).collect();
    (Server::start(&mut command(0)), others)
}

/// A request that needs masks, lists among its parameters, and the logits of its prompt.
fn demanding() -> Value {
    json!({
        "prompt": "Hello", "n": 2, "seed": 5, "temperature": 0.9, "logprobs": 2, "echo": true, "max_tokens": 12,
        "structured_outputs": {"regex": "[a-z ]{30}"}, "logit_bias": {"70": 2.5}, "frequency_penalty": 0.5,
    })
}

fn post_to(leader: &Server, replica: usize, body: &Value) -> Answer {
    leader.send("POST", COMPLETIONS, &[("X-data-parallel-rank", &replica.to_string())], &body.to_string())
}

fn on_the_emulator() -> String {
    format!("--device ascend --cann-library {} --num-gpu-blocks-override 8", emulator::library().display())
}

#[test]
fn another_host_answers_as_the_leader_does_and_ends_with_it() {
    let hosts = Hosts::new(&fixtures::path("qwen3"), 2, "");
    let mut follower = hosts.spawn(1);
    let mut leader = Server::start(&mut hosts.command(0));
    let body = demanding();
    let [here, there] = [0, 1].map(|replica| post_to(&leader, replica, &body).json()["choices"].take());
    assert_eq!(here, there);
    assert!(leader.metric_where("generation_tokens_total", "engine=\"1\"") > 0.0);
    post_to(&leader, 2, &body).error(400);

    post_to(&leader, 1, &endless()).events().next().unwrap();
    leader.wait_until_idle();
    leader.process.signal(Signal::TERM);
    assert!(leader.process.wait().success() && follower.wait().success());
}

#[test]
fn another_host_is_sent_each_adapter_and_each_new_one_under_an_old_name() {
    let hosts = Hosts::new(&fixtures::path("qwen3"), 2, &modules());
    let _follower = hosts.spawn(1);
    let leader = Server::start(hosts.command(0).env("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1"));
    let replies = || [0, 1].map(|replica| post_to(&leader, replica, &question("all")).json()["choices"].take());
    let before = replies();
    assert_eq!(leader.post(LOAD, other("all", true)).status, 200);
    let after = replies();
    assert!(before[0] == before[1] && after[0] == after[1] && before != after);
}

#[test]
fn a_host_that_dies_or_stalls_ends_the_group_and_is_named() {
    for signal in [Signal::KILL, Signal::STOP] {
        let hosts = Hosts::new(&fixtures::path("qwen3"), 3, "--cluster-silence-timeout 4");
        let mut bystander = hosts.spawn(1);
        let victim = hosts.spawn(2);
        let mut leader = Server::start(&mut hosts.command(0));
        let stream = post_to(&leader, 2, &endless());
        victim.signal(signal);
        let error = stream.events().last().unwrap()["error"].take();
        assert!(error["message"].as_str().unwrap().contains("replica 2"), "{error}");
        assert!(!leader.process.wait().success() && !bystander.wait().success());
        assert!(bystander.log().contains("replica 2"));
    }
}

#[test]
fn a_host_that_differs_is_turned_away_and_the_right_one_can_still_join() {
    let hosts = Hosts::new(&fixtures::path("qwen3"), 2, "");
    let leader = hosts.spawn(0);
    assert!(refusal(hosts.command(1).env("JUMAR_CLUSTER_KEY", "guess")).contains("differ in JUMAR_CLUSTER_KEY"));
    assert!(refusal(hosts.command(1).env_remove("JUMAR_CLUSTER_KEY")).contains("JUMAR_CLUSTER_KEY is not set"));
    assert!(refusal(hosts.command(1).args(["--max-num-seqs", "3"])).contains("differ in --max-num-seqs"));
    let other_model = Hosts { model: fixtures::path("qwen3-moe"), flags: hosts.flags.clone() };
    assert!(refusal(&mut other_model.command(1)).contains("differ in the model's config"));
    assert!(refusal(hosts.command(1).args(["--load-format", "dummy"])).contains("differ in the model's weights"));
    let retokenised = fixtures::copy("qwen3");
    fixtures::edit_json(&retokenised.path().join("tokenizer.json"), |json| {
        let vocabulary = &mut json["model"]["vocab"];
        let id_of_x = vocabulary["x"].take();
        vocabulary["x"] = std::mem::replace(&mut vocabulary["y"], id_of_x);
    });
    assert!(refusal(hosts.command(1).arg("--tokenizer").arg(retokenised.path())).contains("differ in the tokenizer"));
    let damaged = fixtures::copy("qwen3");
    let file = damaged.path().join("model.safetensors");
    let mut bytes = std::fs::read(&file).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    std::fs::write(file, bytes).unwrap();
    let one_bit_off = Hosts { model: damaged.path().into(), flags: hosts.flags.clone() };
    assert!(refusal(&mut one_bit_off.command(1)).contains("differ in the model's weights"));

    let _follower = hosts.spawn(1);
    post_to(&Server::ready(leader), 1, &json!({"prompt": "a"})).json();
}

#[test]
fn off_loopback_a_leader_needs_a_key_before_it_listens() {
    let hosts = Hosts::new(&fixtures::path("qwen3"), 2, "--data-parallel-address 0.0.0.0");
    for key in ["", " "] {
        assert!(refusal(hosts.command(0).env("JUMAR_CLUSTER_KEY", key)).contains("set JUMAR_CLUSTER_KEY"));
    }
}

#[test]
fn the_api_key_stands_in_for_the_cluster_key() {
    let hosts = Hosts::new(&fixtures::path("qwen3"), 2, "");
    let with_key = |replica, key| {
        let mut command = hosts.command(replica);
        command.env_remove("JUMAR_CLUSTER_KEY").env("VLLM_API_KEY", key);
        command
    };
    let leader = Process::spawn(&mut with_key(0, "secret"));
    assert!(refusal(&mut with_key(1, "guess")).contains("differ in JUMAR_CLUSTER_KEY"));
    let _follower = Process::spawn(&mut with_key(1, "secret"));
    assert_eq!(Server::ready(leader).get("/health").status, 200);
}

#[test]
fn a_host_that_never_arrives_is_named() {
    let hosts = Hosts::new(&fixtures::path("qwen3"), 2, "--cluster-join-timeout 0.2");
    assert!(refusal(&mut hosts.command(0)).contains("replica 1 did not join"));
    assert!(refusal(&mut hosts.command(1)).contains("replica 0"));
}

#[test]
fn three_hosts_share_experts_that_do_not_divide_evenly() {
    let flags = format!("{} --enable-expert-parallel --max-num-seqs 4 --max-num-batched-tokens 64", on_the_emulator());
    let hosts = Hosts::new(&fixtures::path("qwen3-moe"), 3, &format!("{flags} --max-model-len 512"));
    let _followers = [hosts.spawn(1), hosts.spawn(2)];
    Server::start(&mut hosts.command(0)).assert_matches_transformers("qwen3-moe");
}

#[test]
fn stages_on_four_hosts_give_the_bits_of_one_host_and_a_lost_one_is_named() {
    let layout = "-dp 2 --enable-expert-parallel";
    let (mut leader, others) = nodes("qwen3-moe", 4, &format!("{layout} -pp 2"));
    let whole = Server::fixture("qwen3-moe", layout);
    for replica in [0, 1] {
        let [found, wanted] =
            [&leader, &whole].map(|host| post_to(host, replica, &demanding()).json()["choices"].take());
        assert_eq!(found, wanted);
    }
    let stream = post_to(&leader, 1, &endless());
    others[2].signal(Signal::KILL);
    let error = stream.events().last().unwrap()["error"].take();
    assert!(error["message"].as_str().unwrap().contains("stage 1 of replica 1"), "{error}");
    assert!(!leader.process.wait().success());
}

#[test]
fn an_adapter_reaches_the_later_stages_of_every_replica() {
    let (leader, _others) = nodes("qwen3", 4, &format!("-dp 2 -pp 2 {}", modules()));
    let wanted = Server::fixture("qwen3", &modules()).post(COMPLETIONS, question("all")).json()["choices"].take();
    for replica in [0, 1] {
        assert_eq!(post_to(&leader, replica, &question("all")).json()["choices"], wanted);
    }
}

#[test]
fn npus_on_two_hosts_are_the_stages_of_one_replica_and_end_together() {
    let flags = format!("{} -pp 2 --max-num-seqs 4 --max-num-batched-tokens 64 --max-model-len 512", on_the_emulator());
    let (mut leader, mut others) = nodes("qwen3", 2, &flags);
    leader.assert_matches_transformers("qwen3");
    leader.process.signal(Signal::TERM);
    assert!(leader.process.wait().success() && others[0].wait().success());
}

#[test]
fn replicas_with_ports_of_their_own_share_their_experts_and_their_fate() {
    let layout = "-dp 2 --enable-expert-parallel";
    let flags = format!("{layout} --data-parallel-rpc-port {}", free_port());
    let spawn = |rank| Process::spawn(&mut serve(fixtures::path("qwen3-moe"), &format!("{flags} -dpn {rank}")));
    let mut servers = [0, 1].map(spawn).map(Server::ready);
    let whole = Server::fixture("qwen3-moe", layout);
    for (replica, server) in servers.iter().enumerate() {
        assert_eq!(server.metric("generation_tokens_total"), 0.0);
        let found = server.post(COMPLETIONS, demanding()).json()["choices"].take();
        assert_eq!(found, post_to(&whole, replica, &demanding()).json()["choices"]);
        assert_eq!(server.metric("generation_tokens_total"), 24.0);
        server.post(COMPLETIONS, endless()).events().next().unwrap();
        server.wait_until_idle();
    }
    let stream = servers[1].post(COMPLETIONS, endless());
    servers[0].process.signal(Signal::TERM);
    let error = stream.events().last().unwrap()["error"].take();
    assert!(error["message"].as_str().unwrap().contains("replica 0"), "{error}");
    assert!(!servers[1].process.wait().success());
}

#[test]
fn a_model_of_the_235bs_proportions_on_16_devices_in_two_processes_agrees_with_one_cpu_rank() {
    const TOKENS: usize = 6;
    let model = TempDir::new().unwrap();
    for file in ["config.json", "tokenizer.json", "tokenizer_config.json"] {
        std::fs::copy(fixtures::path("qwen3-moe").join(file), model.path().join(file)).unwrap();
    }
    let overrides = json!({
        "num_hidden_layers": 94, "num_attention_heads": 64, "num_key_value_heads": 4, "hidden_size": 32,
        "num_experts": 128, "num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 32,
    });
    let common = format!(
        "--load-format dummy --hf-overrides {overrides} --max-model-len 64 --max-num-seqs 1 --max-num-batched-tokens 16"
    );
    let layout = "-tp 8 --enable-expert-parallel --weight-layout nz --execution-mode decode-only";
    let hosts = Hosts::new(model.path(), 2, &format!("{common} {} {layout}", on_the_emulator()));
    let _follower = hosts.spawn(1);
    let leader = Server::start(&mut hosts.command(0));
    let cpu = Server::start(&mut serve(model.path(), &common));

    let prompts = [vec![11, 200, 35], vec![300, 7, 90, 41, 12]];
    for (prompt, (tokens, logprobs)) in prompts.iter().zip(leader.generate(&prompts, TOKENS)) {
        let wanted = cpu.score(&[prompt.as_slice(), &tokens].concat());
        let mut errors: Vec<f32> =
            wanted[prompt.len() - 1..].iter().zip(logprobs).map(|(a, b)| (a - b).abs()).collect();
        errors.sort_by(f32::total_cmp);
        assert!(errors[TOKENS / 2] < 0.15, "{errors:?}");
    }
    for replica in ["engine=\"0\"", "engine=\"1\""] {
        assert_eq!(leader.metric_where("generation_tokens_total", replica), TOKENS as f64);
    }
}

#[test]
fn a_server_with_a_rank_of_its_own_waits_for_no_other_if_its_model_has_no_experts() {
    let port = free_port();
    let flags = format!("-dp 2 --enable-expert-parallel --data-parallel-rank 1 --data-parallel-rpc-port {port}");
    let server = Server::fixture("qwen3", &flags);
    assert_eq!(server.post(COMPLETIONS, question("m")).json()["model"], "m");
    assert!(server.process.log().contains("no experts to share"));
}
