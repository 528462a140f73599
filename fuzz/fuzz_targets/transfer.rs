//! No bytes from a peer make either end of a transfer panic, or get a wrong page to a device.
#![no_main]

use jumar::internals::Rehearsal;
use jumar_devices::{DType, DeltaHeads, Heads, Number, PageFormat, State, Store, StoreTypes};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    Rehearsal::is_hello(bytes);
    let Some((&[shape, tokens, cut, edits], bytes)) = bytes.split_first_chunk() else { return };
    let (edits, contents) = bytes.split_at(bytes.len().min(2 * usize::from(edits % 4)));

    let heads = DeltaHeads { key: 1, value: 1, key_width: 1, value_width: 2 };
    let stores = [
        Store::Paged(Heads { query: 1, kv: 1, width: 2 }),
        Store::PerSequence(State::Convolution { heads, taps: 2 }),
        Store::PerSequence(State::Delta(heads)),
    ];
    let scaled = StoreTypes { cell: Number::Integer(1), scaled: true, convolution: DType::F32 };
    let format = PageFormat {
        stores: stores[[0..1, 0..3, 1..3][usize::from(shape % 3)].clone()].to_vec(),
        types: [scaled, StoreTypes::plain(DType::F16), StoreTypes::plain(DType::BF16)][usize::from(shape / 3 % 3)],
    };
    let block_size = 1 + usize::from(cut % 4);
    let first = block_size * usize::from(cut / 4 % 2);
    let positions = first..first + 1 + usize::from(tokens % 8);

    // The giver has the key, and seals whatever it is given. Half of the time that has the right length.
    let mut sent = contents.to_vec();
    if tokens >= 128 {
        sent.resize(positions.end * format.token_bytes() + format.slot_bytes(), 0);
    }
    let wanted = sent.get(first * format.token_bytes()..).unwrap_or_default();
    let blocks = positions.len().div_ceil(block_size);
    let rehearsal = Rehearsal { format: format.clone(), pages: vec![sent.clone()], block_size, positions };
    let (pages, outcome) = rehearsal.run(|answer| {
        for &[at, change] in edits.as_chunks().0 {
            match answer.get_mut(usize::from(at)) {
                Some(byte) if change > 0 => *byte ^= change,
                _ => answer.truncate(usize::from(at)),
            }
        }
    });

    assert!(wanted.starts_with(&pages.concat()), "a page has bytes that were not sent");
    assert!(pages.iter().enumerate().all(|(index, page)| format.is_finite(page, index < blocks)));
    assert_eq!(outcome.is_ok(), pages.len() == blocks + usize::from(format.slot_bytes() > 0));
});
