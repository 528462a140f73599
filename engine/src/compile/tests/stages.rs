//! How a model is cut into stages, and the proof that they fit together.

use std::collections::BTreeSet;

use jumar_devices::{Op, Plan, Rows};

use super::*;
use crate::compile::check::check_hand_overs;
use crate::compile::stages::Stages;

/// Shard 0 of each of three stages.
fn stages(graph: &Graph, shards: usize, flashcomm: Switch) -> Vec<Program> {
    let topology = Topology { stages: 3, ..topology(shards, 1, false) }.on_one_host();
    let settings = settings(ExecutionMode::Full, Switch::On, flashcomm);
    let compiler = Compiler::new(graph, &npu_like(), &topology, &settings).unwrap();
    (0..3).map(|stage| compiler.compile(Rank { stage, ..Rank::default() }).unwrap()).collect()
}

fn counts(layers: usize, stages: usize, wanted: Option<&[usize]>) -> Result<Vec<usize>, String> {
    let stages = Stages::new(layers, stages, wanted).map_err(|refusal| refusal.to_string())?;
    Ok(stages.layers().iter().map(ExactSizeIterator::len).collect())
}

#[test]
fn layers_are_dealt_as_vllm_deals_them_unless_the_user_does() {
    assert_eq!(counts(61, 2, None), Ok(vec![31, 30]));
    assert_eq!(counts(61, 4, None), Ok(vec![15, 15, 16, 15]));
    assert_eq!(counts(7, 4, None), Ok(vec![2, 2, 2, 1]));
    assert_eq!(counts(61, 2, Some(&[32, 29])), Ok(vec![32, 29]));
    assert!(counts(3, 4, None).unwrap_err().contains("1 to 3"));
    for wrong in [&[61][..], &[32, 30], &[61, 0], &[usize::MAX, 62]] {
        assert!(counts(61, 2, Some(wrong)).unwrap_err().contains("VLLM_PP_LAYER_PARTITION"));
    }
}

#[test]
fn each_weight_and_store_is_on_one_stage_but_a_tied_table_is_on_both_ends() {
    for (graph, tied) in [(dense(), 1), (hybrid(), 0)] {
        let programs = stages(&graph, 1, Switch::Off);
        let names = programs.iter().flat_map(|program| &program.weights).map(|weight| &weight.parts[0].name);
        assert_eq!(names.clone().count(), graph.weights.len() + tied);
        assert_eq!(BTreeSet::from_iter(names).len(), graph.weights.len());
        assert!(programs.iter().flat_map(|program| &program.stores).eq(&graph.stores));
    }
}

#[test]
fn only_the_residual_stream_is_sent_and_under_flashcomm_only_a_slice_of_it() {
    for (flashcomm, rows) in [(Switch::Off, Rows::TOKENS), (Switch::On, Rows::TOKENS.over(2))] {
        for plan in &stages(&moe(), 2, flashcomm)[1].plans {
            let sent = plan.nodes.iter().filter_map(|node| if let Op::Send { x } = node.op { Some(x) } else { None });
            assert_eq!(Vec::from_iter(sent.map(|x| (plan.value(x).rows, plan.value(x).width))), [(rows, 16)]);
        }
    }
}

#[test]
fn stages_whose_sends_and_receives_do_not_match_are_refused() {
    let programs = stages(&dense(), 1, Switch::Off);
    assert_eq!(check_hand_overs(&Vec::from_iter(&programs)), Ok(()));
    let flaw = |stage: usize, damage: fn(&mut Plan)| {
        let mut programs = programs.clone();
        damage(&mut programs[stage].plans[0]);
        check_hand_overs(&Vec::from_iter(&programs)).unwrap_err().to_string()
    };
    assert!(flaw(0, |plan| plan.nodes.retain(|node| node.op.name() != "send")).contains("sends nothing"));
    assert!(flaw(1, |plan| plan.nodes.retain(|node| node.op.name() != "receive")).contains("but is sent"));
    assert!(flaw(2, |plan| plan.values[0].width += 1).contains("but is sent"));
    assert!(flaw(1, |plan| plan.nodes.reverse()).contains("receives after it has sent"));
    assert!(check_hand_overs(&[&programs[0], &programs[1]]).unwrap_err().to_string().contains("sends to nobody"));
}
