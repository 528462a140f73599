//! The flags behind [`ParallelSettings`].

use clap::Args;
use jumar::{ParallelSettings, Secret, Switch};

use super::hosts::HostArgs;
use super::values::{SWITCH, count, one_of, set, size};

/// How the model is spread over devices and hosts.
#[derive(Args, Debug)]
#[command(next_help_heading = "Several devices and hosts")]
pub struct ParallelArgs {
    /// Ranks over which each layer is split (-tp)
    #[arg(long, value_name = "N", value_parser = count, default_value = "1")]
    tensor_parallel_size: usize,
    /// Ranks among those that share the tokens of a KV head, instead of each holding them all (-dcp)
    #[arg(long, value_name = "N", value_parser = count, default_value = "1")]
    decode_context_parallel_size: usize,
    /// Slices of a prompt's rows, each with tensor-parallel ranks of its own (-pcp)
    #[arg(long, value_name = "N", value_parser = count, default_value = "1")]
    prefill_context_parallel_size: usize,
    /// Stages into which the layers are cut (-pp). VLLM_PP_LAYER_PARTITION may list each stage's layers
    #[arg(long, value_name = "N", value_parser = count, default_value = "1")]
    pipeline_parallel_size: usize,
    /// Replicas, on all hosts together (-dp)
    #[arg(long, value_name = "N", value_parser = count, default_value = "1")]
    data_parallel_size: usize,
    /// Deal whole experts to all ranks of all replicas (-ep)
    #[arg(long)]
    enable_expert_parallel: bool,
    /// Turn each all-reduce into a reduce-scatter, the norm and an all-gather
    #[arg(long, value_name = "WHEN", value_parser = one_of(SWITCH))]
    flashcomm: Option<Switch>,
    /// With --flashcomm auto, steps with more tokens use it [default: 1000]
    #[arg(long, value_name = "TOKENS", value_parser = size)]
    flashcomm_threshold: Option<usize>,
    #[command(flatten)]
    pub(super) hosts: HostArgs,
}

impl ParallelArgs {
    /// Writes the flags over `settings`, and adds to `notes` what the user should know of them.
    pub fn apply(
        &self,
        settings: &mut ParallelSettings,
        key: Option<Secret>,
        notes: &mut Vec<String>,
    ) -> Result<(), String> {
        settings.tensor_parallel = self.tensor_parallel_size;
        settings.decode_context_parallel = self.decode_context_parallel_size;
        settings.prefill_context_parallel = self.prefill_context_parallel_size;
        settings.expert_parallel = self.enable_expert_parallel;
        set(&mut settings.flashcomm, self.flashcomm);
        set(&mut settings.flashcomm_threshold, self.flashcomm_threshold);
        settings.pipeline_parallel = self.pipeline_parallel_size;
        settings.data_parallel = self.data_parallel_size;
        self.hosts.apply(settings, key, notes)
    }
}
