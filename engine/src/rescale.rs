//! Brings a layer's keys and values into the range of the 16-bit cache, where the checkpoint leaves them outside it.
//!
//! Attention gives the same result if its keys are halved and its queries doubled, or if its values are halved and its
//! output projection doubled. Powers of two round nothing, so the weights are multiplied by them as they are read.
//! An ordinary checkpoint is passed through untouched. What still overflows the cache fails its own request.

use std::collections::HashMap;
use std::iter::zip;
use std::ops::RangeInclusive;
use std::sync::Arc;

use jumar_devices::{
    DType, Encoding, Graph, InputScale, Norm, Op, Rescaling, Result, Slab, Tensor, ValueId, WeightSource,
};

/// Typical sizes that `f16` holds well. Its largest number is 32 times the upper end, and below the lower end its
/// numbers soon lose digits.
const USUAL: RangeInclusive<f64> = 1.0 / 4096.0..=2048.0;
/// The size to which others are brought. It leaves room for smaller heads below and for outliers above.
const TARGET: f64 = 16.0;

/// `source`, with the keys and values of every layer of `graph` within the cache's range.
pub(crate) fn into_range(graph: &Graph, source: Arc<dyn WeightSource>) -> Result<Arc<dyn WeightSource>> {
    let mut factors = HashMap::new();
    for Pair { what, layer, head_dim, cached, partners } in pairs(graph) {
        let Some(factor) = cached.factor(&*source, head_dim)? else { continue };
        let scaled = cached.tensors().into_iter().map(|tensor| (tensor, factor));
        let scaled: Vec<_> = scaled.chain(partners.into_iter().map(|tensor| (tensor, factor.recip()))).collect();
        if scaled.iter().all(|(tensor, _)| source.encoding(tensor).is_ok_and(scales_exactly)) {
            tracing::info!("The {what} of layer {layer} are multiplied by 2^{}, to fit the KV cache", factor.log2());
            factors.extend(scaled.into_iter().map(|(tensor, factor)| (tensor.name.clone(), factor)));
        }
    }
    Ok(if factors.is_empty() { source } else { Arc::new(Rescaled { source, factors }) })
}

/// An `f16` has too few exponents to spare, also as the scale of a block, and a calibrated input scale suits only the
/// inputs that it was made for.
fn scales_exactly(encoding: Encoding) -> bool {
    !matches!(
        encoding,
        Encoding::Float(DType::F16) | Encoding::Blocks(_) | Encoding::Integer { input: InputScale::Static { .. }, .. }
    )
}

/// Something that is cached, and the tensors that can make up for a factor on it.
struct Pair<'a> {
    what: &'static str,
    layer: usize,
    head_dim: usize,
    cached: Origin<'a>,
    partners: Vec<&'a Tensor>,
}

/// The weights that decide the size of a value.
enum Origin<'a> {
    Norm { gain: &'a Tensor },
    Projection { input_gain: &'a Tensor, matrix: &'a Tensor, bias: Option<&'a Tensor> },
}

/// The keys with the queries, and the values with the output projection, of every layer that has the usual form.
fn pairs(graph: &Graph) -> Vec<Pair<'_>> {
    let mut pairs = Vec::new();
    for nodes in graph.nodes.chunk_by(|a, b| a.layer == b.layer) {
        let ops: Vec<&Op> = nodes.iter().map(|node| &node.op).collect();
        let write = ops.iter().find(|op| matches!(op, Op::KvWrite { .. }));
        let attention = ops.iter().find(|op| matches!(op, Op::Attention { .. }));
        let (Some(&&Op::KvWrite { k, v, store }), Some(&&Op::Attention { q, out, .. })) = (write, attention) else {
            continue;
        };
        let head_dim = graph.stores[store.index()].paged().expect("attention has a paged store").width;
        let layer = nodes[0].layer.unwrap_or_default();
        if let Some((cached, queries)) = Origin::of(k, &ops, graph).zip(Origin::of(q, &ops, graph)) {
            pairs.push(Pair { what: "keys", layer, head_dim, cached, partners: queries.tensors() });
        }
        // A gate hands the factor on.
        let gated = ops.iter().find_map(|op| match **op {
            Op::Gate { x, out: gated, .. } if x == out => Some(gated),
            _ => None,
        });
        let output = ops.iter().find_map(|op| match **op {
            Op::Matmul { x, weight, .. } if x == gated.unwrap_or(out) => Some(graph.weight(weight)),
            _ => None,
        });
        if let Some((cached, output)) = Origin::of(v, &ops, graph).zip(output) {
            pairs.push(Pair { what: "values", layer, head_dim, cached, partners: output.parts.iter().collect() });
        }
    }
    pairs
}

impl<'a> Origin<'a> {
    fn of(value: ValueId, ops: &[&Op], graph: &'a Graph) -> Option<Self> {
        ops.iter().find_map(|op| match **op {
            Op::RmsNorm { norm: Norm { gain, .. }, out, .. } if out == value => {
                Some(Self::Norm { gain: &graph.weight(gain).parts[0] })
            }
            Op::Matmul { x, weight, bias, ref outs } => {
                let part = outs.iter().position(|&out| out == value)?;
                let Self::Norm { gain } = Self::of(x, ops, graph)? else { return None };
                let bias = bias.map(|bias| &graph.weight(bias).parts[part]);
                Some(Self::Projection { input_gain: gain, matrix: &graph.weight(weight).parts[part], bias })
            }
            _ => None,
        })
    }

    /// The tensors to which the value is proportional.
    fn tensors(&self) -> Vec<&'a Tensor> {
        match *self {
            Self::Norm { gain } => vec![gain],
            Self::Projection { matrix, bias, .. } => std::iter::once(matrix).chain(bias).collect(),
        }
    }

    /// The power of two that the value needs, if it needs one.
    fn factor(&self, source: &dyn WeightSource, head_dim: usize) -> Result<Option<f32>> {
        // One row of each head clears an ordinary layer.
        if USUAL.contains(&self.size(source, head_dim)?) {
            return Ok(None);
        }
        let size = self.size(source, 1)?;
        let factor = (TARGET / size).log2().round().exp2() as f32;
        Ok((!USUAL.contains(&size) && factor.is_normal() && factor.recip().is_normal()).then_some(factor))
    }

    /// The typical size of the value's largest column, given that a norm leaves numbers of size 1. Of a matrix, only
    /// one row in `stride` is read.
    fn size(&self, source: &dyn WeightSource, stride: usize) -> Result<f64> {
        let whole = |tensor: &Tensor| tensor.read(source, 0..tensor.rows.len()).map(|slab| slab.to_f32());
        let largest = |numbers: Vec<f32>| f64::from(numbers.into_iter().map(f32::abs).fold(0.0, f32::max));
        match *self {
            Self::Norm { gain } => whole(gain).map(largest),
            Self::Projection { input_gain, matrix, bias } => {
                let gains = whole(input_gain)?;
                let mut size = bias.map(whole).transpose()?.map_or(0.0, largest);
                for row in (0..matrix.rows.len()).step_by(stride) {
                    let weights = matrix.read(source, row..row + 1)?.to_f32();
                    let terms = zip(weights, &gains).map(|(weight, &gain)| f64::from(weight) * f64::from(gain));
                    size = size.max(terms.map(|term| term * term).sum::<f64>().sqrt());
                }
                Ok(size)
            }
        }
    }
}

/// A checkpoint in which some tensors are multiplied by a power of two.
struct Rescaled {
    source: Arc<dyn WeightSource>,
    /// By the tensor's name.
    factors: HashMap<Arc<str>, f32>,
}

impl WeightSource for Rescaled {
    fn encoding(&self, tensor: &Tensor) -> Result<Encoding> {
        self.source.encoding(tensor)
    }

    fn read(&self, tensor: &Tensor) -> Result<Slab> {
        let mut slab = self.source.read(tensor)?;
        let Some(factor) = self.factors.get(&tensor.name) else { return Ok(slab) };
        if let Encoding::Float(dtype) = slab.encoding {
            let numbers: Vec<f32> = slab.to_f32().iter().map(|number| number * factor).collect();
            slab.data = Slab::from_f32(&numbers, 1, dtype).data;
        }
        for scale in &mut slab.scales {
            *scale *= factor;
        }
        Ok(slab)
    }

    fn page_in(&self, tensor: &Tensor) {
        self.source.page_in(tensor);
    }

    fn rescaling(&self, tensor: &Tensor) -> Result<Rescaling> {
        let mut rescaling = self.source.rescaling(tensor)?;
        if let Some(factor) = self.factors.get(&tensor.name) {
            rescaling.rows = (0..tensor.shape[0]).map(|row| rescaling.of_row(row) * factor).collect();
        }
        Ok(rescaling)
    }
}
