//! Downloads that resume. A file grows under a name that nothing loads, and takes its own only once its size and
//! checksum are right and it is on the disk. A lock keeps two processes from growing the same file.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::path::{Path, PathBuf};

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::http::{self, Client};
use super::retry::{Failure, Retries};
use crate::error::{At, is_full};
use crate::progress::Progress;
use crate::{Error, Result, workers};

/// Hubs limit each connection's speed, so several files are fetched at once.
const CONNECTIONS: usize = 4;
const BUFFER_BYTES: usize = 256 << 10;
/// The extension that a file has while it grows.
const PARTIAL: &str = "incomplete";

/// A file on a hub, and its place in the cache.
pub(super) struct Download {
    pub name: String,
    /// Below the hub's endpoint.
    pub url_path: String,
    pub size: Option<u64>,
    /// In hex: a SHA-256, or the SHA-1 by which Git knows the file. Anything else checks nothing.
    pub checksum: String,
    pub target: PathBuf,
    pub lock: PathBuf,
}

pub(super) fn all(client: &Client, model: &str, downloads: &[Download]) -> Result<()> {
    let missing: Vec<_> = downloads.iter().filter(|download| !download.is_at(&download.target)).collect();
    let task = match missing.as_slice() {
        [] => return Ok(()),
        [only] => format!("downloading {} of {model}", only.name.escape_debug()),
        files => format!("downloading {} files of {model}", files.len()),
    };
    // Without an index, only these stumps show that more files belong with those that have arrived.
    for download in missing.iter() {
        create(&download.partial())?;
    }
    let progress =
        Progress::start(task, missing.iter().filter_map(|download| download.size).fold(0, u64::saturating_add));
    workers::share(CONNECTIONS, missing.into_iter().rev(), |download| download.run(client, &progress))
}

/// Whether a download of weights into `folder` has been begun and not finished.
pub(super) fn awaits_weights(folder: &Path) -> bool {
    let mut paths = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let ends_in = |path: &Path, extension: &str| path.extension().is_some_and(|own| own == extension);
    paths.any(|path| {
        let target = path.with_extension("");
        ends_in(&path, PARTIAL) && ends_in(&target, "safetensors") && !target.exists()
    })
}

impl Download {
    fn partial(&self) -> PathBuf {
        self.target.with_added_extension(PARTIAL)
    }

    fn run(&self, client: &Client, progress: &Progress) -> Result<()> {
        let _lock = self.take_lock()?;
        let partial = self.partial();
        if self.is_at(&self.target) {
            // Another process has fetched it, perhaps before this one made its stump.
            drop(fs::remove_file(&partial));
            progress.advance(self.size.unwrap_or(0));
            return Ok(());
        }
        let mut file = create(&partial)?;
        let resumed = length(&file, &partial)?;
        progress.advance(resumed);
        // What was there before may be damaged or of another revision, so a resumed file gets a second chance.
        for _ in 0..if resumed > 0 { 2 } else { 1 } {
            while !Retries::PATIENT.run(|| self.extend(client, &mut file, &partial, progress))? {}
            if self.is_at(&partial) {
                file.sync_all().map_err(|error| unwritable(&partial, error))?;
                return fs::rename(&partial, &self.target).map_err(|error| unwritable(&self.target, error));
            }
            progress.retreat(length(&file, &partial)?);
            file.set_len(0).at(&partial)?;
        }
        Err(Error::new(format_args!(
            "{} arrived with the wrong size or checksum and was discarded; try again, or from another mirror",
            self.name
        )))
    }

    /// Appends what one request brings, and says whether that was all. A break after progress is no failure.
    fn extend(&self, client: &Client, file: &mut File, path: &Path, progress: &Progress) -> Result<bool, Failure> {
        let before = length(file, path)?;
        if before > 0 && self.size.is_some_and(|size| before >= size) {
            return Ok(true);
        }
        let response = client.get(&self.url_path, before, &self.name)?;
        let continues = http::starts_at(&response, before);
        let mut position = before;
        if !continues {
            file.set_len(0).at(path)?;
            progress.retreat(std::mem::take(&mut position));
        }
        // One byte more than expected is enough to know that it is the wrong file.
        let room = self.size.map_or(u64::MAX, |size| (size - position).saturating_add(1));
        let mut body = response.into_body().into_reader().take(room);
        let mut buffer = vec![0; BUFFER_BYTES];
        let problem = loop {
            match body.read(&mut buffer) {
                Ok(0) if self.size.is_none_or(|size| position >= size) => return Ok(true),
                Ok(0) => break ErrorKind::UnexpectedEof.into(),
                Ok(count) => {
                    file.write_all(&buffer[..count]).map_err(|error| unwritable(path, error))?;
                    progress.advance(count as u64);
                    position += count as u64;
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => break error,
            }
        };
        if continues && position > before {
            return Ok(false);
        }
        let name = &self.name;
        let error = Error::new(format_args!("the download of {name} broke off ({problem}); start again to resume it"));
        Err(Failure::Passing(error))
    }

    /// Whether the file at `path` is this one.
    fn is_at(&self, path: &Path) -> bool {
        let Ok(size) = path.metadata().map(|metadata| metadata.len()) else { return false };
        // A file that is named after its checksum was checked when it got that name.
        let vouched = path.file_name().is_some_and(|name| *name == *self.checksum);
        self.size.is_none_or(|expected| size == expected)
            && (vouched || self.checksum_fits(path, size).unwrap_or(false))
    }

    fn checksum_fits(&self, path: &Path, size: u64) -> io::Result<bool> {
        let mut file = File::open(path)?;
        let mut fits = |algorithm, prefix: &str| {
            let mut context = Context::new(algorithm);
            let mut buffer = vec![0; BUFFER_BYTES];
            context.update(prefix.as_bytes());
            file.rewind()?;
            while let count @ 1.. = file.read(&mut buffer)? {
                context.update(&buffer[..count]);
            }
            io::Result::Ok(hex(context.finish().as_ref()).eq_ignore_ascii_case(&self.checksum))
        };
        match self.checksum.len() {
            _ if !self.checksum.chars().all(|digit| digit.is_ascii_hexdigit()) => Ok(true),
            64 => fits(&SHA256, ""),
            // Some mirrors tag a file with its plain SHA-1.
            40 => {
                Ok(fits(&SHA1_FOR_LEGACY_USE_ONLY, &format!("blob {size}\0"))? || fits(&SHA1_FOR_LEGACY_USE_ONLY, "")?)
            }
            _ => Ok(true),
        }
    }

    /// The kernel lets go of it when its holder dies. Some network file systems have no locks; the checksum remains.
    fn take_lock(&self) -> Result<File> {
        let lock = create(&self.lock)?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            tracing::info!("waiting for another process that is downloading {}", self.name.escape_debug());
            lock.lock().at(&self.lock)?;
        }
        Ok(lock)
    }
}

pub(super) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Makes the folder that `path` lies in.
pub(super) fn make_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), |parent| fs::create_dir_all(parent).map_err(|error| unwritable(parent, error)))
}

pub(super) fn unwritable(path: &Path, error: io::Error) -> Error {
    let advice =
        if is_full(&error) { "the disk is full: free some space and it will resume, or" } else { "to download it," };
    Error::at(path, format_args!("cannot be written ({error}); {advice} choose another cache with --download-dir"))
}

fn create(path: &Path) -> Result<File> {
    make_parent(path)?;
    File::options().create(true).append(true).open(path).map_err(|error| unwritable(path, error))
}

fn length(file: &File, path: &Path) -> Result<u64> {
    Ok(file.metadata().at(path)?.len())
}
