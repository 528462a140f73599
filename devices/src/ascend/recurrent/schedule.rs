//! How a step's spans become calls of operators. It is worked out once, on the host, and serves all layers.
//!
//! A recording keeps the addresses and the lengths of the lists that it read. So in a decode step those depend on
//! the shape alone, and in any step those of the convolution do.

use std::iter::{repeat, repeat_n};
use std::ops::Range;

use super::lists::{LIST_ALIGNMENT, List, Lists, Pick};
use crate::{Error, Result, Shape, Step};

/// The rows of a chunk.
pub const CHUNK: usize = 64;
/// The most rows of a span in CANN's operator. Up to here, a launch for each row is also cheaper than a chunk.
pub const SHORT: usize = 8;

/// What a schedule must keep to.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub taps: usize,
    /// The most spans in a step.
    pub spans: usize,
    /// The scheduler's slots. The one after them stays zero, and the next is for padding.
    pub slots: usize,
    /// The rows of a pool from one slot to the next.
    pub layers: usize,
    /// The most rows in a call of CANN's operator, or zero if that is not used.
    pub stock_rows: usize,
    pub tokens: Room,
    pub chunks: Room,
}

/// What the scratch has room for in one [`Form`].
#[derive(Clone, Copy, Debug)]
pub struct Room {
    /// The states of a [`Group`].
    pub states: usize,
    /// The stretches of a [`Wave`]; at least `states`.
    pub stretches: usize,
}

/// How the composed rule takes a state through a *stretch* of rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// A stretch is one row.
    Tokens,
    /// A stretch has up to [`CHUNK`] rows, and ends early at a save.
    Chunks,
}

/// All that the recurrent ops do in one step.
#[derive(Debug, Default)]
pub struct Schedule {
    pub lists: Lists,
    /// The rows that no span has, and that the delta rule does not compute.
    pub padding: Range<usize>,
    pub windows: Windows,
    /// The slots of the delta rule to copy first, from and to, because CANN's operator works in place.
    pub copies: Vec<[usize; 2]>,
    pub stock_calls: Vec<StockCall>,
    pub groups: Vec<Group>,
}

/// The convolution reads a table of the step's rows, followed by the rows that each span's slot remembers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Windows {
    /// Each span's slot.
    pub from: List,
    /// For each row, the table's rows under its taps.
    pub taps: List,
    /// For each save, the table's rows that it keeps.
    pub tails: List,
    /// Each save's slot.
    pub to: List,
    /// The lists have room for any step of this shape, and this step uses so many spans.
    pub spans: usize,
    /// And so many saves.
    pub saves: usize,
}

/// Short spans for CANN's operator.
#[derive(Debug)]
pub struct StockCall {
    pub rows: Pick,
    pub lengths: List,
    /// Where the state after each row is written. A span starts from the slot of its first.
    pub slots: List,
}

/// Spans whose states are taken out of the pool together, those with the most stretches first.
#[derive(Debug)]
pub struct Group {
    pub form: Form,
    pub from: List,
    pub waves: Vec<Wave>,
}

/// Consecutive rounds. What does not depend on a state is computed for all their stretches at once.
#[derive(Debug)]
pub struct Wave {
    /// The stretches' rows. A short stretch repeats its last, so that it never meets another sequence's numbers.
    pub rows: Pick,
    /// For chunks: 1 for each row, or 0 if it is such a repeat.
    pub counted: List,
    pub rounds: Vec<Round>,
}

/// The next stretch of each of a group's first spans.
#[derive(Debug)]
pub struct Round {
    /// Its stretches among the wave's.
    pub stretches: Range<usize>,
    /// Which of the group's states are saved afterwards, and where.
    pub saves: Option<(Pick, List)>,
}

/// A span, or a padding row of a decode step.
struct Lane {
    rows: Range<usize>,
    from: usize,
    /// The row after the last that each save has taken in, and its slot.
    saves: Vec<(usize, usize)>,
}

/// Some of a lane's rows, and the slot that is saved after them.
type Stretch = (Range<usize>, Option<usize>);

impl Form {
    pub fn rows(self) -> usize {
        match self {
            Self::Tokens => 1,
            Self::Chunks => CHUNK,
        }
    }
}

impl Limits {
    /// More than the lists of a step of `rows` can take: at worst, each row is a chunk with a few lists of its own.
    pub fn list_bytes(&self, rows: usize) -> usize {
        (rows + 1) * (2 * self.taps + 2 * CHUNK + 6 * LIST_ALIGNMENT) * size_of::<u32>()
    }

    fn zero_slot(&self) -> usize {
        self.slots
    }

    fn padding_slot(&self) -> usize {
        self.slots + 1
    }
}

impl Lane {
    fn all(step: &Step, shape: Shape, limits: &Limits) -> Vec<Self> {
        let spans = step.spans.iter().map(|span| Self {
            rows: span.rows.clone(),
            from: span.state.from.map_or(limits.zero_slot(), |slot| slot.index()),
            saves: span.state.saves.iter().map(|save| (span.rows.start + save.rows, save.slot.index())).collect(),
        });
        let slot = limits.padding_slot();
        let padding = (step.tokens.len()..shape.rows).filter(|_| shape.decode);
        spans.chain(padding.map(|row| Self { rows: row..row + 1, from: slot, saves: vec![(row + 1, slot)] })).collect()
    }

    fn saves_its_end(&self) -> bool {
        self.saves.last().is_some_and(|&(end, _)| end == self.rows.end)
    }

    /// A draft is saved after every row, so chunks would gain it nothing.
    fn form(&self) -> Form {
        if self.rows.len() < SHORT + self.saves.len().max(1) { Form::Tokens } else { Form::Chunks }
    }

    fn stretches(&self, form: Form) -> Vec<Stretch> {
        let mut saves = self.saves.iter().peekable();
        let mut stretches = Vec::new();
        let mut start = self.rows.start;
        while start < self.rows.end {
            let longest = self.rows.end.min(start + form.rows());
            let save = saves.next_if(|&&(end, _)| end <= longest);
            let end = save.map_or(longest, |&(end, _)| end);
            stretches.push((start..end, save.map(|&(_, slot)| slot)));
            start = end;
        }
        stretches
    }
}

impl Schedule {
    pub fn new(step: &Step, shape: Shape, limits: &Limits) -> Result<Self> {
        let lanes = Lane::all(step, shape, limits);
        if shape.decode && !lanes.iter().all(Lane::saves_its_end) {
            return Err(Error::Fault("a span of a decode step does not save its state".into()));
        }
        let computed = lanes.last().map_or(0, |lane| lane.rows.end);
        let mut schedule = Self { padding: computed..shape.rows, ..Self::default() };
        schedule.plan_windows(&lanes, shape, limits);

        let suits_stock = |lane: &Lane| lane.rows.len() <= SHORT.min(limits.stock_rows) && lane.saves_its_end();
        let (stock, composed): (Vec<_>, Vec<_>) = lanes.into_iter().partition(suits_stock);
        for lanes in runs(&stock, limits.stock_rows, |lane| lane.rows.len()) {
            schedule.plan_stock_call(lanes, limits);
        }
        for (form, room) in [(Form::Tokens, limits.tokens), (Form::Chunks, limits.chunks)] {
            let lanes = composed.iter().filter(|lane| lane.form() == form);
            let mut lanes: Vec<_> = lanes.map(|lane| (lane.from, lane.stretches(form))).collect();
            lanes.sort_by_key(|(_, stretches)| std::cmp::Reverse(stretches.len()));
            for lanes in lanes.chunks(room.states) {
                schedule.plan_group(form, lanes, room, limits.layers);
            }
        }
        Ok(schedule)
    }

    fn plan_windows(&mut self, lanes: &[Lane], shape: Shape, limits: &Limits) {
        let kept = limits.taps - 1;
        let [mut from, mut taps, mut tails, mut to] = [const { Vec::new() }; 4];
        for (index, lane) in lanes.iter().enumerate() {
            let remembered = shape.rows + index * kept;
            let inputs: Vec<usize> = (remembered..remembered + kept).chain(lane.rows.clone()).collect();
            // The padding's slot takes the fillers below, which may be some sequence's NaN.
            let slot = if lane.from == limits.padding_slot() { limits.zero_slot() } else { lane.from };
            from.push(slot * limits.layers);
            taps.extend(inputs.windows(limits.taps).flatten().copied());
            for &(end, slot) in &lane.saves {
                tails.extend_from_slice(&inputs[end - lane.rows.start..][..kept]);
                to.push(slot * limits.layers);
            }
        }
        taps.extend(self.padding.clone().flat_map(|row| repeat_n(row, limits.taps)));

        let room = |limit: usize| if shape.decode { shape.rows } else { shape.rows.min(limit) };
        let mut filled = |list: Vec<usize>, length: usize, filler: usize| {
            self.lists.indices(list.into_iter().chain(repeat(filler)).take(length))
        };
        let saves = to.len();
        let zeros = limits.zero_slot() * limits.layers;
        self.windows = Windows {
            from: filled(from, room(limits.spans), zeros),
            taps: filled(taps, shape.rows * limits.taps, 0),
            tails: filled(tails, room(limits.slots) * kept, 0),
            to: filled(to, room(limits.slots), limits.padding_slot() * limits.layers),
            spans: lanes.len(),
            saves,
        };
    }

    fn plan_stock_call(&mut self, lanes: &[Lane], limits: &Limits) {
        let mut slots = Vec::new();
        for lane in lanes {
            // The state after a row without a save is written where the next save will overwrite it.
            let mut row = lane.rows.start;
            for &(end, slot) in &lane.saves {
                slots.extend(repeat_n(slot * limits.layers, end - row));
                row = end;
            }
            let (_, first) = lane.saves[0];
            if first != lane.from {
                self.copies.push([lane.from, first]);
            }
        }
        self.stock_calls.push(StockCall {
            rows: self.lists.pick(lanes.iter().flat_map(|lane| lane.rows.clone()).collect()),
            lengths: self.lists.indices(lanes.iter().map(|lane| lane.rows.len())),
            slots: self.lists.indices(slots),
        });
    }

    fn plan_group(&mut self, form: Form, lanes: &[(usize, Vec<Stretch>)], room: Room, layers: usize) {
        let round = |round: usize| lanes.iter().map_while(|(_, stretches)| stretches.get(round)).collect();
        let rounds: Vec<Vec<&Stretch>> = (0..lanes[0].1.len()).map(round).collect();
        let from = self.lists.indices(lanes.iter().map(|(from, _)| from * layers));
        let waves = runs(&rounds, room.stretches, Vec::len).map(|rounds| self.wave(form, rounds, layers)).collect();
        self.groups.push(Group { form, from, waves });
    }

    fn wave(&mut self, form: Form, rounds: &[Vec<&Stretch>], layers: usize) -> Wave {
        let filled = rounds.iter().flatten().flat_map(|(rows, _)| {
            let places = rows.start..rows.start + form.rows();
            places.map(|row| (row.min(rows.end - 1), f32::from(row < rows.end)))
        });
        let (rows, counted): (Vec<usize>, Vec<f32>) = filled.unzip();
        let mut wave = Wave {
            rows: self.lists.pick(rows),
            counted: if form == Form::Chunks { self.lists.floats(counted) } else { List::default() },
            rounds: Vec::new(),
        };
        for stretches in rounds {
            let saves = stretches.iter().enumerate().filter_map(|(state, &&(_, slot))| Some((state, slot? * layers)));
            let (states, slots): (Vec<usize>, Vec<usize>) = saves.unzip();
            let saves = (!slots.is_empty()).then(|| (self.lists.pick(states), self.lists.indices(slots)));
            let first = wave.rounds.last().map_or(0, |round| round.stretches.end);
            wave.rounds.push(Round { stretches: first..first + stretches.len(), saves });
        }
        wave
    }
}

/// Cuts `items` into the longest runs whose sizes add up to at most `room`.
fn runs<T>(mut items: &[T], room: usize, size: fn(&T) -> usize) -> impl Iterator<Item = &[T]> {
    std::iter::from_fn(move || {
        let mut total = 0;
        let fitting = items.iter().take_while(|item| {
            total += size(item);
            total <= room
        });
        let count = fitting.count().max(1);
        items.split_off(..count)
    })
}
