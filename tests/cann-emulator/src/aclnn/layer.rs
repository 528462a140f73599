//! A transformer layer's vector operators: RMS norm, rotary embedding and SwiGLU.

use super::prelude::*;
use crate::math::{add_scaled, dot};

second_phase!(aclnnRmsNorm, aclnnAddRmsNorm, aclnnApplyRotaryPosEmbV2, aclnnSwiGlu);

struct Norm {
    gamma: Operand,
    epsilon: f32,
    y: Operand,
    rstd: Operand,
}

impl Norm {
    fn new(call: &mut Call, x: &Operand, gamma: Operand, epsilon: f64, [y, rstd]: [Handle; 2]) -> Result<Self> {
        check!(x.dims.ends_with(&gamma.dims), "gamma {:?} is not the end of x's shape {:?}", gamma.dims, x.dims);
        check!(epsilon >= 0.0, "epsilon is {epsilon}");
        let mut reduced = x.dims.clone();
        reduced[x.dims.len() - gamma.dims.len()..].fill(1);
        let y = call.output_like("y", y, x)?;
        let rstd = call.output("rstd", rstd, &[F32])?.shaped(&reduced)?;
        call.allow_in_place();
        Ok(Self { gamma, epsilon: epsilon as f32, y, rstd })
    }

    fn run(&self, memory: &Memory, mut values: Vec<f32>) {
        let gamma = memory.floats(&self.gamma);
        let mut scales = Vec::new();
        for row in values.chunks_mut(gamma.len()) {
            let scale = (dot(row, row) / row.len() as f32 + self.epsilon).sqrt().recip();
            for (value, gamma) in row.iter_mut().zip(&gamma) {
                *value *= scale * gamma;
            }
            scales.push(scale);
        }
        memory.put_floats(&self.y, &values);
        memory.put_floats(&self.rstd, &scales);
    }
}

/// Plans an RMS norm over the dimensions of `gamma`.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnRmsNormGetWorkspaceSize(
    x: Handle,
    gamma: Handle,
    epsilon: f64,
    y: Handle,
    rstd: Handle,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnRmsNormGetWorkspaceSize", size, executor, |call| {
        let x = call.input("x", x, FLOATS)?;
        let on_310p = call.family.is_310p();
        let gamma = call.input("gamma", gamma, &[x.dtype, if on_310p { x.dtype } else { F32 }])?;
        check!(!on_310p || x.width() * x.dtype.size() >= 32, "on 310P a row must have 32 bytes or more");
        let norm = Norm::new(call, &x, gamma, epsilon, [y, rstd])?;
        call.kernel(move |memory| {
            let values = memory.floats(&x);
            let valid = !on_310p || values.iter().all(|value| value.is_finite());
            require!(
                valid,
                CORE_FAULT,
                "x holds Inf or NaN, which 310P does not support; unwritten memory reads as NaN"
            );
            norm.run(memory, values);
            Ok(())
        })
    })
}

fn add_norm(
    call: &mut Call,
    [x1, x2, gamma]: [Handle; 3],
    epsilon: f64,
    [y, rstd, sum]: [Handle; 3],
) -> Result<Planned> {
    let x1 = call.input("x1", x1, FLOATS)?;
    let x2 = call.input("x2", x2, &[x1.dtype])?.shaped(&x1.dims)?;
    let gamma = call.input("gamma", gamma, &[x1.dtype])?;
    let norm = Norm::new(call, &x1, gamma, epsilon, [y, rstd])?;
    let sum = call.output_like("xOut", sum, &x1)?;
    let on_310p = call.family.is_310p();
    call.kernel(move |memory| {
        let mut values = memory.floats(&x1);
        add_scaled(&mut values, 1.0, &memory.floats(&x2));
        memory.put_floats(&sum, &values);
        norm.run(memory, memory.floats(&sum));
        if on_310p {
            memory.spoil(&norm.rstd);
        }
        Ok(())
    })
}

/// Plans `sum = x1 + x2` and `y`, its RMS norm.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnAddRmsNormGetWorkspaceSize(
    x1: Handle,
    x2: Handle,
    gamma: Handle,
    epsilon: f64,
    y: Handle,
    rstd: Handle,
    sum: Handle,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnAddRmsNormGetWorkspaceSize", size, executor, |call| {
        add_norm(call, [x1, x2, gamma], epsilon, [y, rstd, sum])
    })
}

/// The on-chip bytes that the rotary embedding needs for one token, by the formula in its documentation.
fn rotary_buffer(heads: usize, head_size: usize, dtype: DType) -> usize {
    let (work_size, casts) = if dtype == BF16 { (4, 8) } else { (dtype.size(), 0) };
    head_size * (5 * heads * work_size + 4 * dtype.size() + casts)
}

fn rotate(call: &mut Call, [query, key, cos, sin]: [Handle; 4], layout: i64) -> Result<Planned> {
    check!(layout == 1, "layout is {layout}; only BSND (1) is emulated");
    let query = call.output("queryRef", query, FLOATS)?;
    let key = call.output("keyRef", key, &[query.dtype])?;
    let [batch, tokens, query_heads, head_size] = query.shape()?;
    let [.., key_heads, _] = key.shape::<4>()?;
    let key = key.shaped(&[batch, tokens, key_heads, head_size])?;
    let cos = call.input("cos", cos, &[query.dtype])?.shaped(&[batch, tokens, 1, head_size])?;
    let sin = call.input("sin", sin, &[query.dtype])?.shaped(&cos.dims)?;
    if call.family == Family::Ascend950 {
        check!(head_size <= 1024 && head_size.is_multiple_of(2), "the head size {head_size} must be even, up to 1024");
    } else {
        check!(matches!(head_size, 64 | 128), "the head size is {head_size}; it must be 64 or 128");
        let heads = query_heads + key_heads;
        let on_chip = if call.family.is_310p() { 256 << 10 } else { 192 << 10 };
        require!(rotary_buffer(heads, head_size, query.dtype) <= on_chip, TILING, "{heads} heads do not fit on chip");
    }
    call.kernel(move |memory| {
        let cos = memory.floats(&cos);
        let sin = memory.floats(&sin);
        let half = head_size / 2;
        for (operand, heads) in [(&query, query_heads), (&key, key_heads)] {
            let mut values = memory.floats(operand);
            for (at, head) in values.chunks_mut(head_size).enumerate() {
                let (cos, sin) = (&cos[at / heads * head_size..], &sin[at / heads * head_size..]);
                for (low, high) in (0..half).zip(half..) {
                    let (a, b) = (head[low], head[high]);
                    head[low] = a * cos[low] - b * sin[low];
                    head[high] = b * cos[high] + a * sin[high];
                }
            }
            memory.put_floats(operand, &values);
        }
        Ok(())
    })
}

/// Plans rotating the halves of each head of `query` and `key`, in place.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnApplyRotaryPosEmbV2GetWorkspaceSize(
    query: Handle,
    key: Handle,
    cos: Handle,
    sin: Handle,
    layout: i64,
    mode: Text,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnApplyRotaryPosEmbV2GetWorkspaceSize", size, executor, |call| {
        check!(mode.get().as_deref() == Some("half"), "rotaryMode is {:?}; only \"half\" is emulated", mode.get());
        rotate(call, [query, key, cos, sin], layout)
    })
}

/// Plans the SiLU of the first half of `dim` times its second half.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnSwiGluGetWorkspaceSize(
    x: Handle,
    dim: i64,
    out: Handle,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnSwiGluGetWorkspaceSize", size, executor, |call| {
        let x = call.input("x", x, FLOATS)?.contiguous()?;
        let axis = x.axis(dim)?;
        check!(x.dims[axis].is_multiple_of(2), "x {:?} cannot be halved along {dim}", x.dims);
        let aligned = x.count() > 0 && (x.width() * x.dtype.size()).is_multiple_of(64);
        check!(aligned || !call.family.is_310p(), "x is {:?}; 310P needs rows of a multiple of 64 bytes", x.dims);
        let out =
            call.output("out", out, &[x.dtype])?.contiguous()?.shaped(&x.dims_with(axis, Some(x.dims[axis] / 2)))?;
        call.kernel(move |memory| {
            let mut values = Vec::with_capacity(out.count());
            for slab in memory.floats(&x).chunks(x.dims[axis..].iter().product()) {
                let (gate, up) = slab.split_at(slab.len() / 2);
                values.extend(gate.iter().zip(up).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up));
            }
            memory.put_floats(&out, &values);
            Ok(())
        })
    })
}
