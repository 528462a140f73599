//! What the tower is given in each step, and what it is spared.

use jumar_devices::{Heads, PartCost, Placed, Tower};

use super::*;
use crate::Salt;
use crate::testing::placed;

/// A token of a picture takes the tower as long as three rows of a prompt.
fn seeing(shelf_rows: usize, change: impl FnOnce(&mut Config)) -> Bench {
    let tower = Tower {
        patch: 1,
        merge: 1,
        frames: 1,
        mean: [0.0; 3],
        deviation: [1.0; 3],
        room: shelf_rows,
        width: 1,
        heads: Heads { query: 1, kv: 1, width: 2 },
        levels: 1,
        level_width: 1,
        costs: vec![PartCost { own: 3, per_token: 0 }],
        row_cost: 1,
    };
    Bench::new(100, |config| {
        config.tower = Some(tower);
        config.shelf_rows = shelf_rows;
        change(config);
    })
}

fn showing(prompt: impl IntoIterator<Item = TokenId>, pictures: impl Into<Arc<[Placed]>>) -> Request {
    Request { pictures: pictures.into(), ..request(prompt, 1) }
}

/// Serves a prompt with one picture and a beginning of its own, and says whether the tower worked on it.
fn is_encoded(bench: &mut Bench, number: u8, salt: Option<Salt>) -> bool {
    let before = bench.stats.encoded_pictures;
    let mut request = showing([bench.next_id as TokenId + 50, 1, 1, 2], [placed(1, 2, number)]);
    request.terms.cache_salt = salt;
    bench.submit([request]);
    bench.finish();
    bench.stats.encoded_pictures > before
}

#[test]
fn the_tower_shares_a_steps_rows_and_a_chunk_may_end_inside_a_picture() {
    let mut bench = seeing(16, |_| {});
    bench.submit([showing(0..12, [placed(2, 8, 1)])]);
    assert_eq!(bench.finish(), ["0..2 tower 0..8", "tower 8..18", "2..6 tower 18..24", "6..12"]);
}

#[test]
fn a_reply_gets_its_token_in_every_step_while_a_picture_is_encoded() {
    let mut bench = seeing(16, |_| {});
    bench.submit([request([0], 5)]);
    bench.submit([showing(0..7, [placed(0, 6, 1)])]);
    assert_eq!(bench.finish(), ["0..1", "1..2 tower 0..9", "2..3 tower 9..18", "3..4 0..7", "4..5"]);
}

#[test]
fn a_second_question_costs_no_tower_time_even_if_its_hit_ends_inside_the_picture() {
    let mut bench = seeing(16, |_| {});
    bench.submit([showing(0..12, [placed(2, 8, 1)])]);
    bench.finish();
    bench.submit([showing((0..10).chain([70, 71]), [placed(2, 8, 1)])]);
    assert_eq!(bench.finish(), ["8..12"]);
    bench.submit([showing(0..12, [placed(2, 8, 2)])]);
    assert_eq!(bench.finish()[0], "0..2 tower 0..8", "another picture shares neither blocks nor rows");
}

#[test]
fn the_picture_that_was_shown_longest_ago_gives_way_and_salts_share_none() {
    let mut bench = seeing(32, |_| {});
    let encoded = [1, 2, 1, 3, 1, 2].map(|number| is_encoded(&mut bench, number, None));
    assert_eq!(encoded, [true, true, false, true, false, true]);
    assert!(is_encoded(&mut bench, 2, Some(Salt([1; 32]))));
}

#[test]
fn prompts_take_turns_on_a_shelf_that_holds_one_picture_and_encode_each_once() {
    let mut bench = seeing(16, |config| config.max_chunk = 3);
    bench.submit([1, 2, 3].map(|number| showing(0..6, [placed(0, 5, number)])));
    let steps = bench.finish();
    assert_eq!(steps.iter().filter(|step| step.contains("tower 0..")).count(), 3, "{steps:?}");
    assert_eq!([0, 1, 2].map(|id| bench.heard(id).len()), [2; 3]);
}

#[test]
fn a_short_text_passes_a_prompt_that_is_long_only_for_its_picture() {
    let mut bench = seeing(16, |_| {});
    bench.submit([showing(0..17, [placed(0, 16, 1)])]);
    bench.submit([request(100..110, 1)]);
    assert_eq!(bench.finish()[..3], ["tower 0..10", "0..5 tower 10..15", "5..10 tower 15..20"]);
}
