//! `jumar serve`: from loading the model to the exit code.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use super::Outcome;
use crate::api::Service;
use crate::cli::{LaunchLine, ServerArgs};
use crate::http::{self, Socket, Tls};
use crate::metrics;
use crate::process::{Signals, on_runtime, shut_down};

/// How long a server whose engine has died answers 503, so that a health check can see why it goes.
const LAST_WORDS: Duration = Duration::from_secs(2);
/// How long clients get to take the error that ends their stream.
const FLUSH: Duration = Duration::from_secs(1);

/// Serves until a signal, which is a success, or until the engine dies.
pub fn run(launch: LaunchLine, args: ServerArgs) -> Outcome {
    on_runtime(&args, serve(launch, args.clone()))
}

async fn serve(launch: LaunchLine, args: ServerArgs) -> Outcome {
    let mut signals = Signals::new()?;
    let serves = launch.takes_requests();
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
