//! Operators that order values.

use cann_emulator::aclnn::rank::*;

use crate::rig::Type::{F32, I64};
use crate::rig::*;

#[test]
fn only_a_stable_sort_keeps_the_order_of_ties() {
    let rig = Rig::new();
    let x = Buffer::new(F32, &[16, 4], &[1.0, 2.0, 0.0, 2.0].repeat(16));
    let (values, ids) = (Buffer::empty(F32, &x.dims), Buffer::empty(I64, &x.dims));
    let sort = |stable| {
        let [x, values, out] = [&x, &values, &ids].map(Buffer::tensor);
        ok(launch!(rig, aclnnSortGetWorkspaceSize, aclnnSort, x, stable, 1, true, values, out));
        rig.read(&ids)
    };
    assert_eq!(sort(true), [1.0, 3.0, 0.0, 2.0].repeat(16));
    assert_ne!(sort(false), sort(true));
    assert_eq!(values.read(), [2.0, 2.0, 1.0, 0.0].repeat(16));
    let [largest, best] = [F32, I64].map(|dtype| Buffer::empty(dtype, &[16, 1]));
    let [x, values, out] = [&x, &largest, &best].map(Buffer::tensor);
    ok(launch!(rig, aclnnTopkGetWorkspaceSize, aclnnTopk, x, 1, -1, true, true, values, out));
    let best = rig.read(&best);
    assert!(best.contains(&1.0) && best.contains(&3.0) && best.iter().all(|id| id % 2.0 == 1.0));
}
