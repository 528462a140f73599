//! Chooses the back end.

use std::sync::Arc;

use jumar_devices::cpu::{self, Cpu};
use jumar_devices::{Backend, Graph, Topology, WeightSource};

use crate::{DeviceSettings, Result, Settings, Switch};

pub(super) fn open(device: &DeviceSettings, topology: &Topology) -> jumar_devices::Result<Arc<dyn Backend>> {
    let bind = (device.cpu_binding != Switch::Auto).then_some(device.cpu_binding == Switch::On);
    Ok(Arc::new(Cpu::new(cpu::Options { threads: device.threads, bind }, topology)?))
}

pub(super) fn open_checked(_: &Graph, _: &dyn WeightSource, settings: &Settings) -> Result<Arc<dyn Backend>> {
    Ok(open(&settings.device, &super::topology(&settings.parallel)?)?)
}

pub(super) fn survey(_: &DeviceSettings) -> Option<String> {
    None
}
