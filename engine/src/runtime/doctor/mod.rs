//! Examines a device: every op and two whole models against the reference, and which settings are fastest.

mod choices;
mod models;

use std::fmt;

use jumar_devices::conformance::{self, Outcome, Spec};
use jumar_devices::{Encoding, Error, Grouping, InputScale, Topology};

use super::backend;
use crate::{Settings, Switch};

/// What [`doctor`] found. It prints as text that is fit for a bug report.
#[derive(Clone, Debug, Default)]
pub struct Diagnosis {
    lines: Vec<String>,
    failures: usize,
}

impl Diagnosis {
    /// Whether the device was found, and agreed with the reference in every check.
    pub fn passed(&self) -> bool {
        self.failures == 0
    }

    /// Also times both ways of each setting that bears only on speed, and names the flags that win. That starts a model
    /// of realistic size many times, and can take minutes. A device that cannot be opened is not timed.
    pub fn time_choices(&mut self, settings: &Settings) {
        match backend::open(settings, &Topology::SINGLE) {
            Ok(device) => choices::time(self, settings, &*device),
            Err(error) => self.heading(&format!("Choices were not timed: {error}")),
        }
    }

    fn heading(&mut self, title: &str) {
        self.lines.extend([String::new(), title.to_owned()]);
    }

    fn row(&mut self, name: &str, cells: impl IntoIterator<Item = String>) {
        let cells: String = cells.into_iter().map(|cell| format!("{cell:>14}")).collect();
        self.lines.push(format!("  {name:88}{cells}").trim_end().to_owned());
    }

    /// A row of errors, each of which passes up to `tolerance`, and below it the reasons for those that have no figure.
    fn verdicts(&mut self, name: &str, errors: Vec<Result<f32, String>>, tolerance: f32) {
        let cell = |error: &Result<f32, String>| match error {
            Ok(error) if *error <= tolerance => format!("{error:.4} ok"),
            Ok(error) => format!("{error:.4} FAILED"),
            Err(_) => "FAILED".to_owned(),
        };
        self.row(name, errors.iter().map(cell));
        self.failures += errors.iter().filter(|error| !matches!(error, Ok(error) if *error <= tolerance)).count();
        self.lines.extend(errors.into_iter().filter_map(Result::err).map(|reason| format!("    {reason}")));
    }

    fn fail(&mut self, reason: impl fmt::Display) {
        self.failures += 1;
        self.lines.push(format!("  FAILED: {reason}"));
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.lines.iter().try_for_each(|line| writeln!(f, "{line}"))?;
        match self.failures {
            0 => writeln!(f, "\nAll checks passed."),
            1 => writeln!(f, "\n1 check failed."),
            failures => writeln!(f, "\n{failures} checks failed."),
        }
    }
}

/// Examines the device that `settings` choose. Collectives are checked on as many ranks as they ask for, or on two.
pub fn doctor(settings: &Settings) -> Diagnosis {
    let mut diagnosis = Diagnosis::default();
    let version = env!("CARGO_PKG_VERSION");
    let arch = std::env::consts::ARCH;
    diagnosis.lines.push(format!("Jumar {version} on {} {arch}", std::env::consts::OS));
    diagnosis.lines.extend(backend::survey(settings));
    // It lives through all the checks, so that the devices are not reset between them.
    let device = match backend::open(settings, &Topology::SINGLE) {
        Ok(device) => device,
        Err(error) => {
            diagnosis.fail(error);
            return diagnosis;
        }
    };
    diagnosis.lines.push(format!("Device: {}", device.describe()));
    ops(&mut diagnosis, settings);
    collectives(&mut diagnosis, settings);
    if device.capabilities().needs_self_check {
        generation(&mut diagnosis, settings);
    }
    models::compare(&mut diagnosis, settings);
    diagnosis
}

fn ops(diagnosis: &mut Diagnosis, settings: &Settings) {
    let integers = |bits, group, input| Encoding::Integer { bits, group, zero_points: bits == 4, input };
    let encodings = vec![
        integers(8, Grouping::Row, InputScale::Dynamic),
        integers(8, Grouping::Row, Spec::STATIC_INPUT),
        integers(4, Grouping::Columns(32), InputScale::Dynamic),
        integers(8, Grouping::Row, InputScale::Float),
        Spec::FP8_BLOCKS,
    ];
    let spec = Spec { encodings, block_size: settings.cache.block_size, ..Spec::default() };
    diagnosis.heading("Ops: the worst row's distance from the reference, as a share of its length");
    // Not every family can hold a part of the experts.
    let outcomes = check(settings, &Topology::SINGLE, &spec).or_else(|error| {
        let outcomes = check(settings, &Topology::SINGLE, &Spec { expert_ranges: false, ..spec })?;
        diagnosis.lines.push(format!("  Left out: {error}"));
        Ok(outcomes)
    });
    table(diagnosis, outcomes, |_| true);
}

fn collectives(diagnosis: &mut Diagnosis, settings: &Settings) {
    let asked = settings.parallel.tensor_parallel;
    let topology = Topology { shards: asked.max(2), ..Topology::SINGLE };
    diagnosis.heading(&format!("Collectives on {} ranks", topology.shards));
    match backend::open(settings, &topology) {
        Err(error) if asked < 2 => diagnosis.lines.push(format!("  Left out: {error}")),
        _ => {
            let outcomes = check(settings, &topology, &Spec { experts: false, ..Spec::default() });
            table(diagnosis, outcomes, |[walked, _]| walked.case.contains("all_") || !walked.passed());
        }
    }
}

/// The part of the self-check after which a server may fall back, with each way that it would try.
fn generation(diagnosis: &mut Diagnosis, user: &Settings) {
    diagnosis.heading("Generation: tokens and log-probabilities against the host's sampler");
    let spec = Spec { block_size: user.cache.block_size, recorded: true, ..Spec::default() };
    for (name, sampling, asynchronous) in [
        ("single steps, sampled on the host", Switch::Off, false),
        ("single steps, sampled on the device", Switch::On, false),
        ("chained steps, sampled on the device", Switch::On, true),
    ] {
        let mut settings = user.clone();
        settings.device.sampling = sampling;
        settings.scheduling.asynchronous = asynchronous;
        let checked = backend::open(&settings, &Topology::SINGLE)
            .map(|device| conformance::check_generation(&*device, &Topology::SINGLE, &spec));
        match checked {
            Ok(Ok(())) => diagnosis.row(name, ["ok".to_owned()]),
            Ok(Err(error)) => diagnosis.fail(format!("{name}: {error}")),
            Err(refusal) => diagnosis.lines.push(format!("  Left out: {name}: {refusal}")),
        }
    }
}

/// Each case walked, and replayed from a recording.
fn check(settings: &Settings, topology: &Topology, spec: &Spec) -> Result<Vec<[Outcome; 2]>, Error> {
    let run = |recorded| {
        conformance::check(&*backend::open(settings, topology)?, topology, &Spec { recorded, ..spec.clone() })
    };
    let walked = run(false)?;
    let mut replayed = run(true)?.into_iter();
    let pair = |walked: Outcome| {
        let error = Err(Error::Fault("not run, after the failure above".to_owned()));
        let replayed = replayed.next().unwrap_or(Outcome { error, ..walked.clone() });
        [walked, replayed]
    };
    Ok(walked.into_iter().map(pair).collect())
}

fn table(diagnosis: &mut Diagnosis, outcomes: Result<Vec<[Outcome; 2]>, Error>, shown: fn(&[Outcome; 2]) -> bool) {
    match outcomes {
        Err(error) => diagnosis.fail(error),
        Ok(outcomes) => {
            diagnosis.row("", ["walked", "replayed"].map(String::from));
            for pair in outcomes.iter().filter(|pair| shown(pair) || !pair[1].passed()) {
                let errors = pair.iter().map(|outcome| outcome.error.clone().map_err(|error| error.to_string()));
                diagnosis.verdicts(&pair[0].case, errors.collect(), pair[0].tolerance);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_figure_past_the_tolerance_or_without_meaning_fails() {
        let mut diagnosis = Diagnosis::default();
        diagnosis.verdicts("fine", vec![Ok(0.1)], 0.1);
        assert!(diagnosis.passed());
        diagnosis.verdicts("rope", vec![Ok(0.2), Ok(f32::NAN), Err("no kernel".into())], 0.1);
        assert!(diagnosis.to_string().ends_with("    no kernel\n\n3 checks failed.\n"), "{diagnosis}");
    }
}
