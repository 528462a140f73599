//! The recurrent gated delta rule.

use cann_emulator::abi::Status;
use cann_emulator::aclnn::delta_rule::{aclnnRecurrentGatedDeltaRule, aclnnRecurrentGatedDeltaRuleGetWorkspaceSize};

use crate::rig::Type::{BF16, F32, I32};
use crate::rig::*;

/// Two tokens that halve the state and move half way to a value of 4: first along one key, then along the other.
fn run(rig: &Rig, state: &Buffer, lengths: &[f32], accepted: Option<f32>) -> (Status, Buffer) {
    let out = Buffer::empty(BF16, &[2, 1, 1]);
    let query = Buffer::new(BF16, &[2, 1, 2], &[1.0; 4]).tensor();
    let key = Buffer::new(BF16, &[2, 1, 2], &[1.0, 0.0, 0.0, 1.0]).tensor();
    let value = Buffer::new(BF16, &[2, 1, 1], &[4.0; 2]).tensor();
    let beta = Buffer::new(BF16, &[2, 1], &[0.5; 2]).tensor();
    let g = Buffer::new(F32, &[2, 1], &[0.5f32.ln(); 2]).tensor();
    let slots = Buffer::new(I32, &[2], &[1.0, 0.0]).tensor();
    let lengths = Buffer::new(I32, &[lengths.len() as i64], lengths).tensor();
    let accepted = accepted.map_or(NULL, |accepted| Buffer::new(I32, &[1], &[accepted]).tensor());
    let (first, second) = (aclnnRecurrentGatedDeltaRuleGetWorkspaceSize, aclnnRecurrentGatedDeltaRule);
    let (state, y) = (state.tensor(), out.tensor());
    (launch!(rig, first, second, query, key, value, beta, state, lengths, slots, g, NULL, accepted, 2.0, y), out)
}

fn states(dtype: Type) -> Buffer {
    Buffer::new(dtype, &[2, 1, 1, 2], &[0.0, 0.0, 4.0, 8.0])
}

#[test]
fn each_token_leaves_its_state_in_its_slot() {
    let rig = Rig::release("Ascend910B3", "8.5");
    for (lengths, accepted, outputs, stored) in [
        (&[2.0][..], None, [14.0, 9.0], [1.5, 3.0, 3.0, 4.0]),
        (&[2.0], Some(2.0), [4.0, 6.0], [1.0, 2.0, 2.0, 0.0]),
        (&[1.0, 1.0], None, [14.0, 4.0], [0.0, 2.0, 3.0, 4.0]),
    ] {
        let state = states(BF16);
        let (status, out) = run(&rig, &state, lengths, accepted);
        ok(status);
        close(&rig.read(&out), &outputs);
        close(&state.read(), &stored);
    }
    ok(run(&rig, &states(BF16), &[0.0, 2.0], None).0);
    refused(rig.sync(), 507_015, "a length is 0");
}

#[test]
fn the_state_is_f32_only_from_9_2() {
    for (soc, release, status) in [
        ("Ascend910B3", "9.1", BAD),
        ("Ascend910B3", "9.2", 0),
        ("Ascend950PR_9579", "9.0", 561_003),
        ("Ascend950PR_9579", "9.2", 0),
    ] {
        assert_eq!(run(&Rig::release(soc, release), &states(F32), &[2.0], None).0, status, "{soc} with {release}");
    }
}
