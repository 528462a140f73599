//! Operators that treat each element by itself.

use super::descriptor::{dtype, scalar};
use super::prelude::*;

second_phase!(aclnnInplaceCopy, aclnnCast, aclnnAbs, aclnnGeScalar, aclnnClampMin, aclnnAdd, aclnnMul);

fn convert(call: &mut Call, from: Operand, to: Operand) -> Result<Planned> {
    call.allow_in_place();
    call.kernel(move |memory| {
        if from.dtype == to.dtype {
            memory.put_bytes(&to, &Vec::from(memory.bytes(&from)));
        } else if from.dtype.is_float() {
            memory.put_floats(&to, &memory.floats(&from));
        } else {
            memory.put_integers(&to, &memory.integers(&from));
        }
        Ok(())
    })
}

/// Plans a strided copy, which broadcasts and converts.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnInplaceCopyGetWorkspaceSize(
    to: Handle,
    from: Handle,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnInplaceCopyGetWorkspaceSize", size, executor, |call| {
        let to = call.output("selfRef", to, ANY)?;
        let from = call.input("src", from, ANY)?.broadcast(&to.dims)?;
        convert(call, from, to)
    })
}

/// Plans a conversion to `data_type`.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnCastGetWorkspaceSize(
    x: Handle,
    data_type: i32,
    out: Handle,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnCastGetWorkspaceSize", size, executor, |call| {
        let x = call.input("self", x, ANY)?;
        let out = call.output("out", out, &[dtype(data_type)?])?.shaped(&x.dims)?;
        convert(call, x, out)
    })
}

/// Plans the absolute value: the simplest operator, for the emulator's own tests.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnAbsGetWorkspaceSize(x: Handle, out: Handle, size: Out<u64>, executor: Out<Handle>) -> Status {
    plan("aclnnAbsGetWorkspaceSize", size, executor, |call| {
        let x = call.input("self", x, NUMBERS)?;
        let out = call.output_like("out", out, &x)?;
        call.allow_in_place();
        call.kernel(move |memory| {
            if x.dtype.is_float() {
                memory.put_floats(&out, &memory.floats(&x).into_iter().map(f32::abs).collect::<Vec<_>>());
            } else {
                memory.put_integers(&out, &memory.integers(&x).into_iter().map(i64::wrapping_abs).collect::<Vec<_>>());
            }
            Ok(())
        })
    })
}

/// Plans `x >= bound`.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnGeScalarGetWorkspaceSize(
    x: Handle,
    bound: Handle,
    out: Handle,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnGeScalarGetWorkspaceSize", size, executor, |call| {
        let x = call.input("self", x, ANY)?;
        let bound = scalar("other", bound)?;
        let out = call.output("out", out, ANY)?.shaped(&x.dims)?;
        call.allow_in_place();
        call.kernel(move |memory| {
            let results: Vec<_> = memory.floats(&x).into_iter().map(|value| i64::from(value >= bound)).collect();
            memory.put_integers(&out, &results);
            Ok(())
        })
    })
}

/// Plans raising what is below `bound` to it.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnClampMinGetWorkspaceSize(
    x: Handle,
    bound: Handle,
    out: Handle,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnClampMinGetWorkspaceSize", size, executor, |call| {
        let x = call.input("self", x, NUMBERS)?;
        let bound = scalar("clipValueMin", bound)?;
        let out = call.output_like("out", out, &x)?;
        call.allow_in_place();
        call.kernel(move |memory| {
            if x.dtype.is_float() {
                let raise = |value: f32| if value < bound { bound } else { value };
                memory.put_floats(&out, &memory.floats(&x).into_iter().map(raise).collect::<Vec<_>>());
            } else {
                let raise = |value: i64| value.max(bound as i64);
                memory.put_integers(&out, &memory.integers(&x).into_iter().map(raise).collect::<Vec<_>>());
            }
            Ok(())
        })
    })
}

#[derive(Clone, Copy)]
enum Arithmetic {
    AddScaled(f32),
    Multiply,
}

fn binary(call: &mut Call, arithmetic: Arithmetic, [x, other, out]: [Handle; 3]) -> Result<Planned> {
    let out = call.output("out", out, NUMBERS)?;
    let x = call.input("self", x, ANY)?;
    let other = call.input("other", other, ANY)?;
    let count = x.count().saturating_mul(other.count());
    check!(out.count() <= count, "out {:?} is larger than self {:?} and other {:?}", out.dims, x.dims, other.dims);
    let x = x.broadcast(&out.dims)?;
    let other = other.broadcast(&out.dims)?;
    let floats = x.dtype.is_float() || other.dtype.is_float();
    check!(out.dtype.is_float() || !floats, "a float result cannot be stored as {:?}", out.dtype);
    call.allow_in_place();
    call.kernel(move |memory| {
        if floats {
            let results = memory.floats(&x).into_iter().zip(memory.floats(&other)).map(|(a, b)| match arithmetic {
                Arithmetic::AddScaled(alpha) => a + alpha * b,
                Arithmetic::Multiply => a * b,
            });
            memory.put_floats(&out, &results.collect::<Vec<_>>());
        } else {
            let pairs = memory.integers(&x).into_iter().zip(memory.integers(&other));
            let results = pairs.map(|(a, b)| match arithmetic {
                Arithmetic::AddScaled(alpha) => a.wrapping_add(b.wrapping_mul(alpha as i64)),
                Arithmetic::Multiply => a.wrapping_mul(b),
            });
            memory.put_integers(&out, &results.collect::<Vec<_>>());
        }
        Ok(())
    })
}

/// Plans `x + alpha * other`, which the vendor's table does not offer on 310P.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnAddGetWorkspaceSize(
    x: Handle,
    other: Handle,
    alpha: Handle,
    out: Handle,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnAddGetWorkspaceSize", size, executor, |call| {
        call.offered(!call.family.is_310p())?;
        binary(call, Arithmetic::AddScaled(scalar("alpha", alpha)?), [x, other, out])
    })
}

/// Plans `x * other`.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnMulGetWorkspaceSize(
    x: Handle,
    other: Handle,
    out: Handle,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnMulGetWorkspaceSize", size, executor, |call| binary(call, Arithmetic::Multiply, [x, other, out]))
}
