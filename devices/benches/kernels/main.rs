//! Prints each matmul kernel's share of this machine's roofline.
//!
//! ```text
//! cargo bench -p jumar-devices --bench kernels -- [KIND ...] [--rows=1,16] [--shape=3072x1024] [--threads=N]
//! ```
//!
//! The roofline is the longer of two times: reading the packed weights at the best bandwidth, and multiplying at the
//! peak rate. Weights always come from memory, as they do in a model. `JUMAR_SIMD` chooses the instruction set.

mod machine;

use std::sync::Arc;

use jumar_devices::cpu::matmul::{Epilogue, Matrix, Product};
use jumar_devices::cpu::memory::Mapping;
use jumar_devices::quantize::{Quantizer, Scheme};
use jumar_devices::simd::Level;
use jumar_devices::{
    Blocks, DType, Encoding, Grouping, InputScale, Levels, Result, Role, Slab, Tensor, Weight, WeightSource,
};
use machine::{WORKING_SET, fastest};

/// One small number throughout: the kernels take the same time on any.
struct Constant(Encoding);

impl WeightSource for Constant {
    fn encoding(&self, _: &Tensor) -> Result<Encoding> {
        Ok(self.0)
    }

    fn read(&self, tensor: &Tensor) -> Result<Slab> {
        let encoding = self.0;
        let rows = tensor.rows.len();
        let columns = tensor.columns.len();
        let byte = if encoding.bits() < 8 { 3 } else { 0x3c };
        let data = vec![byte; rows * columns * encoding.bits().div_ceil(8)];
        let groups = rows * encoding.groups(columns);
        Ok(Slab {
            scales: vec![0.25; groups],
            zero_points: vec![1; groups],
            offsets: vec![0.25; groups],
            units: vec![[0.25; 2]; rows * encoding.runs(columns)],
            ..Slab::new(encoding, rows, columns, data)
        })
    }
}

fn kinds() -> Vec<(&'static str, Box<dyn WeightSource>)> {
    let plain = |encoding| Box::new(Constant(encoding));
    let quantised = |scheme| Box::new(Quantizer::new(Arc::new(Constant(Encoding::Float(DType::BF16))), scheme));
    let blocks = |levels, group| plain(Encoding::Blocks(Blocks { levels, group, run: Some(256) }));
    let group = Grouping::Columns(128);
    vec![
        ("f32", plain(Encoding::Float(DType::F32))),
        ("f16", plain(Encoding::Float(DType::F16))),
        ("bf16", plain(Encoding::Float(DType::BF16))),
        ("fp8", plain(Encoding::Fp8 { group })),
        ("w8a8", quantised(Scheme::W8A8)),
        ("w4a8", quantised(Scheme::W4A8)),
        ("awq", plain(Encoding::Integer { bits: 4, group, zero_points: true, input: InputScale::Dynamic })),
        ("q4_k", blocks(Levels::Unsigned(4), 32)),
        ("q5_k", blocks(Levels::Unsigned(5), 32)),
        ("q6_k", blocks(Levels::Signed(6), 16)),
    ]
}

/// The numbers of `--name=1,2` or `--name=1x2`.
fn option(name: &str) -> Option<Vec<usize>> {
    let text =
        std::env::args().find_map(|argument| Some(argument.strip_prefix(name)?.strip_prefix('=')?.to_owned()))?;
    let number = |text: &str| text.parse().ok().filter(|&number| number > 0);
    Some(text.split([',', 'x']).map(|text| number(text).expect("options are positive numbers")).collect())
}

/// Many matrices of one shape, packed.
struct Stack {
    matrix: Matrix,
    matrices: usize,
    shape: [usize; 2],
    threads: usize,
    load_seconds: f64,
}

impl Stack {
    fn load(level: Level, source: &dyn WeightSource, shape: [usize; 2], threads: usize) -> Result<Self> {
        let tensor = Tensor::whole("bench", Role::Linear, shape);
        let matrices = (8 * WORKING_SET / (shape[0] * shape[1] * source.encoding(&tensor)?.bits())).max(threads);
        let matrix = Matrix::new(level, &Weight { name: "bench", parts: vec![tensor; matrices], matrices }, source)?;
        let load_seconds = fastest(threads, 1, |thread, _| {
            for task in matrix.fill_tasks() * thread / threads..matrix.fill_tasks() * (thread + 1) / threads {
                // SAFETY: each task has one thread.
                unsafe { matrix.fill(task, source) }.expect("constants cannot fail");
            }
        });
        Ok(Self { matrix, matrices, shape, threads, load_seconds })
    }

    /// The seconds that all threads together take for a product, given `least`, and for preparing one row.
    fn time(&self, rows: usize, least: f64) -> Result<(f64, f64)> {
        let Self { matrix, shape: [outputs, columns], threads, .. } = self;
        let x: Vec<f32> = (0..*columns).map(|column| (column as f32).sin()).collect();
        let mut inputs = Mapping::huge(rows * matrix.input_bytes())?;
        let prepare = |_| {
            let start = std::time::Instant::now();
            for row in inputs.bytes_mut().chunks_mut(matrix.input_bytes()) {
                matrix.prepare(&x, row);
            }
            start.elapsed().as_secs_f64() / rows as f64
        };
        let prepare = (0..5).map(prepare).fold(f64::INFINITY, f64::min);

        let out = Mapping::huge(4 * threads * rows * outputs)?;
        let own = self.matrices / threads;
        let per_round = (0.004 / (least * *threads as f64)).ceil() as usize;
        let seconds = fastest(*threads, 20, |thread, round| {
            for index in round * per_round..(round + 1) * per_round {
                let index = thread * own + index % own;
                let panels = 0..matrix.panels(0);
                let product = Product { matrix: index, part: 0, panels, epilogue: Epilogue::None };
                let out = out.as_ptr().cast::<f32>().wrapping_add(thread * rows * outputs);
                // SAFETY: each thread has outputs of its own.
                unsafe { matrix.multiply(&product, inputs.bytes(), out, *outputs) };
            }
        });
        Ok((seconds / (per_round * threads) as f64, prepare))
    }
}

fn main() -> Result<()> {
    let level = Level::chosen()?;
    let threads = option("--threads").map_or(std::thread::available_parallelism().map_or(1, usize::from), |n| n[0]);
    let row_counts = option("--rows").unwrap_or(vec![1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 512]);
    let shape = option("--shape").map_or([3072, 1024], |n| n.try_into().expect("a shape is OUTPUTSxINPUTS"));
    let wanted: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();

    let Some(peaks) = machine::peaks(level, threads) else {
        println!("{level} has no roofline: its instructions are the compiler's choice");
        return Ok(());
    };
    let bandwidth = machine::bandwidth(threads);
    let [read, f32, bf16, int8] = [bandwidth, peaks.f32, peaks.bf16, peaks.int8].map(|rate| rate / 1e9);
    println!("{level}, {threads} threads: {read:.1} GB/s; f32 {f32:.0}, bf16 {bf16:.0}, int8 {int8:.0} G operations/s");
    print!("{} x {}, by rows:\n{:5}", shape[0], shape[1], "");
    for rows in &row_counts {
        print!("{rows:6}");
    }
    println!("   G op/s   prepare ns/row   load G weights/s");

    let weights = (shape[0] * shape[1]) as f64;
    for (name, source) in kinds().iter().filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|w| w == name)) {
        let stack = Stack::load(level, source.as_ref(), shape, threads)?;
        let peak = match *name {
            "f32" | "f16" | "fp8" => peaks.f32,
            "bf16" => peaks.bf16,
            _ => peaks.int8,
        };
        print!("{name:5}");
        let mut rate = 0.0;
        let mut prepare = 0.0;
        for &rows in &row_counts {
            let operations = 2.0 * rows as f64 * weights;
            let least = (stack.matrix.bytes(0).len() as f64 / bandwidth).max(operations / peak);
            let (seconds, per_row) = stack.time(rows, least)?;
            print!("{:5.0}%", 100.0 * least / seconds);
            rate = operations / seconds;
            prepare = per_row;
        }
        let load = stack.matrices as f64 * weights / stack.load_seconds;
        println!("{:9.0}{:17.0}{:19.1}", rate / 1e9, prepare * 1e9, load / 1e9);
    }
    Ok(())
}
