//! The layer norm, alone and after a sum.

use std::iter::zip;

use super::descriptor::sizes;
use super::prelude::*;
use crate::math::add_scaled;

operators! { call;
    aclnnLayerNorm, aclnnLayerNormGetWorkspaceSize(x, shape, weight, bias, epsilon: f64, out, mean, rstd) => {
        call.absent(&named![mean, rstd])?;
        let x = call.input("input", x, FLOATS)?;
        let gamma = call.input("weight", weight, &[x.dtype, F32])?;
        let gamma = gamma.shaped(&sizes("normalizedShape", &integers("normalizedShape", shape)?)?)?;
        let norm = Norm::new(call, &x, gamma, bias, epsilon, out)?;
        call.kernel(move |memory| {
            norm.run(memory, memory.floats(&x));
            Ok(())
        })
    };
    aclnnAddLayerNorm,
    aclnnAddLayerNormGetWorkspaceSize(x1, x2, gamma, beta, bias, epsilon: f64, gives_sum: bool, y, mean, rstd, sum) => {
        call.absent(&named![bias])?;
        check!(!gives_sum, "additionalOutput is not emulated");
        after_sum(call, [x1, x2, gamma, beta], epsilon, [y, mean, rstd, sum])
    };
}

struct Norm {
    gamma: Operand,
    beta: Operand,
    epsilon: f32,
    y: Operand,
}

impl Norm {
    fn new(call: &mut Call, x: &Operand, gamma: Operand, beta: Handle, epsilon: f64, y: Handle) -> Result<Self> {
        check!(x.dims.ends_with(&gamma.dims), "the gain {:?} is not the end of the shape {:?}", gamma.dims, x.dims);
        let beta = call.input("beta", beta, &[gamma.dtype])?.shaped(&gamma.dims)?;
        Ok(Self { gamma, beta, epsilon: epsilon as f32, y: call.output_like("y", y, x)? })
    }

    fn run(&self, memory: &Memory, mut values: Vec<f32>) {
        let gamma = memory.floats(&self.gamma);
        let beta = memory.floats(&self.beta);
        let count = gamma.len() as f32;
        for row in values.chunks_mut(gamma.len()) {
            let mean = row.iter().sum::<f32>() / count;
            let deviation = (row.iter().map(|x| (x - mean).powi(2)).sum::<f32>() / count + self.epsilon).sqrt();
            for (value, (gamma, beta)) in zip(row, zip(&gamma, &beta)) {
                *value = (*value - mean) / deviation * gamma + beta;
            }
        }
        memory.put_floats(&self.y, &values);
    }
}

/// Nothing may rely on the sum without `additionalOutput`, nor on the statistics on the 310P, so all three are spoilt.
fn after_sum(
    call: &mut Call,
    [x1, x2, gamma, beta]: [Handle; 4],
    epsilon: f64,
    [y, mean, rstd, sum]: [Handle; 4],
) -> Result<Planned> {
    let on_310p = call.family.is_310p();
    let x1 = call.input("x1", x1, FLOATS)?;
    let x2 = call.input("x2", x2, &[x1.dtype])?.shaped(&x1.dims)?;
    let gamma = call.input("gamma", gamma, &[x1.dtype, if on_310p { x1.dtype } else { F32 }])?;
    check!(!on_310p || x1.width() * x1.dtype.size() >= 32, "on 310P a row must have 32 bytes or more");
    let norm = Norm::new(call, &x1, gamma, beta, epsilon, y)?;
    let mut reduced = x1.dims.clone();
    reduced[x1.dims.len() - norm.gamma.dims.len()..].fill(1);
    let undefined = [
        call.output("meanOut", mean, &[F32])?.shaped(&reduced)?,
        call.output("rstdOut", rstd, &[F32])?.shaped(&reduced)?,
        call.output_like("xOut", sum, &x1)?,
    ];
    call.kernel(move |memory| {
        let mut values = memory.floats(&x1);
        add_scaled(&mut values, 1.0, &memory.floats(&x2));
        norm.run(memory, values);
        for output in &undefined {
            memory.spoil(output);
        }
        Ok(())
    })
}
