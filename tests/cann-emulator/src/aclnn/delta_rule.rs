//! The gated delta rule for a few tokens of each sequence, with its states in slots.

use super::prelude::*;
use crate::math::{add_scaled, dot, scramble};

const MAX_TOKENS: i64 = 8;

operators! { call;
    aclnnRecurrentGatedDeltaRule, aclnnRecurrentGatedDeltaRuleGetWorkspaceSize(
        query, key, value, beta, state, lengths, slots, log_decay, gk, accepted, scale: f32, out
    ) => {
        call.absent(&named!(gk))?;
        let rule = DeltaRule::new(call, [query, key, value, beta, state, lengths, slots, log_decay, accepted, out])?;
        call.needs_scratch(0);
        let pool = [rule.state.clone()];
        let slots = rule.slots.clone();
        call.kernel(move |memory| rule.run(memory, scale))?.within_rows(&pool, move |memory| memory.integers(&slots))
    };
}

struct DeltaRule {
    query: Operand,
    key: Operand,
    value: Operand,
    beta: Operand,
    /// `[slots, value heads, value size, key size]`.
    state: Operand,
    lengths: Operand,
    /// Where the state after each token goes.
    slots: Operand,
    log_decay: Option<Operand>,
    accepted: Option<Operand>,
    out: Operand,
}

/// The kernel checks no value, so one outside its documented range is a fault here. NaN passes, and spreads.
fn within(memory: &Memory, operand: &Operand, low: f32, high: f32) -> Result<Vec<f32>> {
    let values = memory.floats(operand);
    let outside = values.iter().find(|&&value| value < low || value > high).copied();
    outside
        .map_or(Ok(values), |value| Err(error!(CORE_FAULT, "{} holds {value}, outside {low} to {high}", operand.name)))
}

impl DeltaRule {
    fn new(call: &mut Call, handles: [Handle; 10]) -> Result<Self> {
        let [query, key, value, beta, state, lengths, slots, log_decay, accepted, out] = handles;
        let query = call.input("query", query, &[BF16])?;
        let value = call.input("value", value, &[BF16])?;
        let [tokens, key_heads, key_size] = query.shape()?;
        let [_, heads, value_size] = value.shape()?;
        check!(tokens > 0, "there are no tokens");
        check!(
            (1..=256).contains(&heads) && heads.is_multiple_of(key_heads),
            "{heads} value heads must be at most 256, and a multiple of the {key_heads} key heads"
        );
        check!([key_size, value_size].iter().all(|size| (1..=512).contains(size)), "head sizes go up to 512");
        let state =
            call.output("stateRef", state, if call.release >= Release::V9_2 { &[BF16, F32] } else { &[BF16] })?;
        let [capacity, ..] = state.shape::<4>()?;
        check!(tokens <= capacity, "stateRef has {capacity} slots, fewer than the {tokens} tokens");
        let state = state.shaped(&[capacity, heads, value_size, key_size])?;
        let state = if call.release >= Release::V9_1 { state } else { state.contiguous()? };
        check!(state.strides[2..] == [key_size, 1], "only the first two dimensions of stateRef may have gaps");
        let lengths = call.input("actualSeqLengths", lengths, &[I32])?;
        let [batch] = lengths.shape()?;
        let value = value.shaped(&[tokens, heads, value_size])?;
        Ok(Self {
            key: call.input("key", key, &[BF16])?.shaped(&query.dims)?,
            beta: call.input("beta", beta, &[BF16])?.shaped(&[tokens, heads])?,
            slots: call.input("ssmStateIndices", slots, &[I32])?.shaped(&[tokens])?,
            log_decay: call.optional("g", log_decay, &[F32], &[tokens, heads])?,
            accepted: call.optional("numAcceptedTokens", accepted, &[I32], &[batch])?,
            out: call.output_like("out", out, &value)?,
            query,
            value,
            state,
            lengths,
        })
    }

    /// Each sequence's rows, and the row whose slot it starts from. They come shuffled, as cores run them at once.
    fn sequences(&self, memory: &Memory) -> Result<Vec<(std::ops::Range<usize>, usize)>> {
        let lengths = memory.integers(&self.lengths);
        let accepted = self.accepted.as_ref().map_or(vec![1; lengths.len()], |accepted| memory.integers(accepted));
        let mut sequences = Vec::new();
        let mut end = 0;
        for (length, accepted) in lengths.into_iter().zip(accepted) {
            require!((1..=MAX_TOKENS).contains(&length), CORE_FAULT, "a length is {length}, outside 1 to {MAX_TOKENS}");
            require!((1..=length).contains(&accepted), CORE_FAULT, "{accepted} of {length} tokens are accepted");
            sequences.push((end..end + length as usize, end + accepted as usize - 1));
            end += length as usize;
        }
        require!(end == self.query.dims[0], CORE_FAULT, "the lengths add up to {end}, not {}", self.query.dims[0]);
        sequences.sort_unstable_by_key(|(rows, _)| scramble(end, rows.start));
        Ok(sequences)
    }

    fn run(&self, memory: &Memory, scale: f32) -> Result {
        let [capacity, heads, value_size, key_size] = self.state.shape()?;
        let key_heads = self.query.dims[1];
        let queries = within(memory, &self.query, -1.0, 1.0)?;
        let keys = within(memory, &self.key, -1.0, 1.0)?;
        let betas = within(memory, &self.beta, 0.0, 1.0)?;
        let log_decays = self.log_decay.as_ref().map(|g| within(memory, g, f32::NEG_INFINITY, 0.0)).transpose()?;
        let slots = memory.integers(&self.slots).into_iter().map(|slot| self.slots.index_below(slot, capacity));
        let slots = slots.collect::<Result<Vec<_>>>()?;
        let dtype = self.state.dtype;
        let mut values = memory.floats(&self.value);
        for (rows, origin) in self.sequences(memory)? {
            for head in 0..heads {
                let offset =
                    |row: usize| (slots[row] * self.state.strides[0] + head * self.state.strides[1]) * dtype.size();
                let stored = &memory.raw(&self.state)[offset(origin)..][..value_size * key_size * dtype.size()];
                let mut state = dtype.floats(stored);
                for row in rows.clone() {
                    let at = row * heads + head;
                    let start = (row * key_heads + head / (heads / key_heads)) * key_size;
                    let (query, key) = (&queries[start..][..key_size], &keys[start..][..key_size]);
                    let decay = log_decays.as_ref().map_or(1.0, |log_decays| log_decays[at].exp());
                    for (line, value) in state.chunks_mut(key_size).zip(&mut values[at * value_size..]) {
                        line.iter_mut().for_each(|element| *element *= decay);
                        let correction = betas[at] * (*value - dot(line, key));
                        add_scaled(line, correction, key);
                        *value = dot(line, query) * scale;
                    }
                    memory.write(&self.state, offset(row), &dtype.encode_floats(&state));
                }
            }
        }
        memory.put_floats(&self.out, &values);
        Ok(())
    }
}
