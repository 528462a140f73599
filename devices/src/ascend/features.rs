//! Which of CANN's symbols each feature needs, so that one which is missing is named before anything runs.

use super::attention::Version;
use super::cann::operators::*;
use super::cann::{Install, Operator, Purpose};
use super::family::{AttentionKind, Family};
use crate::Result;

/// Declares the features from one list, so that none can be left out of [`Feature::ALL`].
macro_rules! features {
    ($($name:ident: $user:literal,)*) => {
        /// A set of symbols that is needed together.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Feature {
            $($name,)*
        }

        impl Feature {
            /// All of them.
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            /// Who needs it.
            pub fn user(self) -> &'static str {
                match self {
                    $(Self::$name => $user,)*
                }
            }
        }
    };
}

features! {
    Dense: "every model",
    Collectives: "a model on several NPUs",
    VectorCollectives: "--hccl-aiv",
    Sampling: "--device-sampling",
    Experts: "a MoE model",
    ExpertRanges: "expert parallelism",
    Tiles: "the NZ weight layout",
    TiledExperts: "a MoE model in the NZ weight layout",
    Int8: "a quantised model",
    Int8Experts: "experts in int8",
    WeightOnly: "keeping 4 bits, groups and zero points",
    Fp8Blocks: "keeping FP8 in blocks",
    Hybrid: "a hybrid model",
    Spread: "--decode-context-parallel-size",
    Adapters: "--enable-lora",
    Pictures: "a vision tower",
}

macro_rules! symbols {
    ($($operator:ident),*) => { vec![$($operator::PLAN, $operator::NAME),*] };
}

impl Feature {
    fn operators(self, install: &Install, family: &Family) -> Vec<&'static str> {
        match self {
            Self::Dense => {
                let common = symbols![
                    Embedding,
                    IndexSelect,
                    RmsNorm,
                    AddRmsNorm,
                    InplaceCopy,
                    SwiGlu,
                    Topk,
                    ApplyRotaryPosEmbV2
                ];
                let versions = Version::all(family);
                let attention = match versions.iter().find(|version| version.is_in(install)).or(versions.first()) {
                    Some(version) => [symbols![ScatterPaKvCache], version.symbols().into()].concat(),
                    None => Vec::new(),
                };
                let matmul = if family.always_tiled { symbols![MatmulWeightNz] } else { symbols![Matmul] };
                [common, attention, matmul, if family.add { symbols![Add] } else { Vec::new() }].concat()
            }
            Self::Sampling => {
                let elementwise = symbols![Cast, Mul, Maximum, BitwiseAndTensor, GtTensor, GeTensor, SWhere];
                let rows = symbols![ReduceSum, Amax, CumsumV2, Softmax, LogSoftmax, Sort];
                let edits = if family.scatters { symbols![Div, InplaceIndexCopy] } else { Vec::new() };
                [elementwise, rows, edits].concat()
            }
            Self::Hybrid => {
                let common = symbols![Cast, Mul, Muls, Sigmoid, Silu, ReduceSum, Cumsum, Matmul, BatchMatMul];
                let softplus = if family.softplus { symbols![Softplus] } else { symbols![LogSigmoid] };
                let math = if family.full_math { symbols![Exp, Addcmul] } else { symbols![Expm1, Adds, Lerp] };
                let put = if family.scatters { symbols![InplaceIndexCopy] } else { symbols![IndexPutImpl] };
                [common, softplus, math, put].concat()
            }
            Self::Adapters => symbols![Matmul, SWhere],
            Self::Pictures => {
                let norm = if family.layer_norm { symbols![LayerNorm] } else { symbols![AddLayerNorm] };
                [symbols![GeluV2, Mul, Muls, ReduceSum, SWhere, Softmax, BatchMatMul], norm].concat()
            }
            Self::Experts if family.full_moe => {
                symbols![MoeGatingTopKSoftmaxV2, MoeInitRoutingV3, GroupedMatmulV5, MoeTokenUnpermute]
            }
            Self::Experts => symbols![Softmax, Cast, MoeInitRoutingV2, MoeTokenUnpermute],
            Self::ExpertRanges if family.full_moe => symbols![GeScalar, Mul, ClampMin],
            Self::ExpertRanges => symbols![GeScalar, Mul, ClampMin, Adds, Muls, SWhere],
            Self::Tiles if family.tiles_on_device => symbols![MatmulWeightNz, NpuFormatCast],
            Self::Tiles => symbols![MatmulWeightNz],
            Self::TiledExperts => symbols![GroupedMatmulWeightNz],
            Self::Int8 if family.always_tiled => symbols![DynamicQuant, AscendQuantV3, QuantMatmulWeightNz],
            Self::Int8 => symbols![DynamicQuant, AscendQuantV3, QuantMatmulWeightNz, QuantMatmulV5],
            Self::Int8Experts if family.full_moe => symbols![DynamicQuant],
            Self::Int8Experts => symbols![QuantGroupedMatmulDequantWeightNZ],
            Self::Spread if family.attention == AttentionKind::Atb => {
                symbols![Softmax, Mul, BatchMatMul, Cast, GtTensor, SWhere, LogSoftmax, Amax, Muls, ReduceSum]
            }
            Self::Spread => symbols![Softmax, Mul],
            Self::WeightOnly => symbols![WeightQuantBatchMatmulV2],
            Self::Fp8Blocks if family.matmuls.fp8_blocks => symbols![DynamicBlockQuant, QuantMatmulV5],
            Self::Collectives | Self::VectorCollectives | Self::Fp8Blocks => Vec::new(),
        }
    }

    /// Its symbols that `install` lacks.
    pub fn missing(self, install: &Install, family: &Family) -> Vec<&'static str> {
        let purposes = [
            (Purpose::Core, self == Self::Dense),
            (Purpose::Update, self == Self::Dense && family.attention != AttentionKind::Atb),
            (Purpose::Prefetch, self == Self::Dense && family.cache_bytes > 0),
            (Purpose::Collectives, self == Self::Collectives),
            (Purpose::VectorCollectives, self == Self::VectorCollectives && family.hccl_aiv.is_some()),
        ];
        let calls =
            purposes.into_iter().filter(|purpose| purpose.1).flat_map(|purpose| install.api.missing_calls(purpose.0));
        let operators = self.operators(install, family).into_iter();
        calls.chain(operators.filter(|symbol| install.api.operator(symbol).is_err())).collect()
    }

    /// Fails with the names of the missing symbols.
    pub fn require(self, install: &Install, family: &Family) -> Result<()> {
        install.require(self.user(), &self.missing(install, family))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_survey_asks_for_the_symbols_of_sampling_too() {
        assert!(Feature::ALL.contains(&Feature::Sampling));
    }
}
