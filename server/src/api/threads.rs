//! Runs a request's blocking work away from the I/O threads, for as long as its client waits.

use hyper::StatusCode;
use jumar::Cancellation;
use tokio::sync::oneshot;
use tokio::task::AbortHandle;

use super::{ApiError, Result};

/// Work that a client waits for. If the client leaves, work that has not begun never does, and work that has is told to
/// end.
#[derive(Default)]
struct Wanted {
    cancellation: Cancellation,
    task: Option<AbortHandle>,
}

impl Drop for Wanted {
    fn drop(&mut self) {
        if let Some(task) = &self.task {
            task.abort();
        }
        self.cancellation.cancel();
    }
}

/// Runs `work` where it holds up no stream.
pub async fn off_thread<T: Send + 'static>(work: impl FnOnce(&Cancellation) -> T + Send + 'static) -> Result<T> {
    let mut wanted = Wanted::default();
    let told = wanted.cancellation.clone();
    let task = tokio::task::spawn_blocking(move || work(&told));
    wanted.task = Some(task.abort_handle());
    task.await.map_err(|_| panicked())
}

/// The same for work that waits on another host, which must take none of the threads that all requests share.
pub async fn on_own_thread<T: Send + 'static>(work: impl FnOnce(&Cancellation) -> T + Send + 'static) -> Result<T> {
    let wanted = Wanted::default();
    let told = wanted.cancellation.clone();
    let (sender, outcome) = oneshot::channel();
    let thread = std::thread::Builder::new().name("http-fetch".into()).spawn(move || drop(sender.send(work(&told))));
    thread.map_err(|error| ApiError::unavailable(format!("no thread could be started: {error}")))?;
    outcome.await.map_err(|_| panicked())
}

fn panicked() -> ApiError {
    ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the server failed; its log has the cause")
}
