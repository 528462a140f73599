//! Room for only so many adapters.

use jumar_devices::{Adapter, DType, Digest};

use super::*;

fn adapted(adapter: u8, prompt: impl IntoIterator<Item = TokenId>, max_tokens: usize) -> Request {
    let adapter = Adapter { digest: Digest([adapter; 32]), dtype: DType::BF16, changes: Default::default() };
    let mut request = request(prompt, max_tokens);
    request.terms.adapter = Some(Arc::new(adapter));
    request
}

#[test]
fn an_adapter_that_waits_is_passed_only_by_requests_without_one() {
    let mut bench = Bench::new(100, |config| config.max_adapters = 1);
    bench.submit([adapted(1, 0..1, 3)]);
    bench.submit([adapted(2, 0..2, 1)]);
    bench.submit([adapted(1, 0..3, 1)]);
    bench.submit([request(0..4, 1)]);
    assert_eq!(bench.finish(), ["0..1", "1..2 0..4", "2..3", "0..2", "0..3"]);
}

#[test]
fn a_more_urgent_adapter_takes_the_room_if_priorities_preempt() {
    let steps = |priorities| {
        let mut bench = Bench::new(100, |config| (config.max_adapters, config.priorities) = (1, priorities));
        bench.submit([adapted(1, 0..1, 2)]);
        let mut urgent = adapted(2, 0..3, 1);
        urgent.terms.priority = -1;
        bench.submit([urgent]);
        bench.finish()
    };
    assert_eq!(steps(Priorities::Ordered), ["0..1", "1..2", "0..3"]);
    assert_eq!(steps(Priorities::Preemptive), ["0..1", "0..3", "0..2"]);
}

#[test]
fn only_the_same_adapter_finds_a_cached_prefix() {
    let mut bench = Bench::new(100, |config| config.max_adapters = 2);
    for request in [adapted(1, 0..5, 1), adapted(2, 0..5, 1), request(0..5, 1), adapted(1, 0..5, 1)] {
        bench.submit([request]);
        bench.finish();
    }
    assert_eq!([1, 2, 3].map(|sequence| bench.heard(sequence).remove(0)), ["0 cached", "0 cached", "4 cached"]);
}

#[test]
fn nobody_is_displaced_for_a_submission_that_waits_for_an_adapter() {
    let mut bench = Bench::new(4, |config| config.max_adapters = 1);
    bench.submit([adapted(1, 0..1, 3), request(0..2, 2)]);
    bench.submit([adapted(2, 0..3, 1), request(0..13, 1)]);
    assert_eq!(bench.finish(), ["0..1 0..2", "1..2 2..3", "2..3", "0..3", "0..10", "10..13"]);
    assert_eq!(bench.stats.preemptions, 0);
}
