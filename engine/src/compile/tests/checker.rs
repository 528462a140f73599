//! The checker on plans that were broken on purpose.

use jumar_devices::{Access, Collective, EventId, Extent, GraphResult, Op, Plan, Resource, Stream, ValueId};

use super::*;
use crate::compile::check::{check, check_collectives};

const EXTENT: Extent = Extent { rows: 18, outputs: 18 };

fn plans(graph: &Graph, shards: usize) -> Vec<Plan> {
    let settings = settings(ExecutionMode::Full, Switch::On, Switch::Off);
    first_rank(graph, &cpu_like(), &topology(shards, 1, false), &settings).plans
}

/// The flaw that the checker finds in the decode plan of a dense model after `damage`.
fn flaw(shards: usize, damage: impl FnOnce(&mut Plan)) -> String {
    let mut plan = plans(&dense(), shards).remove(0);
    damage(&mut plan);
    check(&plan, &cpu_like(), EXTENT, false).unwrap_err()
}

fn position(plan: &Plan, wanted: impl Fn(&Op) -> bool) -> usize {
    plan.nodes.iter().position(|node| wanted(&node.op)).unwrap()
}

fn value_named(plan: &Plan, name: &str) -> usize {
    plan.values.iter().position(|value| value.name == name).unwrap()
}

/// The definition of a sound order, by brute force over all pairs of segments.
fn is_sound(plan: &Plan) -> bool {
    let segments = &plan.segments;
    let recorder = |event: &EventId| segments.iter().position(|segment| segment.record == Some(*event));
    let mut before: Vec<Vec<bool>> = Vec::new();
    for (index, segment) in segments.iter().enumerate() {
        let mut own = vec![false; segments.len()];
        let on_stream = (0..index).filter(|&other| segments[other].stream == segment.stream).map(Some);
        let awaited = segment.waits.iter().map(|e| recorder(e).filter(|&r| segments[r].stream != segment.stream));
        for earlier in on_stream.chain(awaited) {
            let Some(earlier) = earlier.filter(|&earlier| earlier < index) else { return false };
            own[earlier] = true;
            for (own, inherited) in own.iter_mut().zip(&before[earlier]) {
                *own |= inherited;
            }
        }
        before.push(own);
    }

    let touches = |index: usize| plan.nodes[segments[index].nodes.clone()].iter().flat_map(|node| node.op.accesses());
    let bytes = |value: usize| plan.offsets[value]..plan.offsets[value] + plan.values[value].bytes(EXTENT, 4);
    let overlap = |a: Resource, b: Resource| match (a, b) {
        (Resource::Value(a), Resource::Value(b)) => {
            bytes(a.index()).start < bytes(b.index()).end && bytes(b.index()).start < bytes(a.index()).end
        }
        _ => a == b,
    };
    let conflict = |a: usize, b: usize| {
        touches(a)
            .any(|(x, how)| touches(b).any(|(y, and)| overlap(x, y) && (how, and) != (Access::Read, Access::Read)))
    };
    let mains: Vec<usize> = (0..segments.len()).filter(|&index| segments[index].stream == Stream::Main).collect();
    (0..segments.len()).all(|index| {
        let enclosed = mains.contains(&index) || before[index][mains[0]] && before[mains[mains.len() - 1]][index];
        enclosed && (0..index).all(|earlier| before[index][earlier] || !conflict(earlier, index))
    })
}

/// The plan with one record or wait removed, or moved to another segment.
fn mutants(plan: &Plan) -> Vec<Plan> {
    let mut mutants = Vec::new();
    let places = || (0..plan.segments.len()).map(Some).chain([None]);
    for (from, segment) in plan.segments.iter().enumerate() {
        for to in places().filter(|&to| to != Some(from)) {
            for wait in 0..segment.waits.len() {
                let mut mutant = plan.clone();
                let event = mutant.segments[from].waits.remove(wait);
                to.inspect(|&to| mutant.segments[to].waits.push(event));
                mutants.push(mutant);
            }
            if let Some(event) = segment.record {
                let mut mutant = plan.clone();
                mutant.segments[from].record = to.and_then(|to| mutant.segments[to].record.replace(event));
                mutants.push(mutant);
            }
        }
    }
    mutants
}

#[test]
fn a_removed_or_misplaced_event_is_refused_exactly_where_it_leaves_a_conflict() {
    let mut verdicts = [0, 0];
    for plan in [dense(), moe()].iter().flat_map(|graph| plans(graph, 1)) {
        assert!(is_sound(&plan));
        for mutant in mutants(&plan) {
            let verdict = check(&mutant, &cpu_like(), EXTENT, false);
            assert_eq!(verdict.is_ok(), is_sound(&mutant), "{verdict:?} for {:#?}", mutant.segments);
            verdicts[usize::from(verdict.is_ok())] += 1;
        }
    }
    assert!(verdicts[0] > 500 && verdicts[1] > 10, "refused and accepted: {verdicts:?}");
}

#[test]
fn a_dropped_join_names_both_ops_and_the_buffer() {
    let flaw = flaw(1, |plan| {
        let join = plan.segments.iter_mut().find(|segment| segment.stream == Stream::Main && !segment.waits.is_empty());
        join.unwrap().waits.clear();
    });
    for expected in ["nothing orders rms_norm", "alternate", "norm_rope_kv_write", "`q_norm`", "layer 0"] {
        assert!(flaw.contains(expected), "{flaw}");
    }
}

#[test]
fn a_side_stream_that_runs_into_the_next_step_is_refused() {
    let flaw = flaw(1, |plan| drop(plan.segments.pop()));
    assert!(flaw.contains("prefetch stream is not joined before the step's end"), "{flaw}");
}

#[test]
fn a_side_stream_at_work_across_an_attention_is_refused_where_recordings_are_cut() {
    let prefetching = plans(&dense(), 1).remove(0);
    assert_eq!(check(&prefetching, &cpu_like(), EXTENT, false), Ok(()));
    let flaw = check(&prefetching, &cpu_like(), EXTENT, true).unwrap_err();
    assert!(flaw.contains("prefetch stream is not joined before attention"), "{flaw}");
}

#[test]
fn values_that_share_bytes_while_both_are_alive_are_refused() {
    let share = |a: &str, b: &str| {
        flaw(1, |plan| {
            let (a, b) = (value_named(plan, a), value_named(plan, b));
            plan.offsets[a] = plan.arena_bytes;
            plan.offsets[b] = plan.arena_bytes + 8;
            plan.arena_bytes *= 2;
        })
    };
    assert!(share("hidden", "attended").contains("finds what was left by attention"));
    assert!(share("q_norm", "k_norm").contains("nothing orders"));
    assert!(share("attended", "o").contains("overlaps"));
}

#[test]
fn a_value_must_be_aligned_and_guarded_within_the_arena() {
    assert!(flaw(1, |plan| plan.offsets[0] += 1).contains("misaligned"));
    assert!(flaw(1, |plan| plan.arena_bytes -= 8).contains("outside the arena"));
    let guarded = Capabilities { guard_bytes: 32, ..cpu_like() };
    assert!(check(&plans(&dense(), 1)[0], &guarded, EXTENT, false).is_err());
}

#[test]
fn attention_before_its_cache_is_written_is_refused() {
    let flaw = flaw(1, |plan| {
        let attention = position(plan, |op| matches!(op, Op::Attention { .. }));
        plan.nodes.swap(attention - 1, attention);
    });
    assert!(flaw.contains("store 0 reads what nothing has written"), "{flaw}");
}

#[test]
fn every_result_must_outlive_the_plan_and_have_a_row_for_each_output() {
    let by_token = flaw(1, |plan| plan.results.push(GraphResult::Pooled(ValueId::new(value_named(plan, "q")))));
    assert!(by_token.contains("a row for each output"), "{by_token}");
    let overlaid = flaw(1, |plan| {
        let logits = value_named(plan, "logits");
        plan.results.push(GraphResult::Pooled(ValueId::new(plan.values.len())));
        plan.values.push(plan.values[logits].clone());
        plan.offsets.push(plan.offsets[logits]);
    });
    assert!(overlaid.contains("the reading of the results"), "{overlaid}");
}

#[test]
fn a_malformed_plan_is_refused() {
    assert!(flaw(2, |plan| plan.segments[0].stream = Stream::Alternate).contains("all_reduce (op 1) may not run"));
    assert!(flaw(1, |plan| plan.segments[0].stream = Stream::Prefetch).contains("embed (op 0) may not run"));
    assert!(flaw(1, |plan| plan.segments[1].nodes.start += 1).contains("does not go on"));
    assert!(flaw(1, |plan| plan.nodes.push(plan.nodes[0].clone())).contains("in no segment"));
    assert!(flaw(1, |plan| _ = plan.values.pop()).contains("does not exist"));
    assert!(flaw(1, |plan| plan.values[0].rows.over = 2).contains("can't be sliced"));
    assert!(flaw(1, |plan| plan.segments[1].record = Some(EventId(0))).contains("not free"));
}

#[test]
fn ranks_that_disagree_on_a_collective_are_refused() {
    let graph = moe();
    let topology = topology(2, 2, true);
    let compiler = Compiler::new(&graph, &cpu_like(), &topology, &Settings::default()).unwrap();
    let programs: Vec<Program> = topology.local_ranks().map(|rank| compiler.compile(rank).unwrap()).collect();
    assert_eq!(check_collectives(&Vec::from_iter(&programs)), Ok(()));

    let damages: [fn(&mut Plan, usize); 3] = [
        |plan, node| drop(plan.nodes.remove(node)),
        |plan, _| plan.values[0].width += 1,
        |plan, node| {
            if let Op::Collective { kind, .. } = &mut plan.nodes[node].op {
                *kind = Collective::AllGather;
            }
        },
    ];
    for damage in damages {
        let mut programs = programs.clone();
        let plan = &mut programs[3].plans[1];
        damage(plan, position(plan, |op| matches!(op, Op::Collective { .. })));
        assert!(
            check_collectives(&Vec::from_iter(&programs)).unwrap_err().to_string().contains("ranks 0 and 3 disagree")
        );
    }
}
