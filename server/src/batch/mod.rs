//! `jumar run-batch`: a file of requests in OpenAI's batch format goes through the server's routes, without a socket.

mod answer;
mod input;
mod output;
mod progress;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Seek};
use std::sync::Arc;

use hyper::StatusCode;
use tokio::sync::mpsc;
use tokio::task::{JoinSet, spawn_blocking};

use self::answer::{Answer, answer};
use self::input::{Line, Lines};
use self::output::Results;
use self::progress::Progress;
use crate::api::{ApiError, Service};
use crate::cli::{BatchArgs, LaunchLine};
use crate::commands::Outcome;
use crate::process::{Signals, on_runtime, shut_down};

/// Enough to keep a replica's queue from running dry.
const INFLIGHT_PER_REPLICA: usize = 1024;
/// The lines in flight take at most this part of the memory of all requests, beside what the server counts for them.
const LINES_SHARE: usize = 8;

/// A run, once the model has been loaded.
struct Run<'a> {
    args: &'a BatchArgs,
    service: Arc<Service>,
    results: Results,
    progress: Progress,
    /// The line on which each id was first seen, by its JSON.
    ids: HashMap<String, usize>,
    /// Each gives its answer, and the bytes of its body.
    running: JoinSet<(Answer, usize)>,
    bytes: usize,
}

/// Runs the batch. A line that fails is no failure of the run.
pub fn run(launch: LaunchLine, args: &BatchArgs) -> Outcome {
    if !launch.takes_requests() {
        return Err("only the leader runs a batch; start the other hosts with `jumar serve --headless`".into());
    }
    // Both files are checked before the minutes that loading can take.
    let input = File::open(&args.input_file).map_err(|error| about_input(args, error))?;
    let total = count(&input, args.server.limits.max_body_bytes).map_err(|error| about_input(args, error))?;
    let results = open_results(args, &input).map_err(|error| about_output(args, error))?;
    on_runtime(&args.server, async {
        let mut signals = Signals::new()?;
        let engine = tokio::select! {
            engine = spawn_blocking(|| launch.builder.build()) => engine??,
            _ = signals.next() => return Err("the run was interrupted before it began".into()),
        };
        results.begin().map_err(|error| about_output(args, error))?;
        let mut server = args.server.clone();
        // The results say more, and these lines would bury the progress bar.
        server.disable_log_requests = true;
        let service = Arc::new(Service::new(engine.clone(), server, &launch.settings));
        let progress = Progress::new(total, !args.server.disable_log_stats, !args.server.disable_log_requests);
        let mut run = Run { args, service, results, progress, ids: HashMap::new(), running: JoinSet::new(), bytes: 0 };
        let outcome = tokio::select! {
            outcome = run.all(input) => outcome,
            _ = signals.next() => Err("the run was interrupted".into()),
        };
        signals.exit_on_next();
        let ended = run.end();
        shut_down(&engine).await?;
        outcome.map_err(|error| format!("{error}; what was finished is kept, and --resume goes on from there"))?;
        ended
    })
}

fn about_input(args: &BatchArgs, error: io::Error) -> String {
    format!("--input-file {}: {error}", args.input_file.display())
}

fn about_output(args: &BatchArgs, error: io::Error) -> String {
    format!("--output-file {}: {error}", args.output_file.display())
}

/// The number of requests, unless they come through a pipe, which can be read only once.
fn count(mut input: &File, limit: usize) -> io::Result<Option<u64>> {
    if input.stream_position().is_err() {
        return Ok(None);
    }
    let mut total = 0;
    for line in Lines::new(input.try_clone()?, limit)? {
        let (_, bytes) = line?;
        if total == 0 {
            input::check_layout(&bytes).map_err(io::Error::other)?;
        }
        total += 1;
    }
    input.rewind()?;
    Ok(Some(total))
}

fn open_results(args: &BatchArgs, input: &File) -> io::Result<Results> {
    let mut results = Results::open(&args.output_file, input)?;
    if args.resume {
        results.resume()?;
    } else if !args.overwrite && !results.is_empty()? {
        return Err(io::Error::other("it is not empty; go on from it with --resume, or replace it with --overwrite"));
    }
    Ok(results)
}

/// Reads on a thread of its own, as a pipe may be silent while results are due.
fn read_lines(input: File, limit: usize) -> io::Result<mpsc::Receiver<io::Result<Line>>> {
    let (sender, receiver) = mpsc::channel(1);
    std::thread::Builder::new().name("batch".into()).spawn(move || {
        let read = Lines::new(input, limit).and_then(|lines| {
            for line in lines {
                let (number, bytes) = line?;
                sender.blocking_send(Ok(Line::parse(number, &bytes, limit))).map_err(|_| io::ErrorKind::BrokenPipe)?;
            }
            Ok(())
        });
        if let Err(error) = read {
            sender.blocking_send(Err(error)).ok();
        }
    })?;
    Ok(receiver)
}

impl Run<'_> {
    /// Runs every line.
    async fn all(&mut self, input: File) -> Outcome {
        let args = self.args;
        let limits = &args.server.limits;
        let most = args.max_inflight.unwrap_or(INFLIGHT_PER_REPLICA * self.service.engine.info().replicas);
        let mut lines = read_lines(input, limits.max_body_bytes)?;
        loop {
            let has_room = self.running.len() < most && self.bytes <= limits.max_total_body_bytes / LINES_SHARE;
            tokio::select! {
                biased;
                Some(joined) = self.running.join_next() => self.record(joined?)?,
                Some(line) = lines.recv(), if has_room => self.start(line.map_err(|error| about_input(args, error))?),
                else => return Ok(()),
            }
        }
    }

    fn start(&mut self, mut line: Line) {
        if !line.custom_id.is_null() {
            let id = line.custom_id.to_string();
            if let Some(first) = self.ids.get(&id) {
                line.request =
                    Err(ApiError::bad_request(format!("custom_id must be unique, and line {first} has the same")));
            } else {
                let is_done = self.results.reuse(line.number, &id);
                self.ids.insert(id, line.number);
                if is_done {
                    self.progress.reuse();
                    return;
                }
            }
        }
        let bytes = line.request.as_ref().map_or(0, |(_, body)| body.len());
        self.bytes += bytes;
        let answering = answer(Arc::clone(&self.service), line);
        self.running.spawn(async move { (answering.await, bytes) });
    }

    fn record(&mut self, (answer, bytes): (Answer, usize)) -> Outcome {
        self.bytes -= bytes;
        if answer.status == StatusCode::SERVICE_UNAVAILABLE {
            self.service.engine.health()?;
        }
        self.results.append(answer.number, &answer.text).map_err(|error| about_output(self.args, error))?;
        self.progress.count(answer.number, answer.status);
        Ok(())
    }

    /// Writes the results that are ready, cancels the other requests, and puts the file in order.
    fn end(mut self) -> Outcome {
        while let Some(Ok(done)) = self.running.try_join_next() {
            self.record(done).ok();
        }
        drop(self.running);
        self.progress.finish();
        Ok(self.results.finish().map_err(|error| about_output(self.args, error))?)
    }
}
