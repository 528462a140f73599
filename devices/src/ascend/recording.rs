//! Steps captured as graphs: a decode step whole, and a step with prefill as the pieces between its attention calls,
//! whose lengths change the very kernels that run.

use std::sync::Arc;

use super::attention::{Attend, Captured, Update};
use super::batch::Batch;
use super::cann::{Graph, Stream};
use crate::{Error, Result};

/// A finished recording.
pub struct Recording {
    /// Each graph, and the attention that follows it.
    pub pieces: Vec<(Graph, Option<Attend>)>,
    /// What every replay must be told.
    pub updates: Arc<[Update]>,
    _captured: Captured,
}

/// A recording in the making. After a failure it queues no more ops, but the streams still join, so that the capture
/// can be ended and they are fit for use.
pub struct Recorder {
    /// A step of the recorded shape that is all padding.
    pub batch: Batch,
    pieces: Vec<(Graph, Option<Attend>)>,
    /// What attention leaves with it.
    pub captured: Captured,
    capturing: bool,
    failure: Option<Error>,
}

impl Recorder {
    /// Starts to capture the main stream.
    pub fn begin(batch: Batch, main: &Stream) -> Self {
        let mut recorder =
            Self { batch, pieces: Vec::new(), captured: Captured::default(), capturing: false, failure: None };
        recorder.begin_piece(main);
        recorder
    }

    /// Keeps the first failure for [`Self::end`].
    pub fn note(&mut self, outcome: Result<()>) {
        self.failure = self.failure.take().or(outcome.err());
    }

    /// Whether there is still a point in queueing ops.
    pub fn is_sound(&self) -> bool {
        self.failure.is_none()
    }

    /// Ends a piece where `attention` will run, and begins the next.
    pub fn cut(&mut self, main: &Stream, attention: Attend) {
        self.end_piece(main, Some(attention));
        if self.is_sound() {
            self.begin_piece(main);
        }
    }

    /// Ends the capture.
    pub fn end(mut self, main: &Stream) -> Result<Recording> {
        self.end_piece(main, None);
        if let Some(failure) = self.failure.take() {
            return Err(Error::Recording(failure.to_string()));
        }
        let updates = std::mem::take(&mut self.captured.updates).into();
        Ok(Recording { pieces: self.pieces, updates, _captured: self.captured })
    }

    fn begin_piece(&mut self, main: &Stream) {
        let outcome = main.begin_capture();
        self.capturing = outcome.is_ok();
        self.note(outcome);
    }

    fn end_piece(&mut self, main: &Stream, attention: Option<Attend>) {
        if std::mem::take(&mut self.capturing) {
            let outcome = main.end_capture().map(|graph| self.pieces.push((graph, attention)));
            self.note(outcome);
        }
    }
}
