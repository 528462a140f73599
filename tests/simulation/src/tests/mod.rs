//! The seeds that every test run covers.

mod streams;

use super::*;

#[test]
fn two_thousand_seeds_keep_every_promise_and_reach_every_case() {
    let tally = run_all(0..2000).unwrap_or_else(|failure| panic!("{failure}"));
    assert_eq!(tally.0["seeds"], 2000);
    assert!(tally.0.values().all(|&times| times >= 10), "the seeds hardly reach some cases:\n{tally}");
}

#[test]
fn a_seed_gives_the_same_events_every_time() {
    let events = |seed| {
        let deployment = Deployment::random(seed);
        let mut events = Vec::new();
        let scenario = Scenario::random(seed, &deployment);
        World::new(&deployment, &scenario).run(|time, event| events.push(format!("{time:?} {event:?}")));
        events
    };
    for seed in 0..4 {
        assert!(events(seed) == events(seed) && events(seed) != events(seed + 1));
    }
}
