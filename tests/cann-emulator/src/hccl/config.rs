//! `HcclCommConfig`, which has grown with each release. Its header says how much of it the caller knows.

use crate::error::Result;
use crate::settings::Family;

const MAGIC: u32 = 0xF0F0_F0F0;
const NOT_SET: u32 = u32::MAX;

/// The fields up to version 4. Later ones are not read.
#[repr(C)]
pub struct Config {
    /// The size of the caller's struct.
    pub size: usize,
    /// The mark of `HcclCommConfigInit`.
    pub magic: u32,
    /// Fields of later versions are ignored.
    pub version: u32,
    /// Unused.
    pub reserved: u64,
    /// `hcclBufferSize`.
    pub buffer_mib: u32,
    /// `hcclDeterministic`.
    pub deterministic: u32,
    /// `hcclCommName` and `hcclUdi`.
    pub names: [[u8; 128]; 2],
    /// `hcclOpExpansionMode`.
    pub expansion_mode: u32,
}

impl Config {
    /// Checks the fields, and says whether they put collectives on the vector cores, unless they leave that open.
    pub(super) fn wants_vector_cores(&self, family: Family) -> Result<Option<bool>> {
        let Self { size, version, deterministic, expansion_mode: mode, .. } = *self;
        require!(self.magic == MAGIC, HCCL_PARAMETER, "the config lacks the magic word of HcclCommConfigInit");
        let needed = std::mem::offset_of!(Self, expansion_mode) + size_of::<u32>();
        require!(version >= 4 && size >= needed, HCCL_PARAMETER, "version {version} in {size} bytes has no mode");
        require!(self.buffer_mib > 0, HCCL_PARAMETER, "hcclBufferSize is 0");
        require!(matches!(deterministic, 0..=2 | NOT_SET), HCCL_PARAMETER, "hcclDeterministic is {deterministic}");
        require!(self.names.iter().all(|name| name.contains(&0)), HCCL_PARAMETER, "a name has no end");
        let offered: &[u32] = match family {
            Family::Ascend310P => &[0],
            Family::A2 => &[0, 1, 2, 3, 4],
            Family::A3 => &[0, 2, 3, 4],
            Family::Ascend950 => &[0, 2, 3, 4, 5, 6],
        };
        require!(offered.contains(&mode), HCCL_PARAMETER, "hcclOpExpansionMode {mode} is not offered on {family:?}");
        Ok((mode != 0).then_some(matches!(mode, 3 | 4)))
    }
}
