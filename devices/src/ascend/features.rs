//! Which of CANN's symbols each feature needs, so that one which is missing is named before anything runs.

use super::attention::Version;
use super::cann::operators::*;
use super::cann::{Install, Operator, Purpose};
use super::family::{AttentionKind, Family};
use crate::Result;

/// A set of symbols that is needed together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    Dense,
    Collectives,
    VectorCollectives,
    Sampling,
    Experts,
    ExpertRanges,
    Tiles,
    TiledExperts,
    Int8,
    Int8Experts,
    WeightOnly,
    Fp8Blocks,
    Hybrid,
    Spread,
    Adapters,
    Pictures,
}

macro_rules! symbols {
    ($($operator:ident),*) => { vec![$($operator::PLAN, $operator::NAME),*] };
}

impl Feature {
    /// All of them.
    pub const ALL: &[Self] = &[
        Self::Dense,
        Self::Collectives,
        Self::VectorCollectives,
        Self::Experts,
        Self::ExpertRanges,
        Self::Tiles,
        Self::TiledExperts,
        Self::Int8,
        Self::Int8Experts,
        Self::WeightOnly,
        Self::Fp8Blocks,
        Self::Hybrid,
        Self::Spread,
        Self::Adapters,
        Self::Pictures,
    ];

    /// Who needs it.
    pub fn user(self) -> &'static str {
        match self {
            Self::Dense => "every model",
            Self::Collectives => "a model on several NPUs",
            Self::VectorCollectives => "--hccl-aiv",
            Self::Sampling => "--device-sampling",
            Self::Experts => "a MoE model",
            Self::Hybrid => "a hybrid model",
            Self::Spread => "--decode-context-parallel-size",
            Self::Adapters => "--enable-lora",
            Self::Pictures => "a vision tower",
            Self::ExpertRanges => "expert parallelism",
            Self::Tiles => "the NZ weight layout",
            Self::TiledExperts => "a MoE model in the NZ weight layout",
            Self::Int8 => "a quantised model",
            Self::Int8Experts => "experts in int8",
            Self::WeightOnly => "keeping 4 bits, groups and zero points",
            Self::Fp8Blocks => "keeping FP8 in blocks",
        }
    }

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
            Self::Tiles if family.tiles_on_device => symbols![MatmulWeightNz, NpuFormatCast],
            Self::Tiles => symbols![MatmulWeightNz],
            Self::TiledExperts => symbols![GroupedMatmulWeightNz],
            Self::Int8 if family.always_tiled => symbols![DynamicQuant, AscendQuantV3, QuantMatmulWeightNz],
            Self::Int8 => symbols![DynamicQuant, AscendQuantV3, QuantMatmulWeightNz, QuantMatmulV5],
            Self::Int8Experts if family.full_moe => symbols![DynamicQuant],
            Self::Int8Experts => symbols![QuantGroupedMatmulDequantWeightNZ],
            Self::Spread => symbols![Softmax, Mul],
            Self::WeightOnly => symbols![WeightQuantBatchMatmulV2],
            Self::Fp8Blocks if family.matmuls.fp8_blocks => symbols![DynamicBlockQuant, QuantMatmulV5],
            Self::Collectives | Self::VectorCollectives | Self::ExpertRanges | Self::Fp8Blocks => Vec::new(),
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
