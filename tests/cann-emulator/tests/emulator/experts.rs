//! Mixture-of-experts routing, grouped products and W8A8.

use cann_emulator::abi::{Handle, Status};
use cann_emulator::aclnn::grouped::{
    aclnnGroupedMatmulV5, aclnnGroupedMatmulV5GetWorkspaceSize, aclnnQuantGroupedMatmulDequantWeightNZ,
    aclnnQuantGroupedMatmulDequantWeightNZGetWorkspaceSize,
};
use cann_emulator::aclnn::moe::{
    aclnnMoeGatingTopKSoftmaxV2, aclnnMoeGatingTopKSoftmaxV2GetWorkspaceSize, aclnnMoeInitRoutingV2,
    aclnnMoeInitRoutingV2GetWorkspaceSize, aclnnMoeInitRoutingV3, aclnnMoeInitRoutingV3GetWorkspaceSize,
    aclnnMoeTokenUnpermute, aclnnMoeTokenUnpermuteGetWorkspaceSize,
};
use cann_emulator::aclnn::quant::{
    aclnnAscendQuantV3, aclnnAscendQuantV3GetWorkspaceSize, aclnnDynamicQuant, aclnnDynamicQuantGetWorkspaceSize,
    aclnnQuantMatmulWeightNz, aclnnQuantMatmulWeightNzGetWorkspaceSize,
};

use crate::rig::Type::{F16, F32, I8, I32, I64};
use crate::rig::*;

/// Two tokens that choose two of three experts each. Sorted by expert, the rows are tokens 0, 1, 0, 1.
const IDS: [f32; 4] = [2.0, 0.0, 1.0, 2.0];
const WIDTH: usize = 32;

fn grouped(rig: &Rig, [x, weight, out]: [Handle; 3], scales: [Handle; 2], groups: &Buffer, list_type: i64) -> Status {
    let [x, w, out] = [x, weight, out].map(list);
    let [scale, row_scale] = scales;
    let n = NULL;
    rig.launch(rig.stream, aclnnGroupedMatmulV5, |size, executor| {
        let groups = groups.tensor();
        aclnnGroupedMatmulV5GetWorkspaceSize(
            x, w, n, scale, n, n, n, row_scale, groups, n, n, n, 2, 0, list_type, 0, n, out, n, n, size, executor,
        )
    })
}

/// Each row of `x` times the `[16, WIDTH]` matrix of its expert.
fn by_expert(x: &[f32], weights: &[f32], experts: &[usize]) -> Vec<f32> {
    let one = |(row, expert): (&[f32], &usize)| product(row, &weights[expert * 16 * WIDTH..][..16 * WIDTH], WIDTH);
    x.chunks(WIDTH).zip(experts).flat_map(one).collect()
}

fn whole_numbers(seed: u64, count: usize) -> Vec<f32> {
    noise(seed, count).into_iter().map(|value| value * 8.0).collect()
}

#[test]
fn gating_renormalises_if_it_is_asked_to() {
    let rig = Rig::new();
    let logits = Buffer::new(F32, &[1, 4], &[0.1, 0.2, 0.1, 0.6].map(f32::ln));
    let [weights, ids] = [F32, I32].map(|dtype| Buffer::empty(dtype, &[1, 2]));
    for (renorm, shares) in [(0, [0.6, 0.2]), (1, [0.75, 0.25])] {
        let [x, w, i] = [&logits, &weights, &ids].map(Buffer::tensor);
        ok(launch!(
            rig,
            aclnnMoeGatingTopKSoftmaxV2GetWorkspaceSize,
            aclnnMoeGatingTopKSoftmaxV2,
            x,
            NULL,
            2,
            renorm,
            false,
            w,
            i,
            NULL
        ));
        close(&rig.read(&weights), &shares);
        assert_eq!(ids.read(), [3.0, 1.0]);
    }
}

#[test]
fn routing_a_grouped_product_and_unpermuting_mix_each_tokens_experts() {
    let rig = Rig::on("Ascend310P3");
    let values = noise(1, 2 * WIDTH);
    let matrices = noise(2, 3 * 16 * WIDTH);
    let x = Buffer::new(F16, &[2, 32], &values);
    let ids = Buffer::new(I32, &[2, 2], &IDS);
    let sorted = Buffer::empty(F16, &[4, 32]);
    let rows = Buffer::empty(I32, &[4]);
    let totals = Buffer::empty(I32, &[3]);
    let [x, ids, s, r, t] = [&x, &ids, &sorted, &rows, &totals].map(Buffer::tensor);
    ok(launch!(
        rig,
        aclnnMoeInitRoutingV2GetWorkspaceSize,
        aclnnMoeInitRoutingV2,
        x,
        ids,
        4,
        0,
        3,
        0,
        1,
        false,
        s,
        r,
        t,
        NULL
    ));
    assert_eq!((rig.read(&rows), totals.read()), (vec![2.0, 0.0, 1.0, 3.0], vec![1.0, 2.0, 4.0]));

    let packed: Vec<_> = matrices.chunks(16 * WIDTH).flat_map(|matrix| tiled(matrix, 16, WIDTH, 16)).collect();
    let weights = Buffer::new(F16, &[3, 2, 1, 16, 16], &packed);
    let y = Buffer::empty(F16, &[4, 16]);
    let multiply = |groups: &[f32], list_type| {
        let operands = [sorted.tensor(), weights.describe(29, &[3, 32, 16], &[512, 1, 32], 0), y.tensor()];
        ok(grouped(&rig, operands, [NULL; 2], &Buffer::new(I64, &[3], groups), list_type));
        rig.sync()
    };
    refused(multiply(&totals.read(), 1), 507_015, "is not counts");
    refused(multiply(&[1.0, 1.0, 2.0], 0), 507_015, "cover all");
    ok(multiply(&totals.read(), 0));

    let shares = Buffer::new(F16, &[2, 2], &[0.75, 0.25, 0.75, 0.25]);
    let out = Buffer::empty(F16, &[2, 16]);
    let [y, rows, shares, o] = [&y, &rows, &shares, &out].map(Buffer::tensor);
    ok(launch!(rig, aclnnMoeTokenUnpermuteGetWorkspaceSize, aclnnMoeTokenUnpermute, y, rows, shares, false, NULL, o));
    let [first, second] = [[2, 1], [0, 2]].map(|experts| by_expert(&values, &matrices, &experts));
    close(&rig.read(&out), &first.iter().zip(second).map(|(a, b)| 0.75 * a + 0.25 * b).collect::<Vec<_>>());
}

#[test]
fn an_expert_range_in_int8_leaves_other_ranks_rows_unwritten() {
    let rig = Rig::new();
    let values = noise(1, 2 * WIDTH);
    let matrices = whole_numbers(2, 2 * 16 * WIDTH);
    let x = Buffer::new(F16, &[2, 32], &values);
    let ids = Buffer::new(I32, &[2, 2], &IDS);
    let sorted = Buffer::empty(I8, &[4, 32]);
    let rows = Buffer::empty(I32, &[4]);
    let counts = Buffer::empty(I64, &[2]);
    let row_scales = Buffer::empty(F32, &[4]);
    ok(rig.launch(rig.stream, aclnnMoeInitRoutingV3, |size, executor| {
        let [x, ids, s, r, c, scales] = [&x, &ids, &sorted, &rows, &counts, &row_scales].map(Buffer::tensor);
        let range = integers(&[1, 3]);
        aclnnMoeInitRoutingV3GetWorkspaceSize(
            x, ids, NULL, NULL, 4, 0, 3, 0, 1, true, 1, range, 0, s, r, c, scales, size, executor,
        )
    }));
    assert_eq!((rig.read(&rows), counts.read()), (vec![1.0, -1.0, 0.0, 2.0], vec![1.0, 2.0]));

    let weights = Buffer::new(I8, &[2, 16, 32], &matrices);
    let y = Buffer::empty(F16, &[4, 16]);
    let scales = [Buffer::new(F32, &[2, 16], &[1.0 / 32.0; 32]), row_scales].map(|scales| list(scales.tensor()));
    ok(grouped(&rig, [sorted.tensor(), weights.view(&[2, 32, 16], &[512, 1, 32], 0), y.tensor()], scales, &counts, 1));
    let inputs: Vec<_> = [&values[WIDTH..], &values[..]].concat().iter().map(|value| value / 32.0).collect();
    let result = rig.read(&y);
    close(&result[..48], &by_expert(&inputs, &matrices, &[0, 1, 1]));
    assert!(result[48..].iter().all(|value| value.is_nan()));

    let [y, rows, out] = [&y, &rows, &Buffer::empty(F16, &[4, 16])].map(Buffer::tensor);
    ok(launch!(rig, aclnnMoeTokenUnpermuteGetWorkspaceSize, aclnnMoeTokenUnpermute, y, rows, NULL, false, NULL, out));
    refused(rig.sync(), 507_015, "holds -1");
}

#[test]
fn dynamic_and_static_w8a8_agree_with_floats_on_every_family() {
    for soc in SOCS {
        let rig = Rig::on(soc);
        let values = noise(1, 2 * WIDTH);
        let matrix = whole_numbers(2, 16 * WIDTH);
        let expected: Vec<_> = product(&values, &matrix, WIDTH).iter().map(|value| value / 32.0).collect();
        let x = Buffer::new(F16, &[2, 32], &values);
        let quantized = Buffer::empty(I8, &[2, 32]);
        let weight = Buffer::new(I8, &[1, 1, 16, 32], &tiled(&matrix, 16, WIDTH, 32));
        let out = Buffer::empty(F16, &[2, 16]);
        let multiply = |row_scales, scales: &Buffer, bias| {
            let x = quantized.tensor();
            let w = weight.describe(29, &[32, 16], &[1, 32], 0);
            let n = NULL;
            rig.launch(rig.stream, aclnnQuantMatmulWeightNz, |size, executor| {
                aclnnQuantMatmulWeightNzGetWorkspaceSize(
                    x,
                    w,
                    row_scales,
                    scales.tensor(),
                    n,
                    n,
                    n,
                    n,
                    bias,
                    false,
                    false,
                    0,
                    out.tensor(),
                    size,
                    executor,
                )
            })
        };
        let row_scales = Buffer::empty(F32, &[2]);
        ok(launch!(
            rig,
            aclnnDynamicQuantGetWorkspaceSize,
            aclnnDynamicQuant,
            x.tensor(),
            NULL,
            quantized.tensor(),
            row_scales.tensor()
        ));
        ok(multiply(row_scales.tensor(), &Buffer::new(F32, &[16], &[1.0 / 32.0; 16]), NULL));
        close(&rig.read(&out), &expected);

        // Static: 64 * x + 3, whose offset an integer bias takes out again.
        let [scale, offset] = [64.0, 3.0].map(|value| Buffer::new(F16, &[1], &[value]).tensor());
        let round = c"round".into();
        ok(launch!(
            rig,
            aclnnAscendQuantV3GetWorkspaceSize,
            aclnnAscendQuantV3,
            x.tensor(),
            scale,
            offset,
            false,
            round,
            2,
            -1,
            quantized.tensor()
        ));
        let bias = Buffer::new(I32, &[16], &product(&[-3.0; WIDTH], &matrix, WIDTH));
        let scales = Buffer::new(F32, &[16], &[1.0 / 2048.0; 16]);
        let packed = Buffer::empty(I64, &[16]);
        refused(multiply(NULL, &scales, bias.tensor()), 161_002, "x2Scale is F32");
        ok(packed.upload(&u64::from((1.0f32 / 2048.0).to_bits()).to_le_bytes().repeat(16)));
        ok(multiply(NULL, &packed, bias.tensor()));
        assert_eq!(rig.read(&out), expected);
    }
}

#[test]
fn only_the_310p_quantises_inside_its_grouped_product() {
    for soc in SOCS {
        let rig = Rig::on(soc);
        let values = noise(1, 3 * WIDTH);
        let matrices = whole_numbers(2, 2 * 16 * WIDTH);
        let x = Buffer::new(F16, &[3, 32], &values);
        let out = Buffer::empty(F16, &[3, 16]);
        // One tile of [16, 32] is the same in ND and NZ.
        let weight = Buffer::new(I8, &[2, 1, 1, 16, 32], &matrices).describe(29, &[2, 16, 32], &[], 0);
        let scales = Buffer::new(F32, &[2, 16], &[1.0 / 32.0; 32]);
        let totals = Buffer::new(I64, &[2], &[1.0, 3.0]);
        let status = rig.launch(rig.stream, aclnnQuantGroupedMatmulDequantWeightNZ, |size, executor| {
            let [x, scales, totals, out] = [&x, &scales, &totals, &out].map(Buffer::tensor);
            let n = NULL;
            let mode = c"pertoken".into();
            aclnnQuantGroupedMatmulDequantWeightNZGetWorkspaceSize(
                x, weight, scales, totals, n, n, n, n, mode, true, out, size, executor,
            )
        });
        if soc.contains("310P") {
            ok(status);
            let inputs: Vec<_> = values.iter().map(|value| value / 32.0).collect();
            close(&rig.read(&out), &by_expert(&inputs, &matrices, &[0, 1, 1]));
        } else {
            refused(status, 561_003, "no kernel");
        }
    }
}
