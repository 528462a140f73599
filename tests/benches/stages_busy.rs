//! How busy four pipeline stages of emulated A2s are in a steady decode of Qwen3-30B-A3B, if a step takes each 10 ms.
//!
//! The whole engine runs. Every step passes all stages and takes each equally long, so all are equally busy. The figure
//! shows what the scheduler and the host leave unused: it says nothing of how fast an NPU or its links are.
//!
//!     cargo bench -p jumar-tests --bench stages_busy

mod npu;
mod steady;

use jumar::Settings;

use self::steady::idle_share;

const STAGES: usize = 4;
const STAGE_MICROS: usize = 10_000;

fn main() {
    npu::set_up_the_emulator(&[("LAYER_MICROS", &(STAGES * STAGE_MICROS / npu::LAYERS).to_string())]);
    let mut settings = Settings::default();
    settings.parallel.pipeline_parallel = STAGES;
    let runtime = npu::start(npu::backend(true, STAGES), settings);
    println!("| Sampling | Busy with 1 client | With 4 | With 64 |");
    println!("|---|---|---|---|");
    for (sampling, params) in npu::samplings() {
        let [one, few, many] = [1, 4, 64].map(|clients| 100.0 * (1.0 - idle_share(&runtime, clients, &params)));
        println!("| {sampling} | {one:.1}% | {few:.1}% | {many:.1}% |");
    }
}
