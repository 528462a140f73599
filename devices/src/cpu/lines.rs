//! The CPU's cache lines.

/// The bytes in one.
pub const CACHE_LINE: usize = 64;

/// `length` numbers of `buffer` that start a cache line. They keep their values while `length` is the same.
pub fn aligned(buffer: &mut Vec<f32>, length: usize) -> &mut [f32] {
    buffer.resize(buffer.len().max(length + CACHE_LINE / size_of::<f32>()), 0.0);
    let start = buffer.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<f32>();
    &mut buffer[start..][..length]
}

/// The same, all zeros.
pub fn zeroed(buffer: &mut Vec<f32>, length: usize) -> &mut [f32] {
    buffer.clear();
    aligned(buffer, length)
}
