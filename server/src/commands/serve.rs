//! `jumar serve`: the life of the process, from loading the model to the exit code.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use jumar::{Cluster, Engine};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use super::Outcome;
use crate::api::{PICTURE_THREADS, Service};
use crate::cli::{LaunchLine, ServerArgs};
use crate::http::{self, Socket, Tls};
use crate::metrics;

/// Threads that parse, render and tokenise.
const TEXT_THREADS: usize = 16;
/// How long a server whose engine has died answers 503, so that a health check can see why it goes.
const LAST_WORDS: Duration = Duration::from_secs(2);
/// How long clients get to take the error that ends their stream.
const FLUSH: Duration = Duration::from_secs(1);
/// How long the engine's threads get to end, once its requests have.
const LAST_STEP: Duration = Duration::from_secs(3);

/// Serves until a signal, which is a success, or until the engine dies.
pub fn run(launch: LaunchLine, args: ServerArgs) -> Outcome {
    on_runtime(&args, serve(launch, args.clone()))
}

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

async fn serve(launch: LaunchLine, args: ServerArgs) -> Outcome {
    let mut signals = Signals::new()?;
    let serves = launch.settings.parallel.cluster.as_ref().is_none_or(Cluster::takes_requests);
    // A port that is taken, or a bad certificate, is reported before the minutes that loading can take.
    let tls = if serves { Tls::open(&args.tls)? } else { None };
    let socket = serves.then(|| Socket::bind(&args.host, args.port)).transpose()?;
    info!("jumar {}: {}", env!("CARGO_PKG_VERSION"), crate::cli::summary(&launch.settings));

    let engine = tokio::select! {
        engine = spawn_blocking(|| launch.builder.build()) => engine??,
        _ = signals.next() => return Ok(()),
    };
    let Some(socket) = socket else {
        info!("joined the leader; this host serves no HTTP");
        tokio::select! {
            outcome = engine.stopped() => outcome?,
            _ = signals.next() => signals.exit_on_next(),
        }
        return shut_down(&engine).await;
    };

    let grace = args.shutdown_timeout;
    let service = Arc::new(Service::new(engine.clone(), args, &launch.settings));
    if !service.args.disable_log_stats {
        tokio::spawn(metrics::log_throughput(engine.clone()));
    }
    let server = http::Server::start(socket, tls, Arc::clone(&service))?;
    tokio::select! {
        outcome = engine.stopped() => {
            let cause = outcome.err().map_or_else(|| "the engine has stopped".to_owned(), |error| error.to_string());
            error!("the engine has died, and every request now gets 503");
            sleep(LAST_WORDS).await;
            timeout(FLUSH, server.drain()).await.ok();
            timeout(FLUSH, shut_down(&engine)).await.ok();
            return Err(cause.into());
        }
        _ = signals.next() => signals.exit_on_next(),
    }

    info!("stopping: {} requests have {grace:?} to finish; another signal exits at once", service.metrics.live());
    let drained = timeout(grace, server.drain()).await.is_ok();
    let health = engine.health();
    if !drained {
        warn!("the time is up for {} requests", service.metrics.live());
    }
    shut_down(&engine).await?;
    timeout(FLUSH, server.drain()).await.ok();
    Ok(health?)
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
