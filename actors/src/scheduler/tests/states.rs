//! Where snapshots are taken and how long they last. That every state is the right one is for the simulation to show.

use super::*;

const BLOCK: usize = 32;

/// A model with recurrent state, in blocks of [`BLOCK`] tokens and steps of 100.
fn hybrid(slots: Slots, change: impl FnOnce(&mut Config)) -> Bench {
    let mut bench = Bench::new(0, |config| {
        config.recurrent = true;
        config.block_size = BLOCK;
        config.max_extent.rows = 100;
        change(config);
    });
    bench.blocks = BlockManager::new(200, BLOCK, slots);
    bench
}

fn with_snapshots(snapshots: usize) -> Bench {
    hybrid(Slots { working: 4, snapshots }, |_| {})
}

/// The first `shared` tokens of the one text that the model ever says, and then `own` tokens that are all `mark`.
fn text(shared: usize, mark: TokenId, own: usize) -> Vec<TokenId> {
    (0..shared as TokenId).chain(std::iter::repeat_n(1000 + mark, own)).collect()
}

impl Bench {
    /// Runs a request to its end, and gives how many of its tokens were cached.
    fn serve(&mut self, prompt: Vec<TokenId>, max_tokens: usize) -> usize {
        let hits = self.stats.prefix_hits;
        self.submit([request(prompt, max_tokens)]);
        self.finish();
        self.blocks.audit();
        (self.stats.prefix_hits - hits) as usize
    }

    /// Completes all work, and gives the positions at which each step saved a state.
    fn saves(&mut self) -> Vec<Vec<usize>> {
        let mut saves = Vec::new();
        while let Some(step) = self.flights.front() {
            let spans = step.spans.iter();
            saves.push(spans.flat_map(|span| span.state.saves.iter().map(|save| span.position + save.rows)).collect());
            self.complete();
        }
        saves
    }
}

#[test]
fn a_next_turn_computes_at_most_a_block_again_wherever_near_an_end_it_leaves_the_text() {
    for prompt in 2 * BLOCK..3 * BLOCK {
        for (end, dropped) in [prompt, prompt + 70].into_iter().flat_map(|end| [0, 1, 4].map(|tokens| (end, tokens))) {
            let mut bench = with_snapshots(8);
            bench.serve(text(prompt, 0, 0), 70);
            let seen = end - dropped;
            let cached = bench.serve(text(seen, 1, 20), 1);
            assert!(seen - cached <= BLOCK, "{cached} of {seen} tokens were cached, after a prompt of {prompt}");
        }
    }
}

#[test]
fn only_the_first_to_branch_off_pays_even_if_the_others_come_with_it() {
    let mut bench = with_snapshots(16);
    bench.serve(text(70, 0, 60), 1);
    bench.submit((1..4).map(|mark| request(text(70, mark, 5), 1)));
    bench.finish();
    assert_eq!([1, 2, 3].map(|id| bench.heard(id).remove(0)), ["0 cached", "64 cached", "64 cached"]);
    assert_eq!(bench.states.recomputed_tokens, 64);
}

#[test]
fn nobody_waits_for_the_snapshot_of_a_paused_prompt() {
    let mut bench = with_snapshots(16);
    bench.serve(text(200, 0, 60), 1);
    bench.submit([request(text(200, 1, 5), 1)]);
    bench.tell(Message::Pause(SubmissionId(1)));
    bench.submit([request(text(200, 2, 5), 1)]);
    bench.finish();
    assert_eq!(bench.heard(2), ["0 cached", "205 Length"]);
}

#[test]
fn a_reply_keeps_one_snapshot_and_writes_one_state_in_each_step() {
    let mut bench = with_snapshots(8);
    bench.submit([request(text(50, 0, 0), 130)]);
    let expected = [vec![32, 50]].into_iter().chain((51..180).map(|position| vec![position]));
    assert_eq!(bench.saves(), Vec::from_iter(expected));
    let StateStats { used_slots, snapshots, snapshots_taken, snapshots_evicted, .. } = bench.states;
    assert_eq!((used_slots, snapshots, snapshots_taken, snapshots_evicted), (0, 2, 5, 0));
}

#[test]
fn a_draft_saves_after_each_of_its_rows() {
    let mut bench = hybrid(Slots { working: 4, snapshots: 0 }, |config| config.speculation = drafting(7));
    bench.submit([request(text(5, 0, 0), 7)]);
    assert_eq!(bench.saves(), [vec![5], vec![6, 7, 8, 9], vec![8, 9, 10]]);
}

#[test]
fn no_snapshot_is_taken_that_nobody_could_use() {
    let saves = |choices, change: fn(&mut Config)| {
        let mut bench = hybrid(Slots { working: 1, snapshots: 8 }, change);
        bench.submit([Request { choices, ..request(text(66, 0, 0), 1) }]);
        bench.saves().concat()
    };
    assert_eq!(saves(1, |_| {}), [32, 64]);
    assert_eq!(saves(1, |config| config.pools = true), [0; 0]);
    assert_eq!(saves(1, |config| config.prefix_caching = false), [0; 0]);
    assert_eq!(saves(3, |config| config.prefix_caching = false), [64]);
}

#[test]
fn the_snapshot_that_was_used_longest_ago_goes_first() {
    let mut bench = with_snapshots(2);
    let cached = [1, 2, 1, 3, 1, 2].map(|mark| bench.serve(text(0, mark, 50), 1));
    assert_eq!(cached, [0, 0, 32, 0, 32, 0]);
    assert_eq!((bench.states.snapshots, bench.states.snapshots_evicted), (2, 2));
}

#[test]
fn a_system_prompt_outlasts_a_flood_of_snapshots_that_nobody_reads() {
    let mut bench = with_snapshots(4);
    assert_eq!([1, 2].map(|mark| bench.serve(text(70, mark, 50), 1)), [0, 0]);
    for mark in 10..20 {
        bench.serve(text(0, mark, 50), 40);
    }
    assert_eq!(bench.serve(text(70, 3, 50), 1), 64);
}

#[test]
fn a_snapshot_goes_with_its_block() {
    let mut bench = with_snapshots(4);
    bench.blocks = BlockManager::new(2, BLOCK, Slots { working: 1, snapshots: 4 });
    assert_eq!([1, 2].map(|mark| bench.serve(text(0, mark, 50), 1)), [0, 0]);
    assert_eq!((bench.states.snapshots, bench.states.snapshots_evicted), (1, 1));
}

#[test]
fn admission_waits_for_working_slots_and_never_for_a_snapshot() {
    let mut bench = hybrid(Slots { working: 2, snapshots: 1 }, |_| {});
    bench.submit((0..3).map(|mark| request(text(0, mark, 40), 2)));
    assert_eq!(bench.finish(), ["0..40 0..40", "40..41 40..41", "0..40", "40..41"]);
}

#[test]
fn a_row_that_gives_no_token_after_its_state_was_overwritten_is_reached_again_from_a_snapshot() {
    let mut bench = with_snapshots(4);
    bench.submit([request(text(50, 0, 0), 3)]);
    bench.complete();
    bench.flights.pop_front();
    bench.tell(Message::Completed { rank: 0, spans: vec![Ok(Answer::Sampled(Vec::new()))] });
    assert_eq!(bench.finish(), ["0..50", "50..51", "32..51", "51..52"]);
    assert_eq!(bench.heard(0), ["0 cached", "50", "51", "52 Length"]);
}
