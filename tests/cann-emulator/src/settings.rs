//! What the environment asks for, and what follows from the SoC's name.

use std::str::FromStr;
use std::time::Duration;

use crate::error::Result;
use crate::release::Release;

const MIB: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    Ascend310P,
    A2,
    A3,
    Ascend950,
}

impl Family {
    /// An unknown name behaves as an A2, so that a caller's refusal of it can be tested.
    fn of(soc: &str) -> Self {
        [("Ascend310P", Self::Ascend310P), ("Ascend910_93", Self::A3), ("Ascend950", Self::Ascend950)]
            .into_iter()
            .find(|(prefix, _)| soc.starts_with(prefix))
            .map_or(Self::A2, |(_, family)| family)
    }

    pub fn is_310p(self) -> bool {
        self == Self::Ascend310P
    }

    pub fn max_streams(self) -> usize {
        if self.is_310p() { 1024 } else { 1984 }
    }

    pub fn max_events(self) -> usize {
        if self.is_310p() { 1023 } else { 65536 }
    }

    /// Cube cores, vector cores and bytes of L2 in the family's usual part.
    pub fn geometry(self) -> [usize; 3] {
        match self {
            Self::Ascend310P => [8, 7, 16 * MIB],
            Self::A2 => [20, 40, 192 * MIB],
            Self::A3 => [24, 48, 192 * MIB],
            Self::Ascend950 => [28, 56, 128 * MIB],
        }
    }
}

/// When an injected fault strikes: `N` or `all`, then optionally `@DEVICE`.
#[derive(Clone, Copy)]
pub(crate) struct Trigger {
    nth: Option<u64>,
    device: Option<usize>,
}

impl Trigger {
    /// Whether the `nth` occasion on `device`, counted from 1, is struck.
    pub fn strikes(trigger: Option<Self>, device: usize, nth: u64) -> bool {
        trigger.is_some_and(|at| at.nth.is_none_or(|n| n == nth) && at.device.is_none_or(|d| d == device))
    }
}

impl FromStr for Trigger {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        let (nth, device) = text.split_once('@').map_or((text, None), |(nth, device)| (nth, Some(device)));
        Ok(Self { nth: (nth != "all").then(|| nth.parse()).transpose()?, device: device.map(str::parse).transpose()? })
    }
}

/// The README describes each variable.
pub(crate) struct Settings {
    pub soc: String,
    pub family: Family,
    pub release: Release,
    pub devices: usize,
    pub memory: usize,
    pub seed: u64,
    pub dry: bool,
    /// Whether a dry copy from the device gives zeros.
    pub dry_zeros: bool,
    pub layer_time: Option<Duration>,
    pub fail_capture: Option<Trigger>,
    pub fail_captured: Option<Trigger>,
    pub fail_launch: Option<Trigger>,
    pub hang_launch: Option<Trigger>,
    pub no_root_info_file: bool,
    /// Whether collectives run on the vector cores unless their communicator's config says otherwise.
    pub vector_collectives: bool,
    pub connect_timeout: Duration,
    pub collective_timeout: Duration,
}

pub(crate) type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

impl Settings {
    pub fn read(lookup: Lookup) -> Result<Self> {
        const TRIGGER: &str = "N or all, optionally followed by @DEVICE";
        const NUMBER: &str = "a whole number";
        let soc: String = parse(lookup, "CANN_EMULATOR_SOC", "a name")?.unwrap_or_else(|| "Ascend910B3".into());
        let seconds = |name, default| parse(lookup, name, NUMBER).map(|n| Duration::from_secs(n.unwrap_or(default)));
        let family = Family::of(&soc);
        let release = parse(lookup, "CANN_EMULATOR_RELEASE", "8.5, 9.0, 9.1 or 9.2")?.unwrap_or(Release::V9_1);
        require!(family != Family::Ascend950 || release >= Release::V9_0, BAD_PARAMETER, "CANN 8.5 has no {soc}");
        let dry = parse::<u8>(lookup, "CANN_EMULATOR_DRY", "0, 1 or 2")?.unwrap_or(0);
        Ok(Self {
            family,
            release,
            soc,
            devices: parse::<u8>(lookup, "CANN_EMULATOR_DEVICES", "0 to 255")?.unwrap_or(8).into(),
            memory: parse::<u32>(lookup, "CANN_EMULATOR_MEMORY_MIB", NUMBER)?.unwrap_or(2048) as usize * MIB,
            seed: parse(lookup, "CANN_EMULATOR_SEED", NUMBER)?.unwrap_or_else(|| fastrand::u64(..)),
            dry: dry > 0,
            dry_zeros: dry == 2,
            layer_time: parse(lookup, "CANN_EMULATOR_LAYER_MICROS", NUMBER)?.map(Duration::from_micros),
            fail_capture: parse(lookup, "CANN_EMULATOR_FAIL_CAPTURE", TRIGGER)?,
            fail_captured: parse(lookup, "CANN_EMULATOR_FAIL_CAPTURED", TRIGGER)?,
            fail_launch: parse(lookup, "CANN_EMULATOR_FAIL_LAUNCH", TRIGGER)?,
            hang_launch: parse(lookup, "CANN_EMULATOR_HANG_LAUNCH", TRIGGER)?,
            no_root_info_file: parse(lookup, "CANN_EMULATOR_NO_ROOT_INFO_FILE", "0 or 1")?.is_some_and(|n: u8| n > 0),
            vector_collectives: lookup("HCCL_OP_EXPANSION_MODE").is_some_and(|mode| mode == "AIV"),
            connect_timeout: seconds("HCCL_CONNECT_TIMEOUT", 120)?,
            collective_timeout: seconds("HCCL_EXEC_TIMEOUT", 1836)?,
        })
    }
}

fn parse<T: FromStr>(lookup: Lookup, name: &str, expected: &str) -> Result<Option<T>> {
    lookup(name)
        .filter(|text| !text.trim().is_empty())
        .map(|text| text.trim().parse().map_err(|_| error!(BAD_PARAMETER, "{name} is {text:?}; it takes {expected}")))
        .transpose()
}
