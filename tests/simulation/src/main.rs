//! The whole engine in virtual time, from one seed.
//!
//! The Scheduler, BlockManager, Streams and Prefetcher are the ones that ship, and they run real compiled plans.
//! Everything around them is simulated, and checks what it is told: the `device`, the `clients`, the `ledger` and
//! `fairness`. A broken promise is a panic.
//!
//! ```text
//! jumar-simulation 0..100000    runs these seeds on all cores
//! jumar-simulation 17           replays one, and prints every event
//! ```

mod clients;
mod deployment;
mod device;
mod fairness;
mod ledger;
mod model;
mod network;
mod pictures;
mod scenario;
mod tally;
#[cfg(test)]
mod tests;
mod transfers;
mod world;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::deployment::Deployment;
use crate::scenario::Scenario;
use crate::tally::Tally;
use crate::world::World;

/// Compiling plans takes longer than a run, so this many consecutive seeds share theirs.
const SEEDS_PER_DEPLOYMENT: u64 = 8;

fn main() -> ExitCode {
    let argument = std::env::args().nth(1).unwrap_or_default();
    let outcome = match argument.split_once("..").map(|(first, end)| (first.parse(), end.parse())) {
        Some((Ok(first), Ok(end))) => run_all(first..end),
        _ => argument.parse().map(replay).map_err(|_| "usage: jumar-simulation SEED | FIRST..END".to_owned()),
    };
    match outcome {
        Ok(tally) => print!("{tally}"),
        Err(message) => {
            eprintln!("{message}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}

fn replay(seed: u64) -> Tally {
    let deployment = Deployment::random(seed / SEEDS_PER_DEPLOYMENT);
    let scenario = Scenario::random(seed, &deployment);
    println!("{:#?}\n{:#?}\n{scenario:?}", deployment.topology, deployment.routes);
    World::new(&deployment, &scenario).run(|time, event| println!("{time:>14?}  {event:?}"))
}

/// Runs seeds until one fails, and then says how to replay it.
fn run_all(seeds: Range<u64>) -> Result<Tally, String> {
    let next = AtomicU64::new(seeds.start / SEEDS_PER_DEPLOYMENT);
    let failed = AtomicU64::new(u64::MAX);
    let work = || {
        let mut tally = Tally::default();
        loop {
            let number = next.fetch_add(1, Relaxed);
            let first = seeds.start.max(number * SEEDS_PER_DEPLOYMENT);
            if first >= seeds.end.min(failed.load(Relaxed)) {
                return tally;
            }
            let mut current = first;
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                let deployment = Deployment::random(number);
                for seed in first..seeds.end.min((number + 1) * SEEDS_PER_DEPLOYMENT) {
                    current = seed;
                    tally.merge(World::new(&deployment, &Scenario::random(seed, &deployment)).run(|_, _| {}));
                }
            }));
            if outcome.is_err() {
                failed.fetch_min(current, Relaxed);
            }
        }
    };
    let mut total = Tally::default();
    std::thread::scope(|scope| {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let workers: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        for worker in workers {
            total.merge(worker.join().expect("a worker catches its panics"));
        }
    });
    match failed.into_inner() {
        u64::MAX => Ok(total),
        seed => Err(format!("seed {seed} failed; replay it with: cargo run -p jumar-simulation -- {seed}")),
    }
}
