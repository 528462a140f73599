//! The flags of the HTTP side.

use std::time::Duration;

use clap::{ArgAction, Args};
use hyper::header::HeaderValue;

use super::pooling::{PoolerConfig, pooler_config};
use super::values::{boolean, count, seconds, size, timeout};
use super::{Environment, TlsArgs};

/// The store's size if only vLLM's variable asks for one.
const RESPONSE_STORE_BYTES: usize = 256 << 20;

/// How the server listens and answers.
#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Server")]
pub struct ServerArgs {
    /// The address to listen on; 0.0.0.0 lets other hosts in
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value = "8000")]
    pub port: u16,
    /// The names that clients call the model by [default: MODEL]
    #[arg(long, value_name = "NAME", num_args = 1.., action = ArgAction::Set)]
    pub served_model_name: Vec<String>,
    /// Demand one of these keys on every route that tokenises or generates [default: VLLM_API_KEY]
    #[arg(long, value_name = "KEY", num_args = 1.., action = ArgAction::Set, value_parser = key)]
    pub api_key: Vec<String>,
    /// Do not serve the chat page at /
    #[arg(long)]
    pub no_ui: bool,
    /// Let a request bring its own chat template
    #[arg(long)]
    pub trust_request_chat_template: bool,
    /// Report cached prompt tokens in usage
    #[arg(long)]
    pub enable_prompt_tokens_details: bool,
    /// End every stream with its usage, asked for or not
    #[arg(long)]
    pub enable_force_include_usage: bool,
    /// Send something on every stream that has been silent this long; 0 never does [default: 10 for /v1/messages and
    /// /v1/responses, else 0]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub sse_keep_alive_interval: Option<Duration>,
    /// Spell the tokens in log-probabilities as token_id:N, unless a request says otherwise
    #[arg(long)]
    pub return_tokens_as_token_ids: bool,
    /// Keep the latest responses of /v1/responses in this much memory, to be retrieved and continued [default: none]
    #[arg(long, value_name = "BYTES", value_parser = size)]
    pub response_store_bytes: Option<usize>,
    /// use_activation and dimensions, for the embeddings and scores whose requests do not set them
    #[arg(long, value_name = "JSON", value_parser = pooler_config)]
    pub pooler_config: Option<PoolerConfig>,
    /// Whether clients may load and unload adapters.
    #[arg(skip)]
    pub adapters_may_change: bool,
    /// Threads for HTTP [default: 1, and one more for every 16 cores, up to 4]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..))]
    pub io_threads: Option<u8>,
    /// How long running requests may go on after SIGTERM or Ctrl-C
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "30")]
    pub shutdown_timeout: Duration,
    /// Do not log a line for each request
    #[arg(long, help_heading = "Logs")]
    pub disable_log_requests: bool,
    /// Do not log the throughput every 10 seconds
    #[arg(long, help_heading = "Logs")]
    pub disable_log_stats: bool,
    /// Whether and how it speaks TLS.
    #[command(flatten)]
    pub tls: TlsArgs,
    /// What a client may take.
    #[command(flatten)]
    pub limits: HttpLimits,
    /// Which web pages may call, and by which names.
    #[command(flatten)]
    pub browsers: BrowserArgs,
}

impl ServerArgs {
    /// Takes what vLLM's variables set, unless flags gave it.
    pub fn read_variables(&mut self, environment: &Environment) -> Result<(), String> {
        if environment.get("VLLM_ENABLE_RESPONSES_API_STORE").and_then(boolean) == Some(true) {
            self.response_store_bytes.get_or_insert(RESPONSE_STORE_BYTES);
        }
        self.adapters_may_change = environment.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING").and_then(boolean) == Some(true);
        if self.api_key.is_empty()
            && let Some(text) = environment.get_even_if_empty("VLLM_API_KEY")
        {
            let refusal = |cause| format!("VLLM_API_KEY: {cause}; give it a value, or unset it to serve without a key");
            self.api_key.push(key(text).map_err(refusal)?);
        }
        Ok(())
    }
}

/// What a client may take of the server.
#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Limits on clients")]
pub struct HttpLimits {
    /// Open connections; one more gets 503
    #[arg(long, value_name = "N", value_parser = count, default_value = "16384")]
    pub max_connections: usize,
    /// The size of a request's body
    #[arg(long, value_name = "BYTES", value_parser = count, default_value = "32M")]
    pub max_body_bytes: usize,
    /// The memory of all requests, from their bodies to their replies; past it a request gets 429
    #[arg(long, value_name = "BYTES", value_parser = count, default_value = "1G")]
    pub max_total_body_bytes: usize,
    /// How deeply a body's JSON may nest, up to 127
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=127), default_value = "64")]
    pub max_json_depth: u8,
    /// JSON values in a request's messages, tools and schemas; token ids do not count
    #[arg(long, value_name = "N", value_parser = count, default_value = "128K")]
    pub max_json_values: usize,
    /// Prompt tokens that a reply with echo, prompt_logprobs or return_token_ids repeats for its further choices
    #[arg(long, value_name = "TOKENS", value_parser = count, default_value = "256K")]
    pub max_repeated_tokens: usize,
    /// The time for a handshake, and to send a request's headers, which is also how long an idle connection stays open
    #[arg(long, alias = "http-timeout-keep-alive", value_name = "SECONDS", value_parser = timeout, default_value = "120")]
    pub header_timeout: Duration,
    /// The time to send a request's body
    #[arg(long, value_name = "SECONDS", value_parser = timeout, default_value = "120")]
    pub body_timeout: Duration,
    /// Close a connection whose client takes none of its output for this long
    #[arg(long, value_name = "SECONDS", value_parser = timeout, default_value = "300")]
    pub send_timeout: Duration,
}

/// Which web pages may call, and by which names.
#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Browsers and proxies")]
pub struct BrowserArgs {
    /// Names that clients may call the server by, beside those of loopback [default: none on loopback, else any]
    #[arg(long, value_name = "LIST", value_parser = list)]
    pub allowed_hosts: Option<List>,
    /// Origins whose pages may call the server, beside its own and loopback, such as '["https://example.com"]'
    #[arg(long, value_name = "LIST", value_parser = list, default_value = "[]", hide_default_value = true)]
    pub allowed_origins: List,
    /// Methods that those pages may use
    #[arg(long, value_name = "LIST", value_parser = list, default_value = "*")]
    pub allowed_methods: List,
    /// Headers that they may send
    #[arg(long, value_name = "LIST", value_parser = list, default_value = "*")]
    pub allowed_headers: List,
    /// Let them send credentials
    #[arg(long)]
    pub allow_credentials: bool,
}

/// Names that are fit for a header, or `*` for all.
#[derive(Clone, Debug)]
pub struct List(pub Vec<String>);

impl List {
    /// Whether it has `*`.
    pub fn allows_all(&self) -> bool {
        self.0.iter().any(|name| name == "*")
    }
}

fn list(text: &str) -> Result<List, String> {
    let names: Option<Vec<String>> = if text.trim_start().starts_with('[') {
        serde_json::from_str(text).ok()
    } else {
        Some(text.split(',').map(|name| name.trim().to_owned()).collect())
    };
    let names = names.filter(|names| names.iter().all(|name| HeaderValue::from_str(name).is_ok()));
    names.map(List).ok_or_else(|| "expected a JSON list of strings, or names with commas between them".to_owned())
}

/// An unset shell variable must not leave the server open.
fn key(text: &str) -> Result<String, String> {
    if text.trim().is_empty() { Err("the key is empty".to_owned()) } else { Ok(text.trim().to_owned()) }
}
