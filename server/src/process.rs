//! The life of a process that answers requests, from a socket or from a file: its threads, its signals and its end.

use std::io;
use std::time::Duration;

use jumar::Engine;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::timeout;
use tracing::warn;

use crate::api::PICTURE_THREADS;
use crate::cli::ServerArgs;
use crate::commands::Outcome;

/// Threads that parse, render and tokenise.
const TEXT_THREADS: usize = 16;
/// How long the engine's threads get to end, once its requests have.
const LAST_STEP: Duration = Duration::from_secs(3);

/// Runs `work` with the threads that requests need.
pub fn on_runtime(args: &ServerArgs, work: impl Future<Output = Outcome>) -> Outcome {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(args.io_threads.map_or((1 + cores / 16).min(4), usize::from))
        .max_blocking_threads(TEXT_THREADS + PICTURE_THREADS)
        .thread_name("http")
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(work);
    // A download, or a device that hangs, must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

/// On a thread of its own, since those of the runtime may all be at work on requests.
pub async fn shut_down(engine: &Engine) -> Outcome {
    let engine = engine.clone();
    let (done, ended) = tokio::sync::oneshot::channel();
    std::thread::Builder::new().name("shutdown".into()).spawn(move || {
        engine.shutdown();
        _ = done.send(());
    })?;
    match timeout(LAST_STEP, ended).await {
        Ok(outcome) => outcome?,
        Err(_) => warn!("a step is still running after {LAST_STEP:?}, and is not waited for"),
    }
    Ok(())
}

/// The signals that ask the server to stop.
pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    /// Starts to listen for them.
    pub fn new() -> io::Result<Self> {
        Ok(Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    /// Waits for one, and gives its number.
    pub async fn next(&mut self) -> i32 {
        tokio::select! {
            _ = self.terminate.recv() => SignalKind::terminate().as_raw_value(),
            _ = self.interrupt.recv() => SignalKind::interrupt().as_raw_value(),
        }
    }

    /// Lets the next one end the process at once, with the code that a shell would report for it.
    pub fn exit_on_next(mut self) {
        tokio::spawn(async move {
            let code = 128 + self.next().await;
            // SAFETY: `_exit` has no preconditions. Unlike `exit`, it runs no handler of a vendor's library, which
            // could wait for a device.
            unsafe { libc::_exit(code) }
        });
    }
}
