//! Turns a matrix on the host, for checkpoints that store weights the other way round and devices that want them so.

/// The transpose of a row-major matrix of `columns`, whose elements have `BYTES` each.
pub fn transpose<const BYTES: usize>(bytes: &[u8], columns: usize) -> Vec<u8> {
    // Rows taken at once, so that both sides are touched by whole cache lines.
    const BAND: usize = 32;
    let source = bytes.as_chunks::<BYTES>().0;
    let mut target = vec![[0; BYTES]; source.len()];
    for (index, band) in source.chunks(BAND * columns).enumerate() {
        for (column, line) in target.chunks_exact_mut(source.len() / columns).enumerate() {
            for (place, row) in line[index * BAND..].iter_mut().zip(band.chunks_exact(columns)) {
                *place = row[column];
            }
        }
    }
    target.into_flattened()
}
