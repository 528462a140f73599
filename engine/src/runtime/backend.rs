//! Chooses the back end, and makes an NPU prove itself before it serves.

mod spec;

use std::path::Path;
use std::sync::Arc;

use jumar_devices::ascend::{self, Ascend};
use jumar_devices::conformance::{self, Outcome, Spec};
use jumar_devices::cpu::{self, Cpu};
use jumar_devices::{Backend, DType, Graph, Topology, WeightSource};

use self::spec::{drafters_spec, spec_for};
use crate::{ActivationType, CacheType, DeviceKind, DeviceSettings, Error, Result, Settings, Switch, WeightLayout};

/// The file that every host with an NPU driver has.
const NPU_DRIVER: &str = "/dev/davinci_manager";

/// The back end that the settings ask for. `auto` takes an NPU if there is one.
pub(super) fn open(settings: &Settings, topology: &Topology) -> jumar_devices::Result<Arc<dyn Backend>> {
    let device = &settings.device;
    let cpu = || Cpu::new(cpu_options(settings), topology);
    if device.kind == DeviceKind::Cpu {
        return Ok(Arc::new(cpu()?));
    }
    match Ascend::new(ascend_options(settings), topology) {
        Ok(npu) if device.kind == DeviceKind::Auto && npu.is_emulated() => {
            tracing::warn!("the CANN emulator is a test tool, and is used only with --device ascend");
            Ok(Arc::new(cpu()?))
        }
        Ok(npu) => Ok(Arc::new(npu)),
        Err(jumar_devices::Error::Unavailable(reason)) if device.kind == DeviceKind::Auto => {
            if let Some(sign) = sign_of_an_npu(device) {
                return Err(jumar_devices::Error::Unavailable(format!(
                    "{sign}, but no NPU can be used: {reason}. To serve on the CPU, give --device cpu"
                )));
            }
            if Path::new(NPU_DRIVER).exists() {
                tracing::warn!("This host has an NPU, but the CPU serves: {reason}");
            }
            Ok(Arc::new(cpu()?))
        }
        Err(error) => Err(error),
    }
}

/// What shows, if anything does, that the user expects an NPU.
fn sign_of_an_npu(device: &DeviceSettings) -> Option<&'static str> {
    if device.cann_library.is_some() {
        Some("--cann-library is given")
    } else if is_set("ASCEND_RT_VISIBLE_DEVICES") {
        Some("ASCEND_RT_VISIBLE_DEVICES is set")
    } else if is_set("ASCEND_HOME_PATH") && Path::new(NPU_DRIVER).exists() {
        Some("this host has CANN and an NPU driver")
    } else {
        None
    }
}

fn is_set(variable: &str) -> bool {
    std::env::var_os(variable).is_some_and(|value| !value.is_empty())
}

/// Opens the back end. On an NPU, it first runs the ops that this model needs against the reference, so that a wrong
/// assumption about CANN is an error that names the op, and never a wrong answer.
pub(super) fn open_checked(graph: &Graph, weights: &dyn WeightSource, settings: &Settings) -> Result<Arc<dyn Backend>> {
    let topology = super::topology_for(graph, &settings.parallel)?;
    let backend = open(settings, &topology)?;
    if !backend.capabilities().needs_self_check {
        if topology.stages == 1 || settings.cache.dtype != CacheType::Auto {
            return Ok(backend);
        }
        let options = cpu::Options { cache: cpu::automatic_cache(graph, weights)?, ..cpu_options(settings) };
        return Ok(Arc::new(Cpu::new(options, &topology)?));
    }
    // Two ranks show a collective's arguments as well as eight do.
    let few = Topology { shards: topology.shards.min(2), spread: topology.spread.min(2), ..Topology::SINGLE };
    let mut plain = settings.clone();
    plain.device.sampling = Switch::Off;
    plain.scheduling.asynchronous = false;
    let staged = Topology { stages: topology.local_stages.len().min(2), ..few.clone() }.on_one_host();
    let check = |spec: &Spec| conformance::check(&*open(&plain, &staged)?, &staged, spec);
    let mut spec = spec_for(graph, weights, &topology, settings)?;
    spec.tower_head_dim.take_if(|_| !backend.capabilities().sees_pictures);
    spec.recorded &= backend.capabilities().records(topology.spread);
    let mut outcomes = check(&spec)?;
    if outcomes.iter().any(|outcome| matches!(outcome.error, Err(jumar_devices::Error::Recording(_)))) {
        // The engine copes with that by itself, and warns.
        spec.recorded = false;
        outcomes = check(&spec)?;
    }
    if let Some(spec) = drafters_spec(graph, &spec, &topology) {
        outcomes.extend(check(&spec)?);
    }
    match outcomes.iter().find(|outcome| !outcome.passed()) {
        None => {
            if settings.moves_pages() {
                conformance::check_pages(&*open(&plain, &Topology::SINGLE)?, &spec).map_err(|failure| {
                    Error::Startup(format!(
                        "{} failed its self-check in copying the cache: {failure}. Please report this, and serve without \
                         --kv-offloading-size and --kv-transfer-config",
                        backend.describe()
                    ))
                })?;
            }
            let check = |settings: &Settings| conformance::check_generation(&*open(settings, &few)?, &few, &spec);
            let settings = fastest_that_pass(settings, check)?;
            // The drafter would write its part of a step's blocks only when the next step begins, which may be never.
            if graph.drafter.is_some() && settings.moves_pages() && !ascend_options(&settings).chained {
                return Err(Error::Startup(
                    "on an NPU that does not chain its steps (--no-async-scheduling), drafts from a head or a draft \
                     model cannot be combined with --kv-offloading-size or --kv-transfer-config"
                        .to_owned(),
                ));
            }
            Ok(open(&settings, &topology)?)
        }
        Some(Outcome { case, error, .. }) => Err(Error::Startup(format!(
            "{} failed its self-check in {case}: {}. Please report this with the output of `jumar doctor`",
            backend.describe(),
            error
                .as_ref()
                .map_or_else(ToString::to_string, |error| format!("results are off by {:.0}%", 100.0 * error))
        ))),
    }
}

/// The settings, less chained steps or sampling on the device if the NPU generates wrongly with them.
fn fastest_that_pass(settings: &Settings, check: impl Fn(&Settings) -> jumar_devices::Result<()>) -> Result<Settings> {
    let Err(failure) = check(settings) else { return Ok(settings.clone()) };
    for (unchained, on_the_host, flags) in [
        (true, false, "--no-async-scheduling"),
        (false, true, "--device-sampling off"),
        (true, true, "--no-async-scheduling and --device-sampling off"),
    ] {
        if unchained && !settings.scheduling.asynchronous || on_the_host && settings.device.sampling != Switch::Auto {
            continue;
        }
        let mut slower = settings.clone();
        slower.scheduling.asynchronous &= !unchained;
        if on_the_host {
            slower.device.sampling = Switch::Off;
        }
        if check(&slower).is_ok() {
            tracing::warn!(
                "The NPU serves more slowly, as with {flags}, since it fails its self-check otherwise: {failure}"
            );
            return Ok(slower);
        }
    }
    Err(Error::Startup(format!(
        "the NPU failed its self-check in generation: {failure}. Please report this with the output of `jumar doctor`"
    )))
}

pub(crate) fn cpu_options(settings: &Settings) -> cpu::Options {
    let cache = match settings.cache.dtype {
        CacheType::Auto => jumar_devices::CacheType::Auto,
        CacheType::Float16 => jumar_devices::CacheType::Float16,
        CacheType::Int16 => jumar_devices::CacheType::Int16,
        CacheType::Int8 => jumar_devices::CacheType::Int8,
    };
    cpu::Options { threads: settings.device.threads, bind: choice(settings.device.cpu_binding), cache }
}

pub(super) fn ascend_options(settings: &Settings) -> ascend::Options {
    let device = &settings.device;
    ascend::Options {
        library: device.cann_library.clone(),
        nz: match device.weight_layout {
            WeightLayout::Auto => None,
            WeightLayout::Nd => Some(false),
            WeightLayout::Nz => Some(true),
        },
        dtype: match device.activation_type {
            ActivationType::Auto => None,
            ActivationType::Float16 => Some(DType::F16),
            ActivationType::BFloat16 => Some(DType::BF16),
            ActivationType::Float32 => Some(DType::F32),
        },
        bind: choice(device.cpu_binding),
        hccl_aiv: choice(device.hccl_aiv),
        sampling: choice(device.sampling),
        // The last of several stages cannot do without it, so the self-check must try it, and may not give it up.
        chained: settings.scheduling.asynchronous || settings.parallel.pipeline_parallel > 1,
        decode_mask: device.decode_mask == Switch::On,
    }
}

fn choice(switch: Switch) -> Option<bool> {
    (switch != Switch::Auto).then_some(switch == Switch::On)
}

/// The driver, the CANN install and its devices, as far as they can be found.
pub(super) fn survey(settings: &Settings) -> Option<String> {
    let survey = || ascend::survey(&ascend_options(settings)).to_string().trim_end().to_owned();
    (settings.device.kind != DeviceKind::Cpu).then(survey)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_fails_the_self_check_is_given_up_and_never_what_the_user_demands() {
        let outcome = |asked: Switch, sampling_works: bool, chains_work: bool| {
            let mut settings = Settings::default();
            settings.device.sampling = asked;
            let check = |tried: &Settings| {
                let works = (sampling_works || tried.device.sampling == Switch::Off)
                    && (chains_work || !tried.scheduling.asynchronous);
                works.then_some(()).ok_or_else(|| jumar_devices::Error::Fault("wrong".to_owned()))
            };
            fastest_that_pass(&settings, check)
                .ok()
                .map(|passed| (passed.device.sampling, passed.scheduling.asynchronous))
        };
        assert_eq!(outcome(Switch::Auto, true, true), Some((Switch::Auto, true)));
        assert_eq!(outcome(Switch::Auto, true, false), Some((Switch::Auto, false)));
        assert_eq!(outcome(Switch::Auto, false, true), Some((Switch::Off, true)));
        assert_eq!(outcome(Switch::Auto, false, false), Some((Switch::Off, false)));
        assert_eq!(outcome(Switch::On, false, true), None);
    }
}
