//! Pictures: those that prompts have, what they do to a row, and what a rank's shelf holds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fastrand::Rng;
use jumar_actors::{Request, Salt};
use jumar_devices::{Encode, Grid, Heads, PartCost, Picture, Placed, Step, TokenId, Tower};

use crate::deployment::pick;
use crate::model::{Digest, embed, mix};
use crate::scenario::Scenario;
use crate::tally::Tally;

/// The rows and the columns of the pictures. The largest takes two places of the shelf.
const GRIDS: [[usize; 2]; 5] = [[1, 1], [1, 3], [2, 2], [3, 2], [3, 6]];
/// How many pictures there are of each size.
const MOTIFS: u8 = 3;
/// A shelf that holds them all, under each of a run's three salts.
const AMPLE_SHELF: usize = 3 * MOTIFS as usize * (GRIDS.len() + 1) * Grid::ALIGNMENT;

/// Only its costs matter here, and its room, which the shelf is given.
pub fn tower(rng: &mut Rng) -> Tower {
    Tower {
        patch: 1,
        merge: 1,
        frames: 1,
        mean: [0.0; 3],
        deviation: [1.0; 3],
        room: pick(rng, [32, 32, 48, 80, AMPLE_SHELF]),
        width: 1,
        heads: Heads { query: 1, kv: 1, width: 2 },
        levels: 1,
        level_width: 1,
        costs: vec![PartCost { own: rng.usize(1..12), per_token: rng.usize(..2) }],
        row_cost: pick(rng, [4, 4, 100]),
    }
}

fn picture(rng: &mut Rng, Grid { rows, columns }: Grid) -> Arc<Picture> {
    let mut digest = [0; 32];
    digest[..3].copy_from_slice(&[rng.u8(..MOTIFS), rows as u8, columns as u8]);
    let digest = jumar_devices::Digest(digest);
    Arc::new(Picture { digest, width: columns, height: rows, tile: 1, frames: Vec::new() })
}

/// The pictures of a prompt whose first `copied` tokens are those of a conversation that had the `earlier` ones. Now
/// and then one of those is left out or exchanged, though its tokens stay.
pub fn scatter(rng: &mut Rng, length: usize, copied: usize, earlier: &[Placed]) -> Arc<[Placed]> {
    let mut pictures = Vec::new();
    for placed in earlier.iter().filter(|placed| placed.positions().end <= copied.min(length - 1)) {
        match rng.u8(..8) {
            0 => {}
            1 | 2 => pictures.push(Placed { picture: picture(rng, Grid::of(&placed.picture)), ..*placed }),
            _ => pictures.push(placed.clone()),
        }
    }
    let mut position = if copied == 1 && pictures.is_empty() { 0 } else { copied };
    while position < length {
        let [rows, columns] = pick(rng, GRIDS);
        let placed = Placed { position, picture: picture(rng, Grid { rows, columns }) };
        if placed.positions().end < length && rng.bool() {
            position = placed.positions().end;
            pictures.push(placed);
        }
        position += rng.usize(..6);
    }
    pictures.into()
}

/// The row that enters the layers: a token's or a picture's, and where the rope puts it if that is not its position.
fn entering(content: Digest, position: usize, coordinates: [usize; 3]) -> Digest {
    let moved = coordinates.into_iter().filter(|_| coordinates != [position; 3]);
    moved.fold(content, |row, coordinate| mix(row, coordinate as u64))
}

fn encoded(picture: &Picture, token: usize) -> Digest {
    picture.digest.0[..3].iter().fold(mix(2, token as u64), |row, &byte| mix(row, byte.into()))
}

/// The row for a position of a sequence that runs alone.
pub fn row_alone(pictures: &[Placed], position: usize, token: TokenId) -> Digest {
    let mut time = 0;
    let mut text_start = 0;
    for placed in pictures.iter().filter(|placed| placed.position <= position) {
        time += placed.position - text_start;
        let Grid { rows, columns } = Grid::of(&placed.picture);
        let index = position - placed.position;
        if index < rows * columns {
            let coordinates = [time, time + index / columns, time + index % columns];
            return entering(encoded(&placed.picture, index), position, coordinates);
        }
        time += rows.max(columns);
        text_start = placed.positions().end;
    }
    entering(embed(token), position, [time + position - text_start; 3])
}

/// What one rank's shelf holds.
pub struct Shelf<'a> {
    tower: &'a Tower,
    rows: Vec<Option<Row>>,
}

#[derive(Clone, Copy, PartialEq)]
struct Row {
    picture: jumar_devices::Digest,
    place: usize,
    spent: usize,
    /// Given once all the effort is spent.
    content: Option<Digest>,
}

impl<'a> Shelf<'a> {
    pub fn new(tower: &'a Tower) -> Self {
        Self { tower, rows: vec![None; tower.room] }
    }

    pub fn encode(&mut self, &Encode { ref picture, place, ref effort }: &Encode) {
        let grid = Grid::of(picture);
        let whole = self.tower.effort(grid);
        assert!(!effort.is_empty() && effort.end <= whole, "a picture of {whole} rows is given {effort:?}");
        assert!(place.is_multiple_of(Grid::ALIGNMENT) && place + grid.room() <= self.rows.len(), "no such place");
        let before = Row { picture: picture.digest, place, spent: effort.start, content: None };
        for (token, row) in self.rows[place..][..grid.room()].iter_mut().enumerate() {
            assert!(effort.start == 0 || *row == Some(before), "the tower goes on from work that is not there");
            let content = (effort.end == whole).then(|| encoded(picture, token));
            *row = Some(Row { spent: effort.end, content, ..before });
        }
    }

    /// The rows that enter the layers in a step.
    pub fn rows(&self, step: &Step, tokens: &[TokenId]) -> Vec<Digest> {
        let shown = |row: usize| self.rows[row].and_then(|row| row.content).expect("only an encoded picture is shown");
        let contents = step.shelf_rows().zip(tokens).map(|(row, &token)| row.map_or(embed(token), shown));
        let places = step.positions().zip(step.coordinates());
        contents.zip(places).map(|(row, (position, coordinates))| entering(row, position, coordinates)).collect()
    }
}

/// Holds a replica's steps to what the tower must be spared, and to whom its work may be shown.
#[derive(Default)]
pub struct TowerLedger {
    /// By place: the salt of the first request that was shown what is there now.
    salts: BTreeMap<usize, Option<Salt>>,
    /// How often work on each picture has begun.
    starts: BTreeMap<jumar_devices::Digest, usize>,
}

impl TowerLedger {
    /// `requests` are those of the step's spans.
    pub fn launched(&mut self, step: &Step, requests: &[&Request], scenario: &Scenario, tally: &mut Tally) {
        for encode in step.encodes.iter().filter(|encode| encode.effort.start == 0) {
            self.salts.remove(&encode.place);
            let digest = encode.picture.digest;
            let all = scenario.arrivals.iter().map(|arrival| &arrival.request);
            let showing = all.filter(|request| request.pictures.iter().any(|placed| placed.picture.digest == digest));
            let salts: BTreeSet<_> = showing.map(|request| request.terms.cache_salt).collect();
            let starts = self.starts.entry(digest).or_default();
            *starts += 1;
            let is_repeated = *starts > salts.len();
            assert!(!is_repeated || scenario.tower.room < AMPLE_SHELF, "a picture on the shelf is encoded again");
            tally.add("pictures encoded again for lack of room", is_repeated);
        }
        for (span, request) in step.spans.iter().zip(requests) {
            for shown in &span.sight.pictures {
                let salt = request.terms.cache_salt;
                tally
                    .add("pictures shown again", shown.start >= span.position && self.salts.contains_key(&shown.place));
                tally.add("chunks that begin inside a picture", shown.start < span.position);
                assert_eq!(*self.salts.entry(shown.place).or_insert(salt), salt, "a picture passes between salts");
            }
            tally.add(
                "drafts after a picture",
                span.sight.lag > 0 && span.position >= request.prompt.len() && span.rows.len() > 1,
            );
        }
        tally.add("steps for the tower alone", step.spans.is_empty() && !step.encodes.is_empty());
    }
}
