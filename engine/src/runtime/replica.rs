//! Wires one replica's scheduler and BlockManager to each other, to its ranks and to the callers.

use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::time::Duration;

use actix::Arbiter;
use jumar_actors::blocks::{self, BlockManager};
use jumar_actors::scheduler::{Config, Effect, Message, PromptLookup, Scheduler, Speculation};
use jumar_actors::shell::{self, Mailbox};
use jumar_actors::stream::{self, Job};
use jumar_devices::{Capabilities, Extent, Rank};

use super::rank::Ready;
use super::switchboard::Switchboard;
use super::trace::{self, Track};
use crate::{Error, Result, Settings};

/// An NPU's longest step takes seconds.
const NPU_STEP_TIMEOUT: Duration = Duration::from_secs(2 * 60);
/// A large model on a few busy cores can take minutes over one step.
const CPU_STEP_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// Refuses scheduling settings that cannot work, before the model is loaded.
pub(super) fn check(settings: &Settings, capabilities: &Capabilities, device: &str) -> Result<()> {
    let fault = match settings.scheduling.prompt_lookup {
        Some(_) if !capabilities.drafts => {
            format!("speculative decoding does not work on {device}; leave out --speculative-config")
        }
        Some(lookup) if lookup.min_match == 0 || lookup.min_match > lookup.max_match => format!(
            "prompt_lookup_min ({}) must be between 1 and prompt_lookup_max ({})",
            lookup.min_match, lookup.max_match
        ),
        _ if settings.scheduling.max_waiting == 0 => "the limit on waiting requests must be at least 1".to_owned(),
        _ if settings.execution.step_timeout == Some(Duration::ZERO) => "--step-timeout must be above 0".to_owned(),
        _ => return Ok(()),
    };
    Err(Error::Startup(fault))
}

/// Starts both actors on a new arbiter.
pub(super) fn start(
    board: &Arc<Switchboard>,
    replica: usize,
    shards: &[Ready],
    mailbox: Mailbox<Scheduler>,
) -> Arbiter {
    let scheduler = Scheduler::new(config(board, replica, &shards[0]));
    let manager = BlockManager::new(shards[0].layout.blocks, shards[0].layout.block_size);
    let streams: Vec<_> = shards.iter().map(|shard| shard.main_stream.clone()).collect();
    let (arbiter, board, rank) = (Arbiter::new(), board.clone(), Rank { replica, shard: 0 });
    arbiter.spawn_fn(move || {
        let (to_blocks, blocks_mailbox) = shell::address();
        blocks_mailbox.start(manager, board.host(rank, Track::BlockManager), {
            let board = board.clone();
            move |effect| match effect {
                blocks::Effect::Grant(grant) => board.tell(replica, Message::Granted(grant)),
                blocks::Effect::Usage(blocks) => board.report(replica, |stats| stats.used_blocks = blocks),
            }
        });
        mailbox.start(scheduler, board.host(rank, Track::Scheduler), move |effect| match effect {
            Effect::Blocks(message) => to_blocks.send(message),
            Effect::Launch(step, launch) => {
                board.steps_in_flight.fetch_add(streams.len(), Release);
                streams.iter().for_each(|main| main.send(stream::Message::Job(Job::Step(step.clone(), launch))));
            }
            Effect::Announce(intent) => board.announce(intent),
            Effect::Alarm(time) => {
                let board = board.clone();
                actix::spawn(async move {
                    tokio::time::sleep(time.saturating_sub(board.epoch.elapsed())).await;
                    board.tell(replica, Message::Alarm);
                });
            }
            Effect::Report(mut figures) => board.report(replica, |stats| {
                figures.used_blocks = stats.used_blocks;
                *stats = *figures;
            }),
            Effect::Notify(updates) => board.notify(updates),
            Effect::Halt(reason) => board.stop(Err(reason)),
        });
    });
    arbiter
}

fn config(board: &Switchboard, replica: usize, Ready { program, routes, layout, .. }: &Ready) -> Config {
    let (Settings { scheduling, execution, cache, .. }, device) = (&board.settings, board.backend.capabilities());
    // The program's own bound is rounded up to a multiple of the shards.
    let rows = scheduling.max_step_tokens.unwrap_or(device.step_tokens).min(program.max_extent.rows);
    let speculation = scheduling.prompt_lookup.map(|lookup| Speculation {
        proposer: Arc::new(PromptLookup { min_match: lookup.min_match, max_match: lookup.max_match }),
        draft_tokens: lookup.draft_tokens,
    });
    let default_timeout = if device.host_memory { CPU_STEP_TIMEOUT } else { NPU_STEP_TIMEOUT };
    Config {
        replica,
        shards: board.topology.shards,
        lockstep_replicas: if board.topology.replicas_share_experts() { board.topology.replicas } else { 1 },
        routes: routes.clone(),
        max_extent: Extent { rows, ..program.max_extent },
        max_running: program.max_spans.min(rows),
        block_size: layout.block_size,
        prefix_caching: cache.prefix_caching,
        asynchronous: scheduling.asynchronous,
        chains_steps: device.chains_steps,
        speculation,
        // A year is as good as forever, and adding it to the time cannot overflow.
        step_timeout: execution.step_timeout.unwrap_or(default_timeout).min(Duration::from_hours(365 * 24)),
        timed_steps: if board.trace.is_some() { trace::STEPS } else { 0 },
    }
}
