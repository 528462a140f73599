//! Random weights, for benchmarking a config without its checkpoint.
//!
//! A row is a window of a pool of random numbers, at an offset hashed from the tensor's name and the row. So weights
//! are made at the speed of a copy, and a number does not depend on the rectangle that it is read in.
//!
//! With weights of one size throughout, what attention adds to every token alike would swamp the residual stream, and
//! all tokens would choose the same experts. Here the layers add little to a large embedding, so routing follows the
//! token and spreads evenly.

use std::iter::repeat_n;

use jumar_devices::{DType, Encoding, Result, Role, Slab, Tensor, WeightSource};

use crate::views::Views;

/// Numbers in a pool: enough that rows seldom coincide, and few enough to stay in a core's cache.
const POOL: usize = 1 << 18;

pub(crate) struct Dummy {
    dtype: DType,
    /// They say which gains are stored less one.
    views: Views,
    /// For the embedding and the head.
    large: Vec<u8>,
    /// For the projections.
    small: Vec<u8>,
}

impl Dummy {
    pub fn new(dtype: DType, views: Views) -> Self {
        let unit: Vec<f32> = (0..POOL as u64).map(|index| bell(mix(index))).collect();
        let small: Vec<f32> = unit.iter().map(|x| 0.02 * x).collect();
        Self { dtype, views, large: Slab::from_f32(&unit, 1, dtype).data, small: Slab::from_f32(&small, 1, dtype).data }
    }

    fn matrix(&self, tensor: &Tensor, pool: &[u8]) -> Slab {
        let seed = tensor.name.bytes().fold(0, |seed, byte| mix(seed ^ u64::from(byte)));
        let row_bytes = tensor.columns.len() * self.dtype.bytes();
        let mut data = Vec::with_capacity(tensor.rows.len() * row_bytes);
        for row in tensor.rows.clone() {
            let end = data.len() + row_bytes;
            let offset = mix(seed.wrapping_add(row as u64)) as usize % POOL;
            let mut window = &pool[(offset + tensor.columns.start) % POOL * self.dtype.bytes()..];
            while data.len() < end {
                data.extend_from_slice(&window[..window.len().min(end - data.len())]);
                window = pool;
            }
        }
        Slab::floats(self.dtype, tensor.rows.len(), tensor.columns.len(), data)
    }

    fn vector(&self, tensor: &Tensor) -> Slab {
        let number = |row: usize| match &*tensor.name {
            // Logits spread by about 2, and a tied head does not simply predict the token that came in.
            "model.norm.weight" => 2.0 * bell(mix(row as u64)) / (tensor.shape[0] as f32).sqrt(),
            name if name.ends_with("layernorm.weight") => 1.0 / 16.0,
            name if name.ends_with(".bias") => 0.0,
            _ => 1.0,
        };
        let less = if self.views.adds_one(&tensor.name) { 1.0 } else { 0.0 };
        let columns = tensor.columns.len();
        let numbers: Vec<f32> = tensor.rows.clone().flat_map(|row| repeat_n(number(row) - less, columns)).collect();
        Slab::from_f32(&numbers, columns, self.dtype)
    }
}

impl WeightSource for Dummy {
    fn encoding(&self, _tensor: &Tensor) -> Result<Encoding> {
        Ok(Encoding::Float(self.dtype))
    }

    fn read(&self, tensor: &Tensor) -> Result<Slab> {
        Ok(match tensor.role {
            Role::Vector => self.vector(tensor),
            Role::Table | Role::TiedTable | Role::Head => self.matrix(tensor, &self.large),
            Role::Linear | Role::Router | Role::Expert | Role::Vision => self.matrix(tensor, &self.small),
        })
    }
}

/// One step of SplitMix64.
fn mix(seed: u64) -> u64 {
    let x = seed.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

/// The sum of three uniform numbers: bell-shaped, with mean 0 and variance 1.
fn bell(bits: u64) -> f32 {
    let sum = (bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff);
    (sum as f32 + 1.5) / 32768.0 - 3.0
}
