//! Whether a model would fit its devices, by the same sums that a start does.

use std::collections::{BTreeMap, BTreeSet};

use jumar_devices::{Capabilities, Memory, Program, Rank, Tensor};
use jumar_models::Model;

use crate::runtime::sizing::{self, Pools, StateDemand, bytes};
use crate::{Result, Settings};

/// A model on devices that are empty.
pub(super) struct Fit<'a> {
    pub model: &'a Model,
    /// A program with all its layers.
    pub whole: &'a Program,
    pub settings: &'a Settings,
    pub capabilities: &'a Capabilities,
    /// The bytes that one rank has.
    pub memory: usize,
}

impl Fit<'_> {
    /// A row for each rank, and a verdict from the one with the least room.
    pub fn describe(&self, ranks: &[Rank], programs: &[Program]) -> Result<Vec<String>> {
        let block_size = sizing::block_size(self.settings, self.capabilities, self.whole);
        let footprint = self.capabilities.footprint;
        let fullest = programs.iter().max_by_key(|program| footprint.slot_bytes(&program.stores));
        let states = StateDemand::new(self.settings, fullest.expect("there is a rank"), footprint);
        let has_stages = self.settings.parallel.pipeline_parallel > 1;
        // A model without recurrent state does without the last three columns.
        let columns = if states.slot_bytes > 0 { 9 } else { 6 };
        let row = |cells: [&str; 9]| cells.map(|cell| format!("{cell:>12}"))[..columns].concat();
        let mut lines = vec![
            "Memory of each rank (operator workspaces come on top):".to_owned(),
            row([
                "replica",
                if has_stages { "stage.rank" } else { "rank" },
                "weights",
                "arena",
                "KV cache",
                "KV tokens",
                "states",
                "snapshots",
                "scratch",
            ]),
        ];
        let encoding = self.model.encodings()?;
        let mut conversions: BTreeMap<String, BTreeSet<&str>> = BTreeMap::new();
        let mut all_pools = Vec::new();
        for (rank, program) in ranks.iter().zip(programs) {
            let mut weights = 0;
            for weight in &program.weights {
                let encodings = weight.parts.iter().map(|part| encoding(&part.stored(0..part.rows.len())));
                let encodings = encodings.collect::<Result<Vec<_>, _>>()?;
                weights += footprint.weight_bytes(weight, &encodings);
                for conversion in footprint.conversions(weight, &encodings) {
                    conversions.entry(conversion).or_default().insert(weight.name);
                }
            }
            let pools = self.pools(program, weights, block_size);
            let Pools { blocks, slots, .. } = pools.as_ref().copied().unwrap_or_default();
            let tokens = blocks * block_size;
            let slot_bytes = footprint.slot_bytes(&program.stores);
            lines.push(row([
                &rank.replica.to_string(),
                &if has_stages { format!("{}.{}", rank.stage, rank.shard) } else { rank.shard.to_string() },
                &bytes(weights).to_string(),
                &bytes(program.arena_bytes()).to_string(),
                &bytes(footprint.cache_bytes(program, tokens)).to_string(),
                &if footprint.token_bytes(&program.stores) > 0 { tokens.to_string() } else { "any".to_owned() },
                &bytes(slots.working * slot_bytes).to_string(),
                &bytes(slots.snapshots * slot_bytes).to_string(),
                &bytes(footprint.scratch_bytes(program)).to_string(),
            ]));
            all_pools.push(pools);
        }
        let sampler = sizing::sampler_bytes(self.settings, self.whole, footprint);
        lines.extend((sampler > 0).then(|| format!("Sampling: {} on the rank that samples.", bytes(sampler))));
        for (conversion, weights) in conversions {
            lines.push(format!("Converted in {}: {conversion}.", Vec::from_iter(weights).join(", ")));
        }
        let least = all_pools.into_iter().reduce(|least, pools| Ok(least?.common(pools?))).expect("there is a rank");
        let verdict = least.and_then(|Pools { blocks, slots, pictures }| {
            let length = sizing::max_model_len(self.settings, block_size, blocks, self.model.context())?;
            if programs[0].tower.is_some() {
                let size = bytes(sizing::shelf_bytes(&programs[0], pictures, footprint));
                lines.push(format!("Pictures: {size} for {pictures} tokens."));
            }
            lines.extend(states.describe(slots).map(|description| format!("Recurrent state: {description}.")));
            lines.extend(states.shortfalls(slots).into_iter().map(|shortfall| shortfall + "."));
            let tier = sizing::tier_size(self.settings, &self.model.graph().stores, block_size, footprint);
            lines.extend(tier.map(|tier| format!("Second tier: {}.", sizing::describe_tier(tier, block_size, blocks))));
            Ok(format!(
                "It fits: each replica caches {} tokens, and a sequence may have {length}.",
                blocks * block_size
            ))
        });
        lines.push(verdict.unwrap_or_else(|refusal| format!("It does not fit: {refusal}.")));
        Ok(lines)
    }

    fn pools(&self, program: &Program, weights: usize, block_size: usize) -> Result<Pools> {
        let empty = Memory { free: self.memory, total: self.memory };
        sizing::estimate(self.settings, program, (weights, self.model.context()), block_size, empty, self.capabilities)
    }
}

/// Whether a start would keep the vision tower, if any, on ranks with so much `memory`.
pub(super) fn affords_tower(
    model: &Model,
    settings: &Settings,
    programs: &[Program],
    device: &Capabilities,
    memory: usize,
) -> Result<bool> {
    let empty = Memory { free: memory, total: memory };
    let encoding = model.encodings()?;
    let encoding = |part: &Tensor| Ok(encoding(&part.stored(0..part.rows.len()))?);
    for program in programs {
        let sizes = program.weights.iter().map(|weight| sizing::weight_bytes(weight, device, encoding));
        if !sizing::affords_tower(settings, program, (sizes.sum::<Result<_>>()?, model.context()), empty, device) {
            return Ok(false);
        }
    }
    Ok(true)
}
