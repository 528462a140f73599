//! Which version of aclnnFusedInferAttentionScore serves a model, by the limits in each release's documents.

use std::ops::RangeInclusive;

use crate::ascend::cann::operators::*;
use crate::ascend::cann::{Install, Operator, Release};
use crate::ascend::family::{AttentionKind, Family};
use crate::{DType, Error, Heads, Result, Store};

/// A version of the operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    V3,
    V4,
    V5,
}

impl Version {
    /// Those of a family, the preferred first. V3 is due to be removed, and serves only where V4 cannot.
    pub fn all(family: &Family) -> &'static [Self] {
        match family.attention {
            AttentionKind::Fused => &[Self::V4, Self::V3],
            AttentionKind::FusedV5 => &[Self::V5],
            AttentionKind::Atb => &[],
        }
    }

    /// The first that this CANN has and that takes these stores. None if the family attends in another way.
    pub fn choose(
        stores: &[Store],
        block_size: usize,
        dtype: DType,
        install: &Install,
        family: &Family,
    ) -> Result<Option<Self>> {
        let all_heads = Heads::distinct(stores);
        let Some(heads) = all_heads.first().filter(|_| family.attention != AttentionKind::Atb) else { return Ok(None) };
        let release = install.release().unwrap_or(Release::NEWEST);
        let serving = |block_size: usize| {
            Self::all(family).iter().copied().find(|version| {
                let takes = |&heads| {
                    version.block_sizes(heads, dtype, release).is_some_and(|sizes| sizes.contains(&block_size))
                };
                version.is_in(install) && all_heads.iter().all(takes)
            })
        };
        if let Some(version) = serving(block_size) {
            return Ok(Some(version));
        }
        let others: Vec<_> =
            family.block_sizes.iter().filter(|&&size| serving(size).is_some()).map(usize::to_string).collect();
        let advice = if others.is_empty() {
            "use --dtype bfloat16, a newer CANN or --device cpu".to_owned()
        } else {
            format!("set --block-size to {}", others.join(" or "))
        };
        Err(Error::Unsupported(format!(
            "attention in CANN {release} does not take this model's heads of {} in {dtype:?} with a block size of \
             {block_size}: {advice}",
            heads.width
        )))
    }

    /// The first that this CANN has and that takes these heads without a block table, if any does.
    pub fn without_pages(heads: Heads, dtype: DType, install: &Install, family: &Family) -> Option<Self> {
        let release = install.release().unwrap_or(Release::NEWEST);
        let serves = |version: &Self| version.is_in(install) && version.block_sizes(heads, dtype, release).is_some();
        Self::all(family).iter().copied().find(serves)
    }

    /// What it needs of CANN.
    pub fn symbols(self) -> [&'static str; 3] {
        match self {
            Self::V3 => [FusedInferAttentionScoreV3::PLAN, FusedInferAttentionScoreV3::NAME, LARGEST_WORKSPACE_V3],
            Self::V4 => [FusedInferAttentionScoreV4::PLAN, FusedInferAttentionScoreV4::NAME, LARGEST_WORKSPACE_V4],
            Self::V5 => [FusedInferAttentionScoreV5::PLAN, FusedInferAttentionScoreV5::NAME, LARGEST_WORKSPACE_V5],
        }
    }

    /// Whether this CANN has it.
    pub fn is_in(self, install: &Install) -> bool {
        self.symbols().iter().all(|symbol| install.api.operator(symbol).is_ok())
    }

    /// The bounds on the block size with these heads, if it takes them at all.
    fn block_sizes(self, heads: Heads, dtype: DType, release: Release) -> Option<RangeInclusive<usize>> {
        let is_old = release < Release(9, 0);
        let is_grouped = heads.group() > 1;
        let is_usual = matches!(heads.width, 64 | 128);
        match self {
            Self::V3 if is_old => (is_grouped || dtype == DType::BF16).then_some(128..=128),
            Self::V3 => Some(16..=128),
            Self::V4 if is_old => (heads.width == 128 && dtype == DType::BF16).then_some(16..=512),
            Self::V4 | Self::V5 if is_usual => Some(16..=512),
            Self::V4 => is_grouped.then_some(16..=128),
            Self::V5 => Some(128..=512),
        }
    }
}
