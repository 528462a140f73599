//! Reads request bodies without a socket, for the fuzzer. It is no part of any API.

use std::cell::Cell;

use hyper::HeaderMap;
use jumar::{Cancellation, Engine, Settings};

use crate::api::{Endpoint, Held, Lane, Service};
use crate::cli::{self, Command};

/// The routes that take a body, up to the point where they would generate.
pub struct RequestReader(Service);

impl RequestReader {
    /// With the default flags.
    pub fn new(engine: Engine) -> Self {
        match cli::parse(["jumar", "serve", "model"].map(Into::into)).map(|cli| cli.command) {
            Ok(Command::Serve(serve)) => Self(Service::new(engine, serve.server, &Settings::default())),
            _ => unreachable!("the line is that of `jumar serve`"),
        }
    }

    /// The path of each route.
    pub fn paths() -> Vec<&'static str> {
        Endpoint::PATHS.iter().map(|&(path, _)| path).collect()
    }

    /// The status that `body` gets from the route at one of those paths.
    pub fn status(&self, path: &str, body: &[u8]) -> u16 {
        let endpoint = Endpoint::at(path).expect("the path is one of `paths`");
        let body = Held { bytes: body.to_vec(), hold: self.0.budget.hold() };
        let understood =
            self.0.understand(endpoint, &HeaderMap::new(), &body, &Cell::new(Lane::Pictures), &Cancellation::default());
        understood.map_or_else(|error| error.status().as_u16(), |_| 200)
    }
}
