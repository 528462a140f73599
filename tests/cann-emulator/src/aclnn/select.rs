//! Operators that read or write at indices. An index outside its dimension is a device fault.

use super::Tensor;
use super::descriptor::members;
use super::formula::common_shape;
use super::prelude::*;
use crate::math::scramble;

operators! { call;
    aclnnEmbedding, aclnnEmbeddingGetWorkspaceSize(weight, indices, out) => {
        let weight = call.input("weight", weight, ANY)?;
        let indices = call.input("indices", indices, INDICES)?;
        let [_, width] = weight.shape()?;
        let out = call.output("out", out, &[weight.dtype])?.shaped(&[&indices.dims[..], &[width]].concat())?;
        pick(call, weight, 0, indices, out)
    };
    aclnnIndexSelect, aclnnIndexSelectGetWorkspaceSize(x, dim: i64, index, out) => {
        let x = call.input("self", x, ANY)?;
        let index = call.input("index", index, INDICES)?;
        let axis = x.axis(dim)?;
        let [count] = index.shape()?;
        let out = call.output("out", out, &[x.dtype])?.shaped(&x.dims_with(axis, Some(count)))?;
        pick(call, x, axis, index, out)
    };
    aclnnInplaceIndexCopy, aclnnInplaceIndexCopyGetWorkspaceSize(x, dim: i64, index, source) =>
        index_copy(call, [x, index, source], dim);
    aclnnIndexPutImpl, aclnnIndexPutImplGetWorkspaceSize(x, indices, values, accumulate: bool, _checked: bool) =>
        index_put(call, [x, indices, values], accumulate);
}

fn pick(call: &Call, table: Operand, axis: usize, index: Operand, out: Operand) -> Result<Planned> {
    let pool = Vec::from_iter((axis == 0).then(|| table.clone()));
    let named = index.clone();
    let planned = call.kernel(move |memory| {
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
    });
    planned?.within_rows(&pool, move |memory| memory.integers(&named))
}

/// Writes or adds one `slice` of `bytes` at each byte offset. No order is promised among equal offsets, so it shuffles.
fn place(memory: &Memory, target: &Operand, slice: &Tensor, offsets: &[usize], bytes: &[u8], add: bool) {
    let dtype = target.dtype;
    let mut order: Vec<_> = (0..offsets.len()).collect();
    order.sort_unstable_by_key(|&at| scramble(offsets.len(), at));
    for at in order {
        let mut start = at * slice.count() * dtype.size();
        slice.for_each_run(|offset, len| {
            let (offset, new) = (offsets[at] + offset, &bytes[start..][..len]);
            start += len;
            if add {
                let pairs = dtype.numbers(&memory.raw(target)[offset..][..len]).into_iter().zip(dtype.numbers(new));
                memory.write(target, offset, &dtype.encode_numbers(&pairs.map(|(a, b)| a + b).collect::<Vec<_>>()));
            } else {
                memory.write(target, offset, new);
            }
        });
    }
}

fn index_copy(call: &mut Call, [x, index, source]: [Handle; 3], dim: i64) -> Result<Planned> {
    let x = call.output("selfRef", x, REALS)?;
    let axis = x.axis(dim)?;
    let index = call.input("index", index, INDICES)?;
    let [count] = index.shape()?;
    let source = call.input("source", source, &[x.dtype])?.shaped(&x.dims_with(axis, Some(count)))?;
    put_slices(call, x.axis_first(axis), vec![index], source.axis_first(axis), false)
}

fn index_put(call: &mut Call, [x, indices, values]: [Handle; 3], accumulate: bool) -> Result<Planned> {
    let x = call.output("selfRef", x, REALS)?;
    let indices = members("indices", indices)?.into_iter().map(|index| call.input("indices", index, INDICES));
    let indices = indices.collect::<Result<Vec<_>>>()?;
    check!((1..=x.dims.len()).contains(&indices.len()), "{} indices do not fit selfRef {:?}", indices.len(), x.dims);
    let dims = common_shape(indices.iter().map(|index| &index.dims[..]));
    let values = call.input("values", values, &[x.dtype])?.broadcast(&[&dims, &x.dims[indices.len()..]].concat())?;
    let indices = indices.into_iter().map(|index| index.broadcast(&dims)).collect::<Result<_>>()?;
    put_slices(call, x, indices, values, accumulate)
}

/// Plans `x[indices] = values`, with one index for each of the first dimensions.
fn put_slices(call: &Call, x: Operand, indices: Vec<Operand>, values: Operand, add: bool) -> Result<Planned> {
    let [dims, strides] = [&x.dims, &x.strides].map(|all| all[indices.len()..].to_vec());
    let slice = Tensor { dims, strides, ..x.tensor.clone() };
    let pool = [x.clone()];
    let named = indices[0].clone();
    let planned = call.kernel(move |memory| {
        let mut offsets = vec![0; indices[0].count()];
        for (axis, index) in indices.iter().enumerate() {
            for (offset, value) in offsets.iter_mut().zip(memory.integers(index)) {
                *offset += index.index_below(value, x.dims[axis])? * x.strides[axis] * x.dtype.size();
            }
        }
        place(memory, &x, &slice, &offsets, &memory.bytes(&values), add);
        Ok(())
    });
    planned?.within_rows(&pool, move |memory| memory.integers(&named))
}
