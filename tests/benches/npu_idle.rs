//! How long an emulated A2 waits for the host in a steady decode of Qwen3-30B-A3B, if a step takes it 10 ms.
//!
//! The whole engine runs. The emulator spends the 10 ms in the layers, and all else, sampling included, takes it no
//! time. So the figure is the share that the host adds: it says nothing of how fast an NPU is.
//!
//!     cargo bench -p jumar-tests --bench npu_idle

mod npu;

use jumar::Settings;
use jumar::internals::Runtime;
use jumar_actors::{Request, Update};
use jumar_devices::sampling::Params;
use jumar_tests::emulator::Counters;

const STEP_MICROS: usize = 10_000;
/// Its tokens all differ, so a repetition penalty has that many to change.
const PROMPT: usize = 512;
const MEASURED_STEPS: usize = 200;
/// No reply ends before the last prompt is through and the measuring is done.
const MAX_TOKENS: usize = 512;

/// The share of the time in which the device is idle.
fn idle_share(runtime: &Runtime, clients: usize, params: &Params) -> f64 {
    let request = |client: usize| {
        let prompt = (client..client + PROMPT).map(|id| id as u32);
        runtime.submit(vec![Request::plain(prompt, params.clone(), MAX_TOKENS)], None).unwrap()
    };
    let tickets: Vec<_> = (0..clients).map(request).collect();
    let await_tokens = |client: usize, count: usize| {
        let tokens = tickets[client].updates.iter().filter(|(_, update)| {
            assert!(!update.is_final(), "{update:?}");
            matches!(update, Update::Token(..))
        });
        assert_eq!(tokens.take(count).count(), count);
    };
    for client in 0..clients {
        await_tokens(client, 4);
    }
    tickets[0].updates.drain();
    await_tokens(0, 1);

    let counters = Counters::open();
    let before = counters.busy_and_idle();
    await_tokens(0, MEASURED_STEPS);
    let after = counters.busy_and_idle();
    let [busy, idle] = [0, 1].map(|index| (after[index] - before[index]).as_secs_f64());
    idle / (busy + idle)
}

fn main() {
    npu::set_up_the_emulator(&[("LAYER_MICROS", &(STEP_MICROS / npu::LAYERS).to_string())]);
    println!("| Steps | Sampling | Idle with 1 client | With 200 |");
    println!("|---|---|---|---|");
    for (steps, chained) in [("chained", true), ("`--no-async-scheduling`", false)] {
        let mut settings = Settings::default();
        settings.scheduling.asynchronous = chained;
        let runtime = npu::start(npu::backend(chained), settings);
        for (sampling, params) in npu::samplings() {
            let [one, many] = [1, 200].map(|clients| 100.0 * idle_share(&runtime, clients, &params));
            println!("| {steps} | {sampling} | {one:.1}% | {many:.1}% |");
        }
    }
}
