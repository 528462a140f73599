//! Which steps are recorded, and that every step can run.

use fastrand::Rng;
use jumar_actors::{BucketRoute, Demand};

use super::*;
use crate::compile::routes::Routing;

fn routing(capabilities: &Capabilities, shards: usize, change: impl FnOnce(&mut Settings)) -> Routing {
    let mut settings = Settings::default();
    change(&mut settings);
    Routing::new(48, capabilities, shards, &settings).unwrap()
}

fn rows(routes: &[BucketRoute], recorded: bool) -> Vec<usize> {
    routes.iter().filter(|route| route.recorded == recorded).map(|route| route.max_rows).collect()
}

#[test]
fn every_step_has_a_route_that_fits_the_arena_under_any_settings() {
    for seed in 0..500 {
        let mut rng = Rng::with_seed(seed);
        let tokens = rng.usize(1..400);
        let sequences = rng.usize(1..400);
        let shards = rng.usize(1..=8);
        let budget = rng.bool().then(|| rng.usize(..300));
        let capabilities = Capabilities { fixed_shapes: rng.bool(), piece_budget: budget, ..npu_like() };
        let Routing { routes, recipes, max_extent, max_spans } = routing(&capabilities, shards, |all| {
            let switches = [Switch::Auto, Switch::On, Switch::Off];
            let mode = rng.choice([ExecutionMode::Eager, ExecutionMode::DecodeOnly, ExecutionMode::Full]).unwrap();
            *all = settings(mode, rng.choice(switches).unwrap(), rng.choice(switches).unwrap());
            all.execution.batch_buckets = rng.bool().then(|| (0..rng.u8(..5)).map(|_| rng.usize(1..300)).collect());
            all.execution.prefetch_max_tokens = rng.usize(..300);
            all.parallel.flashcomm_threshold = rng.usize(..300);
            all.scheduling.max_step_tokens = Some(tokens);
            all.scheduling.max_sequences = sequences;
        });
        assert_eq!(max_spans, tokens.min(sequences));
        for (decode, most) in [(true, max_spans), (false, max_extent.rows)] {
            for rows in 1..=most {
                let shape = routes.launch(Demand { rows, decode }).shape;
                let recipe = recipes[shape.plan.index()];
                let room = if decode { max_extent.outputs.min(max_extent.rows) } else { max_extent.rows };
                assert!((rows..=room).contains(&shape.rows), "seed {seed}");
                assert!(shape.rows.is_multiple_of(recipe.row_multiple(shards)), "seed {seed}");
                assert_eq!(recipe.decode, decode, "seed {seed}");
            }
        }
        assert!((tokens..tokens + shards).contains(&max_extent.rows), "seed {seed}");
    }
}

#[test]
fn default_buckets_cover_every_batch_and_the_steps_where_launches_matter() {
    let routes = routing(&npu_like(), 1, |_| {}).routes;
    assert_eq!(rows(&routes.decode, true), [1, 2, 4, 8, 16, 32, 64, 96, 128, 160, 192, 224, 256]);
    assert_eq!(routes.launch(Demand { rows: 200 + 512, decode: false }).replay.map(|shape| shape.rows), Some(768));
    assert_eq!(rows(&routes.prefill, false), [8192]);
}

#[test]
fn a_device_without_fixed_shapes_needs_one_recording_of_each_kind() {
    assert_eq!(routing(&cpu_like(), 1, |_| {}).routes.recordings().len(), 2);
}

#[test]
fn batches_above_the_given_buckets_are_walked() {
    let routes = routing(&npu_like(), 1, |all| all.execution.batch_buckets = Some(vec![24, 3, 24])).routes;
    assert_eq!((rows(&routes.decode, true), rows(&routes.decode, false)), (vec![3, 24], vec![256]));
}

#[test]
fn token_buckets_keep_within_the_budget_of_pieces() {
    let recorded = |pieces| {
        let capabilities = Capabilities { piece_budget: Some(pieces), ..npu_like() };
        rows(&routing(&capabilities, 1, |_| {}).routes.prefill, true)
    };
    assert_eq!([recorded(48), recorded(49), recorded(3 * 49 + 48)], [vec![], vec![256], vec![256, 512, 768]]);
}

#[test]
fn each_mode_records_its_own_steps() {
    let recorded = [ExecutionMode::Eager, ExecutionMode::DecodeOnly, ExecutionMode::Full].map(|mode| {
        let routes = routing(&npu_like(), 1, |all| all.execution.mode = mode).routes;
        (routes.decode[0].recorded, routes.prefill[0].recorded)
    });
    assert_eq!(recorded, [(false, false), (true, false), (true, true)]);
}

#[test]
fn flashcomm_starts_and_prefetch_stops_just_above_their_limits() {
    let Routing { routes, recipes, .. } = routing(&Capabilities { step_tokens: 2048, ..cpu_like() }, 4, |all| {
        all.execution.prefetch = Switch::On;
        all.scheduling.max_sequences = 600;
    });
    let recipe = |rows, decode| recipes[routes.launch(Demand { rows, decode }).shape.plan.index()];
    assert_eq!([recipe(1000, false).flashcomm, recipe(1001, false).flashcomm], [false, true]);
    assert_eq!([recipe(500, true).prefetch, recipe(501, true).prefetch], [true, false]);
}

#[test]
fn the_arena_has_logits_for_every_draft() {
    let drafting = routing(&npu_like(), 1, |all| all.scheduling.prompt_lookup = Some(Default::default()));
    assert_eq!(drafting.max_extent.outputs, 256 * 4);
    assert_eq!(rows(&drafting.routes.prefill, true)[..3], [4, 8, 16], "and their steps are hardly padded");
}

#[test]
fn limits_that_leave_no_step_are_refused() {
    let changes: [fn(&mut Settings); 4] = [
        |all| all.scheduling.max_step_tokens = Some(0),
        |all| all.scheduling.max_step_tokens = Some(usize::MAX),
        |all| all.scheduling.max_sequences = 0,
        |all| all.execution.batch_buckets = Some(vec![4, 0]),
    ];
    for change in changes {
        let mut settings = Settings::default();
        change(&mut settings);
        assert!(Routing::new(2, &cpu_like(), 1, &settings).is_err());
    }
}
