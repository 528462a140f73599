//! Grouped-query attention for one sequence at a time.

use super::{add_scaled, dot, softmax};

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
                let score = |(key, bias): (&[f32], &f32)| dot(query, &key[start..][..self.size]) * self.scale + bias;
                scores.clear();
                scores.extend(keys.chunks(width).zip(&biases).map(score));
                let largest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
                totals.push(largest + scores.iter().map(|score| (score - largest).exp()).sum::<f32>().ln());
                softmax(&mut scores);
                query.fill(0.0);
                for (value, &weight) in values.chunks(width).zip(&scores) {
                    add_scaled(query, weight, &value[start..][..self.size]);
                }
            }
        }
        totals
    }
}
