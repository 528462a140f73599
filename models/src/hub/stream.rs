//! Reads the start of a hub's file without keeping it.

use std::io::{self, Read};

use ureq::BodyReader;

use super::http::{self, Client};
use super::retry::{Failure, Retries};
use crate::Error;

/// A file on a hub. It is asked for at the first read, and again from where it was if the connection breaks.
pub(super) struct Stream<'a> {
    client: &'a Client<'a>,
    name: String,
    url_path: String,
    position: u64,
    body: Option<BodyReader<'static>>,
}

impl<'a> Stream<'a> {
    pub fn new(client: &'a Client<'a>, name: &str, url_path: String) -> Self {
        Self { client, name: name.into(), url_path, position: 0, body: None }
    }

    fn try_read(&mut self, buffer: &mut [u8]) -> Result<usize, Failure> {
        let mut body = self.body.take().map_or_else(|| self.connect(), Ok)?;
        let count = body.read(buffer).map_err(broken)?;
        self.position += count as u64;
        self.body = Some(body);
        Ok(count)
    }

    fn connect(&self) -> Result<BodyReader<'static>, Failure> {
        let response = self.client.get(&self.url_path, self.position, &self.name)?;
        let repeated = if http::starts_at(&response, self.position) { 0 } else { self.position };
        let mut body = response.into_body().into_reader();
        io::copy(&mut body.by_ref().take(repeated), &mut io::sink()).map_err(broken)?;
        Ok(body)
    }
}

impl Read for Stream<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Retries::PATIENT.run(|| self.try_read(buffer)).map_err(io::Error::other)
    }
}

fn broken(problem: io::Error) -> Failure {
    Failure::Passing(Error::new(format_args!("the download broke off ({problem}); start again")))
}
