//! Tensors that a graph names and a checkpoint does not store as such.
//!
//! Ranks cut a tensor along one axis, and ops take it as it is. So where a checkpoint keeps several projections in one
//! tensor, or a gain less one, the graph names a view. Formats and quantisers see only the stored tensors.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use jumar_devices::{DType, Encoding, Rescaling, Result, Slab, Tensor, WeightSource};

/// A graph's views, by name.
#[derive(Clone, Debug, Default)]
pub(crate) struct Views(HashMap<Arc<str>, View>);

#[derive(Clone, Debug)]
pub(crate) enum View {
    /// Some of the rows of another tensor.
    Rows(Tensor, Runs),
    /// One more than the vector of the same name. It is f32, as 16 bits would drop the last digits of a small number.
    PlusOne,
}

/// The first `length` of every `stride` rows, from `first` on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Runs {
    pub first: usize,
    pub length: usize,
    pub stride: usize,
}

impl Runs {
    /// The stored rows behind some of a view's: a range for each run that they touch.
    pub fn stored(self, rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        (rows.start / self.length..rows.end.div_ceil(self.length)).map(move |run| {
            let skipped = run * self.length;
            let start = self.first + run * self.stride;
            start + rows.start.saturating_sub(skipped)..start + self.length.min(rows.end - skipped)
        })
    }
}

impl Views {
    pub fn insert(&mut self, name: Arc<str>, view: View) {
        self.0.insert(name, view);
    }

    /// Whether the graph reads one more than is stored under that name.
    pub fn adds_one(&self, name: &str) -> bool {
        matches!(self.0.get(name), Some(View::PlusOne))
    }

    /// The stored tensor that one of the graph's has its rows from, which may be that tensor itself.
    pub fn stored<'a>(&'a self, tensor: &'a Tensor) -> &'a Tensor {
        match self.0.get(&tensor.name) {
            Some(View::Rows(whole, _)) => whole,
            Some(View::PlusOne) | None => tensor,
        }
    }

    /// The stored row behind each row of one of the graph's tensors, unless they are the same.
    pub fn stored_rows(&self, tensor: &Tensor) -> Option<Vec<usize>> {
        let Some(View::Rows(_, runs)) = self.0.get(&tensor.name) else { return None };
        Some(runs.stored(0..tensor.shape[0]).flatten().collect())
    }

    /// `stored`, with the views as well.
    pub fn over(self, stored: Arc<dyn WeightSource>) -> Arc<dyn WeightSource> {
        Arc::new(Viewed { views: self.0, stored })
    }
}

struct Viewed {
    views: HashMap<Arc<str>, View>,
    stored: Arc<dyn WeightSource>,
}

impl WeightSource for Viewed {
    fn encoding(&self, tensor: &Tensor) -> Result<Encoding> {
        match self.views.get(&tensor.name) {
            None => self.stored.encoding(tensor),
            Some(View::Rows(whole, _)) => self.stored.encoding(&piece(whole, whole.rows.clone(), tensor)),
            Some(View::PlusOne) => self.stored.encoding(tensor).map(|_| Encoding::Float(DType::F32)),
        }
    }

    fn read(&self, tensor: &Tensor) -> Result<Slab> {
        match self.views.get(&tensor.name) {
            None => self.stored.read(tensor),
            Some(View::Rows(whole, runs)) => {
                let mut runs = runs.stored(tensor.rows.clone());
                let mut slab = self.stored.read(&piece(whole, runs.next().unwrap_or_default(), tensor))?;
                for rows in runs {
                    slab.append(self.stored.read(&piece(whole, rows, tensor))?);
                }
                Ok(slab)
            }
            Some(View::PlusOne) => {
                let gains: Vec<f32> = self.stored.read(tensor)?.to_f32().iter().map(|stored| 1.0 + stored).collect();
                Ok(Slab::from_f32(&gains, 1, DType::F32))
            }
        }
    }

    fn page_in(&self, tensor: &Tensor) {
        match self.views.get(&tensor.name) {
            None | Some(View::PlusOne) => self.stored.page_in(tensor),
            Some(View::Rows(whole, runs)) => {
                for rows in runs.stored(tensor.rows.clone()) {
                    self.stored.page_in(&piece(whole, rows, tensor));
                }
            }
        }
    }

    fn rescaling(&self, tensor: &Tensor) -> Result<Rescaling> {
        let Some(View::Rows(whole, runs)) = self.views.get(&tensor.name) else { return self.stored.rescaling(tensor) };
        let whole = self.stored.rescaling(whole)?;
        Ok(Rescaling {
            rows: runs.stored(0..tensor.shape[0]).flatten().map(|row| whole.of_row(row)).collect(),
            ..whole
        })
    }
}

/// Those rows of a stored tensor, with the columns that are wanted of its view.
fn piece(whole: &Tensor, rows: Range<usize>, view: &Tensor) -> Tensor {
    Tensor { rows, columns: view.columns.clone(), ..whole.clone() }
}

#[cfg(test)]
mod tests {
    use jumar_devices::Role;
    use jumar_devices::reference::MemoryWeights;

    use super::*;

    fn read(view: View, name: &str, stored: &[f32], rows: Range<usize>) -> Vec<f32> {
        let mut weights = MemoryWeights::default();
        weights.insert("stored".into(), Slab::from_f32(stored, 1, DType::BF16));
        let mut views = Views::default();
        views.insert(name.into(), view);
        let tensor = Tensor { rows, ..Tensor::whole(name, Role::Vector, [stored.len(), 1]) };
        views.over(Arc::new(weights)).read(&tensor).unwrap().to_f32()
    }

    #[test]
    fn any_rows_of_a_view_are_found_in_their_runs() {
        let stored: Vec<f32> = (0..15u8).map(f32::from).collect();
        let view = View::Rows(Tensor::whole("stored", Role::Vector, [15, 1]), Runs { first: 2, length: 3, stride: 5 });
        let all = [2.0, 3.0, 4.0, 7.0, 8.0, 9.0, 12.0, 13.0, 14.0];
        for start in 0..=all.len() {
            for end in start..=all.len() {
                assert_eq!(read(view.clone(), "view", &stored, start..end), all[start..end]);
            }
        }
    }

    #[test]
    fn a_gain_keeps_the_digits_that_16_bits_would_lose() {
        assert_eq!(read(View::PlusOne, "stored", &[1.0 / 4096.0], 0..1), [4097.0 / 4096.0]);
    }
}
