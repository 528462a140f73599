//! Work that a few threads share: downloads, and the slabs of a model that is being saved.

use std::sync::Mutex;

use crate::Result;

/// Does `work` for each of the `jobs`, on that many `threads`. After a failure no further job is begun.
pub(crate) fn share<J>(
    threads: usize,
    jobs: impl Iterator<Item = J> + Send,
    work: impl Fn(J) -> Result<()> + Sync,
) -> Result<()> {
    let queue = Mutex::new(Some(jobs));
    let queue = || queue.lock().expect("nothing panics while it holds the queue");
    let worker =
        || std::iter::from_fn(|| queue().as_mut()?.next()).try_for_each(&work).inspect_err(|_| *queue() = None);
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(worker)).collect();
        workers.into_iter().try_for_each(|worker| worker.join().expect("a job does not panic"))
    })
}
