//! Keeps a rank's thread on the CPUs next to its NPU. Threads that it starts later inherit that, and memory that it
//! pins comes from the same node.

use std::path::Path;
use std::process::Command;

use super::cann::Install;
use crate::host::cpus;

/// Binds this thread if that is `wanted`, or by default if the host has several nodes. A failure only warns.
pub fn bind(install: &Install, device: usize, wanted: Option<bool>) {
    let several_nodes = || install.emulator.is_none() && Path::new("/sys/devices/system/node/node1").exists();
    if !wanted.unwrap_or_else(several_nodes) {
        return;
    }
    let cpus = cpus_near(install, device).ok_or_else(|| "neither sysfs nor npu-smi tells its NUMA node".to_owned());
    match cpus.and_then(|cpus| restrict_to(&cpus).map(|()| cpus)) {
        Ok(cpus) => tracing::info!("NPU {device} is driven from CPUs {cpus}"),
        Err(cause) => tracing::warn!("NPU {device} runs without CPU binding: {cause}"),
    }
}

/// The CPUs of a device's node, as a list such as `0-23,48-71`.
pub fn cpus_near(install: &Install, device: usize) -> Option<String> {
    if install.emulator.is_some() {
        return None;
    }
    let from_sysfs = install.api.pci_address(device).and_then(|address| {
        std::fs::read_to_string(format!("/sys/bus/pci/devices/{}/local_cpulist", address.to_lowercase())).ok()
    });
    // The 310P and older CANNs do not tell the bus address.
    from_sysfs.map(|cpus| cpus.trim().to_owned()).or_else(|| {
        let chip = match std::env::var("ASCEND_RT_VISIBLE_DEVICES") {
            Ok(visible) => visible.split(',').nth(device)?.trim().parse().ok()?,
            Err(_) => device,
        };
        affinity_of(chip, &npu_smi(&["info", "-m"])?, &npu_smi(&["info", "-t", "topo"])?)
    })
}

fn npu_smi(arguments: &[&str]) -> Option<String> {
    String::from_utf8(Command::new("npu-smi").args(arguments).output().ok()?.stdout).ok()
}

/// `chips` has rows of card, chip on the card, and chip number. `topology` has a row per card that ends with its CPUs.
fn affinity_of(chip: usize, chips: &str, topology: &str) -> Option<String> {
    let card = chips.lines().find_map(|line| {
        let mut fields = line.split_whitespace();
        let card = fields.next()?;
        (fields.nth(1)?.parse() == Ok(chip)).then(|| format!("NPU{card}"))
    })?;
    let rows = topology.lines().filter(|line| line.split_whitespace().next() == Some(&card));
    rows.filter_map(|row| row.split_whitespace().last())
        .find(|list| cpus::parse_list(list).is_some())
        .map(str::to_owned)
}

/// Narrows this thread's CPUs to those in `list`.
fn restrict_to(list: &str) -> Result<(), String> {
    let near = cpus::parse_list(list).ok_or_else(|| format!("{list:?} is not a list of CPUs"))?;
    let mut usable = cpus::allowed();
    usable.retain(|cpu| near.contains(cpu));
    cpus::bind(&usable).map_err(|_| format!("this process may use none of the CPUs {list}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_chips_of_a_card_get_its_cpus() {
        let chips = "NPU ID  Chip ID  Chip Logic ID  Chip Name\n2 0 0 Ascend 310P3\n2 1 1 Ascend 310P3\n2 2 - Mcu\n\
                     5 0 2 Ascend 310P3\n";
        let topology = "     NPU2  NPU5  CPU Affinity\nNPU2 X     SYS   0-23,48-71\nNPU5 SYS   X     24-47\n";
        let cpus = [0, 1, 2, 3].map(|chip| affinity_of(chip, chips, topology));
        assert_eq!(
            cpus.each_ref().map(Option::as_deref),
            [Some("0-23,48-71"), Some("0-23,48-71"), Some("24-47"), None]
        );
    }

    #[test]
    fn binding_narrows_the_thread_and_fails_on_cpus_that_it_may_not_use() {
        std::thread::spawn(|| {
            assert!(restrict_to("100000-100001").unwrap_err().contains("none of the CPUs"));
            restrict_to(&cpus::allowed()[0].to_string()).unwrap();
            assert_eq!(std::thread::available_parallelism().unwrap().get(), 1);
        })
        .join()
        .unwrap();
    }
}
