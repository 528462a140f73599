//! Whether a model would fit its devices, by the same sums that a start does.

use jumar_devices::{Capabilities, Encoding, Grouping, InputScale, Memory, Program, Rank, Role, Tensor};
use jumar_models::Model;

use crate::runtime::sizing::{self, Pools, StateDemand, bytes};
use crate::{Result, Settings};

/// A model on devices that are empty.
pub(super) struct Fit<'a> {
    pub model: &'a Model,
    pub settings: &'a Settings,
    pub capabilities: &'a Capabilities,
    /// The bytes that one rank has.
    pub memory: usize,
}

impl Fit<'_> {
    /// A row for each rank, and a verdict from the one with the least room.
    pub fn describe(&self, ranks: &[Rank], programs: &[Program]) -> Result<Vec<String>> {
        let block_size =
            self.settings.cache.block_size.unwrap_or(self.capabilities.block_size_for(&programs[0].stores));
        let footprint = self.capabilities.footprint;
        let states = StateDemand::new(self.settings, &programs[0], footprint);
        // A model without recurrent state does without the last two columns.
        let columns = if states.slot_bytes > 0 { 8 } else { 6 };
        let row = |cells: [&str; 8]| cells.map(|cell| format!("{cell:>12}"))[..columns].concat();
        let mut lines = vec![
            "Memory of each rank (operator workspaces come on top):".to_owned(),
            row(["replica", "rank", "weights", "arena", "KV cache", "KV tokens", "states", "snapshots"]),
        ];
        let mut all_pools = Vec::new();
        for (rank, program) in ranks.iter().zip(programs) {
            let weights = self.weight_bytes(program)?;
            let pools = self.pools(program, weights, block_size);
            let Pools { blocks, slots } = pools.as_ref().copied().unwrap_or_default();
            let tokens = blocks * block_size;
            let slot_bytes = footprint.slot_bytes(&program.stores);
            lines.push(row([
                &rank.replica.to_string(),
                &rank.shard.to_string(),
                &bytes(weights).to_string(),
                &bytes(program.arena_bytes()).to_string(),
                &bytes(tokens * footprint.token_bytes(&program.stores)).to_string(),
                &tokens.to_string(),
                &bytes(slots.working * slot_bytes).to_string(),
                &bytes(slots.snapshots * slot_bytes).to_string(),
            ]));
            all_pools.push(pools);
        }
        let least = all_pools.into_iter().reduce(|least, pools| Ok(least?.common(pools?))).expect("there is a rank");
        let verdict = least.and_then(|Pools { blocks, slots }| {
            let length = sizing::max_model_len(self.settings, block_size, blocks, self.model.context())?;
            lines.extend(states.describe(slots).map(|description| format!("Recurrent state: {description}.")));
            lines.extend(states.shortfalls(slots).into_iter().map(|shortfall| shortfall + "."));
            Ok(format!(
                "It fits: each replica caches {} tokens, and a sequence may have {length}.",
                blocks * block_size
            ))
        });
        lines.push(verdict.unwrap_or_else(|refusal| format!("It does not fit: {refusal}.")));
        Ok(lines)
    }

    /// A GGUF file lists every encoding. A config tells no more than the width of the layers' projections, so the rest count as floats.
    fn weight_bytes(&self, program: &Program) -> Result<usize> {
        let listed = self.model.listed_weights()?;
        let encoding = |part: &Tensor| {
            if let Some(listed) = &listed {
                return Ok(listed.encoding(part)?);
            }
            Ok(match (self.model.quantized_bits(), part.role) {
                (Some(bits), Role::Linear | Role::Expert) => Encoding::Integer {
                    bits: bits as u8,
                    group: Grouping::Row,
                    zero_points: false,
                    input: InputScale::Dynamic,
                },
                _ => Encoding::Float(program.dtype),
            })
        };
        program.weights.iter().map(|weight| sizing::weight_bytes(weight, self.capabilities, encoding)).sum()
    }

    fn pools(&self, program: &Program, weights: usize, block_size: usize) -> Result<Pools> {
        let total = self.memory;
        sizing::check_fit(weights, program, Memory { free: total, total }, self.capabilities)?;
        let loaded = Memory { free: total.saturating_sub(weights + program.arena_bytes()), total };
        sizing::pools(self.settings, program, block_size, self.model.context(), loaded, self.capabilities)
    }
}
