//! Shows how far a batch has come: as a bar on a terminal, and elsewhere as a line in the log now and then.

use std::time::{Duration, Instant};

use hyper::StatusCode;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use tracing::{info, warn};

const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// The count of a batch's results.
pub struct Progress {
    bar: ProgressBar,
    /// When the count was last logged, if it is to be.
    logged: Option<Instant>,
    logs_failures: bool,
    failed: u64,
    reused: u64,
}

impl Progress {
    /// For `total` requests, if that is known.
    pub fn new(total: Option<u64>, logs_count: bool, logs_failures: bool) -> Self {
        let template = if total.is_some() { "{wide_bar} {pos}/{len} requests, {eta} left" } else { "{pos} requests" };
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        let bar = ProgressBar::with_draw_target(total, ProgressDrawTarget::stderr()).with_style(style);
        bar.tick();
        let logged = (logs_count && bar.is_hidden()).then(Instant::now);
        Self { bar, logged, logs_failures, failed: 0, reused: 0 }
    }

    /// Counts a result of an earlier run.
    pub fn reuse(&mut self) {
        self.reused += 1;
        self.bar.inc(1);
        self.bar.reset_eta();
    }

    /// Counts the result of a line. Its message may quote the request, so it stays out of the log.
    pub fn count(&mut self, line: usize, status: StatusCode) {
        self.bar.inc(1);
        if !status.is_success() {
            self.failed += 1;
            if self.logs_failures {
                self.bar.suspend(|| warn!(line, status = status.as_u16(), "failed; its result says why"));
            }
        }
        if self.logged.is_some_and(|time| time.elapsed() >= LOG_INTERVAL) {
            self.logged = Some(Instant::now());
            self.log();
        }
    }

    /// Takes the bar away, and logs the count.
    pub fn finish(&self) {
        let done = self.bar.position();
        self.bar.finish_and_clear();
        // Finishing fills the bar, even if the run was interrupted.
        self.bar.set_position(done);
        self.log();
    }

    fn log(&self) {
        info!(
            done = self.bar.position(),
            of = self.bar.length(),
            failed = self.failed,
            resumed = self.reused,
            "requests"
        );
    }
}
