//! The flags that make a server embed or score.

use clap::Args;
use jumar::Task;
use serde_json::Value;

use super::values::{name_of, object, one_of};

const RUNNERS: &[(&str, Task)] = &[("auto", Task::Auto), ("generate", Task::Generate), ("pooling", Task::Pool)];
const CONVERSIONS: &[(&str, Task)] =
    &[("auto", Task::Auto), ("none", Task::Auto), ("embed", Task::Embed), ("classify", Task::Score)];
const TASKS: &[(&str, Task)] = &[
    ("auto", Task::Auto),
    ("generate", Task::Generate),
    ("embed", Task::Embed),
    ("embedding", Task::Embed),
    ("score", Task::Pool),
    ("classify", Task::Score),
];

/// What the model is for.
#[derive(Args, Debug)]
pub struct TaskArgs {
    /// pooling embeds or, with a reranker, scores; auto goes by the model's files
    #[arg(long, value_name = "KIND", value_parser = one_of(RUNNERS), default_value = "auto")]
    runner: Task,
    /// embed or classify, whatever the model was saved for
    #[arg(long, value_name = "KIND", value_parser = one_of(CONVERSIONS), default_value = "auto")]
    convert: Task,
    /// The older form of --runner and --convert
    #[arg(long, value_name = "KIND", value_parser = one_of(TASKS), default_value = "auto")]
    task: Task,
}

impl TaskArgs {
    /// The narrowest task that all three flags allow.
    pub fn task(&self) -> Result<Task, String> {
        [self.convert, self.task].into_iter().try_fold(self.runner, |one, other| match (one, other) {
            (task, Task::Auto) | (Task::Auto, task) => Ok(task),
            (task @ (Task::Embed | Task::Score), Task::Pool) | (Task::Pool, task @ (Task::Embed | Task::Score)) => {
                Ok(task)
            }
            _ if one == other => Ok(one),
            _ => Err(format!(
                "--runner {}, --convert {} and --task {} contradict one another",
                name_of(RUNNERS, &self.runner),
                name_of(CONVERSIONS, &self.convert),
                name_of(TASKS, &self.task)
            )),
        })
    }
}

/// What `--pooler-config` sets for the requests that do not say.
#[derive(Clone, Copy, Debug, Default)]
pub struct PoolerConfig {
    /// Whether a vector is scaled to a length of one, and a reranker's logit goes through a sigmoid.
    pub use_activation: Option<bool>,
    /// The numbers in a vector.
    pub dimensions: Option<usize>,
}

/// Reads `--pooler-config`, and refuses what would ask for another result.
pub fn pooler_config(text: &str) -> Result<PoolerConfig, String> {
    let mut config = PoolerConfig::default();
    for (key, value) in object(text)? {
        match (key.as_str(), &value) {
            (_, Value::Null) | ("enable_chunked_processing", Value::Bool(false)) => {}
            ("pooling_type" | "seq_pooling_type", _) if value == "LAST" => {}
            ("use_activation" | "normalize" | "activation", &Value::Bool(on)) => config.use_activation = Some(on),
            ("dimensions", _) if value.as_u64() > Some(0) => {
                config.dimensions = value.as_u64().map(|count| count as usize)
            }
            _ => {
                return Err(format!(
                    "{key} cannot be {value}: Jumar pools by the last token, and takes use_activation and dimensions"
                ));
            }
        }
    }
    Ok(config)
}
