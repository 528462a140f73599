//! Operators that pick from, or reduce, one dimension.

use super::prelude::*;
use crate::math::{softmax, top};

second_phase!(aclnnEmbedding, aclnnIndexSelect, aclnnTopk, aclnnSoftmax);

fn pick(call: &Call, table: Operand, axis: usize, index: Operand, out: Operand) -> Result<Planned> {
    call.kernel(move |memory| {
        let rows = table.dims[axis];
        let row_bytes = table.dims[axis + 1..].iter().product::<usize>() * table.dtype.size();
        let indices = memory.integers(&index);
        let mut picked = Vec::new();
        for slab in memory.bytes(&table).chunks(rows * row_bytes) {
            for &row in &indices {
                picked.extend_from_slice(&slab[index.index_below(row, rows)? * row_bytes..][..row_bytes]);
            }
        }
        memory.put_bytes(&out, &picked);
        Ok(())
    })
}

/// Plans a lookup of rows. An index outside the table is a device fault.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnEmbeddingGetWorkspaceSize(
    weight: Handle,
    indices: Handle,
    out: Handle,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnEmbeddingGetWorkspaceSize", size, executor, |call| {
        let weight = call.input("weight", weight, ANY)?;
        let indices = call.input("indices", indices, INDICES)?;
        let [_, width] = weight.shape()?;
        let out = call.output("out", out, &[weight.dtype])?.shaped(&[&indices.dims[..], &[width]].concat())?;
        pick(call, weight, 0, indices, out)
    })
}

/// Plans a lookup along `dim`. An index outside it is a device fault.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnIndexSelectGetWorkspaceSize(
    x: Handle,
    dim: i64,
    index: Handle,
    out: Handle,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnIndexSelectGetWorkspaceSize", size, executor, |call| {
        let x = call.input("self", x, ANY)?;
        let index = call.input("index", index, INDICES)?;
        let axis = x.axis(dim)?;
        let [count] = index.shape()?;
        let out = call.output("out", out, &[x.dtype])?.shaped(&x.dims_with(axis, Some(count)))?;
        pick(call, x, axis, index, out)
    })
}

/// Plans the `k` extreme values along `dim`, with their positions.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnTopkGetWorkspaceSize(
    x: Handle,
    k: i64,
    dim: i64,
    largest: bool,
    sorted: bool,
    values: Handle,
    indices: Handle,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnTopkGetWorkspaceSize", size, executor, |call| {
        let x = call.input("self", x, NUMBERS)?;
        let axis = x.axis(dim)?;
        check!((0..=x.dims[axis] as i64).contains(&k), "k is {k}, and the dimension has {} values", x.dims[axis]);
        check!(sorted, "sorted must be true");
        let dims = x.dims_with(axis, Some(k as usize));
        let values = call.output("valuesOut", values, &[x.dtype])?.shaped(&dims)?.axis_last(axis);
        let indices = call.output("indicesOut", indices, &[I64])?.shaped(&dims)?.axis_last(axis);
        let x = x.axis_last(axis);
        call.needs_scratch(values.count() * 8);
        call.kernel(move |memory| {
            let mut best = Vec::new();
            let mut positions = Vec::new();
            for row in memory.floats(&x).chunks(x.width()) {
                for at in top(row, k as usize, largest) {
                    best.push(row[at]);
                    positions.push(at as i64);
                }
            }
            memory.put_floats(&values, &best);
            memory.put_integers(&indices, &positions);
            Ok(())
        })
    })
}

/// Plans a softmax along `dim`.
#[unsafe(no_mangle)]
pub extern "C" fn aclnnSoftmaxGetWorkspaceSize(
    x: Handle,
    dim: i64,
    out: Handle,
    size: Out<u64>,
    executor: Out<Handle>,
) -> Status {
    plan("aclnnSoftmaxGetWorkspaceSize", size, executor, |call| {
        let x = call.input("self", x, FLOATS)?;
        let axis = x.axis(dim)?;
        let out = call.output("out", out, FLOATS)?.shaped(&x.dims)?.axis_last(axis);
        let x = x.axis_last(axis);
        call.allow_in_place();
        call.kernel(move |memory| {
            let mut values = memory.floats(&x);
            for row in values.chunks_mut(x.width()) {
                softmax(row);
            }
            // The result has the input's precision, however wide the output is.
            memory.put_floats(&out, &x.dtype.floats(&x.dtype.encode_floats(&values)));
            Ok(())
        })
    })
}
