//! The flags behind [`ParallelSettings`].

use std::time::Duration;

use clap::Args;
use jumar::{Cluster, ParallelSettings, Secret, Switch};

use super::values::{SWITCH, count, one_of, set, size, timeout};

/// vLLM's default port for the link between hosts.
const RPC_PORT: u16 = 29_550;

/// How the model is spread over devices and hosts.
#[derive(Args, Debug)]
#[command(next_help_heading = "Several devices and hosts")]
pub struct ParallelArgs {
    /// Ranks over which each replica is split (-tp)
    #[arg(long, value_name = "N", value_parser = count, default_value = "1")]
    tensor_parallel_size: usize,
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
    /// Replicas on this host. All hosts share the secret in JUMAR_CLUSTER_KEY, or else the API key [default: all]
    #[arg(long, value_name = "N", value_parser = count)]
    data_parallel_size_local: Option<usize>,
    /// This host's first replica. The host with replica 0 leads, and takes the requests
    #[arg(long, value_name = "N", value_parser = size, default_value = "0")]
    data_parallel_start_rank: usize,
    /// The leader's address, which it listens on for the other hosts
    #[arg(long, value_name = "HOST")]
    data_parallel_address: Option<String>,
    /// The leader's port for the other hosts [default: 29550]
    #[arg(long, value_name = "PORT")]
    data_parallel_rpc_port: Option<u16>,
    /// Join the leader, and serve no HTTP
    #[arg(long)]
    headless: bool,
    /// Serve one replica on its own, behind a router
    #[arg(long, value_name = "N", value_parser = size, conflicts_with = "headless")]
    data_parallel_rank: Option<usize>,
    /// How long to wait for the other hosts [default: 600]
    #[arg(long, value_name = "SECONDS", value_parser = timeout)]
    cluster_join_timeout: Option<Duration>,
    /// Take a host for dead after this much silence [default: 30]
    #[arg(long, value_name = "SECONDS", value_parser = timeout)]
    cluster_silence_timeout: Option<Duration>,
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
        settings.expert_parallel = self.enable_expert_parallel;
        set(&mut settings.flashcomm, self.flashcomm);
        set(&mut settings.flashcomm_threshold, self.flashcomm_threshold);
        if let Some(rank) = self.data_parallel_rank {
            notes.push(format!("--data-parallel-rank {rank}: this server is one replica, with all experts of its own"));
            self.note_cluster_flags("--data-parallel-rank makes this server independent", notes);
        } else {
            settings.data_parallel = self.data_parallel_size;
            settings.cluster = self.cluster(key, notes)?;
        }
        Ok(())
    }

    fn cluster(&self, key: Option<Secret>, notes: &mut Vec<String>) -> Result<Option<Cluster>, String> {
        let all = self.data_parallel_size;
        let first = self.data_parallel_start_rank;
        let local = self.data_parallel_size_local.unwrap_or(all.saturating_sub(first).max(1));
        if first + local > all {
            return Err(format!(
                "{local} local replicas from --data-parallel-start-rank {first} do not fit in --data-parallel-size {all}"
            ));
        }
        if self.headless && first == 0 {
            return Err("--headless needs --data-parallel-start-rank above 0: replica 0 is on the leader".to_owned());
        }
        if local == all {
            self.note_cluster_flags("all replicas are on this host", notes);
            return Ok(None);
        }
        if first > 0 && !self.headless {
            notes.push(format!("--data-parallel-start-rank {first} implies --headless: only the leader serves HTTP"));
        }
        let address = self.data_parallel_address.as_ref().ok_or_else(|| {
            format!("this host has {local} of the {all} replicas, so it needs the leader's --data-parallel-address")
        })?;
        let mut cluster = Cluster::new(address, self.data_parallel_rpc_port.unwrap_or(RPC_PORT));
        cluster.first_replica = first;
        cluster.local_replicas = local;
        cluster.key = key;
        set(&mut cluster.join_timeout, self.cluster_join_timeout);
        set(&mut cluster.silence_timeout, self.cluster_silence_timeout);
        Ok(Some(cluster))
    }

    /// Notes each flag that matters only among several hosts.
    fn note_cluster_flags(&self, reason: &str, notes: &mut Vec<String>) {
        let is_independent = self.data_parallel_rank.is_some();
        let flags = [
            ("--data-parallel-address", self.data_parallel_address.is_some()),
            ("--data-parallel-rpc-port", self.data_parallel_rpc_port.is_some()),
            ("--data-parallel-size-local", is_independent && self.data_parallel_size_local.is_some()),
            ("--data-parallel-start-rank", self.data_parallel_start_rank > 0),
            ("--cluster-join-timeout", self.cluster_join_timeout.is_some()),
            ("--cluster-silence-timeout", self.cluster_silence_timeout.is_some()),
        ];
        for (flag, _) in flags.into_iter().filter(|&(_, given)| given) {
            notes.push(format!("{flag} has no effect here: {reason}"));
        }
    }
}
