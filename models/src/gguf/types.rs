//! The types of GGUF's tensors, and how the bytes of a block become numbers, scales and offsets.
//!
//! Nothing is rounded or multiplied out: a slab holds each block's own integers.

use std::iter::zip;

use half::f16;
use jumar_devices::{Blocks, DType, Encoding, Grouping, InputScale, Levels, Slab};

/// A type that Jumar reads. A row of a tensor is a whole number of its blocks.
pub(super) struct Type {
    id: u32,
    pub name: &'static str,
    pub block_columns: usize,
    pub block_bytes: usize,
    pub encoding: Encoding,
    /// Appends whole blocks to the vectors of a slab.
    pub decode: fn(&[u8], &mut Slab),
}

/// The columns of a block of the K types, which is one run.
const RUN: usize = 256;

/// Spaced more closely near zero, where most weights lie.
static NON_LINEAR: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice the values of a 4-bit float (e2m1), which makes them integers.
pub(crate) static DOUBLED_FP4: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// A [`Type`] whose blocks of so many columns and bytes are read by `$decode`.
macro_rules! quantized {
    ($id:literal, $name:literal, $decode:ident, $columns:expr, $bytes:literal, $encoding:expr) => {
        Type {
            id: $id,
            name: $name,
            block_columns: $columns,
            block_bytes: $bytes,
            encoding: $encoding,
            decode: |blocks, slab| blocks.as_chunks::<$bytes>().0.iter().for_each(|block| $decode(block, slab)),
        }
    };
}

static TYPES: [Type; 16] = [
    floats(0, "F32", DType::F32),
    floats(1, "F16", DType::F16),
    floats(30, "BF16", DType::BF16),
    quantized!(8, "Q8_0", q8_0, 32, 34, integers(8)),
    quantized!(2, "Q4_0", q4_0, 32, 18, integers(4)),
    quantized!(3, "Q4_1", q4_1, 32, 20, groups(Levels::Unsigned(4))),
    quantized!(6, "Q5_0", q5_0, 32, 22, groups(Levels::Signed(5))),
    quantized!(7, "Q5_1", q5_1, 32, 24, groups(Levels::Unsigned(5))),
    quantized!(10, "Q2_K", q2_k, RUN, 84, runs(Levels::Unsigned(2), 16)),
    quantized!(11, "Q3_K", q3_k, RUN, 110, runs(Levels::Signed(3), 16)),
    quantized!(12, "Q4_K", q4_k, RUN, 144, runs(Levels::Unsigned(4), 32)),
    quantized!(13, "Q5_K", q5_k, RUN, 176, runs(Levels::Unsigned(5), 32)),
    quantized!(14, "Q6_K", q6_k, RUN, 210, runs(Levels::Signed(6), 16)),
    quantized!(20, "IQ4_NL", iq4_nl, 32, 18, groups(Levels::Table(&NON_LINEAR))),
    quantized!(23, "IQ4_XS", iq4_xs, RUN, 136, runs(Levels::Table(&NON_LINEAR), 32)),
    quantized!(39, "MXFP4", mxfp4, 32, 17, groups(Levels::Table(&DOUBLED_FP4))),
];

const fn floats(id: u32, name: &'static str, dtype: DType) -> Type {
    let block_bytes = if matches!(dtype, DType::F32) { 4 } else { 2 };
    let decode = |bytes: &[u8], slab: &mut Slab| slab.data.extend_from_slice(bytes);
    Type { id, name, block_columns: 1, block_bytes, encoding: Encoding::Float(dtype), decode }
}

const fn integers(bits: u8) -> Encoding {
    Encoding::Integer { bits, group: Grouping::Columns(32), zero_points: false, input: InputScale::Dynamic }
}

const fn groups(levels: Levels) -> Encoding {
    Encoding::Blocks(Blocks { levels, group: 32, run: None })
}

const fn runs(levels: Levels, group: usize) -> Encoding {
    Encoding::Blocks(Blocks { levels, group, run: Some(RUN) })
}

impl Type {
    pub fn with_id(id: u32) -> Option<&'static Self> {
        TYPES.iter().find(|known| known.id == id)
    }

    pub fn is_float(&self) -> bool {
        matches!(self.encoding, Encoding::Float(_))
    }
}

/// What is said of a tensor whose type Jumar does not read.
pub(super) fn refusal(id: u32) -> String {
    let name = match id {
        9 => "Q8_1",
        15 => "Q8_K",
        16 => "IQ2_XXS",
        17 => "IQ2_XS",
        18 => "IQ3_XXS",
        19 => "IQ1_S",
        21 => "IQ3_S",
        22 => "IQ2_S",
        24 => "I8",
        25 => "I16",
        26 => "I32",
        27 => "I64",
        28 => "F64",
        29 => "IQ1_M",
        31 => "Q4_0_4_4",
        32 => "Q4_0_4_8",
        33 => "Q4_0_8_8",
        34 => "TQ1_0",
        35 => "TQ2_0",
        40 => "NVFP4",
        41 => "Q1_0",
        42 => "Q2_0",
        43 => "F8_E4M3",
        _ => &format!("number {id}"),
    };
    let known: Vec<_> = TYPES.iter().map(|known| known.name).collect();
    format!("has the type {name}, which Jumar does not read; take a file that is made of {}", known.join(", "))
}

fn q8_0(block: &[u8; 34], slab: &mut Slab) {
    slab.scales.push(half(block));
    slab.data.extend_from_slice(&block[2..]);
}

fn q4_0(block: &[u8; 18], slab: &mut Slab) {
    slab.scales.push(half(block));
    slab.data.extend(centred(nibbles(&block[2..]), 4));
}

fn q4_1(block: &[u8; 20], slab: &mut Slab) {
    slab.scales.push(half(block));
    slab.offsets.push(half(&block[2..]));
    slab.data.extend(nibbles(&block[4..]));
}

fn q5_0(block: &[u8; 22], slab: &mut Slab) {
    slab.scales.push(half(block));
    slab.data.extend(centred(five_bits(&block[2..]), 5));
}

fn q5_1(block: &[u8; 24], slab: &mut Slab) {
    slab.scales.push(half(block));
    slab.offsets.push(half(&block[2..]));
    slab.data.extend(five_bits(&block[4..]));
}

fn q2_k(block: &[u8; 84], slab: &mut Slab) {
    let multiples: [u8; 32] = unpack(&block[..16], 4, 16);
    push_run([half(&block[80..]), -half(&block[82..])], &multiples[..16], &multiples[16..], slab);
    slab.data.extend(unpack::<RUN>(&block[16..80], 2, 32));
}

fn q3_k(block: &[u8; 110], slab: &mut Slab) {
    let multiples = joined::<16>(unpack(&block[96..104], 4, 8), 4, unpack(&block[104..108], 2, 4));
    push_run([half(&block[108..]), 0.0], &centred(multiples, 6), &[], slab);
    slab.data.extend(centred(joined::<RUN>(unpack(&block[32..96], 2, 32), 2, unpack(&block[..32], 1, 32)), 3));
}

fn q4_k(block: &[u8; 144], slab: &mut Slab) {
    push_run_of_six_bits(&block[..16], slab);
    slab.data.extend(unpack::<RUN>(&block[16..], 4, 32));
}

fn q5_k(block: &[u8; 176], slab: &mut Slab) {
    push_run_of_six_bits(&block[..16], slab);
    slab.data.extend(joined::<RUN>(unpack(&block[48..], 4, 32), 4, unpack(&block[16..48], 1, 32)));
}

fn q6_k(block: &[u8; 210], slab: &mut Slab) {
    push_run([half(&block[208..]), 0.0], &block[192..208], &[], slab);
    slab.data.extend(centred(joined::<RUN>(unpack(&block[..128], 4, 64), 4, unpack(&block[128..192], 2, 32)), 6));
}

fn iq4_nl(block: &[u8; 18], slab: &mut Slab) {
    slab.scales.push(half(block));
    slab.data.extend(looked_up(nibbles(&block[2..]), &NON_LINEAR));
}

fn iq4_xs(block: &[u8; 136], slab: &mut Slab) {
    let multiples = joined::<8>(unpack(&block[4..8], 4, 1), 4, unpack(&block[2..4], 2, 1));
    push_run([half(block), 0.0], &centred(multiples, 6), &[], slab);
    slab.data.extend(looked_up(unpack::<RUN>(&block[8..], 4, 16), &NON_LINEAR));
}

fn mxfp4(block: &[u8; 17], slab: &mut Slab) {
    // The byte is the exponent of an f32, and the table is doubled. The smallest scales are subnormal.
    let scale = if block[0] == 0 { f32::MIN_POSITIVE / 2.0 } else { f32::from_bits(u32::from(block[0]) << 23) };
    slab.scales.push(scale / 2.0);
    slab.data.extend(looked_up(nibbles(&block[1..]), &DOUBLED_FP4));
}

/// The start of Q4_K and Q5_K: two units, then eight scales and eight offsets of six bits each.
fn push_run_of_six_bits(start: &[u8], slab: &mut Slab) {
    // Four of each fill a byte's low bits. The other four have a nibble, and the spare bits of those bytes.
    let low: [u8; 8] = unpack(&start[12..], 4, 4);
    let [scales, offsets] = [0, 4].map(|first| {
        std::array::from_fn::<u8, 8, _>(|group| match (group, start[4 + first + group % 4]) {
            (..4, byte) => byte & 63,
            (_, byte) => low[first + group % 4] | byte >> 6 << 4,
        })
    });
    push_run([half(start), -half(&start[2..])], &scales, &offsets, slab);
}

/// A run whose `scales` and `offsets` are each an `i8` times their unit.
fn push_run(units: [f32; 2], scales: &[u8], offsets: &[u8], slab: &mut Slab) {
    slab.scales.extend(scales.iter().map(|multiple| f32::from(multiple.cast_signed()) * units[0]));
    slab.offsets.extend(offsets.iter().map(|multiple| f32::from(multiple.cast_signed()) * units[1]));
    slab.units.push(units);
}

/// Each `stride` bytes give that many numbers from their lowest `bits`, then as many from the next bits, and so on.
#[inline(always)]
fn unpack<const N: usize>(bytes: &[u8], bits: usize, stride: usize) -> [u8; N] {
    let mut numbers = [0; N];
    for (numbers, bytes) in zip(numbers.chunks_exact_mut(stride * 8 / bits), bytes.chunks_exact(stride)) {
        for (plane, numbers) in numbers.chunks_exact_mut(stride).enumerate() {
            for (number, byte) in zip(numbers, bytes) {
                *number = byte >> (plane * bits) & ((1 << bits) - 1);
            }
        }
    }
    numbers
}

fn nibbles(bytes: &[u8]) -> [u8; 32] {
    unpack(bytes, 4, 16)
}

/// Four bytes of fifth bits, then the nibbles.
fn five_bits(bytes: &[u8]) -> [u8; 32] {
    joined(nibbles(&bytes[4..]), 4, unpack(&bytes[..4], 1, 1))
}

fn joined<const N: usize>(low: [u8; N], low_bits: usize, high: [u8; N]) -> [u8; N] {
    std::array::from_fn(|index| low[index] | high[index] << low_bits)
}

/// From the unsigned range of `bits` to their signed one.
fn centred<const N: usize>(codes: [u8; N], bits: usize) -> [u8; N] {
    codes.map(|code| code.wrapping_sub(1 << (bits - 1)))
}

fn looked_up<const N: usize>(codes: [u8; N], table: &[i8; 16]) -> [u8; N] {
    codes.map(|code| table[usize::from(code & 15)].cast_unsigned())
}

fn half(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32()
}
