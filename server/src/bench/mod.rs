//! `jumar bench`: the random workload of `vllm bench serve`, timed as it times it, over a sweep of concurrency.

mod client;
mod table;
mod workload;

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::Mutex;
use std::time::Instant;

use jumar::{LoadOptions, Tokenizer};
use serde_json::Value;
use tracing::info;

use crate::cli::{BenchArgs, Environment};
use crate::commands::{Outcome, print};
use client::{Client, Timing};
use table::Row;
use workload::Workload;

/// Runs the sweep, or compares two saved ones.
pub fn run(args: &BenchArgs, environment: &Environment) -> Outcome {
    let saved = args.compare.iter().map(|path| table::read(path)).collect::<Result<Vec<_>, _>>()?;
    match saved.as_slice() {
        [] => sweep(args, environment).map(drop),
        [old] => print(&format!("\n{}", table::compare(old, &sweep(args, environment)?)?)),
        [old, new, ..] => print(&table::compare(old, new)?),
    }
}

fn sweep(args: &BenchArgs, environment: &Environment) -> Outcome<Vec<Row>> {
    let client = Client::new(args)?;
    let (model, checkpoint) = match (&args.model, &args.tokenizer) {
        (Some(model), Some(tokenizer)) => (model.clone(), tokenizer.clone()),
        (model, tokenizer) => {
            let unlisted = "the server does not list the model; give --model and --tokenizer";
            let (model, root) = client.server.model(model.as_deref())?.ok_or(unlisted)?;
            (model, tokenizer.clone().unwrap_or(root))
        }
    };
    let mut load = LoadOptions::default();
    load.hub = environment.hub();
    let tokenizer = Tokenizer::open(&checkpoint, &load)
        .map_err(|error| format!("{error}\nThe prompts need the model's tokenizer; name it with --tokenizer"))?;
    let workload = Workload::new(args, &model, &tokenizer)?;
    // This also finds a wrong key or route before a file is made.
    client.time(&workload.warm_up()?)?;

    let mut output = args.output.as_deref().map(Output::create).transpose()?;
    let mut emit = |line: &str| {
        let saved = output.as_mut().map_or(Ok(()), |output| output.append(line));
        print(line).and(saved)
    };
    emit(&table::header())?;
    let mut rows = Vec::new();
    for clients in args.workload.concurrency.iter().copied().map(usize::from) {
        let requests = workload.requests(args.workload.num_prompts.unwrap_or(4 * clients))?;
        info!("{} requests from {clients} clients", requests.len());
        let start = Instant::now();
        let timings = send_all(&client, &requests, clients)?;
        let row = Row::new(clients, &args.label, &timings, start.elapsed());
        emit(&row.line())?;
        rows.push(row);
    }
    Ok(rows)
}

/// The file of `--output`. It holds only whole lines, since a row that was cut would read as another figure.
struct Output<'a> {
    path: &'a Path,
    file: File,
    length: u64,
}

impl<'a> Output<'a> {
    fn create(path: &'a Path) -> Outcome<Self> {
        let file = File::create_new(path).map_err(|error| format!("--output {}: {error}", path.display()))?;
        Ok(Self { path, file, length: 0 })
    }

    fn append(&mut self, line: &str) -> Outcome {
        if let Err(error) = self.file.write_all(line.as_bytes()) {
            drop(self.file.set_len(self.length));
            return Err(format!("--output {}: {error}", self.path.display()).into());
        }
        self.length += line.len() as u64;
        Ok(())
    }
}

/// Each client sends its next request as soon as its last has ended. One failure fails the row, whose figures would
/// otherwise look better for it.
fn send_all(client: &Client, requests: &[Value], clients: usize) -> Outcome<Vec<Timing>> {
    let queue = Mutex::new(requests.iter());
    let queue = || queue.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
    let work = || -> Outcome<Vec<Timing>> {
        let next = || queue().next();
        let timings: Outcome<_> = std::iter::from_fn(next).map(|request| client.time(request)).collect();
        timings.inspect_err(|_| *queue() = [].iter())
    };
    std::thread::scope(|scope| {
        let threads = (0..clients.min(requests.len())).map(|_| std::thread::Builder::new().spawn_scoped(scope, work));
        let mut timings = Vec::new();
        for thread in threads.collect::<Vec<_>>() {
            timings.extend(thread?.join().map_err(|_| "a client's thread panicked")??);
        }
        Ok(timings)
    })
}
