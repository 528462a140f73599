//! Context parallelism on NPUs.

use jumar::Settings;
use jumar_tests::emulator::{self, SOCS};

use super::on_every_family;
use super::serving::assert_numbers_under_load;

on_every_family!(spread_positions_keep_the_numbers, sliced_rows_keep_the_numbers);

fn settings(tensor: usize, decode: usize, prefill: usize) -> Settings {
    let mut settings = emulator::settings();
    settings.parallel.tensor_parallel = tensor;
    settings.parallel.decode_context_parallel = decode;
    settings.parallel.prefill_context_parallel = prefill;
    settings
}

fn spread_positions_keep_the_numbers(soc: &str) {
    let mut settings = settings(4, 2, 1);
    // The 310P has no smaller blocks.
    settings.cache.block_size = (soc == SOCS[3]).then_some(64);
    assert_numbers_under_load("qwen3", settings);
}

#[test]
fn a_310p_that_cannot_record_still_spreads_positions() {
    emulator::isolated(&[("SOC", SOCS[3]), ("FAIL_CAPTURE", "all")], || spread_positions_keep_the_numbers(SOCS[3]));
}

fn sliced_rows_keep_the_numbers(soc: &str) {
    // On A2, two ranks have each slice, and so each KV head's positions are spread as well.
    assert_numbers_under_load("qwen3-moe", settings(if soc == SOCS[0] { 2 } else { 1 }, 1, 2));
}
