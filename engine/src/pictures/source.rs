//! From where a picture is to the bytes of its file.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use percent_encoding::percent_decode_str;
use rustix::fs::{Mode, OFlags, openat};
use url::Url;

use super::address::Domains;
use super::remote::{self, Remote};
use crate::api::{Source, is_data_url};
use crate::{Error, MediaOptions, Picture};

/// A file is read in pieces of this size, between which its request may be refused or cancelled.
const PIECE_BYTES: u64 = 256 << 10;

/// Why a picture cannot be used.
#[derive(Debug, PartialEq)]
pub(super) enum Problem {
    /// It has more bytes than its request has left.
    TooLarge,
    /// Its request's time for downloads is over.
    Late,
    /// This goes on from the picture's name.
    Other(String),
    /// The picture is not at fault.
    Request(Error),
}

impl From<&str> for Problem {
    fn from(complaint: &str) -> Self {
        Problem::Other(complaint.into())
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        Problem::Request(error)
    }
}

/// A file that is ready to be read.
pub(super) struct Opened {
    /// What it is said to have.
    pub length: Option<u64>,
    pub reader: Box<dyn Read>,
}

pub(super) struct Sources {
    /// Without any link in it.
    folder: Option<PathBuf>,
    remote: Remote,
}

impl Sources {
    pub fn new(options: &MediaOptions) -> Result<Self, String> {
        let resolve = |folder: &PathBuf| {
            let resolved = folder.canonicalize().ok().filter(|resolved| resolved.is_dir());
            resolved.ok_or_else(|| format!("--allowed-local-media-path: {folder:?} is no folder"))
        };
        let domains =
            Domains::new(&options.domains).map_err(|problem| format!("--allowed-media-domains: {problem}"))?;
        Ok(Self { folder: options.local_folder.as_ref().map(resolve).transpose()?, remote: Remote::new(domains) })
    }

    /// Reads a file of at most `most` bytes, within `time`. `hold` is told of the memory that this takes, as it does.
    pub fn read(
        &self,
        picture: &Picture,
        most: usize,
        time: Duration,
        hold: &mut dyn FnMut(usize) -> Result<(), Error>,
    ) -> Result<Arc<[u8]>, Problem> {
        let url = match &picture.0 {
            Source::Bytes(bytes) if bytes.len() > most => return Err(Problem::TooLarge),
            Source::Bytes(bytes) => return Ok(bytes.clone()),
            Source::Url(url) => url.trim(),
        };
        let Opened { length, reader } = self.open(url, time)?;
        if length.is_some_and(|length| length > most as u64) {
            return Err(Problem::TooLarge);
        }
        let mut reader = reader.take((most as u64).saturating_add(1));
        let mut bytes = Vec::new();
        loop {
            match reader.by_ref().take(PIECE_BYTES).read_to_end(&mut bytes) {
                Ok(_) if bytes.len() > most => return Err(Problem::TooLarge),
                Ok(0) => return Ok(bytes.into()),
                Ok(piece) => hold(piece)?,
                Err(error) => return Err(remote::problem(error.into())),
            }
        }
    }

    fn open(&self, url: &str, time: Duration) -> Result<Opened, Problem> {
        if is_data_url(url) {
            return Ok(Opened { length: None, reader: Box::new(io::Cursor::new(data(url)?)) });
        }
        match Url::parse(url) {
            Ok(url) if matches!(url.scheme(), "http" | "https") => self.remote.open(&url, time),
            Ok(url) if url.scheme() == "file" => {
                let folder = self.folder.as_ref().ok_or("is a local file, which needs --allowed-local-media-path")?;
                // One answer for all causes, so that a client learns nothing of what lies outside.
                let opened = url.to_file_path().ok().and_then(|path| open_within(folder, &path));
                Ok(opened.ok_or("is no readable file within --allowed-local-media-path")?)
            }
            _ => Err("has no data:, http:, https: or file: URL".into()),
        }
    }
}

/// The content of a `data:` URL. Its base64 may be wrapped, unpadded or in the alphabet for URLs.
fn data(url: &str) -> Result<Vec<u8>, Problem> {
    let (header, payload) = url.split_once(',').ok_or("has a data: URL without a comma before its content")?;
    let payload = percent_decode_str(payload);
    if !header.rsplit(';').next().is_some_and(|last| last.trim().eq_ignore_ascii_case("base64")) {
        return Ok(payload.collect());
    }
    let digit = |byte: u8| match byte {
        b'-' => Some(b'+'),
        b'_' => Some(b'/'),
        b'=' | b' ' | b'\t' | b'\r' | b'\n' => None,
        digit => Some(digit),
    };
    let digits: Vec<u8> = payload.filter_map(digit).collect();
    BASE64_STANDARD_NO_PAD.decode(digits).map_err(|_| "has a data: URL whose content is not base64".into())
}

/// Opens a regular file, if it lies within `folder` once all links have been followed.
fn open_within(folder: &Path, path: &Path) -> Option<Opened> {
    let resolved = path.canonicalize().ok()?;
    let mut file = File::open(folder).ok()?;
    // A link that has appeared since is not followed, and a pipe is not waited for.
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY;
    for name in resolved.strip_prefix(folder).ok()? {
        file = openat(&file, name, flags, Mode::empty()).ok()?.into();
    }
    let metadata = file.metadata().ok().filter(|metadata| metadata.is_file())?;
    Some(Opened { length: Some(metadata.len()), reader: Box::new(file) })
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;
    use std::os::unix::fs::symlink;
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use super::*;

    const MOST: usize = 1000;
    const AMPLE_TIME: Duration = Duration::from_secs(60);

    fn read_within(time: Duration, options: &MediaOptions, url: &str) -> Result<Vec<u8>, Problem> {
        let bytes = Sources::new(options).unwrap().read(&Picture::from_url(url), MOST, time, &mut |_| Ok(()))?;
        Ok(bytes.to_vec())
    }

    fn read(options: &MediaOptions, url: &str) -> Result<Vec<u8>, Problem> {
        read_within(AMPLE_TIME, options, url)
    }

    #[track_caller]
    fn assert_refused(options: &MediaOptions, url: &str, reason: &str) {
        let outcome = format!("{:?}", read(options, url));
        assert!(outcome.starts_with("Err") && outcome.contains(reason), "{url}: {outcome}");
    }

    /// A server on loopback: its port, and how many connections it has had.
    fn mock() -> (u16, Arc<AtomicUsize>) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let connections = Arc::new(AtomicUsize::new(0));
        let counted = connections.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                counted.fetch_add(1, Relaxed);
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
                let path = head.first().and_then(|line| line.split(' ').nth(1)).unwrap_or_default();
                let redirect = |to: &str| format!("302 Found\r\nconnection: close\r\nlocation: {to}\r\n\r\n");
                let answer = match path {
                    "/picture" => "200 OK\r\n\r\npixels".to_owned(),
                    "/moved" => redirect("/picture"),
                    "/circle" => redirect("/circle"),
                    "/other-name" => redirect(&format!("http://localhost:{port}/picture")),
                    "/other-scheme" => redirect(&format!("ftp://127.0.0.1:{port}/picture")),
                    "/announced" => format!("200 OK\r\ncontent-length: {}\r\n\r\n", MOST + 1),
                    "/unannounced" => format!("200 OK\r\n\r\n{}", "x".repeat(MOST + 1)),
                    "/cut" | "/stalled" => "200 OK\r\ncontent-length: 9\r\n\r\npix".to_owned(),
                    _ => "404 Not Found\r\n\r\n".to_owned(),
                };
                drop(write!(stream, "HTTP/1.1 {answer}"));
                if path == "/stalled" {
                    drop(stream.read(&mut [0]));
                }
            }
        });
        (port, connections)
    }

    #[test]
    fn a_data_url_is_read_in_any_of_its_spellings() {
        let options = MediaOptions::default();
        for url in ["data:image/png;base64,+/8=", " DATA:;BASE64,-_8\n", "data:a;b=c;base64,%2B/\r\n8", "data:,%FB%ff"]
        {
            assert_eq!(read(&options, url), Ok(vec![0xfb, 0xff]), "{url}");
        }
        assert_refused(&options, "data:image/png;base64,@@", "not base64");
        assert_refused(&options, "data:image/png", "comma");
        assert_refused(&options, "picture.png", "has no data:");
        assert_refused(&options, &format!("data:,{}", "x".repeat(MOST + 1)), "TooLarge");
    }

    #[test]
    fn a_local_file_is_read_only_within_the_folder() {
        let root = tempfile::tempdir().unwrap();
        let at = |name: &str| root.path().join(name);
        for folder in ["open/deep", "open-too"] {
            std::fs::create_dir_all(at(folder)).unwrap();
        }
        for file in ["open/deep/a b", "open-too/secret"] {
            std::fs::write(at(file), "pixels").unwrap();
        }
        symlink(at("open/deep/a b"), at("open/inward")).unwrap();
        symlink(at("open-too"), at("open/outward")).unwrap();
        symlink(at("open"), at("alias")).unwrap();
        let url = |name: &str| format!("file://{}/{name}", root.path().display());

        assert_refused(&MediaOptions::default(), &url("open/inward"), "needs --allowed-local-media-path");
        let options = MediaOptions { local_folder: Some(at("alias")), ..MediaOptions::default() };
        for name in ["open/deep/a%20b", "alias/inward"] {
            assert_eq!(read(&options, &url(name)), Ok(b"pixels".to_vec()));
        }
        for name in ["open-too/secret", "open/..%2Fopen-too/secret", "open/outward/secret", "open/deep", "open", "none"]
        {
            assert_refused(&options, &url(name), "no readable file within");
        }
    }

    #[test]
    fn loopback_is_not_dialled_unless_it_is_named() {
        let (port, connections) = mock();
        for host in ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"] {
            assert_refused(&MediaOptions::default(), &format!("http://{host}:{port}/picture"), "no public address");
        }
        assert_eq!(connections.load(Relaxed), 0);
    }

    #[test]
    fn a_download_keeps_to_its_hosts_and_its_limits_through_redirects() {
        let (port, connections) = mock();
        let options = MediaOptions { domains: vec!["127.0.0.1".into()], ..MediaOptions::default() };
        let url = |path: &str| format!("http://127.0.0.1:{port}/{path}");
        assert_refused(&options, &url("other-name"), "localhost, which --allowed-media-domains does not name");
        assert_refused(&options, &url("other-scheme"), "no http or https URL");
        assert_eq!(connections.load(Relaxed), 2);
        assert_eq!(read(&options, &url("moved")), Ok(b"pixels".to_vec()));
        for (path, reason) in [
            ("circle", "more than 5 times"),
            ("announced", "TooLarge"),
            ("unannounced", "TooLarge"),
            ("cut", "cannot be read"),
            ("missing", "404"),
        ] {
            assert_refused(&options, &url(path), reason);
        }
        assert_eq!(read_within(Duration::from_millis(200), &options, &url("stalled")), Err(Problem::Late));
    }
}
