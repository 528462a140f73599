//! What the elementwise operators share: broadcasting, the vendor's rules for mixed dtypes, and the loop.

use super::descriptor::{Scalar, scalar};
use super::prelude::*;

/// An argument of a formula.
#[derive(Clone, Copy)]
pub(super) enum Term {
    Tensor(&'static str, Handle),
    /// A tensor of truth values, which has no say in the dtype.
    Mask(&'static str, Handle, &'static [DType]),
    /// A scalar that makes an integer formula a float one if it is a float.
    Scalar(&'static str, Handle),
    /// A scalar that must convert to the dtype of the formula.
    Factor(&'static str, Handle),
    /// A scalar of any dtype.
    Bound(&'static str, Handle),
}

/// How the result's dtype follows from the one to which the arguments are promoted.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Yields {
    Promoted,
    /// All tensors have one dtype, the output too.
    Same,
    /// Integers become f32.
    Float,
    Truth,
}

enum Source {
    Memory(Operand),
    Constant(f64),
}

/// The shape to which all of `shapes` broadcast, if they do.
pub(super) fn common_shape<'a>(shapes: impl Iterator<Item = &'a [usize]>) -> Vec<usize> {
    let mut reversed = Vec::new();
    for shape in shapes {
        reversed.resize(reversed.len().max(shape.len()), 1);
        for (common, &dim) in reversed.iter_mut().zip(shape.iter().rev()).filter(|(_, dim)| **dim != 1) {
            *common = dim;
        }
    }
    reversed.reverse();
    reversed
}

/// Plans `out = formula(terms)`, where every tensor but a mask has one of `dtypes`.
pub(super) fn apply<const N: usize>(
    call: &mut Call,
    (dtypes, yields): (&[DType], Yields),
    terms: [Term; N],
    out: Handle,
    formula: fn([f64; N]) -> f64,
) -> Result<Planned> {
    let mut promoted = Bool;
    let mut sources = Vec::new();
    for term in terms {
        sources.push(match term {
            Term::Tensor(name, handle) => {
                let operand = call.input(name, handle, dtypes)?;
                let agrees = yields != Yields::Same || [Bool, operand.dtype].contains(&promoted);
                check!(agrees, "{name} is {:?}; it must be {promoted:?}", operand.dtype);
                promoted = promoted.promote(operand.dtype);
                Source::Memory(operand)
            }
            Term::Mask(name, handle, dtypes) => Source::Memory(call.input(name, handle, dtypes)?),
            Term::Scalar(name, handle) => {
                let Scalar { dtype, value } = scalar(name, handle)?;
                if !dtype.converts_to(promoted) {
                    promoted = if dtype.is_float() { F32 } else { dtype };
                }
                check!(dtypes.contains(&promoted), "{name} is {dtype:?}; it must be one of {dtypes:?}");
                // Arithmetic keeps a scalar in f32, and a comparison converts it to the tensor's dtype.
                Source::Constant(if yields == Yields::Truth { promoted.round(value) } else { value })
            }
            Term::Factor(name, handle) => Source::Constant(scalar(name, handle)?.converted(name, promoted)?),
            Term::Bound(name, handle) => Source::Constant(scalar(name, handle)?.value),
        });
    }
    let result = match yields {
        Yields::Truth => Bool,
        Yields::Float if !promoted.is_float() => F32,
        Yields::Promoted | Yields::Same | Yields::Float => promoted,
    };
    let dims = common_shape(sources.iter().filter_map(|source| match source {
        Source::Memory(operand) => Some(&operand.dims[..]),
        Source::Constant(_) => None,
    }));
    for source in &mut sources {
        if let Source::Memory(operand) = source {
            *operand = operand.clone().broadcast(&dims)?;
        }
    }
    let same = [result];
    let out = call.output("out", out, if yields == Yields::Same { &same } else { REALS })?.shaped(&dims)?;
    check!(result.converts_to(out.dtype), "a result in {result:?} cannot be stored as {:?}", out.dtype);
    call.allow_in_place();
    call.kernel(move |memory| {
        let load = |source: &Source| match source {
            Source::Memory(operand) if operand.dtype == promoted => memory.numbers(operand),
            Source::Memory(operand) => memory.numbers(operand).into_iter().map(|x| promoted.round(x)).collect(),
            Source::Constant(value) => vec![*value; out.count()],
        };
        let columns: Vec<_> = sources.iter().map(load).collect();
        let results = (0..out.count()).map(|at| formula(std::array::from_fn(|term| columns[term][at])));
        let results: Vec<_> =
            results.map(|value| if result == out.dtype { value } else { result.round(value) }).collect();
        memory.put_numbers(&out, &results)
    })
}
