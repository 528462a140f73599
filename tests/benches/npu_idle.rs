//! How long an emulated A2 waits for the host in a steady decode of Qwen3-30B-A3B, if a step takes it 10 ms.
//!
//! The whole engine runs. The emulator spends the 10 ms in the layers, and all else, sampling included, takes it no
//! time. So the figure is the share that the host adds: it says nothing of how fast an NPU is.
//!
//!     cargo bench -p jumar-tests --bench npu_idle

mod npu;
mod steady;

use jumar::Settings;

use self::steady::idle_share;

const STEP_MICROS: usize = 10_000;

fn main() {
    npu::set_up_the_emulator(&[("LAYER_MICROS", &(STEP_MICROS / npu::LAYERS).to_string())]);
    println!("| Steps | Sampling | Idle with 1 client | With 200 |");
    println!("|---|---|---|---|");
    for (steps, chained) in [("chained", true), ("`--no-async-scheduling`", false)] {
        let mut settings = Settings::default();
        settings.scheduling.asynchronous = chained;
        let runtime = npu::start(npu::backend(chained, 1), settings);
        for (sampling, params) in npu::samplings() {
            let [one, many] = [1, 200].map(|clients| 100.0 * idle_share(&runtime, clients, &params));
            println!("| {steps} | {sampling} | {one:.1}% | {many:.1}% |");
        }
    }
}
