//! Grouped-query attention for one sequence at a time.

use super::{add_scaled, dot, softmax_and_log_sum, vectorised};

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
        let mut totals = Vec::new();
        let width = self.kv_width();
        let mut biases = Vec::new();
        let mut scores = Vec::new();
        for (row, heads) in queries.chunks_mut(self.query_width()).enumerate() {
            biases.clear();
            biases.resize(keys.len() / width, 0.0);
            mask(row, &mut biases);
            for (head, query) in heads.chunks_mut(self.size).enumerate() {
                let start = head / (self.query / self.kv) * self.size;
                let [keys, values] =
                    [keys, values].map(|rows| rows.chunks(width).map(|row| &row[start..][..self.size]));
                scores.clone_from(&biases);
                totals.push(vectorised(
                    #[inline(always)]
                    || self.attend_head(query, keys, values, &mut scores),
                ));
            }
        }
        totals
    }

    /// The same for one head of one query. `scores` come as the biases.
    #[inline(always)]
    fn attend_head<'a>(
        &self,
        query: &mut [f32],
        keys: impl Iterator<Item = &'a [f32]>,
        values: impl Iterator<Item = &'a [f32]>,
        scores: &mut [f32],
    ) -> f32 {
        for (score, key) in scores.iter_mut().zip(keys) {
            *score += dot(query, key) * self.scale;
        }
        let total = softmax_and_log_sum(scores);
        query.fill(0.0);
        for (&weight, value) in scores.iter().zip(values) {
            add_scaled(query, weight, value);
        }
        total
    }
}
