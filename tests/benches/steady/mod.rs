//! A steady decode on the emulator, and how long the devices wait in it.

use jumar::internals::Runtime;
use jumar_actors::{Request, Update};
use jumar_devices::sampling::Params;
use jumar_tests::emulator::Counters;

/// Its tokens all differ, so a repetition penalty has that many to change.
const PROMPT: usize = 512;
const MEASURED_TOKENS: usize = 200;
/// No reply ends before the last prompt is through and the measuring is done.
const MAX_TOKENS: usize = 512;

/// The share of the time in which a device is idle, as a mean over the devices.
pub fn idle_share(runtime: &Runtime, clients: usize, params: &Params) -> f64 {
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
    await_tokens(0, MEASURED_TOKENS);
    let after = counters.busy_and_idle();
    let [busy, idle] = [0, 1].map(|index| (after[index] - before[index]).as_secs_f64());
    idle / (busy + idle)
}
