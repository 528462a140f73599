//! Wires one replica's scheduler and BlockManager to each other, to its ranks and to the callers.

use std::sync::Arc;
use std::time::Duration;

use actix::Arbiter;
use jumar_actors::Routes;
use jumar_actors::blocks::{self, BlockManager};
use jumar_actors::scheduler::{
    Config, Effect, Message, Pacing, Priorities, PromptLookup, Scheduler, Source, Speculation,
};
use jumar_actors::shell::{self, Mailbox};
use jumar_devices::{Capabilities, Extent, Program, Topology};

use super::errands::{self, Errands};
use super::porter::Porters;
use super::rank::Ready;
use super::switchboard::Switchboard;
use super::trace::{self, Track};
use crate::{Error, Result, SchedulingPolicy, Settings};

/// Far more than any drafter gets right. Blocks, slots of state and series of metrics are set aside for each.
const MAX_DRAFT_TOKENS: usize = 128;

/// Refuses scheduling settings that cannot work, before the model is loaded.
pub(super) fn check(settings: &Settings) -> Result<()> {
    let fault = match settings.scheduling.prompt_lookup {
        Some(lookup) if lookup.min_match == 0 || lookup.min_match > lookup.max_match => format!(
            "prompt_lookup_min ({}) must be between 1 and prompt_lookup_max ({})",
            lookup.min_match, lookup.max_match
        ),
        _ if settings.scheduling.drafts.is_some() && settings.scheduling.draft_tokens() == 0 => {
            "a draft must have at least 1 token".to_owned()
        }
        _ if settings.scheduling.draft_tokens() > MAX_DRAFT_TOKENS => format!(
            "num_speculative_tokens is {}, and must be at most {MAX_DRAFT_TOKENS}",
            settings.scheduling.draft_tokens()
        ),
        _ if settings.scheduling.max_waiting == 0 => "the limit on waiting requests must be at least 1".to_owned(),
        _ if settings.scheduling.max_chunk_tokens == Some(0) => {
            "a chunk of a prompt must have at least 1 token".to_owned()
        }
        _ if settings.scheduling.mask_timeout.is_zero() => "--mask-timeout must be above 0".to_owned(),
        _ if settings.execution.step_timeout == Some(Duration::ZERO) => "--step-timeout must be above 0".to_owned(),
        _ => return Ok(()),
    };
    Err(Error::Startup(fault))
}

/// Starts both actors on a new arbiter.
pub(super) fn start(
    board: &Arc<Switchboard>,
    first_rank: &Ready,
    porters: Porters,
    mailbox: Mailbox<Scheduler>,
) -> Arbiter {
    let &Ready { rank, ref whole, ref routes, ref capacity, .. } = first_rank;
    let replica = rank.replica;
    let config = scheduler_config(&board.settings, board.backend.capabilities(), &board.topology, whole, routes);
    let scheduler = Scheduler::new(Config { replica, shelf_rows: capacity.picture_room, ..config });
    let block_size = capacity.block_size;
    let patience = board.settings.transfer.as_ref().map_or(Duration::ZERO, |transfer| transfer.stall_timeout);
    let manager = BlockManager::new(capacity.blocks, block_size, capacity.slots).reaching_out(capacity.tier, patience);
    let arbiter = Arbiter::new();
    let board = board.clone();
    arbiter.spawn_fn(move || {
        let (to_blocks, blocks_mailbox) = shell::address();
        blocks_mailbox.start(manager, board.host(rank, Track::BlockManager), {
            let board = board.clone();
            let mut errands = Errands::new(board.clone(), porters.clone(), block_size, to_blocks.clone());
            move |effect| match effect {
                blocks::Effect::Grant(grant) => board.tell(replica, Message::Granted(grant)),
                blocks::Effect::Usage(blocks) => board.report(replica, |stats| stats.used_blocks = blocks),
                blocks::Effect::States(states) => board.report(replica, |stats| stats.states = states),
                blocks::Effect::External(figures) => board.report(replica, |stats| stats.external = figures),
                blocks::Effect::Loaded(loaded) => board.tell(replica, Message::Loaded(loaded)),
                blocks::Effect::Errand(errand) => errands.run(errand),
            }
        });
        mailbox.start(scheduler, board.host(rank, Track::Scheduler), move |effect| match effect {
            Effect::Blocks(message) => to_blocks.send(message),
            Effect::Pack(packing) => errands::pack(&board, &porters, replica, packing),
            Effect::Launch(step, launch) => board.launch(replica, &step, launch),
            Effect::MakeMasks(job) => {
                let sequence = job.sequence;
                let scheduler = board.scheduler(replica).expect("the replica is on this host").clone();
                board.masks.submit(job, move |masked| scheduler.send(Message::Masked(sequence, masked)));
            }
            Effect::DropMasks(sequence) => board.masks.cancel(sequence),
            Effect::Masks(masks) => board.send_masks(replica, masks),
            Effect::Announce(intent) => board.announce(intent, None),
            Effect::Alarm(time) => {
                let scheduler = board.scheduler(replica).expect("the replica is on this host").clone();
                board.set_alarm(time, move || scheduler.send(Message::Alarm));
            }
            Effect::Report(figures) => board.report(replica, |stats| stats.scheduler = *figures),
            Effect::Notify(updates) => board.notify(updates),
            Effect::Halt(reason) => board.stop(Err(reason)),
        });
    });
    arbiter
}

/// The terms on which the scheduler of replica 0 works. Those of the others differ only in that number. The
/// `program` must have all layers.
pub fn scheduler_config(
    settings: &Settings,
    device: &Capabilities,
    topology: &Topology,
    program: &Program,
    routes: &Routes,
) -> Config {
    let Settings { scheduling, execution, cache, .. } = settings;
    // The program's own bound is rounded up to a multiple of the shards.
    let rows = scheduling.max_step_tokens.unwrap_or(device.step_tokens).min(program.max_extent.rows);
    let source = match &program.drafter {
        Some(drafter) if drafter.reads_hidden => Some(Source::Head),
        Some(_) => Some(Source::Model),
        None => scheduling.prompt_lookup.map(|lookup| {
            Source::Host(Arc::new(PromptLookup { min_match: lookup.min_match, max_match: lookup.max_match }))
        }),
    };
    let speculation = source.map(|source| Speculation { source, draft_tokens: scheduling.draft_tokens() });
    Config {
        replica: 0,
        shards: topology.shards,
        stages: topology.stages,
        lockstep_replicas: if topology.replicas_share_experts() { topology.replicas } else { 1 },
        routes: routes.clone(),
        max_extent: Extent { rows, ..program.max_extent },
        max_running: program.max_spans.min(rows),
        max_adapters: program.adapters.as_ref().map_or(0, |room| room.slots),
        max_chunk: scheduling.max_chunk_tokens.unwrap_or(usize::MAX),
        pacing: scheduling.max_step_tokens.is_none().then(Pacing::default),
        priorities: match scheduling.policy {
            SchedulingPolicy::Auto => Priorities::Ordered,
            SchedulingPolicy::Fcfs => Priorities::Ignored,
            SchedulingPolicy::Priority => Priorities::Preemptive,
        },
        block_size: super::sizing::block_size(settings, device, program),
        prefix_caching: cache.prefix_caching,
        recurrent: program.has_state(),
        tower: program.tower.clone(),
        shelf_rows: program.tower.as_ref().map_or(0, |tower| tower.room),
        pools: program.plans[0].pooled().is_some(),
        asynchronous: scheduling.asynchronous,
        chains_steps: device.chains_steps,
        speculation,
        // A year is as good as forever, and adding it to the time cannot overflow.
        step_timeout: execution.step_timeout.unwrap_or(device.step_timeout).min(Duration::from_hours(365 * 24)),
        timed_steps: if execution.trace.is_some() { trace::STEPS } else { 0 },
    }
}
