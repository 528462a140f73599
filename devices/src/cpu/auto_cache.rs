//! What a model's weights make of [`CacheType::Auto`].

use super::attention::Cell;
use crate::simd::Level;
use crate::{CacheType, Drafter, Encoding, Graph, Node, Result, WeightId, WeightSource};

/// What [`CacheType::Auto`] comes to for a whole model. A stage that went by its own weights might choose otherwise.
pub fn automatic_cache(graph: &Graph, source: &dyn WeightSource) -> Result<CacheType> {
    let encodings = |id| graph.weight(id).parts.iter().map(|part| source.encoding(part)).collect();
    let quantised = is_quantised(&graph.nodes, graph.drafter.as_ref(), encodings)?;
    Ok(match Cell::choose(CacheType::Auto, Level::chosen()?, quantised) {
        Cell::F16 => CacheType::Float16,
        Cell::I16 => CacheType::Int16,
        Cell::I8 => CacheType::Int8,
    })
}

/// Whether a matmul among a step's `nodes` has integer weights, and so rounds its input to 8 bits. A head's tap stands
/// among them too, but a drafter's weights must not decide how the model's keys and values are rounded.
pub(super) fn is_quantised<'a>(
    nodes: impl IntoIterator<Item = &'a Node>,
    drafter: Option<&Drafter>,
    encodings: impl Fn(WeightId) -> Result<Vec<Encoding>>,
) -> Result<bool> {
    let weights = nodes.into_iter().filter_map(|node| node.op.factors()).map(|factors| factors.weight);
    for weight in weights.filter(|&weight| drafter.is_none_or(|drafter| weight < drafter.first_weight)) {
        if encodings(weight)?.iter().any(|encoding| matches!(encoding, Encoding::Integer { .. } | Encoding::Blocks(_)))
        {
            return Ok(true);
        }
    }
    Ok(false)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Blocks, DType, Levels, Op, ValueId};

    #[test]
    fn a_drafters_integers_do_not_make_its_model_quantised() {
        let matmul = |weight| Op::Matmul { x: ValueId::new(0), weight, bias: None, outs: Vec::new() };
        let nodes = [0, 1].map(|weight| Node::new(matmul(WeightId::new(weight)), None));
        let integers = Encoding::Blocks(Blocks { levels: Levels::Signed(4), group: 32, run: None });
        let encodings = |id: WeightId| Ok(vec![[Encoding::Float(DType::BF16), integers][id.index()]]);
        let drafter = Drafter { reads_hidden: true, first_weight: WeightId::new(1), tokens: None };
        assert!(is_quantised(&nodes, None, encodings).unwrap());
        assert!(!is_quantised(&nodes, Some(&drafter), encodings).unwrap());
    }
}
