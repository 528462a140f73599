//! The flags behind [`Cluster`]. vLLM has three ways to say what a host runs, and each is taken.

use std::ops::Range;
use std::time::Duration;

use clap::Args;
use jumar::{Cluster, ParallelSettings, Secret};

use super::notes::note_idle;
use super::values::{count, set, size, timeout};

/// vLLM's default port for the link between hosts.
const RPC_PORT: u16 = 29_550;
/// The same with `--nnodes`.
const MASTER_PORT: u16 = 29_501;

/// Which part of the engine this host runs, and how it finds the others.
#[derive(Args, Debug)]
pub struct HostArgs {
    /// Hosts that take equal shares of the replicas, or of their stages. All hosts share the secret in
    /// JUMAR_CLUSTER_KEY, or else the API key
    #[arg(long, value_name = "N", value_parser = count, default_value = "1")]
    nnodes: usize,
    /// Which of them this is. Host 0 leads, and takes the requests
    #[arg(long, value_name = "N", value_parser = size, default_value = "0")]
    node_rank: usize,
    /// With --nnodes: the leader's address, which it listens on for the other hosts
    #[arg(long, value_name = "HOST")]
    master_addr: Option<String>,
    /// With --nnodes: the leader's port for the other hosts [default: 29501]
    #[arg(long, value_name = "PORT")]
    master_port: Option<u16>,
    /// Replicas on this host [default: all]
    #[arg(long, value_name = "N", value_parser = count)]
    data_parallel_size_local: Option<usize>,
    /// This host's first replica. The host with replica 0 leads, and takes the requests [default: 0]
    #[arg(long, value_name = "N", value_parser = size)]
    data_parallel_start_rank: Option<usize>,
    /// The leader's address, which it listens on for the other hosts
    #[arg(long, value_name = "HOST")]
    data_parallel_address: Option<String>,
    /// The leader's port for the other hosts [default: 29550]
    #[arg(long, value_name = "PORT")]
    data_parallel_rpc_port: Option<u16>,
    /// Join the leader, and serve no HTTP
    #[arg(long)]
    headless: bool,
    /// Serve this one replica on its own port, behind a router. With -ep it shares its experts with the others
    #[arg(long, value_name = "N", value_parser = size, conflicts_with = "headless")]
    pub(super) data_parallel_rank: Option<usize>,
    /// How long to wait for the other hosts [default: 600]
    #[arg(long, value_name = "SECONDS", value_parser = timeout)]
    cluster_join_timeout: Option<Duration>,
    /// Take a host for dead after this much silence [default: 30]
    #[arg(long, value_name = "SECONDS", value_parser = timeout)]
    cluster_silence_timeout: Option<Duration>,
}

impl HostArgs {
    /// Completes `settings`, which have the sizes already, and adds to `notes` what the user should know.
    pub fn apply(
        &self,
        settings: &mut ParallelSettings,
        key: Option<Secret>,
        notes: &mut Vec<String>,
    ) -> Result<(), String> {
        if self.node_rank >= self.nnodes {
            return Err(format!("--node-rank {} must be below --nnodes {}", self.node_rank, self.nnodes));
        }
        let mut cluster = match self.data_parallel_rank {
            Some(_) if self.nnodes > 1 => {
                return Err("a server with its own --data-parallel-rank keeps to one host; leave out --nnodes".into());
            }
            Some(rank) => self.behind_a_router(rank, settings, notes)?,
            None if self.nnodes > 1 => Some(self.equal_share(settings, notes)?),
            None => self.some_replicas(settings.data_parallel, notes)?,
        };
        if self.nnodes == 1 {
            let flags = [("--master-addr", self.master_addr.is_some()), ("--master-port", self.master_port.is_some())];
            note_idle(flags, "--nnodes is 1", notes);
        }
        match (cluster.as_ref().is_none_or(Cluster::takes_requests), self.headless) {
            (true, true) => {
                return Err(
                    "--headless needs --node-rank or --data-parallel-start-rank above 0: the leader serves".into()
                );
            }
            (false, false) => notes.push("this host's rank implies --headless: only the leader serves HTTP".into()),
            _ => {}
        }
        if let Some(cluster) = &mut cluster {
            cluster.key = key;
            set(&mut cluster.join_timeout, self.cluster_join_timeout);
            set(&mut cluster.silence_timeout, self.cluster_silence_timeout);
        }
        settings.cluster = cluster;
        Ok(())
    }

    /// By `--data-parallel-rank`. Replicas that share no experts need not know of one another.
    fn behind_a_router(
        &self,
        rank: usize,
        settings: &mut ParallelSettings,
        notes: &mut Vec<String>,
    ) -> Result<Option<Cluster>, String> {
        let flags = [
            ("--data-parallel-size-local", self.data_parallel_size_local.is_some()),
            ("--data-parallel-start-rank", self.data_parallel_start_rank.is_some()),
        ];
        note_idle(flags, "--data-parallel-rank names this server's one replica", notes);
        let all = settings.data_parallel;
        if all == 1 || !settings.expert_parallel {
            notes.push(format!("--data-parallel-rank {rank}: this server is one replica, with all experts of its own"));
            self.note_no_link("without -dp and -ep, --data-parallel-rank makes this server independent", notes);
            settings.data_parallel = 1;
            return Ok(None);
        }
        if rank >= all {
            return Err(format!("--data-parallel-rank {rank} must be below --data-parallel-size {all}"));
        }
        let address = self.data_parallel_address.as_deref().unwrap_or("127.0.0.1");
        let mut cluster = Cluster::new(address, self.data_parallel_rpc_port.unwrap_or(RPC_PORT));
        cluster.first_replica = rank;
        cluster.serves_own = true;
        Ok(Some(cluster))
    }

    /// By `--nnodes` and `--node-rank`.
    fn equal_share(&self, settings: &ParallelSettings, notes: &mut Vec<String>) -> Result<Cluster, String> {
        let hosts = self.nnodes;
        let (replicas, stages) = share(settings, hosts, self.node_rank).ok_or_else(|| {
            format!(
                "--nnodes {hosts} cannot give each host equally many of the {} replicas, or of one replica's {} \
                 stages. The ranks of --tensor-parallel-size keep to one host, so span hosts with -pp or -dp",
                settings.data_parallel, settings.pipeline_parallel
            )
        })?;
        for (flag, given, derived) in [
            ("--data-parallel-size-local", self.data_parallel_size_local, replicas.len()),
            ("--data-parallel-start-rank", self.data_parallel_start_rank, replicas.start),
        ] {
            if let Some(given) = given.filter(|&given| given != derived) {
                return Err(format!("{flag} {given} contradicts --nnodes and --node-rank, which make it {derived}"));
            }
        }
        let replaced = [
            ("--data-parallel-address", self.master_addr.is_some() && self.data_parallel_address.is_some()),
            ("--data-parallel-rpc-port", self.master_port.is_some() && self.data_parallel_rpc_port.is_some()),
        ];
        note_idle(replaced, "the hosts have one link, at --master-addr and --master-port", notes);
        let address = self.master_addr.as_ref().or(self.data_parallel_address.as_ref());
        let address = address.ok_or_else(|| format!("--nnodes {hosts} needs the leader's --master-addr"))?;
        let mut cluster =
            Cluster::new(address, self.master_port.or(self.data_parallel_rpc_port).unwrap_or(MASTER_PORT));
        cluster.first_replica = replicas.start;
        cluster.local_replicas = replicas.len();
        cluster.stages = stages;
        Ok(cluster)
    }

    /// By `--data-parallel-start-rank` and `--data-parallel-size-local`.
    fn some_replicas(&self, all: usize, notes: &mut Vec<String>) -> Result<Option<Cluster>, String> {
        let first = self.data_parallel_start_rank.unwrap_or(0);
        let local = self.data_parallel_size_local.unwrap_or(all.saturating_sub(first).max(1));
        if first.saturating_add(local) > all {
            return Err(format!(
                "{local} local replicas from --data-parallel-start-rank {first} do not fit in --data-parallel-size {all}"
            ));
        }
        if local == all {
            self.note_no_link("all replicas are on this host", notes);
            return Ok(None);
        }
        let address = self.data_parallel_address.as_ref().ok_or_else(|| {
            format!("this host has {local} of the {all} replicas, so it needs the leader's --data-parallel-address")
        })?;
        let mut cluster = Cluster::new(address, self.data_parallel_rpc_port.unwrap_or(RPC_PORT));
        cluster.first_replica = first;
        cluster.local_replicas = local;
        Ok(Some(cluster))
    }

    /// Notes each flag that matters only among several hosts.
    fn note_no_link(&self, reason: &str, notes: &mut Vec<String>) {
        let flags = [
            ("--data-parallel-address", self.data_parallel_address.is_some()),
            ("--data-parallel-rpc-port", self.data_parallel_rpc_port.is_some()),
            ("--cluster-join-timeout", self.cluster_join_timeout.is_some()),
            ("--cluster-silence-timeout", self.cluster_silence_timeout.is_some()),
        ];
        note_idle(flags, reason, notes);
    }
}

/// The replicas of number `host` of `hosts`, and its stages unless it has all.
fn share(settings: &ParallelSettings, hosts: usize, host: usize) -> Option<(Range<usize>, Option<Range<usize>>)> {
    let nth = |number: usize, length: usize| number * length..(number + 1) * length;
    let ParallelSettings { data_parallel: replicas, pipeline_parallel: stages, .. } = *settings;
    if replicas.is_multiple_of(hosts) {
        return Some((nth(host, replicas / hosts), None));
    }
    let hosts_each = hosts / replicas;
    let fits = hosts.is_multiple_of(replicas) && stages.is_multiple_of(hosts_each);
    fits.then(|| (nth(host / hosts_each, 1), Some(nth(host % hosts_each, stages / hosts_each))))
}
