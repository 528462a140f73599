//! Which blocks are kept, and who is let in.

use jumar_devices::TokenId;
use jumar_devices::sampling::Tokens;

use super::*;
use crate::testing::effects_of;

const BLOCK_SIZE: usize = 2;

fn admission(id: u64, tokens: &[TokenId]) -> Admission {
    let sequence = SequenceId(id);
    let scope = Some(Scope::Shared(Realm::default()));
    Admission {
        sequence,
        tokens: Tokens::new(tokens.into()),
        pictures: [].into(),
        efforts: [].into(),
        reusable: tokens.len(),
        scope,
        slots: 0,
        wishes: Vec::new(),
        transfer: None,
    }
}

fn keys_of(tokens: &[TokenId]) -> Vec<BlockKey> {
    keys(&Tokens::new(tokens.into()), &[], BLOCK_SIZE, 0..tokens.len() / BLOCK_SIZE).collect()
}

/// The cached tokens of each that is admitted.
fn admit(manager: &mut BlockManager, admit: Vec<Admission>, token_budget: usize) -> Vec<usize> {
    let grant = manager.reserve(Reserve { seats: admit.len(), admit, token_budget, ..Reserve::default() });
    grant.admitted.iter().map(|admitted| admitted.cached_tokens).collect()
}

/// Runs a sequence from its admission to its release, and gives how many of its tokens were cached.
fn serve(manager: &mut BlockManager, tokens: &[TokenId]) -> usize {
    let cached = admit(manager, vec![admission(0, tokens)], 1)[0];
    manager.publish(SequenceId(0), keys_of(&tokens[cached..]), &mut Vec::new());
    manager.release(SequenceId(0), &mut Vec::new());
    cached
}

#[test]
fn free_blocks_go_first_and_then_the_tail_of_the_least_recently_used_prefix() {
    let mut manager = BlockManager::new(5, BLOCK_SIZE, Slots::default());
    let old = [1, 1, 1, 1];
    let recent = [2, 2, 2, 2];
    assert_eq!([&recent, &old, &recent].map(|tokens| serve(&mut manager, tokens)), [0, 0, 4]);
    assert_eq!(manager.audit(), Census { free: 1, cached: 4, held: 0 });
    serve(&mut manager, &[3, 3, 3, 3]);
    assert_eq!([&recent, &old].map(|tokens| serve(&mut manager, tokens)), [4, 2]);
}

#[test]
fn equal_tokens_after_another_prefix_are_no_hit() {
    let mut manager = BlockManager::new(8, BLOCK_SIZE, Slots::default());
    serve(&mut manager, &[1, 1, 2, 2]);
    serve(&mut manager, &[3, 3]);
    assert_eq!([&[2, 2][..], &[3, 3, 2, 2]].map(|tokens| serve(&mut manager, tokens)), [0, 2]);
    assert_eq!(serve(&mut manager, &[1, 1, 2, 2, 2, 2]), 4, "nor is a block a hit after itself");
}

#[test]
fn blocks_that_another_sequence_holds_cost_a_newcomer_nothing() {
    let mut manager = BlockManager::new(3, BLOCK_SIZE, Slots::default());
    admit(&mut manager, vec![admission(0, &[1, 1, 2, 2])], 9);
    manager.publish(SequenceId(0), keys_of(&[1, 1, 2, 2]), &mut Vec::new());
    assert_eq!(admit(&mut manager, vec![admission(1, &[1, 1, 2, 2, 3])], 9), [4]);
    assert_eq!(manager.audit().held, 3);
}

#[test]
fn cached_blocks_that_nobody_holds_cost_as_much_as_free_ones() {
    let mut manager = BlockManager::new(3, BLOCK_SIZE, Slots::default());
    serve(&mut manager, &[1, 1, 2, 2]);
    assert_eq!(admit(&mut manager, vec![admission(0, &[5]), admission(1, &[1, 1, 2, 2, 3])], 9), [0]);
}

#[test]
fn admission_stops_once_the_tokens_to_compute_fill_the_step() {
    let mut manager = BlockManager::new(20, BLOCK_SIZE, Slots::default());
    serve(&mut manager, &[1, 1, 1, 1]);
    let three_new_tokens_each = (0..4).map(|id| admission(id, &[1, 1, 1, 1, 2, 2, 2])).collect();
    assert_eq!(admit(&mut manager, three_new_tokens_each, 6), [4, 4]);
}

#[test]
fn admission_leaves_a_block_for_each_running_sequence_up_to_a_64th_of_the_pool() {
    let admitted = |blocks_each: usize| {
        let all = (0..200).map(|id| admission(id, &vec![1; blocks_each * BLOCK_SIZE])).collect();
        admit(&mut BlockManager::new(192, BLOCK_SIZE, Slots::default()), all, usize::MAX).len()
    };
    assert_eq!([1, 95, 96, 192].map(admitted), [189, 2, 1, 1]);
}

#[test]
#[should_panic = "miscounts its holders"]
fn the_audit_notices_a_block_without_an_owner() {
    let mut manager = BlockManager::new(2, BLOCK_SIZE, Slots::default());
    admit(&mut manager, vec![admission(0, &[1])], 1);
    manager.leases.clear();
    manager.audit();
}

#[test]
fn running_sequences_grow_in_order_and_nobody_passes_one_that_starves() {
    let mut manager = BlockManager::new(6, BLOCK_SIZE, Slots::default());
    admit(&mut manager, (0..3).map(|id| admission(id, &[1])).collect(), 9);
    let mut reserve = |grow: &[(u64, usize)]| {
        let grow = grow.iter().map(|&(id, blocks)| (SequenceId(id), blocks)).collect();
        let grant = manager.reserve(Reserve {
            grow,
            admit: vec![admission(3, &[1])],
            seats: 1,
            token_budget: 9,
            ..Reserve::default()
        });
        (grant.grown.len(), grant.starved, grant.admitted.len())
    };
    assert_eq!(reserve(&[(0, 1), (1, 3), (2, 1)]), (1, Some(SequenceId(1)), 0));
    assert_eq!(reserve(&[(2, 2)]), (2, None, 0));
}

#[test]
fn usage_is_told_when_it_changes() {
    let mut manager = BlockManager::new(5, BLOCK_SIZE, Slots::default());
    admit(&mut manager, vec![admission(0, &[1, 1, 1]), admission(1, &[2, 2, 2])], 9);
    assert_eq!(effects_of(&mut manager, Message::Publish(SequenceId(0), keys_of(&[1, 1]))), []);
    assert_eq!(effects_of(&mut manager, Message::Release(SequenceId(0))), [Effect::Usage(2)]);
}
