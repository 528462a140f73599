//! Grouped-query attention for one sequence at a time.

use super::products::products;
use super::softmax_and_log_sum;

#[derive(Clone, Copy)]
pub struct Heads {
    pub query: usize,
    pub kv: usize,
    pub size: usize,
    pub scale: f32,
}

impl Heads {
    pub fn query_width(&self) -> usize {
        self.query * self.size
    }

    pub fn kv_width(&self) -> usize {
        self.kv * self.size
    }

    /// Replaces each row of `queries` with its attention over the rows of `keys` and `values`.
    ///
    /// `mask` gets a query's number and one zero for each key. It adds its biases and drops the keys at the end that
    /// the query cannot see. A query that sees none gives zeros. Returns the log-sum-exp of each head's scores.
    pub fn attend(
        &self,
        queries: &mut [f32],
        keys: &[f32],
        values: &[f32],
        mask: impl Fn(usize, &mut Vec<f32>),
    ) -> Vec<f32> {
        let Self { size, scale, .. } = *self;
        let (width, group) = (self.kv_width(), self.query / self.kv);
        let length = keys.len() / width;
        let keys_of = |head: usize| Vec::from_iter(keys.chunks(width).map(|key| &key[head * size..][..size]));
        let keys = Vec::from_iter((0..self.kv).map(keys_of));
        let column = |column: usize| Vec::from_iter(values.iter().copied().skip(column).step_by(width));
        let columns = Vec::from_iter((0..width).map(column));
        let columns = Vec::from_iter(columns.iter().map(Vec::as_slice));

        let mut totals = Vec::new();
        let mut biases = Vec::new();
        let mut scores = Vec::new();
        for (row, heads) in queries.chunks_mut(self.query_width()).enumerate() {
            biases.clear();
            biases.resize(length, 0.0);
            mask(row, &mut biases);
            let seen = biases.len();
            scores.resize(group * seen, 0.0);
            for (head, queries) in heads.chunks_mut(group * size).enumerate() {
                products(&Vec::from_iter(queries.chunks(size)), &keys[head][..seen], &mut scores, seen);
                for member in 0..group {
                    let scores = &mut scores[member * seen..][..seen];
                    for (score, bias) in scores.iter_mut().zip(&biases) {
                        *score = *score * scale + bias;
                    }
                    totals.push(softmax_and_log_sum(scores));
                }
                let shares = Vec::from_iter((0..group).map(|member| &scores[member * seen..][..seen]));
                products(&shares, &columns[head * size..][..size], queries, size);
            }
        }
        totals
    }
}
