//! What each release of CANN has, for each family.

use cann_emulator::abi::Status;
use cann_emulator::aclnn::elementwise::{aclnnExpGetWorkspaceSize, aclnnSoftplusGetWorkspaceSize};
use cann_emulator::aclnn::grouped::aclnnQuantGroupedMatmulDequantWeightNZGetWorkspaceSize as grouped;
use cann_emulator::release::cannEmulatorHas;
use cann_emulator::runtime::machine::aclsysGetVersionStr;

use crate::rig::*;

const MISSING: Status = 207_000;
const NO_KERNEL: Status = 561_003;
/// The operator got as far as its NULL arguments.
const OFFERED: Status = 161_001;

#[test]
fn an_operator_needs_its_release_and_its_family() {
    for (soc, release, expected) in [
        ("Ascend910B3", "8.5", [MISSING, OFFERED, OFFERED]),
        ("Ascend910B3", "9.1", [NO_KERNEL, OFFERED, OFFERED]),
        ("Ascend950PR_9579", "9.0", [MISSING, OFFERED, NO_KERNEL]),
        ("Ascend950PR_9579", "9.1", [NO_KERNEL, OFFERED, NO_KERNEL]),
        ("Ascend310P3", "9.1", [OFFERED, NO_KERNEL, OFFERED]),
    ] {
        let _rig = Rig::release(soc, release);
        let (size, executor) = (&mut 0, &mut { NULL });
        let statuses = [
            grouped(
                NULL,
                NULL,
                NULL,
                NULL,
                NULL,
                NULL,
                NULL,
                NULL,
                c"pertoken".into(),
                true,
                NULL,
                Some(size),
                Some(executor),
            ),
            aclnnExpGetWorkspaceSize(NULL, NULL, Some(size), Some(executor)),
            aclnnSoftplusGetWorkspaceSize(NULL, NULL, NULL, NULL, Some(size), Some(executor)),
        ];
        assert_eq!(statuses, expected, "{soc} with {release}");
        assert_eq!(cannEmulatorHas(c"aclnnQuantGroupedMatmulDequantWeightNZ".into()), expected[0] != MISSING);
        let mut version = [0; 128];
        ok(aclsysGetVersionStr(c"runtime".into(), Some(&mut version)));
        assert!(version.starts_with(release.as_bytes()));
    }
}
