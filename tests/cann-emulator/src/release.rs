//! Which release of CANN first has a function, and on which families.
//!
//! The rows come from the support table in each operator's document, on the vendor's branch for each release. For
//! the transformer operators they come from the main branch as it was when the release was cut.

use std::str::FromStr;

use crate::abi::Text;
use crate::error::Result;
use crate::settings::Family;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Release {
    V8_5,
    V9_0,
    V9_1,
    V9_2,
}

use Release::{V8_5, V9_0, V9_1, V9_2};

/// The first release with a kernel for the 310P, for A2 and A3, and for the 950.
type Since = [Option<Release>; 3];

/// A function that is not listed is in every release, for every family.
const LIMITED: &[(Since, &[&str])] = &[
    (
        [None, Some(V8_5), Some(V9_0)],
        &[
            "aclnnAdd",
            "aclnnAddcmul",
            "aclnnDiv",
            "aclnnDynamicBlockQuant",
            "aclnnExp",
            "aclnnInplaceIndexCopy",
            "aclnnLayerNorm",
            "aclnnLogSigmoid",
        ],
    ),
    ([Some(V9_0), Some(V8_5), Some(V9_0)], &["aclnnAddLayerNorm", "aclnnGeluV2"]),
    ([Some(V8_5), Some(V8_5), None], &["aclnnSoftplus"]),
    ([None, Some(V8_5), None], &["aclnnFusedInferAttentionScoreV3", "aclnnFusedInferAttentionScoreV4"]),
    ([None, Some(V8_5), Some(V9_1)], &["aclnnRecurrentGatedDeltaRule"]),
    ([None, None, Some(V9_0)], &["aclnnFusedInferAttentionScoreV5"]),
    ([Some(V9_1), None, None], &["aclnnQuantGroupedMatmulDequantWeightNZ"]),
];

fn since(symbol: &str) -> Since {
    let function = ["GetWorkspaceSize", "GetMaxWorkspaceSize"].iter().find_map(|phase| symbol.strip_suffix(phase));
    let row = LIMITED.iter().find(|(_, functions)| functions.contains(&function.unwrap_or(symbol)));
    row.map_or([Some(V8_5); 3], |(since, _)| *since)
}

impl Release {
    pub fn name(self) -> &'static str {
        match self {
            V8_5 => "8.5",
            V9_0 => "9.0",
            V9_1 => "9.1",
            V9_2 => "9.2",
        }
    }

    fn exports(self, symbol: &str) -> bool {
        since(symbol).into_iter().flatten().any(|first| first <= self)
    }

    /// Refuses a function that this release lacks, or has only for other families.
    pub fn offer(self, symbol: &str, family: Family) -> Result {
        require!(self.exports(symbol), UNSUPPORTED, "CANN {} has no such function", self.name());
        let [on_310p, on_a2_a3, on_950] = since(symbol);
        let first = match family {
            Family::Ascend310P => on_310p,
            Family::A2 | Family::A3 => on_a2_a3,
            Family::Ascend950 => on_950,
        };
        let offered = first.is_some_and(|first| first <= self);
        require!(offered, NO_KERNEL, "there is no kernel for {family:?} in CANN {}", self.name());
        Ok(())
    }
}

impl FromStr for Release {
    type Err = ();

    fn from_str(text: &str) -> std::result::Result<Self, ()> {
        [V8_5, V9_0, V9_1, V9_2].into_iter().find(|release| release.name() == text).ok_or(())
    }
}

/// False if the emulated release lacks `symbol`, which this library still exports. It works before `aclInit` too.
#[unsafe(no_mangle)]
pub extern "C" fn cannEmulatorHas(symbol: Text) -> bool {
    // Bad settings are for `aclInit` to report.
    let release = crate::runtime::machine::settings().map_or(V9_1, |settings| settings.release);
    symbol.get().is_some_and(|symbol| release.exports(&symbol))
}
