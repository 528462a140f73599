//! Weights in 4 and 8 bits under 16-bit activations, and FP8.

use cann_emulator::abi::{Handle, Status};
use cann_emulator::aclnn::descriptor::aclCreateTensor;
use cann_emulator::aclnn::grouped::{aclnnGroupedMatmulV5, aclnnGroupedMatmulV5GetWorkspaceSize};
use cann_emulator::aclnn::quant::*;
use cann_emulator::aclnn::weight_only::*;

use crate::rig::Type::{F8, F16, F32, I8, I64};
use crate::rig::*;

const K: usize = 64;
const N: usize = 16;

/// `[N, K]`, in every value of 4 bits.
fn levels() -> Vec<f32> {
    (0..N * K).map(|at| ((at * 7 + at / K) % 16) as f32 - 8.0).collect()
}

/// A view that ends in `[K, N]` of `values`, which are `[N, K]` and are stored either way.
fn weight(values: &[f32], stack: &[i64], bits: usize, transposed: bool) -> Handle {
    let width = values.len() / N;
    let stored: Vec<_> =
        (0..values.len()).map(|at| values[if transposed { at } else { at % N * width + at / N }]).collect();
    let dims = [stack, &[width as i64, N as i64]].concat();
    let inner = if transposed { [1, width as i64] } else { [N as i64, 1] };
    let strides = [&vec![values.len() as i64; stack.len()][..], &inner].concat();
    if bits > 4 {
        return Buffer::new(if bits == 8 { I8 } else { F16 }, &dims, &stored).view(&dims, &strides, 0);
    }
    let pairs: Vec<_> = stored.chunks(2).map(|pair| 16.0 * pair[1] + pair[0].rem_euclid(16.0)).collect();
    let data = Buffer::new(I8, &[pairs.len() as i64], &pairs).address;
    let rank = dims.len() as u64;
    // SAFETY: both arrays have `rank` values.
    unsafe { aclCreateTensor(dims.as_ptr(), rank, 29, strides.as_ptr(), 0, 2, dims.as_ptr(), rank, data) }
}

/// The product of the activations with [`levels`], whose scales and offsets are `[N, groups]`.
fn expected(scales: &[f32], offsets: &[f32]) -> Vec<f32> {
    let group = N * K / scales.len();
    let real = |(at, level): (usize, f32)| (level + offsets[at / group]) * scales[at / group];
    product(&noise(0, 2 * K), &levels().into_iter().enumerate().map(real).collect::<Vec<_>>(), K)
}

fn activations() -> Handle {
    Buffer::new(F16, &[2, K as i64], &noise(0, 2 * K)).tensor()
}

fn dense(rig: &Rig, [weight, scale, offset]: [Handle; 3], group: i32, y: &Buffer) -> Status {
    let (first, second) = (aclnnWeightQuantBatchMatmulV2GetWorkspaceSize, aclnnWeightQuantBatchMatmulV2);
    launch!(rig, first, second, activations(), weight, scale, offset, NULL, NULL, NULL, group, y.tensor())
}

/// One expert for both rows. The scales are those of the weight and of the rows, then the antiquant pair.
fn grouped(rig: &Rig, [x, weight]: [Handle; 2], scales: [Handle; 4], y: &Buffer) -> Status {
    let [scale, rows, antiquant, offset] = scales.map(|tensor| if tensor == NULL { NULL } else { list(tensor) });
    let groups = Buffer::new(I64, &[1], &[2.0]).tensor();
    let [x, weight, y] = [x, weight, y.tensor()].map(list);
    rig.launch(rig.stream, aclnnGroupedMatmulV5, |size, executor| {
        aclnnGroupedMatmulV5GetWorkspaceSize(
            x, weight, NULL, scale, NULL, antiquant, offset, rows, groups, NULL, NULL, NULL, 2, 0, 0, 0, NULL, y, NULL,
            NULL, size, executor,
        )
    })
}

#[test]
fn a_dense_weight_adds_its_offset_and_then_scales_in_either_layout() {
    let rig = Rig::new();
    for (bits, group, transposed) in [(4, 32, false), (4, 32, true), (4, 0, true), (8, 0, false), (8, 32, true)] {
        let count = if group == 0 { N } else { 2 * N };
        let (scales, offsets) = (noise(1, count), noise(2, count));
        let [scale, offset] = [&scales, &offsets].map(|values| weight(values, &[], 16, transposed));
        let y = Buffer::empty(F16, &[2, N as i64]);
        ok(dense(&rig, [weight(&levels(), &[], bits, transposed), scale, offset], group, &y));
        close(&rig.read(&y), &expected(&scales, &offsets));
    }
}

#[test]
fn the_310p_views_a_tiled_weight_and_its_scales_by_outputs() {
    let rig = Rig::on(SOCS[0]);
    let packed = Buffer::new(I8, &[2, 1, 16, 32], &tiled(&levels(), N, K, 32));
    for (group, dims) in [(0, &[16][..]), (0, &[16, 1]), (32, &[16, 2])] {
        let count = dims.iter().product::<i64>() as usize;
        let (scales, offsets) = (noise(1, count), noise(2, count));
        let [scale, offset] = [&scales, &offsets].map(|values| Buffer::new(F16, dims, values).tensor());
        let y = Buffer::empty(F16, &[2, N as i64]);
        ok(dense(&rig, [packed.describe(29, &[N as i64, K as i64], &[], 0), scale, offset], group, &y));
        close(&rig.read(&y), &expected(&scales, &offsets));
    }
}

#[test]
fn a_dense_weight_has_limits() {
    for (soc, group, transposed, phrase) in [
        (SOCS[0], 32, false, "weight is I4"),
        (SOCS[1], 64, false, "below K"),
        (SOCS[1], 16, false, "multiple of 32"),
        (SOCS[3], 32, true, "transposed if the weight is"),
    ] {
        let rig = Rig::on(soc);
        let operands = [weight(&levels(), &[], 4, transposed), weight(&noise(1, 2 * N), &[], 16, false), NULL];
        refused(dense(&rig, operands, group, &Buffer::empty(F16, &[2, N as i64])), BAD, phrase);
    }
}

#[test]
fn experts_have_groups_only_in_4_bits_and_offsets_in_groups_only_on_the_950() {
    for (soc, release, bits, groups, offset, status) in [
        (SOCS[1], "9.1", 8, 1, 1.0, 0),
        (SOCS[1], "8.5", 4, 2, 0.0, 0),
        (SOCS[1], "9.1", 4, 2, 1.0, 507_015),
        (SOCS[1], "9.1", 8, 2, 0.0, BAD),
        (SOCS[3], "9.1", 4, 2, 0.0, BAD),
        (SOCS[3], "9.2", 4, 2, 1.0, 0),
        (SOCS[0], "9.1", 8, 1, 0.0, BAD),
    ] {
        let rig = Rig::release(soc, release);
        let (scales, offsets) = (noise(1, groups * N), vec![offset; groups * N]);
        let stack: &[i64] = if groups == 1 { &[] } else { &[1] };
        let [scale, offset] = [&scales, &offsets].map(|values| weight(values, stack, 16, false));
        let y = Buffer::empty(F16, &[2, N as i64]);
        let operands = [activations(), weight(&levels(), &[1], bits, false)];
        assert_eq!(grouped(&rig, operands, [NULL, NULL, scale, offset], &y) + rig.sync(), status, "{soc} {release}");
        if status == 0 {
            close(&y.read(), &expected(&scales, &offsets));
        }
    }
}

/// The bits of 1, 224 and 448 in E4M3.
const ONE: f32 = 0x38 as f32;
const HALF_WAY: f32 = 0x76 as f32;
const LARGEST: f32 = 0x7E as f32;

#[test]
fn fp8_is_scaled_by_block_or_by_row_and_column() {
    let rig = Rig::on(SOCS[3]);
    let x = Buffer::new(F16, &[2, 256], &[[1.0; 128], [2.0; 128], [4.0; 128], [8.0; 128]].concat());
    let (narrow, y) = (Buffer::empty(F8, &x.dims), Buffer::empty(F16, &[2, 256]));
    let ones = Buffer::new(F8, &[256, 256], &[ONE; 65536]);
    let multiply = |rows: &Buffer, scales, group_size| {
        let (first, second) = (aclnnQuantMatmulV5GetWorkspaceSize, aclnnQuantMatmulV5);
        let [x, weight, rows, y] = [&narrow, &ones, rows, &y].map(Buffer::tensor);
        launch!(rig, first, second, x, weight, rows, scales, NULL, NULL, NULL, NULL, NULL, false, true, group_size, y)
    };
    let quarters = |values: [f32; 4]| values.map(|value| [value; 128]).concat();

    let rows = Buffer::empty(F32, &[2, 2]);
    let (first, second) = (aclnnDynamicBlockQuantGetWorkspaceSize, aclnnDynamicBlockQuant);
    ok(launch!(rig, first, second, x.tensor(), 0.0, c"rint".into(), 36, 1, 128, narrow.tensor(), rows.tensor()));
    assert_eq!(rig.read(&narrow), [LARGEST; 512]);
    let scales = Buffer::new(F32, &[2, 2], &[1.0, 2.0, 3.0, 4.0]);
    ok(multiply(&rows, scales.tensor(), 4_303_356_032));
    close(&rig.read(&y), &quarters([640.0, 1408.0, 2560.0, 5632.0]));
    refused(multiply(&rows, scales.tensor(), 0), BAD, "groupSize");
    let operands = [narrow.tensor(), ones.view(&[1, 256, 256], &[], 0)];
    ok(grouped(&rig, operands, [scales.view(&[1, 2, 2], &[], 0), rows.tensor(), NULL, NULL], &y));
    close(&rig.read(&y), &quarters([896.0, 1280.0, 3584.0, 5120.0]));

    let rows = Buffer::empty(F32, &[2]);
    let (first, second) = (aclnnDynamicQuantV2GetWorkspaceSize, aclnnDynamicQuantV2);
    ok(launch!(rig, first, second, x.tensor(), NULL, NULL, 36, narrow.tensor(), rows.tensor(), NULL));
    assert_eq!(rig.read(&narrow), quarters([HALF_WAY, LARGEST, HALF_WAY, LARGEST]));
    ok(multiply(&rows, Buffer::new(F32, &[256], &quarters([1.0, 2.0, 0.0, 0.0])[..256]).tensor(), 0));
    close(&rig.read(&y), &quarters([384.0, 768.0, 1536.0, 3072.0]));
}

#[test]
fn only_the_950_has_fp8() {
    let rig = Rig::new();
    let operands = [Buffer::empty(F8, &[K as i64, N as i64]).tensor(), NULL, NULL];
    refused(dense(&rig, operands, 0, &Buffer::empty(F16, &[2, N as i64])), BAD, "only 950");
}
