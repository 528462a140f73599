//! How long steps take on this device, learnt from those that have run, and so how much prefill a step can bear.
//!
//! A prompt's row costs a fixed time in the matmuls, and in attention a time for each position before it. A vision
//! tower has other shapes and other types of weight, so its effort is timed apart.

use std::time::Duration;

/// How much prefill goes into a step beside running streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pacing {
    /// It may take this long, or several decode steps' time if that is longer.
    pub time: Duration,
    /// It is never cut below this many rows, where a step would do little but read the weights.
    pub least_rows: usize,
}

impl Default for Pacing {
    /// A reader hardly notices a quarter of a second, and an NPU fills it with thousands of rows.
    fn default() -> Self {
        Self { time: Duration::from_millis(250), least_rows: 32 }
    }
}

/// Where decode steps are slow, prefill may take this many of them. Every further step reads the weights once more,
/// so cutting a prompt up then adds at most a tenth to its time.
const DECODE_STEPS: u32 = 10;
/// Where no stream runs, a newcomer still waits for the step in flight. So one prompt takes about this much of it,
const LONGEST_CHUNK: Duration = Duration::from_secs(2);
/// unless that is fewer rows than any device needs to work at its best.
const EFFICIENT_ROWS: usize = 1024;
/// The first guess at the position where a row's attention costs as much as its matmuls. By their operations alone
/// Qwen's models reach it at 3,000 to 7,000, so the guess errs towards short steps.
const EVEN_POSITION: f64 = 1024.0;
/// A measurement outside these bounds was disturbed.
const EVEN_POSITIONS: (f64, f64) = (128.0, 65_536.0);
/// The growth is measured between a step below this position and one above four times this.
const NEAR: f64 = 256.0;

/// The prompt rows of a step.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Prefill {
    rows: usize,
    /// The positions that those rows attend to, added up.
    pairs: usize,
    /// The tower's work, in rows.
    effort: usize,
}

impl Prefill {
    /// `rows` of one prompt, from `position` on.
    pub(super) fn chunk(position: usize, rows: usize) -> Self {
        Self { rows, pairs: rows * position + rows * rows / 2, effort: 0 }
    }

    /// Work for the tower alone.
    pub(super) fn encoding(effort: usize) -> Self {
        Self { effort, ..Self::default() }
    }

    /// What it takes of a step's rows.
    pub(super) fn rows(self) -> usize {
        self.rows + self.effort
    }

    pub(super) fn is_empty(self) -> bool {
        self.rows() == 0
    }

    pub(super) fn add(&mut self, other: Self) {
        self.rows += other.rows;
        self.pairs += other.pairs;
        self.effort += other.effort;
    }
}

pub(super) struct Pace {
    pacing: Pacing,
    /// A running mean over the steps without prefill; zero before the first.
    decode_step: Duration,
    /// At position 0. Until it is measured, it is a guess that allows only the least rows.
    seconds_per_row: f64,
    /// Where a row takes twice that.
    even_position: f64,
    /// For a row's worth of the tower's work. It starts as the same guess.
    seconds_per_effort: f64,
    /// The latest measurement near the start of a prompt.
    near: Option<Measurement>,
}

#[derive(Clone, Copy)]
struct Measurement {
    /// The mean over the step's prompt rows.
    position: f64,
    seconds_per_row: f64,
}

impl Pace {
    pub(super) fn new(pacing: Pacing) -> Self {
        let seconds_per_row = pacing.time.as_secs_f64() / pacing.least_rows as f64;
        Self {
            pacing,
            decode_step: Duration::ZERO,
            seconds_per_row,
            even_position: EVEN_POSITION,
            seconds_per_effort: seconds_per_row,
            near: None,
        }
    }

    /// How long a step without prefill takes.
    pub(super) fn decode_step(&self) -> Duration {
        self.decode_step
    }

    /// The seconds that a step's prefill may take, if the prompt that is served first stands at `position`.
    pub(super) fn allowance(&self, position: usize) -> f64 {
        let time = self.pacing.time.max(self.decode_step * DECODE_STEPS);
        time.as_secs_f64().max(self.seconds(Prefill::chunk(position, self.pacing.least_rows)))
    }

    pub(super) fn seconds(&self, prefill: Prefill) -> f64 {
        let text = self.seconds_per_row * (prefill.rows as f64 + prefill.pairs as f64 / self.even_position);
        text + self.seconds_per_effort * prefill.effort as f64
    }

    /// Whether a step is so long that the gap after it does not matter, and a newcomer's wait does.
    pub(super) fn is_long(&self, prefill: Prefill) -> bool {
        self.seconds(prefill) > self.pacing.time.as_secs_f64() / 2.0
    }

    /// How many rows of a prompt, from `position` on, take `seconds`.
    pub(super) fn rows_within(&self, seconds: f64, position: usize) -> usize {
        // The positive root of `first_row * rows + seconds_per_pair * rows^2 / 2 = seconds`.
        let seconds_per_pair = self.seconds_per_row / self.even_position;
        let first_row = self.seconds_per_row + seconds_per_pair * position as f64;
        let root = (first_row * first_row + 2.0 * seconds_per_pair * seconds).sqrt();
        (2.0 * seconds / (first_row + root)).round() as usize
    }

    /// The most rows that a prompt which stands at `position` gets in any step.
    pub(super) fn longest_chunk(&self, position: usize) -> usize {
        self.rows_within(LONGEST_CHUNK.as_secs_f64(), position).max(EFFICIENT_ROWS)
    }

    /// How much of the tower's effort takes `seconds`. However slow it is, it may have the least rows of a prompt that
    /// stands at `position`, if those fit.
    pub(super) fn effort_within(&self, seconds: f64, position: usize) -> usize {
        let least = self.rows_within(seconds, position).min(self.pacing.least_rows);
        least.max((seconds / self.seconds_per_effort).round() as usize)
    }

    /// Learns from a step that took `time` over `prefill`, and over some sequences that decode if it had `decodes`.
    pub(super) fn record(&mut self, prefill: Prefill, decodes: bool, time: Duration) {
        if decodes && prefill.is_empty() {
            self.decode_step = if self.decode_step.is_zero() { time } else { (self.decode_step * 3 + time) / 4 };
        }
        // The time of a few rows is that of reading the weights, and says little about many.
        if prefill.rows.max(prefill.effort) < self.pacing.least_rows.div_ceil(2) || time < Duration::from_micros(1) {
            return;
        }
        let own_time = if decodes { time.saturating_sub(self.decode_step).max(time / 2) } else { time };
        // The time is divided as it was foreseen, and only the larger part is learnt from.
        let error = own_time.as_secs_f64() / self.seconds(prefill);
        if prefill.effort > prefill.rows {
            self.seconds_per_effort *= error;
            return;
        }
        let text_time = error * self.seconds(Prefill { effort: 0, ..prefill });
        let rows = prefill.rows as f64;
        let latest = Measurement { position: prefill.pairs as f64 / rows, seconds_per_row: text_time / rows };
        if latest.position < NEAR {
            self.near = Some(latest);
        } else if let Some(near) = self.near.filter(|_| latest.position > 4.0 * NEAR) {
            let growth = (latest.seconds_per_row - near.seconds_per_row).max(0.0) / (latest.position - near.position);
            self.even_position =
                (near.seconds_per_row / growth - near.position).clamp(EVEN_POSITIONS.0, EVEN_POSITIONS.1);
        }
        self.seconds_per_row = latest.seconds_per_row / (1.0 + latest.position / self.even_position);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The times of the steps that a prompt takes, on a device where attention equals the matmuls at `even_position`.
    fn step_times(pace: &mut Pace, length: usize, even_position: f64) -> Vec<f64> {
        let mut times = Vec::new();
        let mut position = 0;
        while position < length {
            let prefill = Prefill::chunk(position, pace.rows_within(pace.allowance(position), position));
            let seconds = 1e-3 * (prefill.rows as f64 + prefill.pairs as f64 / even_position);
            pace.record(prefill, false, Duration::from_secs_f64(seconds));
            times.push(seconds);
            position += prefill.rows;
        }
        times
    }

    #[test]
    fn chunks_shrink_along_a_prompt_so_that_steps_keep_their_time() {
        for even_position in [800.0, 4000.0] {
            let mut pace = Pace::new(Pacing::default());
            step_times(&mut pace, 4000, even_position);
            let times = step_times(&mut pace, 4000, even_position);
            assert!(times.iter().all(|seconds| (0.2..0.3).contains(seconds)), "{times:?}");
        }
    }

    #[test]
    fn the_tower_and_the_text_each_keep_their_own_speed() {
        let mut pace = Pace::new(Pacing::default());
        pace.record(Prefill::chunk(0, 100), false, Duration::from_millis(100));
        let rows = pace.rows_within(0.25, 0);
        pace.record(Prefill::encoding(100), false, Duration::from_millis(500));
        assert_eq!((pace.rows_within(0.25, 0), pace.effort_within(0.25, 0)), (rows, 50));
        pace.record(Prefill::encoding(100), false, Duration::from_secs(60));
        assert_eq!(pace.effort_within(0.25, 0), 32);
    }

    #[test]
    fn an_unmeasured_or_slow_device_gets_the_least_rows() {
        let mut pace = Pace::new(Pacing::default());
        assert_eq!(pace.rows_within(pace.allowance(0), 0), 32);
        pace.record(Prefill::chunk(0, 32), false, Duration::from_secs(60));
        assert_eq!(pace.rows_within(pace.allowance(9000), 9000), 32);
    }
}
