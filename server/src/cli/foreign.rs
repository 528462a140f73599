//! vLLM's flags and variables that have no counterpart here. Each is accepted with a note, unless ignoring it would
//! leave the user with something other than what they rely on.

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

/// What becomes of a flag.
#[derive(Clone, Copy)]
enum Fate {
    /// A switch without effect, in both its forms.
    Switch,
    /// A flag with a value, without effect.
    Value,
    /// Refused, unless its value is one of these.
    Refused(&'static [&'static str]),
}
use Fate::{Refused, Switch, Value};

const ONE_PROCESS: &str = "one process runs all the ranks of a host";
const NO_TEXT_IN_LOGS: &str = "the log never holds prompts or replies";
const NO_SWAP: &str = "a preempted sequence is computed again, and nothing is moved to the host";
const NO_ADAPTERS: &str = "adapters are not loaded; merge them into the checkpoint";
const FIXED_EXPERTS: &str = "experts stay on the ranks that they were dealt to";
const WHOLE_SEQUENCES: &str = "a sequence is not split over ranks; use -tp";
const GENERATES: &str = "the server only generates text";
const NO_TLS: &str = "the server speaks plain HTTP; put a proxy in front of it for TLS";
const TEXT_ONLY: &str = "the models take text only";

const FLAGS: &[(&str, Fate, &str)] = &[
    ("trust-remote-code", Switch, "no code from a checkpoint is ever run"),
    ("enable-chunked-prefill", Switch, "prefill is always chunked; --max-num-batched-tokens sets the size"),
    ("enable-auto-tool-choice", Switch, "tool calls are always parsed when a request brings tools"),
    ("enable-reasoning", Switch, "--reasoning-parser alone turns it on"),
    ("enable-tokenizer-info-endpoint", Switch, "/tokenizer_info is always there"),
    ("enable-server-load-tracking", Switch, "/load is always there"),
    ("enable-request-id-headers", Switch, "replies always carry X-Request-Id"),
    ("enable-log-requests", Switch, "requests are logged unless --disable-log-requests is given"),
    ("enable-log-outputs", Switch, NO_TEXT_IN_LOGS),
    ("max-log-len", Value, NO_TEXT_IN_LOGS),
    ("uvicorn-log-level", Value, "--log-level sets the level"),
    ("disable-uvicorn-access-log", Switch, "--disable-log-requests turns off the line per request"),
    ("root-path", Value, "the routes and the page work under any prefix that a proxy strips"),
    ("disable-fastapi-docs", Switch, "there is no such page"),
    ("disable-frontend-multiprocessing", Switch, ONE_PROCESS),
    ("distributed-executor-backend", Value, ONE_PROCESS),
    ("data-parallel-backend", Value, ONE_PROCESS),
    ("api-server-count", Value, "--io-threads sets the number of HTTP threads"),
    ("disable-custom-all-reduce", Switch, "collectives are HCCL's or shared memory"),
    ("enable-eplb", Switch, FIXED_EXPERTS),
    ("eplb-config", Value, FIXED_EXPERTS),
    ("enable-sleep-mode", Switch, "/sleep is not served"),
    ("swap-space", Value, NO_SWAP),
    ("cpu-offload-gb", Value, NO_SWAP),
    ("kv-cache-dtype", Value, "the cache holds 16-bit values"),
    ("scheduling-policy", Value, "a request's priority is always honoured"),
    ("long-prefill-token-threshold", Value, "decodes always go before the chunks of a prefill"),
    ("max-seq-len-to-capture", Value, "recorded steps serve any length"),
    ("max-cudagraph-capture-size", Value, "--batch-buckets sets the sizes that are recorded"),
    ("optimization-level", Value, "--execution-mode chooses what is fused and recorded"),
    ("tokenizer-mode", Value, "tokenizer.json is always used"),
    ("chat-template-content-format", Value, "text parts are joined into a string"),
    ("guided-decoding-backend", Value, "grammars run on llguidance"),
    ("structured-outputs-config", Value, "grammars run on llguidance"),
    ("safetensors-load-strategy", Value, "weights are always read ahead of their use"),
    ("profiler-config", Value, "--trace writes a trace"),
    ("enable-lora", Switch, NO_ADAPTERS),
    ("limit-mm-per-prompt", Value, TEXT_ONLY),
    ("language-model-only", Switch, TEXT_ONLY),
    (
        "kv-transfer-config",
        Refused(&[]),
        "prefill and decode cannot be split over servers; run whole servers behind a router",
    ),
    ("pipeline-parallel-size", Refused(&["1"]), "there is no pipeline parallelism; use -tp, -dp and -ep"),
    ("logprobs-mode", Refused(&["raw_logprobs"]), "log-probabilities are always those of the raw logits"),
    ("decode-context-parallel-size", Refused(&["1"]), WHOLE_SEQUENCES),
    ("prefill-context-parallel-size", Refused(&["1"]), WHOLE_SEQUENCES),
    ("nnodes", Refused(&["1"]), "a replica keeps to one host; span hosts with -dp and --data-parallel-address"),
    ("task", Refused(&["auto", "generate"]), GENERATES),
    ("runner", Refused(&["auto", "generate"]), GENERATES),
    ("lora-modules", Refused(&[]), NO_ADAPTERS),
    ("ssl-keyfile", Refused(&[]), NO_TLS),
    ("ssl-certfile", Refused(&[]), NO_TLS),
];

/// Variables of PyTorch, OpenMP and vLLM's internals, beside those that start with `VLLM_`.
const VARIABLES: &[&str] = &[
    "OMP_NUM_THREADS",
    "OMP_PROC_BIND",
    "PYTORCH_NPU_ALLOC_CONF",
    "TASK_QUEUE_ENABLE",
    "GLOO_SOCKET_IFNAME",
    "TP_SOCKET_IFNAME",
];

/// Whether a variable belongs to vLLM or to what it runs on.
pub fn is_vllm_variable(name: &str) -> bool {
    name.starts_with("VLLM_") || VARIABLES.contains(&name)
}

/// The foreign flags that were given.
#[derive(Debug)]
pub struct ForeignArgs {
    /// A line for each that has no effect.
    pub notes: Vec<String>,
}

impl Args for ForeignArgs {
    fn augment_args(command: Command) -> Command {
        command.args(FLAGS.iter().map(|&(name, fate, reason)| {
            let arg = Arg::new(name).long(name).help(reason).hide_short_help(true);
            let arg = match fate {
                Switch => arg.action(ArgAction::SetTrue).help_heading(WITHOUT_EFFECT),
                Value => arg.value_name("VALUE").help_heading(WITHOUT_EFFECT),
                Refused([]) => arg.value_name("VALUE").num_args(1..).help_heading(REFUSED),
                Refused(_) => arg.value_name("VALUE").help_heading(REFUSED),
            };
            if name == "optimization-level" { arg.short('O') } else { arg }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

/// The heading in `--help` of the flags that do nothing.
pub const WITHOUT_EFFECT: &str = "From vLLM, accepted without effect";
/// The heading in `--help` of the flags that end start-up.
pub const REFUSED: &str = "From vLLM, refused";

impl FromArgMatches for ForeignArgs {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut notes = Vec::new();
        for &(name, fate, reason) in FLAGS {
            let given = match fate {
                Switch => {
                    [name.to_owned(), super::spelling::opposite(name)].into_iter().find(|id| matches.get_flag(id))
                }
                Value => matches.contains_id(name).then(|| name.to_owned()),
                Refused(harmless) => match matches.get_one::<String>(name) {
                    Some(value) if !harmless.contains(&value.as_str()) => {
                        let message = format!("--{name} is not supported: {reason}\n");
                        return Err(clap::Error::raw(clap::error::ErrorKind::InvalidValue, message));
                    }
                    value => value.map(|_| name.to_owned()),
                },
            };
            notes.extend(given.map(|name| format!("--{name} has no effect here: {reason}")));
        }
        Ok(Self { notes })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|given| *self = given)
    }
}
