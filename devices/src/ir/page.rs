//! A block or a slot outside its device, in a form that is the same for every back end's layout and any number of ranks.
//!
//! A block's *page* has a record for each token, so it can be cut at any token. The record has, for each paged store,
//! the keys of all heads and then their values. A slot's page is one record, which has each per-sequence store in turn:
//! a convolution as `[input][channel]`, and a delta rule as `[value head][value column][key column]` in `f32`.
//!
//! Numbers keep the type that the device gave them, so a page comes back in every bit.

use std::ops::Range;

use crate::{BlockId, DType, SlotId, Spread, State, Store, StoreId};

/// Where a page lies on a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// The first `tokens` of a block, in every paged store.
    Block { block: BlockId, tokens: usize },
    /// A slot, in every per-sequence store.
    Slot(SlotId),
}

/// The type of a number in a page. It is little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Number {
    /// A float.
    Float(DType),
    /// A signed integer of so many bytes.
    Integer(usize),
}

/// The types in which a device keeps its stores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoreTypes {
    /// Of keys and values.
    pub cell: Number,
    /// Each head's key and each head's value follows a scale in `f32`.
    pub scaled: bool,
    /// Of a convolution's inputs.
    pub convolution: DType,
}

/// What the pages of some stores hold.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PageFormat {
    /// A whole model's, or one rank's share of them.
    pub stores: Vec<Store>,
    /// The types of their numbers.
    pub types: StoreTypes,
}

/// One of a rank's stores, as a part of the model's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StorePart {
    /// The model's store.
    pub whole: StoreId,
    /// The rank's share of it.
    pub own: Store,
    /// The first KV head, or the first key head of a delta net, that the rank holds.
    pub first_head: usize,
}

/// Which bytes of a model's pages are one rank's.
#[derive(Clone, Debug)]
pub struct PageShare {
    token: Runs,
    slot: Runs,
    /// Which of a block's tokens.
    spread: Spread,
}

/// The parts of a record that make a rank's record, in order.
#[derive(Clone, Debug)]
struct Runs {
    record_bytes: usize,
    runs: Vec<Range<usize>>,
}

const F32: Number = Number::Float(DType::F32);

impl Place {
    fn records(self) -> usize {
        match self {
            Place::Block { tokens, .. } => tokens,
            Place::Slot(_) => 1,
        }
    }
}

impl Number {
    /// Its size.
    pub fn bytes(self) -> usize {
        match self {
            Number::Float(dtype) => dtype.bytes(),
            Number::Integer(bytes) => bytes,
        }
    }

    /// Without an early exit, so that the loops become vector code.
    fn are_finite(self, bytes: &[u8]) -> bool {
        let halves = |exponent: u16| {
            bytes.as_chunks().0.iter().fold(true, |all, &x| all & (u16::from_le_bytes(x) & exponent != exponent))
        };
        match self {
            Number::Float(DType::F32) => {
                bytes.as_chunks().0.iter().fold(true, |all, &x| all & f32::from_le_bytes(x).is_finite())
            }
            Number::Float(DType::F16) => halves(0x7c00),
            Number::Float(DType::BF16) => halves(0x7f80),
            Number::Integer(_) => true,
        }
    }
}

impl StoreTypes {
    /// Floats of one type, without scales.
    pub fn plain(dtype: DType) -> Self {
        Self { cell: Number::Float(dtype), scaled: false, convolution: dtype }
    }

    /// The bytes of one head's key or value, with its scale.
    pub fn line_bytes(self, width: usize) -> usize {
        usize::from(self.scaled) * F32.bytes() + width * self.cell.bytes()
    }

    /// What one store adds to a record.
    pub fn record_bytes(self, store: Store) -> usize {
        self.fields(store).into_iter().map(|(number, count)| count * number.bytes()).sum()
    }

    /// A store's part of a record, as runs of numbers.
    fn fields(self, store: Store) -> Vec<(Number, usize)> {
        match store {
            Store::Paged(heads) if self.scaled => [(F32, 1), (self.cell, heads.width)].repeat(2 * heads.kv),
            Store::Paged(heads) => vec![(self.cell, 2 * heads.kv * heads.width)],
            Store::PerSequence(state @ State::Convolution { .. }) => {
                vec![(Number::Float(self.convolution), state.numbers())]
            }
            Store::PerSequence(state @ State::Delta(_)) => vec![(F32, state.numbers())],
        }
    }

    /// A rank's bytes among those that `whole` adds to a record.
    fn runs(self, whole: Store, part: StorePart) -> Vec<Range<usize>> {
        // The rank's heads, in a row of heads of `bytes` each that begins at `start`.
        let heads = |start: usize, count: usize, bytes: usize| {
            start + part.first_head * bytes..start + (part.first_head + count) * bytes
        };
        match (whole, part.own) {
            (Store::Paged(all), Store::Paged(own)) => {
                let line = self.line_bytes(all.width);
                vec![heads(0, own.kv, line), heads(all.kv * line, own.kv, line)]
            }
            (
                Store::PerSequence(State::Convolution { heads: all, taps }),
                Store::PerSequence(State::Convolution { heads: own, .. }),
            ) => {
                let number = self.convolution.bytes();
                let key = all.key_width * number;
                let values = all.group() * all.value_width * number;
                let input = |start: usize| {
                    let queries = heads(start, own.key, key);
                    let keys = heads(start + all.key * key, own.key, key);
                    [queries, keys, heads(start + 2 * all.key * key, own.key, values)]
                };
                (0..taps - 1).flat_map(|row| input(row * all.channels() * number)).collect()
            }
            (Store::PerSequence(State::Delta(all)), Store::PerSequence(State::Delta(own))) => {
                vec![heads(0, own.key, self.record_bytes(whole) / all.key)]
            }
            (whole, own) => unreachable!("{own:?} is no share of {whole:?}"),
        }
    }
}

impl PageFormat {
    /// The bytes of one token's record.
    pub fn token_bytes(&self) -> usize {
        self.stores_of(true).map(|store| self.types.record_bytes(store)).sum()
    }

    /// The bytes of a slot's page.
    pub fn slot_bytes(&self) -> usize {
        self.stores_of(false).map(|store| self.types.record_bytes(store)).sum()
    }

    /// Whether a page of a block, or else of a slot, has no NaN and no infinity. It must be of whole records.
    pub fn is_finite(&self, page: &[u8], of_block: bool) -> bool {
        let fields: Vec<_> = self.stores_of(of_block).flat_map(|store| self.types.fields(store)).collect();
        let mut rest = page;
        for &(number, count) in fields.iter().cycle() {
            let Some(run) = rest.split_off(..count * number.bytes()) else { break };
            if !number.are_finite(run) {
                return false;
            }
        }
        rest.is_empty()
    }

    /// The share of a rank that holds `parts` of these stores, for its `spread` of the positions.
    pub fn share(&self, parts: &[StorePart], spread: Spread) -> PageShare {
        let runs = |paged: bool, record_bytes: usize| {
            let mut runs = Vec::new();
            for &part in parts.iter().filter(|part| part.own.paged().is_some() == paged) {
                let before = self.stores[..part.whole.index()].iter().filter(|store| store.paged().is_some() == paged);
                let start: usize = before.map(|&store| self.types.record_bytes(store)).sum();
                let own = self.types.runs(self.stores[part.whole.index()], part);
                runs.extend(own.into_iter().map(|run| start + run.start..start + run.end));
            }
            Runs { record_bytes, runs }
        };
        PageShare { token: runs(true, self.token_bytes()), slot: runs(false, self.slot_bytes()), spread }
    }

    fn stores_of(&self, paged: bool) -> impl Iterator<Item = Store> {
        self.stores.iter().copied().filter(move |store| store.paged().is_some() == paged)
    }
}

impl PageShare {
    /// The size of the model's page of `place`.
    pub fn whole_bytes(&self, place: Place) -> usize {
        place.records() * self.runs(place).record_bytes
    }

    /// What the rank's device calls `place`. Its blocks have only the tokens that it holds.
    pub fn own_place(&self, place: Place) -> Place {
        match place {
            Place::Block { block, tokens } => Place::Block { block, tokens: self.spread.held(tokens) },
            Place::Slot(_) => place,
        }
    }

    /// The size of the rank's page.
    pub fn own_bytes(&self, place: Place) -> usize {
        self.own_place(place).records() * self.runs(place).runs.iter().map(Range::len).sum::<usize>()
    }

    /// Cuts the rank's page out of the model's.
    pub fn take(&self, place: Place, whole: &[u8], own: &mut Vec<u8>) {
        own.clear();
        for run in self.in_page(place) {
            own.extend_from_slice(&whole[run]);
        }
    }

    /// Puts the rank's page into the model's.
    pub fn put(&self, place: Place, mut own: &[u8], whole: &mut [u8]) {
        for run in self.in_page(place) {
            let bytes;
            (bytes, own) = own.split_at(run.len());
            whole[run].copy_from_slice(bytes);
        }
    }

    fn in_page(&self, place: Place) -> impl Iterator<Item = Range<usize>> {
        let Runs { record_bytes, runs } = self.runs(place);
        let spread = if let Place::Block { .. } = place { self.spread } else { Spread::NONE };
        let starts = (0..spread.held(place.records())).map(move |own| spread.position(own) * record_bytes);
        starts.flat_map(move |start| runs.iter().map(move |run| start + run.start..start + run.end))
    }

    fn runs(&self, place: Place) -> &Runs {
        match place {
            Place::Block { .. } => &self.token,
            Place::Slot(_) => &self.slot,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DeltaHeads, Heads};

    const BLOCK: Place = Place::Block { block: BlockId(0), tokens: 2 };
    const SLOT: Place = Place::Slot(SlotId(0));

    fn stores(heads: usize) -> Vec<Store> {
        let delta = DeltaHeads { key: heads, value: 2 * heads, key_width: 1, value_width: 1 };
        vec![
            Store::PerSequence(State::Convolution { heads: delta, taps: 2 }),
            Store::Paged(Heads { query: heads, kv: heads, width: 2 }),
            Store::PerSequence(State::Delta(delta)),
        ]
    }

    #[test]
    fn a_rank_takes_its_own_heads_of_every_store_and_puts_them_back() {
        let format = PageFormat { stores: stores(2), types: StoreTypes::plain(DType::F32) };
        let part = |(index, own)| StorePart { whole: StoreId::new(index), own, first_head: 1 };
        let parts = Vec::from_iter(stores(1).into_iter().enumerate().map(part));
        let odd = Spread { ranks: 2, place: 1 };
        for (place, spread, numbers) in [
            (BLOCK, Spread::NONE, &[2, 3, 6, 7, 10, 11, 14, 15][..]),
            (BLOCK, odd, &[10, 11, 14, 15]),
            (SLOT, odd, &[1, 3, 6, 7, 10, 11]),
        ] {
            let second = format.share(&parts, spread);
            let whole = Vec::from_iter((0..second.whole_bytes(place)).map(|byte| byte as u8 / 4));
            let mut own = Vec::new();
            second.take(place, &whole, &mut own);
            assert_eq!(own.len(), second.own_bytes(place));
            assert!(own.iter().step_by(4).eq(numbers));

            let mut back = vec![0; whole.len()];
            second.put(place, &own, &mut back);
            assert!(back.into_iter().eq(whole.iter().map(|number| number * u8::from(numbers.contains(number)))));
        }
    }

    #[test]
    fn a_page_is_finite_unless_one_of_its_floats_is_not() {
        let scaled = StoreTypes { cell: Number::Integer(2), scaled: true, convolution: DType::F32 };
        for (types, floats) in [(scaled, 8), (StoreTypes::plain(DType::F16), 8), (StoreTypes::plain(DType::BF16), 8)] {
            let format = PageFormat { stores: stores(2), types };
            let spoilt = |word: &usize| {
                let mut page = vec![0; 2 * format.token_bytes()];
                page[4 * word..][..4].fill(0xff);
                !format.is_finite(&page, true)
            };
            assert_eq!((0..format.token_bytes() / 2).filter(spoilt).count(), floats, "{types:?}");
            assert!(format.is_finite(&vec![1; format.slot_bytes()], false));
            assert!(!format.is_finite(&vec![0xff; format.slot_bytes()], false));
        }
    }
}
