//! Several hosts as one engine.
//!
//! The host with the first stage of replica 0 leads, and every other host keeps one TCP link to it. The links carry
//! requests and tokens, the replicas' intents, the steps of stages that are apart from their scheduler, and the notices
//! through which HCCL is set up. Only CPUs send activations over them. The leader relays what is for other hosts. A link
//! that closes or falls silent stops the engine on all hosts.

mod adapters;
mod fingerprint;
mod handshake;
pub(super) mod holding;
mod link;
mod portable;
#[cfg(any(test, feature = "internals"))]
pub(crate) mod samples;
mod steps;
pub(crate) mod wire;

use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use jumar_devices::{Graph, Topology, WeightSource};

pub(crate) use self::fingerprint::of_tokenizer as tokenizer_fingerprint;
pub(super) use self::fingerprint::of_weights as weights_fingerprint;
pub(super) use self::handshake::digest;
use self::handshake::{Handshake, Terms};
use self::holding::Holding;
pub(super) use self::link::Link;
pub(super) use self::steps::Shipment;
pub(super) use self::wire::Frame;
use super::rank::Assignment;
use super::switchboard::Switchboard;
use super::{ClusterText, GrammarCompiler};
use crate::{Cluster, Error, ParallelSettings, Result};

/// How often a host looks for the others while the cluster forms.
const POLL: Duration = Duration::from_millis(50);

/// Refuses a cluster that a stranger could join, or that could not stay together. It needs nothing to be loaded.
pub(crate) fn check(parallel: &ParallelSettings) -> Result<()> {
    let spans_hosts = super::topology(parallel)?.spans_hosts();
    let Some(cluster) = parallel.cluster.as_ref().filter(|_| spans_hosts) else { return Ok(()) };
    if cluster.silence_timeout.is_zero() {
        return Err(Error::Startup("the time for which a host may be silent must be above 0".to_owned()));
    }
    if cluster.key.as_ref().is_some_and(|key| !key.is_blank()) {
        return Ok(());
    }
    let addresses = (cluster.address.as_str(), cluster.port).to_socket_addrs();
    if !addresses.is_ok_and(|mut all| all.all(|address| address.ip().to_canonical().is_loopback())) {
        return Err(Error::Startup(format!(
            "without a key, whoever reaches {}:{} could join the hosts and read prompts; set JUMAR_CLUSTER_KEY to the \
             same secret on every host, or give them all the same --api-key",
            cluster.address, cluster.port
        )));
    }
    tracing::warn!("JUMAR_CLUSTER_KEY is not set, so any program on this machine may join the control link");
    Ok(())
}

/// What all hosts must have in common, each under the name by which a difference is reported.
pub(super) fn terms(
    board: &Switchboard,
    graph: &Graph,
    weights: &dyn WeightSource,
    text: &ClusterText,
    rank: &Assignment,
) -> Result<Terms> {
    let topology = &board.topology;
    let settings = &board.settings;
    let model = format!("{:?}", (graph, rank.context));
    let plans: Vec<&str> = rank.whole.plans.iter().map(|plan| plan.name.as_str()).collect();
    let terms = [
        ("the version of Jumar", env!("CARGO_PKG_VERSION").to_owned()),
        ("--enable-lora or its limits", handshake::digest(&format!("{:?}", graph.adapters))),
        ("the model's config", handshake::digest(&model)),
        ("the model's weights", fingerprint::of_weights(graph, weights)?),
        ("the tokenizer or the end tokens", (text.fingerprint)()?),
        ("the kind of device", handshake::digest(&format!("{:?}", board.backend.capabilities()))),
        ("--tensor-parallel-size", settings.parallel.tensor_parallel.to_string()),
        ("--decode-context-parallel-size", settings.parallel.decode_context_parallel.to_string()),
        ("--prefill-context-parallel-size", topology.row_slices.to_string()),
        ("--pipeline-parallel-size", topology.stages.to_string()),
        ("VLLM_PP_LAYER_PARTITION", format!("{:?}", settings.parallel.stage_layers)),
        ("the number of stages on a host (--nnodes)", topology.local_stages.len().to_string()),
        ("--data-parallel-size", topology.replicas.to_string()),
        ("the use of --data-parallel-rank", (board.served.len() < topology.replicas).to_string()),
        ("--enable-expert-parallel", topology.expert_parallel.to_string()),
        ("kv_role", format!("{:?}", settings.transfer.as_ref().map(|roles| (roles.hands_over, roles.takes_over)))),
        ("--max-model-len", format!("{:?}", settings.cache.max_model_len)),
        ("--block-size", format!("{:?}", settings.cache.block_size)),
        // Replicas may differ in it, but one replica's stages may not.
        ("--kv-cache-dtype", format!("{:?}", (topology.stages > 1).then_some(settings.cache.dtype))),
        ("--dtype", format!("{:?}", settings.device.activation_type)),
        ("--max-num-seqs", rank.program.max_spans.to_string()),
        ("--max-num-batched-tokens", rank.program.max_extent.rows.to_string()),
        ("num_speculative_tokens", settings.scheduling.draft_tokens().to_string()),
        ("the execution mode, the streams or the buckets", handshake::digest(&format!("{plans:?} {:?}", rank.routes))),
    ];
    Ok(terms.map(|(name, value)| (name.to_owned(), value)).into())
}

/// Waits for the other hosts, or finds the leader, and starts the links.
pub(super) fn join(board: &Arc<Switchboard>, cluster: &Cluster, terms: Terms, grammars: GrammarCompiler) -> Result<()> {
    let topology = &board.topology;
    if !topology.spans_hosts() {
        return Ok(());
    }
    let handshake = Handshake::new(cluster.key.as_ref().map(|key| key.0.as_str()), terms);
    let peers = if board.leads() {
        gather(cluster, &handshake, topology)?
    } else {
        vec![find_leader(cluster, &handshake, holding::local(topology))?]
    };
    link::start(board, peers, cluster.silence_timeout, grammars)
        .map_err(|error| Error::Startup(format!("cannot start the control link: {error}")))
}

/// A host that has passed the handshake.
struct Peer {
    stream: TcpStream,
    holding: Holding,
}

/// The leader's side. A caller that fails the handshake is turned away, and the wait goes on.
fn gather(cluster: &Cluster, handshake: &Handshake, topology: &Topology) -> Result<Vec<Peer>> {
    let Cluster { address, port, join_timeout, .. } = cluster;
    let listener = TcpListener::bind((address.as_str(), *port))
        .and_then(|listener| listener.set_nonblocking(true).map(|()| listener))
        .map_err(|error| {
            Error::Startup(format!(
                "cannot listen for the other hosts on {address}:{port}: {error}; --data-parallel-address or \
                 --master-addr must be this host's, and --data-parallel-rpc-port or --master-port must be free"
            ))
        })?;
    let mut absent: Vec<usize> = (holding::local(topology).end..topology.replicas * topology.stages).collect();
    tracing::info!("Waiting on {address}:{port} for the hosts of {}", holding::name(topology, absent.clone()));
    let start = Instant::now();
    let mut peers = Vec::<Peer>::new();
    while !absent.is_empty() {
        if start.elapsed() > *join_timeout {
            let names = holding::name(topology, absent);
            let reason = format!("{names} did not join {address}:{port} within {join_timeout:?}");
            for peer in &mut peers {
                _ = wire::write(&mut peer.stream, &Frame::Stop(Err(reason.clone())));
            }
            return Err(Error::Startup(reason));
        }
        let Ok((mut stream, from)) = listener.accept() else {
            // The hosts that are here already must not take the leader for dead.
            for peer in &mut peers {
                _ = wire::write(&mut peer.stream, &Frame::Ping);
            }
            std::thread::sleep(POLL);
            continue;
        };
        match handshake.admit(&mut stream, &absent) {
            Ok(holding) => {
                absent.retain(|number| !holding.contains(number));
                peers.push(Peer { stream, holding });
            }
            Err(error) => {
                tracing::warn!("Turned {from} away from the control link: {}", error.to_string().escape_debug())
            }
        }
    }
    Ok(peers)
}

fn find_leader(cluster: &Cluster, handshake: &Handshake, local: Holding) -> Result<Peer> {
    let Cluster { address, port, join_timeout, .. } = cluster;
    let start = Instant::now();
    tracing::info!("Joining the leader at {address}:{port}");
    let mut stream = loop {
        match TcpStream::connect((address.as_str(), *port)) {
            Ok(stream) => break stream,
            Err(_) if start.elapsed() < *join_timeout => std::thread::sleep(POLL),
            Err(error) => {
                return Err(Error::Startup(format!(
                    "the leader (replica 0) did not answer at {address}:{port} within {join_timeout:?}: {error}"
                )));
            }
        }
    };
    handshake
        .apply(&mut stream, local)
        .map_err(|error| Error::Startup(format!("cannot join the leader at {address}:{port}: {error}")))?;
    Ok(Peer { stream, holding: 0..1 })
}
