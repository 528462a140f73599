//! The head sizes, dtypes and block sizes that each version's document allows in TND.

use super::Arguments;
use crate::aclnn::prelude::*;
use crate::math::attention::Heads;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Version {
    V3,
    V4,
    V5,
}

impl Arguments {
    pub(super) fn check_limits(&self, release: Release, query: &Operand, heads: Heads) -> Result {
        let (version, size) = (self.version, heads.size);
        let grouped = heads.query != heads.kv;
        let usual = matches!(size, 64 | 128);
        let decodes = integers("actualSeqLengths", self.query_lengths)?.len() >= query.dims[0];
        // Whether the heads are offered, and the step and the largest of the block sizes.
        let (offered, step, largest) = match (version, release) {
            (Version::V3, Release::V8_5) => (size <= 256 && (grouped || query.dtype == BF16), 128, 128),
            (Version::V3, _) => (size <= 256, 16, 128),
            (Version::V4, Release::V8_5) => (size == 128 && query.dtype == BF16, 16, 1024),
            (Version::V4, _) if usual => (true, 16, 1024),
            (Version::V4, _) => (size <= 256 && grouped, 16, 128),
            (Version::V5, _) if usual => (true, 16, 1024),
            (Version::V5, _) if decodes => (size <= 512, 16, 512),
            (Version::V5, _) => (size <= 512, 128, 1024),
        };
        let (dtype, release) = (query.dtype, release.name());
        require!(
            offered && size > 0,
            TILING,
            "{version:?} of CANN {release} does not take {} on {} heads of size {size} in {dtype:?}",
            heads.query,
            heads.kv
        );
        let block = self.block_size;
        require!(
            self.block_table == Handle::NULL || ((step..=largest).contains(&block) && block % step == 0),
            TILING,
            "blockSize is {block}; for these heads {version:?} of CANN {release} takes multiples of {step} to {largest}"
        );
        let precise = self.inner_precise == 0 || version == Version::V5 || (!grouped && dtype == F16);
        require!(precise, TILING, "innerPrecise is {}; TND takes 0", self.inner_precise);
        Ok(())
    }
}
