//! Describes the input of a matrix by a few *trends*, which all its columns follow, and by what each column has left.
//!
//! The first trend is the mean. The others are close to the main components of the rest, in which every column counts
//! alike. They are projections of the rows, so they never explain more of a column than it has.

use std::iter::zip;

/// How many trends there are.
pub(super) const TRENDS: usize = 16;

/// With fewer rows for each, trends would describe this text alone.
const ROWS_PER_TREND: usize = 32;

/// Rounds of the power method.
const ROUNDS: usize = 2;

/// A variance grows by this share of its column's mean square, and of that of all columns. What this text leaves idle
/// or steady may vary in another.
const DOUBT: f32 = 0.02;

/// A number for each trend.
pub(super) type ByTrend = [f32; TRENDS];

/// The input of one column, in a unit in which the mean square of all columns is one.
#[derive(Clone, Copy, Debug)]
pub struct Moments {
    /// How strongly it follows each trend.
    pub(super) trends: ByTrend,
    /// The variance of what the trends leave, which is above zero.
    pub(super) variance: f32,
}

/// The moments of each of the `columns` of some `numbers`, whose mean square is `usual`.
pub(super) fn moments(numbers: &[f32], columns: usize, usual: f64) -> Vec<Moments> {
    let rows: Vec<&[f32]> = numbers.chunks_exact(columns).collect();
    let mut squares = vec![0.0; columns];
    for row in &rows {
        for (square, &number) in zip(&mut squares, *row) {
            *square += f64::from(number).powi(2) / usual / rows.len() as f64;
        }
    }
    let count = (rows.len() / ROWS_PER_TREND).clamp(1, TRENDS);
    let unit = usual.sqrt() as f32;
    // Any rows of the text are a better first guess than chance.
    let guess = |column: usize| std::array::from_fn(|trend| rows[trend * rows.len() / TRENDS][column] / unit);
    let mut strengths: Vec<ByTrend> = (0..columns).map(guess).collect();
    for _ in 0..ROUNDS {
        let weigh = |(strength, &square): (&ByTrend, &f64)| strength.map(|it| it / (square as f32 + DOUBT) / unit);
        let weights: Vec<ByTrend> = zip(&strengths, &squares).map(weigh).collect();
        let mut courses: Vec<ByTrend> = rows.iter().map(|row| project(row, &weights)).collect();
        orthonormalise(&mut courses, count);
        strengths.fill([0.0; TRENDS]);
        for (row, course) in zip(&rows, &courses) {
            let course = course.map(|it| it / unit / rows.len() as f32);
            for (strength, &number) in zip(&mut strengths, *row) {
                add_multiple(strength, number, &course);
            }
        }
    }
    let describe = |(trends, square): (ByTrend, f64)| {
        let square = square as f32;
        Moments { trends, variance: square - dot(&trends, &trends) + DOUBT * (square + 1.0) }
    };
    zip(strengths, squares).map(describe).collect()
}

fn project(row: &[f32], weights: &[ByTrend]) -> ByTrend {
    let mut sums = [0.0; TRENDS];
    for (&number, weight) in zip(row, weights) {
        add_multiple(&mut sums, number, weight);
    }
    sums
}

/// Makes the first trend's course constant, and gives the first `count` a mean square of one and nothing in common.
/// The others become zero, as does any that only repeats earlier ones.
fn orthonormalise(courses: &mut [ByTrend], count: usize) {
    let mean_product = |courses: &[ByTrend], a: usize, b: usize| {
        let sum: f64 = courses.iter().map(|course| f64::from(course[a]) * f64::from(course[b])).sum();
        (sum / courses.len() as f64) as f32
    };
    for course in &mut *courses {
        course[0] = 1.0;
        course[count..].fill(0.0);
    }
    for trend in 1..count {
        let before = mean_product(courses, trend, trend);
        for earlier in 0..trend {
            let overlap = mean_product(courses, trend, earlier);
            for course in &mut *courses {
                course[trend] -= overlap * course[earlier];
            }
        }
        let left = mean_product(courses, trend, trend);
        let factor = if left > 1e-8 * before { left.sqrt().recip() } else { 0.0 };
        for course in &mut *courses {
            course[trend] *= factor;
        }
    }
}

/// `sums += factor * terms`.
#[inline(always)]
pub(super) fn add_multiple(sums: &mut ByTrend, factor: f32, terms: &ByTrend) {
    for (sum, term) in zip(sums, terms) {
        *sum += factor * term;
    }
}

/// Sums by halves, an order that suits vectors of any width and is the same on every CPU.
#[inline(always)]
pub(super) fn dot(a: &ByTrend, b: &ByTrend) -> f32 {
    let mut terms: ByTrend = std::array::from_fn(|trend| a[trend] * b[trend]);
    for half in (0..TRENDS.ilog2()).rev().map(|bits| 1 << bits) {
        for index in 0..half {
            terms[index] += terms[index + half];
        }
    }
    terms[0]
}

#[cfg(test)]
impl Moments {
    /// An input that follows no trend but its mean.
    pub(super) fn independent(mean: f32, variance: f32) -> Self {
        Self { trends: std::array::from_fn(|trend| if trend == 0 { mean } else { 0.0 }), variance }
    }
}
