//! A panel's scales, and what its groups subtract from their numbers.

use half::f16;

use super::layout::{PanelLayout, ScaleType, Shift};
use super::pack::{get, put};
use crate::Slab;

/// The two numbers that a group can have for each output.
#[derive(Clone, Copy)]
pub(super) enum Entry {
    Scale = 0,
    Shift = 1,
}

impl PanelLayout {
    /// Writes those of one row of `slab`, and its last factor.
    pub fn pack_scales(&self, slab: &Slab, row: usize, is_nan: bool, output: usize, panel: &mut [u8]) {
        let groups = row * self.groups..(row + 1) * self.groups;
        let scales = &slab.scales[groups.clone()];
        let offsets = slab.offsets.get(groups.clone()).unwrap_or_default();
        let factor = match self.scale_type {
            _ if self.lone_scale => scales[0],
            ScaleType::F16 => common_factor(scales.iter().chain(offsets)),
            ScaleType::F32 | ScaleType::Steps => 1.0,
        };
        let runs = slab.encoding.runs(self.columns);
        for (group, &scale) in scales.iter().enumerate() {
            let [scale_unit, shift_unit] = match self.scale_type {
                ScaleType::Steps => {
                    let [scale, offset] = slab.units[row * runs + self.run_of(group * self.blocks_per_group)];
                    [scale, -offset]
                }
                ScaleType::F16 | ScaleType::F32 => [factor; 2],
            };
            self.put_entry(panel, (group, Entry::Scale), output, scale, scale_unit);
            match self.shift {
                Shift::None => {}
                Shift::ZeroPoints => {
                    let zero = f16::from(slab.zero_points[groups.start + group]);
                    put(&mut panel[self.entry_at(group, Entry::Shift)..], output, zero.to_le_bytes());
                }
                Shift::Offsets { .. } => {
                    self.put_entry(panel, (group, Entry::Shift), output, -offsets[group], shift_unit);
                }
            }
        }
        put(&mut panel[self.factors_at()..], output, if is_nan { f32::NAN } else { factor }.to_le_bytes());
    }

    /// Turns the numbers of one output in a group into its weights.
    pub fn apply_scales(&self, panel: &[u8], group: usize, output: usize, numbers: &mut [f32]) {
        let factor = f32::from_le_bytes(get(&panel[self.factors_at()..], output));
        let scale = self.entry(panel, (group, Entry::Scale), output) * factor;
        let (zero, minus_offset) = match self.shift {
            Shift::None => (0.0, 0.0),
            Shift::ZeroPoints => (half_at(&panel[self.entry_at(group, Entry::Shift)..], output), 0.0),
            Shift::Offsets { .. } => (0.0, self.entry(panel, (group, Entry::Shift), output) * factor),
        };
        for number in numbers {
            *number = (*number - zero) * scale - minus_offset;
        }
    }

    /// Writes `number` as a multiple of `unit`.
    fn put_entry(&self, panel: &mut [u8], (group, entry): (usize, Entry), output: usize, number: f32, unit: f32) {
        let multiple = number / unit;
        let entries = &mut panel[self.entry_at(group, entry)..];
        match self.scale_type {
            ScaleType::F32 => put(entries, output, if self.lone_scale { 1.0 } else { multiple }.to_le_bytes()),
            ScaleType::F16 => put(entries, output, f16::from_f32(multiple).to_le_bytes()),
            ScaleType::Steps => {
                // The quotient is exact, and the NaN of a unit of zero becomes zero.
                put(entries, output, (multiple as i8).to_le_bytes());
                let units = self.units_at(group * self.blocks_per_group, entry);
                put(&mut panel[units..], output, f16::from_f32(unit).to_le_bytes());
            }
        }
    }

    fn entry(&self, panel: &[u8], (group, entry): (usize, Entry), output: usize) -> f32 {
        let entries = &panel[self.entry_at(group, entry)..];
        match self.scale_type {
            ScaleType::F32 => f32::from_le_bytes(get(entries, output)),
            ScaleType::F16 => half_at(entries, output),
            ScaleType::Steps => {
                let units = &panel[self.units_at(group * self.blocks_per_group, entry)..];
                f32::from(entries[output].cast_signed()) * half_at(units, output)
            }
        }
    }
}

fn half_at(bytes: &[u8], index: usize) -> f32 {
    f16::from_le_bytes(get(bytes, index)).to_f32()
}

/// The power of two that lifts the largest of `scales` to the top of f16's range. Scales that were f16 or bf16 in the
/// checkpoint then stay exact.
fn common_factor<'a>(scales: impl Iterator<Item = &'a f32>) -> f32 {
    const EXPONENT: u32 = 0x7f80_0000;
    let largest = scales.map(|scale| scale.to_bits() & EXPONENT).max().unwrap_or(0);
    (f32::from_bits(largest) / 16384.0).max(f32::MIN_POSITIVE)
}
