//! The flags behind the prefix cache's second tier and [`TransferSettings`].

use std::time::Duration;

use clap::Args;
use jumar::{Settings, TransferSettings};
use serde_json::Value;

use super::notes::Notes;
use super::values::{self, Object, set, timeout};
use super::{Environment, members};

/// vLLM's connectors that move a prompt's cache from one server to another. Jumar's own protocol stands in for each.
const CONNECTORS: &[&str] =
    &["MooncakeConnector", "MooncakeConnectorV1", "MooncakeHybridConnector", LAYERWISE, "NixlConnector"];
const LAYERWISE: &str = "MooncakeLayerwiseConnector";

/// The variables that give this host's address, and those that say how long a prompt's cache waits. The first wins.
const ADDRESS_VARIABLES: &[&str] = &["VLLM_NIXL_SIDE_CHANNEL_HOST", "VLLM_HOST_IP", "HCCL_IF_IP"];
const LIFETIME_VARIABLES: &[&str] = &["VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT", "VLLM_NIXL_ABORT_REQUEST_TIMEOUT"];

/// Where the cache goes beyond the device.
#[derive(Args, Debug)]
#[command(next_help_heading = "The cache beyond the device")]
pub struct TransferArgs {
    /// Keep a second tier of the prefix cache in so much host memory, for each replica [default: 0, which keeps none]
    #[arg(long, value_name = "GIB", value_parser = tier_bytes)]
    kv_offloading_size: Option<usize>,
    /// Split prefill from decode: '{"kv_connector": "MooncakeConnectorV1", "kv_role": "kv_producer"}', or kv_consumer or kv_both, with kv_ip, kv_port and kv_buffer_size
    #[arg(long, value_name = "JSON", value_parser = config)]
    kv_transfer_config: Option<Object>,
    /// Compute a prompt here if its peer takes longer than this over one block [default: 10]
    #[arg(long, value_name = "SECONDS", value_parser = timeout, requires = "kv_transfer_config")]
    kv_transfer_timeout: Option<Duration>,
    /// How long a prompt's cache waits for its decoder [default: 480]
    #[arg(long, value_name = "SECONDS", value_parser = timeout, requires = "kv_transfer_config")]
    kv_transfer_lifetime: Option<Duration>,
}

impl TransferArgs {
    /// Writes the flags and their variables over `settings`, and adds to `notes` what became of them.
    pub fn apply(
        &self,
        settings: &mut Settings,
        variables: &Environment,
        router_rank: Option<usize>,
        notes: &mut Notes,
    ) -> Result<(), String> {
        settings.cache.host_bytes = self.kv_offloading_size.filter(|&bytes| bytes > 0);
        let Some(config) = self.config() else { return Ok(()) };
        let mut transfer = TransferSettings::default();
        transfer.key = variables.get("JUMAR_CLUSTER_KEY").map(Into::into);
        let first_set = |names: &[&'static str]| names.iter().find_map(|&name| Some((name, variables.get(name)?)));
        if let Some((name, seconds)) = first_set(LIFETIME_VARIABLES) {
            transfer.lifetime = timeout(seconds).map_err(|expected| format!("{name}: {expected}"))?;
            notes.translations.push(format!("{name} became --kv-transfer-lifetime {seconds}"));
        }
        set(&mut transfer.lifetime, self.kv_transfer_lifetime);
        set(&mut transfer.stall_timeout, self.kv_transfer_timeout);

        let has = |key: &str| config.get(key).is_some_and(|value| !value.is_null());
        if !has("kv_connector") || !has("kv_role") {
            return Err("--kv-transfer-config needs a kv_connector, such as MooncakeConnectorV1, and a kv_role".into());
        }
        for (key, value) in config.iter().filter(|(key, _)| has(key)) {
            let note =
                member(key, value, &mut transfer).map_err(|cause| format!("--kv-transfer-config {key}: {cause}"))?;
            notes.warnings.extend(note.map(|note| format!("--kv-transfer-config {key} {note}")));
        }
        if let Some((name, address)) = first_set(ADDRESS_VARIABLES).filter(|_| transfer.hands_over && !has("kv_ip")) {
            member("kv_ip", &address.into(), &mut transfer).map_err(|cause| format!("{name}: {cause}"))?;
            notes.translations.push(format!("{name} became kv_ip {address} in --kv-transfer-config"));
        }
        // The engine adds its first replica's number, but an independent server has only replica 0.
        if let Some(rank) = router_rank.filter(|_| settings.parallel.cluster.is_none() && transfer.port != 0) {
            let port = u16::try_from(usize::from(transfer.port) + rank);
            transfer.port = port.map_err(|_| "kv_port and --data-parallel-rank add up to no port")?;
        }
        settings.transfer = Some(transfer);
        Ok(())
    }

    /// Whether [`Self::apply`] sees to this variable.
    pub fn reads(&self, name: &str) -> bool {
        self.config().is_some() && ADDRESS_VARIABLES.iter().chain(LIFETIME_VARIABLES).any(|&known| known == name)
    }

    fn config(&self) -> Option<&Object> {
        self.kv_transfer_config.as_ref().filter(|config| !config.is_empty())
    }
}

/// Reads one member of `--kv-transfer-config`, and says so if it does not do what it does in vLLM.
fn member(key: &str, value: &Value, transfer: &mut TransferSettings) -> Result<Option<&'static str>, String> {
    let text = members::text(value);
    match (key, text.as_str()) {
        ("kv_connector", LAYERWISE) => {
            return Ok(Some("is pulled from here, not pushed: use a router that calls the prefill server first"));
        }
        ("kv_connector", name) if CONNECTORS.contains(&name) => {}
        ("kv_connector", _) => {
            return Err(format!(
                "expected one of {}, not {value}; there is no outside store, but see --kv-offloading-size",
                CONNECTORS.join(", ")
            ));
        }
        ("kv_role", "kv_producer") => transfer.takes_over = false,
        ("kv_role", "kv_consumer") => transfer.hands_over = false,
        ("kv_role", "kv_both") | ("kv_load_failure_policy", "recompute") => {}
        ("kv_role", _) => return Err(format!("expected kv_producer, kv_consumer or kv_both, not {value}")),
        ("kv_ip", text) => {
            transfer.address = text.parse().map_err(|_| format!("expected an IP address, not {value}"))?
        }
        ("kv_port", text) => transfer.port = text.parse().map_err(|_| format!("expected a port, not {value}"))?,
        ("kv_buffer_size", text) => transfer.buffer_bytes = Some(values::count(text)?),
        ("kv_load_failure_policy", _) => return Ok(Some("has no effect here: a failed transfer is always recomputed")),
        ("kv_connector_extra_config", _) => {
            return Ok(Some("has no effect here: a server need not know its peers' sizes"));
        }
        _ => return Ok(Some("has no effect here")),
    }
    Ok(None)
}

/// Launch lines write `None` for a flag that is not used.
fn is_unset(text: &str) -> bool {
    matches!(text.trim(), "" | "None")
}

fn config(text: &str) -> Result<Object, String> {
    if is_unset(text) { Ok(Object::new()) } else { values::object(text) }
}

fn tier_bytes(text: &str) -> Result<usize, String> {
    if is_unset(text) { Ok(0) } else { values::gibibytes(text) }
}
