//! Chooses the back end, and makes an NPU prove itself before it serves.

use std::path::Path;
use std::sync::Arc;

use jumar_devices::ascend::{self, Ascend};
use jumar_devices::conformance::{self, Outcome, Spec};
use jumar_devices::cpu::{self, Cpu};
use jumar_devices::{Backend, DType, DeltaHeads, Encoding, Graph, Grouping, Heads, Op, State, Topology, WeightSource};

use crate::{ActivationType, DeviceKind, DeviceSettings, Error, ExecutionMode, Result, Settings, Switch, WeightLayout};

/// The file that every host with an NPU driver has.
const NPU_DRIVER: &str = "/dev/davinci_manager";

/// The back end that the settings ask for. `auto` takes an NPU if there is one.
pub(super) fn open(device: &DeviceSettings, topology: &Topology) -> jumar_devices::Result<Arc<dyn Backend>> {
    let cpu = || Cpu::new(cpu::Options { threads: device.threads, bind: choice(device.cpu_binding) }, topology);
    if device.kind == DeviceKind::Cpu {
        return Ok(Arc::new(cpu()?));
    }
    match Ascend::new(ascend_options(device), topology) {
        Ok(npu) if device.kind == DeviceKind::Auto && npu.is_emulator() => {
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
    let topology = super::topology(&settings.parallel)?;
    let backend = open(&settings.device, &topology)?;
    if !backend.capabilities().needs_self_check {
        return Ok(backend);
    }
    // Two ranks show a collective's arguments as well as eight do.
    let few = Topology { shards: topology.shards.min(2), ..Topology::SINGLE };
    let check = |spec: &Spec| conformance::check(&*open(&settings.device, &few)?, &few, spec);
    let mut spec = spec_for(graph, weights, &topology, settings)?;
    let mut outcomes = check(&spec)?;
    if outcomes.iter().any(|outcome| matches!(outcome.error, Err(jumar_devices::Error::Recording(_)))) {
        // The engine copes with that by itself, and warns.
        spec.recorded = false;
        outcomes = check(&spec)?;
    }
    match outcomes.iter().find(|outcome| !outcome.passed()) {
        None => Ok(backend),
        Some(Outcome { case, error, .. }) => Err(Error::Startup(format!(
            "{} failed its self-check in {case}: {}. Please report this with the output of `jumar doctor`",
            backend.describe(),
            error
                .as_ref()
                .map_or_else(ToString::to_string, |error| format!("results are off by {:.0}%", 100.0 * error))
        ))),
    }
}

/// Small matrices, but the model's own heads, types and features.
fn spec_for(graph: &Graph, weights: &dyn WeightSource, topology: &Topology, settings: &Settings) -> Result<Spec> {
    let defaults = Spec::default();
    let mut encodings = Vec::new();
    for weight in &graph.weights {
        let mut encoding = weights.encoding(&weight.parts[0])?;
        match &mut encoding {
            Encoding::Float(_) => continue,
            Encoding::Integer { group, .. } | Encoding::Fp8 { group } if *group != Grouping::Row => {
                *group = Grouping::Columns(defaults.inner / 2);
            }
            _ => {}
        }
        // A calibrated scale suits only the inputs that it was calibrated on.
        if let Encoding::Integer { input: input @ jumar_devices::InputScale::Static { .. }, .. } = &mut encoding {
            *input = Spec::STATIC_INPUT;
        }
        if !encodings.contains(&encoding) {
            encodings.push(encoding);
        }
    }
    let [heads] = Heads::distinct(&graph.stores)[..] else {
        return Err(Error::Startup("an NPU's self-check covers only models with the same heads in every layer".into()));
    };
    let kv_heads = heads.kv.div_ceil(topology.shards).min(2);
    let experts = graph.nodes.iter().any(|node| matches!(node.op, Op::Route { .. }));
    let convolution = graph.stores.iter().find_map(|store| match store.state()? {
        State::Convolution { heads, taps } => Some((heads, taps)),
        State::Delta(_) => None,
    });
    Ok(Spec {
        query_heads: 2 * kv_heads,
        kv_heads,
        head_dim: heads.width,
        rope_width: Some(graph.rope.width()),
        delta_heads: convolution.map(|(heads, _)| DeltaHeads { key: 2, value: 2 * heads.group(), ..heads }),
        taps: convolution.map_or(defaults.taps, |(_, taps)| taps),
        dtype: graph.dtype,
        encodings,
        block_size: settings.cache.block_size,
        recorded: settings.execution.mode != ExecutionMode::Eager,
        experts,
        expert_ranges: topology.expert_parallel && topology.shards * topology.replicas > 1,
        ..defaults
    })
}

pub(super) fn ascend_options(device: &DeviceSettings) -> ascend::Options {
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
    }
}

fn choice(switch: Switch) -> Option<bool> {
    (switch != Switch::Auto).then_some(switch == Switch::On)
}

/// The driver, the CANN install and its devices, as far as they can be found.
pub(super) fn survey(device: &DeviceSettings) -> Option<String> {
    (device.kind != DeviceKind::Cpu).then(|| ascend::survey(&ascend_options(device)).to_string().trim_end().to_owned())
}
