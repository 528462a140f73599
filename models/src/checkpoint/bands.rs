//! AWQ and GPTQ store a weight transposed, so the few rows that a device asks for at a time are a few bytes of every
//! stored row. To spare a system call for each of those, a wider band is read, and kept for the requests that follow.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use crate::Result;

/// Room for the bands that eight ranks are working through.
const MAX_BYTES: usize = 32 << 20;
const MAX_BANDS: usize = 64;

/// Which part of which tensor a band is.
#[derive(PartialEq, Eq)]
pub(super) struct Key {
    pub tensor: usize,
    pub rows: Range<usize>,
    pub first_column: usize,
}

struct Band {
    key: Key,
    bytes: usize,
    data: Arc<OnceLock<Result<Arc<Vec<u8>>>>>,
}

/// The bands last used, latest first.
#[derive(Default)]
pub(super) struct Bands(Mutex<VecDeque<Band>>);

impl Bands {
    /// The band for `key`, which has `bytes`. Of the threads that want it at once, one calls `read`.
    pub fn get(&self, key: Key, bytes: usize, read: impl FnOnce() -> Result<Vec<u8>>) -> Result<Arc<Vec<u8>>> {
        let mut bands = self.0.lock().expect("nothing panics while it holds the bands");
        let known = bands.iter().position(|band| band.key == key).and_then(|index| bands.remove(index));
        let band = known.unwrap_or_else(|| Band { key, bytes, data: Arc::default() });
        while bands.len() >= MAX_BANDS || bands.iter().map(|band| band.bytes).sum::<usize>() > MAX_BYTES {
            bands.pop_back();
        }
        let data = band.data.clone();
        bands.push_front(band);
        drop(bands);
        data.get_or_init(|| read().map(Arc::new)).clone()
    }
}
