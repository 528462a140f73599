//! Progress over bytes: a bar on a terminal, and otherwise a log line now and then.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

const LOG_INTERVAL: Duration = Duration::from_secs(5);

pub(crate) struct Progress {
    task: String,
    bar: ProgressBar,
    logged: Mutex<Instant>,
}

impl Progress {
    pub fn start(task: String, bytes: u64) -> Self {
        tracing::info!("{task} ({})", HumanBytes(bytes));
        let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left");
        let bar = ProgressBar::new(bytes).with_style(style.expect("the template is valid"));
        Self { task, bar: bar.with_finish(ProgressFinish::AndClear), logged: Mutex::new(Instant::now()) }
    }

    pub fn advance(&self, bytes: u64) {
        self.bar.inc(bytes);
        if let Ok(mut logged) = self.logged.try_lock()
            && self.bar.is_hidden()
            && logged.elapsed() >= LOG_INTERVAL
        {
            *logged = Instant::now();
            let done = self.bar.position();
            let total = self.bar.length().unwrap_or(0);
            tracing::info!("{}: {} of {}", self.task, HumanBytes(done), HumanBytes(total));
        }
    }

    /// Takes back bytes whose work must be done again.
    pub fn retreat(&self, bytes: u64) {
        self.bar.dec(bytes);
    }
}
