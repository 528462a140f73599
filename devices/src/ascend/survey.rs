//! A report on the driver, CANN and the devices, for a first run and for bug reports.

use std::fmt;

use super::atb::Shim;
use super::cann::{Claims, Install, Release};
use super::family::{AttentionKind, Family};
use super::features::Feature;
use super::{Options, numa, visible_devices};
use crate::Result;

/// The variables that a report shows. They are listed one by one, since any other may hold a secret.
const VARIABLES: [&str; 8] = [
    "ASCEND_HOME_PATH",
    "ASCEND_OPP_PATH",
    "ASCEND_RT_VISIBLE_DEVICES",
    "ATB_HOME_PATH",
    "HCCL_ALGO",
    "HCCL_BUFFSIZE",
    "HCCL_DETERMINISTIC",
    "HCCL_OP_EXPANSION_MODE",
];

/// What [`survey`] found. It prints as a table of two columns.
#[derive(Clone, Debug, Default)]
pub struct Survey {
    lines: Vec<(String, String)>,
}

/// Looks at this host's Ascend software and devices. It goes as far as it can, and reports what stopped it.
pub fn survey(options: &Options) -> Survey {
    let mut survey = Survey::default();
    let install = Install::open(options.library.as_deref());
    let driver = Install::driver_version(install.as_ref().ok().copied());
    survey.add("driver", driver.as_deref().unwrap_or("none found"));
    for name in VARIABLES {
        if let Some(value) = std::env::var_os(name) {
            survey.add("environment", format!("{name}={}", value.display()));
        }
    }
    if let Err(error) = install.and_then(|install| survey.inspect(install)) {
        survey.add("problem", error);
    }
    survey
}

impl Survey {
    fn add(&mut self, topic: impl ToString, finding: impl ToString) {
        self.lines.push((topic.to_string(), finding.to_string()));
    }

    fn inspect(&mut self, install: &'static Install) -> Result<()> {
        let version = match &install.emulator {
            Some(emulator) => {
                let release = install.version().unwrap_or_default();
                format!("emulator {} (a test tool and no NPU), as {release},", emulator.version)
            }
            None => install.version().unwrap_or_else(|| "of unknown version".into()),
        };
        self.add("CANN", format!("{version} at {}", install.path.display()));
        for problem in
            install.problems.iter().cloned().chain(install.require_environment().err().map(|error| error.to_string()))
        {
            self.add("problem", problem);
        }
        if let Some(release) = install.release().filter(|&release| release < Release::OLDEST) {
            self.add(
                "problem",
                format!("CANN {release} is older than {}, the oldest that was checked", Release::OLDEST),
            );
        }
        let claims = Claims::shared();
        for device in 0..visible_devices(install)? {
            let finding = claims.open(install, device).and_then(|context| context.memory()).map(|memory| {
                let cpus = numa::cpus_near(install, device).map_or(String::new(), |cpus| format!(", near CPUs {cpus}"));
                format!("{} MiB free of {}{cpus}", memory.free >> 20, memory.total >> 20)
            });
            self.add(format!("NPU {device}"), finding.unwrap_or_else(|error| error.to_string()));
        }

        let soc = install.api.soc_name().unwrap_or_default();
        let family = Family::of(&soc)?;
        self.add("SoC", format!("{soc} ({})", family.name));
        let missing: Vec<_> = Feature::ALL.iter().map(|feature| (feature, feature.missing(install, family))).collect();
        for (feature, symbols) in missing.iter().filter(|(_, symbols)| !symbols.is_empty()) {
            self.add("missing symbols", format!("for {}: {}", feature.user(), symbols.join(", ")));
        }
        if missing.iter().all(|(_, symbols)| symbols.is_empty()) {
            self.add("missing symbols", "none");
        }
        if family.attention == AttentionKind::Atb {
            self.add("ATB shim", Shim::load(install)?.path.display());
        }
        Ok(())
    }
}

impl fmt::Display for Survey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.lines.iter().try_for_each(|(topic, finding)| writeln!(f, "{topic:<16} {finding}"))
    }
}
