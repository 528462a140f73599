//! Subgraphs, and the values that pass between plans.

use jumar_devices::{Carried, GraphResult, Node, Op, Plan, Purpose, Rows, Subgraph, Value};

use super::*;
use crate::compile::check::{check, check_carries};

/// A model that leaves its last residual stream in a carry, for a subgraph that doubles it and leaves it in another.
fn carrying() -> Graph {
    let mut graph = moe();
    let selected = graph.nodes.iter().find_map(|node| match node.op {
        Op::Select { x, .. } => Some(x),
        _ => None,
    });
    let [x, out] = ["taken", "doubled"].map(|name| graph.add_value(Value::floats(name, Rows::TOKENS, 16)));
    let carries = [graph.new_carry(), graph.new_carry()];
    graph.results.push(GraphResult::Carried(Carried { value: selected.unwrap(), carry: carries[0] }));
    graph.subgraphs.push(Subgraph {
        purpose: Purpose::Follow,
        nodes: vec![Node::new(Op::Add { a: x, b: x, out }, None)],
        inputs: vec![Carried { value: x, carry: carries[0] }],
        results: vec![GraphResult::Carried(Carried { value: out, carry: carries[1] })],
        rope: graph.rope.clone(),
    });
    graph
}

fn program() -> Program {
    let settings = settings(ExecutionMode::Full, Switch::On, Switch::On);
    first_rank(&carrying(), &cpu_like(), &topology(2, 1, false), &settings)
}

#[test]
fn every_plan_leaves_all_the_rows_of_a_carried_value_where_the_subgraph_takes_them() {
    let program = program();
    let (subgraph, own) = program.plans.split_last().unwrap();
    assert_eq!(program.plan_for(Purpose::Follow).unwrap().index(), own.len());
    for plan in own {
        let left = plan.results[1].value();
        assert_eq!((plan.value(left).rows, plan.value(left).width), (Rows::TOKENS, 16), "{}", plan.name);
        assert_eq!(plan.offsets[left.index()], subgraph.offsets[subgraph.inputs[0].value.index()]);
    }
}

#[test]
fn a_value_outside_its_carry_or_inside_another_is_refused() {
    let program = program();
    let flaw = |damage: fn(&mut Plan)| {
        let mut plan = program.plans.last().unwrap().clone();
        damage(&mut plan);
        let verdict = check(&plan, &cpu_like(), program.max_extent, true);
        verdict.and_then(|()| check_carries(&plan, &cpu_like(), program.max_extent, &program.carries)).unwrap_err()
    };
    assert!(flaw(|plan| plan.offsets.swap(0, 1)).contains("does not lie in carry 0"));
    assert!(flaw(|plan| plan.results.clear()).contains("`doubled` at 1152..2304 reaches into a carry"));
    assert!(flaw(|plan| plan.inputs.clear()).contains("reads what nothing has written"));
}
