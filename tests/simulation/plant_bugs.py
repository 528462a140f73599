#!/usr/bin/env python3
"""Plants realistic bugs in the shipping code, one at a time, and demands that the simulation catches each.

    tests/simulation/plant_bugs.py [WORD]    plants every bug, or those with WORD in their name
    tests/simulation/plant_bugs.py --check   only checks that every bug still applies to the source

It edits the working tree, and puts each file back afterwards. CARGO names another cargo.
"""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SIMULATION = ("-p", "jumar-simulation", "two_thousand_seeds")

ADMISSION = "actors/src/scheduler/admission.rs"
BATCH = "actors/src/scheduler/batch.rs"
BLOCKS = "actors/src/blocks/mod.rs"
GUESSING = "actors/src/scheduler/guessing.rs"
EXTERNAL = "actors/src/blocks/external.rs"
GUIDANCE = "actors/src/scheduler/guidance.rs"
KEY = "actors/src/blocks/key.rs"
LOADS = "actors/src/blocks/loads.rs"
QUEUES = "actors/src/scheduler/queues.rs"
RECURRENCE = "actors/src/scheduler/recurrence.rs"
SCHEDULER = "actors/src/scheduler/mod.rs"
SEQUENCE = "actors/src/scheduler/sequence.rs"
SHELF = "actors/src/scheduler/shelf.rs"
SNAPSHOTS = "actors/src/blocks/snapshots.rs"
STATES = "actors/src/blocks/states.rs"
STREAM = "actors/src/stream.rs"
TRAFFIC = "actors/src/blocks/traffic.rs"
TRANSFER = "actors/src/scheduler/transfer.rs"


@dataclass(frozen=True)
class Bug:
    name: str
    file: str
    right: str
    wrong: str


BUGS = [
    Bug(
        "a block is freed a step early",
        QUEUES,
        "if last_step > self.retired {",
        "if last_step > self.retired + 1 {",
    ),
    Bug(
        "a prefix is published before it is written",
        SEQUENCE,
        "self.written = end.min(",
        "self.written = self.scheduled.max(end).min(",
    ),
    Bug(
        "a late result is accepted by the next sequence",
        QUEUES,
        "let Some(sequence) = self.running.get_mut(&share.id) else { return };\n        // Its token",
        "let Some((&id, sequence)) = self.running.range_mut(share.id..).next() else { return };\n"
        "let Some(share) = Some(Share { id, positions: sequence.written..share.positions.end, ..share })"
        " else { return };\n        // Its token",
    ),
    Bug(
        "a pooled prompt is published before it is written",
        QUEUES,
        "sequence.note_written(share.id, share.positions.end,",
        "sequence.note_written(share.id, sequence.scheduled,",
    ),
    Bug("a refuted draft stays in the cache", QUEUES, "sequence.scheduled = end;", ""),
    Bug("the cache salt is ignored", SEQUENCE, "request.terms.realm()", "Default::default()"),
    Bug(
        "a cancel during admission leaks its blocks",
        QUEUES,
        "None => self.outbox.blocks.push(blocks::Message::Release(admitted.sequence)),",
        "None => {}",
    ),
    Bug("a block matches after any prefix", BLOCKS, "prefix = Some(longer);", "drop(longer);"),
    Bug(
        "a cache hit is evicted before it is pinned",
        BLOCKS,
        "for &block in &table {\n            self.pool.hold(block);\n        }\n"
        "        table.extend(self.pool.allocate(blocks - indexed, |evicted| self.states.forget(evicted)));",
        "table.extend(self.pool.allocate(blocks - indexed, |evicted| self.states.forget(evicted)));\n"
        "for &block in &table[..indexed] { self.pool.hold(block); }",
    ),
    Bug(
        "a cache hit covers the row whose logits are needed",
        BLOCKS,
        "0..admission.reusable /",
        "0..admission.tokens.end() /",
    ),
    Bug("state: a hit goes past its snapshot", BLOCKS, "self.states.last_snapshot(&path)", "path.len()"),
    Bug(
        "state: a snapshot is published a block early",
        STATES,
        "wish.is_some_and(|wish| wish.position == position)",
        "wish.is_some_and(|wish| wish.position == position + self.block_size)",
    ),
    Bug(
        "state: a snapshot that was resumed from is advanced in place",
        RECURRENCE,
        "self.discard(|position| position == start);",
        "self.discard(|position| position == start); if self.has_snapshot(start) { self.spare.extend(from); }",
    ),
    Bug(
        "state: a snapshot is let go while a step reads it",
        RECURRENCE,
        "snapshot.position + REWRITTEN_TOKENS <= *live.start()",
        "snapshot.position < *live.end()",
    ),
    Bug("state: a snapshot can be evicted under its reader", SNAPSHOTS, "self.wake(slot);\n        let", "let"),
    Bug(
        "state: what a refuted draft saved is kept",
        SEQUENCE,
        "recurrence.settle(self.written..=self.scheduled)",
        "recurrence.settle(self.written..=usize::MAX)",
    ),
    Bug("state: a row whose mask may be late is advanced in place", BATCH, " + usize::from(masked))", ")"),
    Bug("state: a draft saves only its last row", BATCH, "drafted + usize::from(masked)", "usize::from(masked)"),
    Bug("state: one that was overwritten is not computed again", SCHEDULER, "return self.preempt(lost);", "_ = lost;"),
    Bug("state: working slots leak", STATES, "self.free.extend(holding.working);", ""),
    Bug("a token that is still being sampled is not waited for", BATCH, "            pending,", "pending: false,"),
    Bug(
        "draft: the state of the token after a refuted one is gone on from",
        RECURRENCE,
        "let from = self.slot_at(start);",
        "let from = self.saved.iter().map(|state| state.slot).next_back().or(self.slot_at(start));",
    ),
    Bug(
        "draft: the rollback goes a row too far",
        QUEUES,
        "let end = share.positions.end - unanswered;",
        "let end = share.positions.end - unanswered - usize::from(unanswered > 0 && results.len() > 1);",
    ),
    Bug(
        "draft: the first refuted row is kept",
        QUEUES,
        "let end = share.positions.end - unanswered;",
        "let end = share.positions.end - unanswered + usize::from(unanswered > 0 && !results.is_empty());",
    ),
    Bug("draft: kept guesses outlive their step", GUESSING, " if self.last_step + 1 == occasion.number", ""),
    Bug("draft: kept guesses are taken for named ones", GUESSING, "is_kept: true", "is_kept: self.backlog() > 9"),
    Bug("draft: the guesses have no blocks", BATCH, "(end + guesses).div_ceil(", "end.div_ceil("),
    Bug("draft: a head is not told of a prompt's next token", GUESSING, "next, skipped,", "next: None, skipped,"),
    Bug(
        "a sampler is not told of a sequence that comes back",
        QUEUES,
        "sequence.seat = seat;",
        "sequence.seat = Seat { introduced: sequence.seat.introduced, ..seat };",
    ),
    Bug(
        "a mask is used for the token after its own",
        GUIDANCE,
        "debt.position == tokens.end()",
        "debt.position >= tokens.end()",
    ),
    Bug("the row behind a late mask counts", QUEUES, "share.positions.start != sequence.written", "false"),
    Bug("a mask that was late wakes nobody", QUEUES, "= guidance.holds_back();", "= false;"),
    Bug(
        "a late mask holds up every stream",
        SCHEDULER,
        "self.flights.len() <= usize::from(chains)",
        "!self.queues.running.values().any(|s| s.guidance.as_ref().is_some_and(|g| g.holds_back())) "
        "&& self.flights.len() <= usize::from(chains)",
    ),
    Bug("a mask that fails is not reported", SCHEDULER, "self.queues.fail(sequence, Failure::Grammar(problem));", ""),
    Bug("picture: its content is no part of the prefix key", KEY, "placed.picture.digest))", "Digest([0; 32])))"),
    Bug(
        "picture: it is shown before it is encoded",
        BATCH,
        " || shelf.lacks(item) > 0",
        " || shelf.place(item).is_none()",
    ),
    Bug("picture: the tower's work is free", BATCH, "Prefill::encoding(effort), 0", "Prefill::encoding(0), 0"),
    Bug("picture: its place passes on within a step", SHELF, "need(needed) > overrides", "need(needed) > Need::Used"),
    Bug("picture: the oldest prompt waits for a place", BATCH, "take(half, Need::Claimed,", "take(half, Need::None,"),
    Bug("picture: salts share the shelf", SHELF, "(self.salt, self.picture.digest)", "(None, self.picture.digest)"),
    Bug("picture: a free place is passed over", SHELF, "(loss(start), start)).min()", "(loss(start), start)).max()"),
    Bug("picture: a step for the tower alone is dropped", SCHEDULER, " && !encodes &&", " &&"),
    Bug(
        "picture: the rope forgets those that are past",
        SEQUENCE,
        "Sight::of(&self.request.pictures, positions, place)",
        "Sight { lag: 0, ..Sight::of(&self.request.pictures, positions, place) }",
    ),
    Bug("many choices keep their seats", ADMISSION, "other.siblings > running;", "other.siblings > running + 99;"),
    Bug("priority never preempts", ADMISSION, "config.priorities == Priorities::Preemptive", "false"),
    Bug("a short prompt waits for a long one", ADMISSION, "work(&self.shelf) / 2", "work(&self.shelf) / 999"),
    Bug(
        "short prompts starve a long one",
        BATCH,
        "oldest.take(half, Need::Claimed, shelf, occasion)",
        "Budget::of(Prefill::default(), 0, occasion)",
    ),
    Bug(
        "the latest submission goes first",
        "actors/src/scheduler/line.rs",
        "turn: members.turn,",
        "turn: u64::MAX - members.turn,",
    ),
    Bug("a choice starts before its prompt is scored", ADMISSION, " || origin.scores(origin.first)", ""),
    Bug(
        "replicas that share experts pad to their own shapes",
        SCHEDULER,
        "Some(demand) => self.launch(batch, demand, effects),",
        "Some(_) => { let own = Demand::of(&batch.step).max(Demand { rows: 1, decode: true }); "
        "self.launch(batch, own, effects) }",
    ),
    Bug(
        "an idle replica does not lend its experts",
        SCHEDULER,
        "!encodes && !self.lockstep.is_open(round) {",
        "!encodes {\nif self.lockstep.is_open(round) { return Phase::Proposed(batch); }",
    ),
    Bug("stages: a row enters before its token has left the last stage", BATCH, " || awaits_token {", " {"),
    Bug("stages: results are taken from the first", SCHEDULER, "rank == (stages - 1) * shards", "rank == 0"),
    Bug(
        "stages: a step too many is in flight",
        SCHEDULER,
        "self.flights.len() < self.config.stages;",
        "self.flights.len() <= self.config.stages;",
    ),
    Bug(
        "stages: a sequence's blocks are kept for only two of the steps in flight",
        QUEUES,
        "self.parting.entry(last_step)",
        "self.parting.entry(last_step.min(self.retired + 2))",
    ),
    Bug("the watchdog is set only once", SCHEDULER, "self.alarm_set = false;", ""),
    Bug(
        "the wait that joins the alternate stream is dropped",
        STREAM,
        "effects.extend(segment.waits.iter().map(",
        "effects.extend(segment.waits.iter().filter(|_| stream != Stream::Main || segment.nodes.is_empty()).map(",
    ),
    Bug(
        "the last step's record is taken for this step's",
        STREAM,
        "self.recorded[event.index()] != walk.number",
        "self.recorded[event.index()] == 0",
    ),
    Bug("each prefetch gets the whole budget", "actors/src/prefetcher/warming.rs", "left -= bytes;", "left -= 0;"),
    Bug(
        "the arena is shared by list order, not by events",
        "engine/src/compile/memory.rs",
        "start: clocks[index],",
        "start: clocks[index].map(|_| index),",
    ),
    Bug(
        "a block is handed out while it is being copied",
        TRAFFIC,
        "Place::Block { block, .. } => blocks.contains(block),",
        "Place::Block { .. } => false,",
    ),
    Bug(
        "a slot is handed out while it is being copied",
        TRAFFIC,
        "Place::Slot(slot) => slots.contains(slot),",
        "Place::Slot(_) => false,",
    ),
    Bug(
        "a sequence runs before its pages are on the device",
        LOADS,
        "if !is_complete || scene.traffic.is_loading(sequence) {",
        "if !is_complete {",
    ),
    Bug(
        "a fetch that broke off counts as whole",
        LOADS,
        "let reached = lacking.is_empty().then_some(",
        "let reached = true.then_some(",
    ),
    Bug(
        "a peer that falls silent is waited for without end",
        LOADS,
        "self.alarm_set = false;",
        "",
    ),
    Bug(
        "a slow peer's time does not start again with each page",
        LOADS,
        "load.stage = Stage::Fetching(scene.now.saturating_add(self.patience));\n        }",
        "load.stage = Stage::Fetching(scene.now);\n        }",
    ),
    Bug(
        "a page of the second tier is named without its prefix",
        EXTERNAL,
        "self.digest = key.digest(self.digest);",
        "self.digest = key.digest(super::Realm::default().digest());",
    ),
    Bug(
        "a bundle's blocks are released before they are exported",
        QUEUES,
        "if !self.exporting.contains_key(&id) {",
        "if true {",
    ),
    Bug(
        "a snapshot that a load skipped is offered",
        TRANSFER,
        "self.outbox.blocks.extend(skipped.map(|slot| blocks::Message::Pass(id, slot)));",
        "skipped.for_each(drop);",
    ),
    Bug(
        "what an unproved peer sent is shared",
        SEQUENCE,
        "if config.prefix_caching && !is_suspect {",
        "if config.prefix_caching {",
    ),
]


def source_for(bug: Bug) -> str:
    source = (ROOT / bug.file).read_text(encoding="utf-8")
    if source.count(bug.right) != 1:
        sys.exit(f"{bug.file} has changed: it does not hold `{bug.right}` exactly once. Update '{bug.name}'.")
    return source


@contextmanager
def planted(bug: Bug) -> Iterator[None]:
    path = ROOT / bug.file
    source = source_for(bug)
    try:
        path.write_text(source.replace(bug.right, bug.wrong), encoding="utf-8")
        yield
    finally:
        path.write_text(source, encoding="utf-8")


def failure() -> str | None:
    """What the simulation says when it fails. A build that fails, or a filter that finds no test, proves nothing."""
    command = [os.environ.get("CARGO", "cargo"), "test", *SIMULATION]
    environment = {**os.environ, "RUST_BACKTRACE": "0"}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    if not re.search(r"^running [1-9]", run.stdout, re.MULTILINE):
        sys.exit(f"`{' '.join(command)}` ran no test:\n{run.stderr}")
    if run.returncode == 0:
        return None
    seed = re.search(r"(seed \d+) failed", run.stdout)
    message = re.search(r"panicked at .*\n(.*)", run.stdout)
    return ": ".join(found[1] for found in (seed, message) if found)[:160]


def main() -> int:
    if sys.argv[1:] == ["--check"]:
        for bug in BUGS:
            source_for(bug)
        print(f"all {len(BUGS)} bugs apply")
        return 0
    # Unwinds as Ctrl-C does, so that no bug is left behind.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    bugs = [bug for bug in BUGS if " ".join(sys.argv[1:]) in bug.name]
    if not bugs:
        sys.exit("no bug has that in its name")
    if (message := failure()) is not None:
        sys.exit(f"the simulation fails without any planted bug: {message}")
    caught = 0
    for bug in bugs:
        with planted(bug):
            message = failure()
        caught += message is not None
        print(f"MISSED  {bug.name}" if message is None else f"caught  {bug.name}\n        {message}", flush=True)
    print(f"{caught} of {len(bugs)} caught")
    return 0 if caught == len(bugs) else 1


if __name__ == "__main__":
    sys.exit(main())
