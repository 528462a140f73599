//! The file of results. Each is appended as soon as it is finished, so that nothing that ends the process loses it,
//! and at the end they are put in the order of their requests.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

/// How every result begins.
pub const OPENING: &str = r#"{"id":"batch_req_"#;

/// The file of results.
pub struct Results {
    path: PathBuf,
    file: File,
    /// Whether it is a regular file, and no pipe or terminal.
    is_regular: bool,
    /// The bytes of its whole lines.
    length: u64,
    /// The successes of earlier runs whose requests have not been met yet, by the JSON of their ids.
    earlier: HashMap<String, Range<u64>>,
    /// Where each result lies, after the number of its request's line.
    placed: Vec<(usize, Range<u64>)>,
}

/// What is read again of a result.
#[derive(Deserialize)]
struct Written {
    custom_id: Value,
    #[serde(rename = "response")]
    _response: IgnoredAny,
    error: Option<IgnoredAny>,
}

impl Results {
    /// Opens the file, and changes nothing in it yet.
    pub fn open(path: &Path, input: &File) -> io::Result<Self> {
        let is_regular = fs::metadata(path).map_or(true, |about| about.is_file());
        let file = File::options().append(true).create(true).read(is_regular).open(path)?;
        if is_regular {
            let [ours, theirs] = [file.metadata()?, input.metadata()?].map(|about| (about.dev(), about.ino()));
            if ours == theirs {
                return Err(io::Error::other("it is the input file"));
            }
            if let Err(fs::TryLockError::WouldBlock) = file.try_lock() {
                return Err(io::Error::other("another run is writing it"));
            }
        }
        Ok(Self { path: path.into(), file, is_regular, length: 0, earlier: HashMap::new(), placed: Vec::new() })
    }

    /// Whether there is nothing in it to lose.
    pub fn is_empty(&self) -> io::Result<bool> {
        Ok(!self.is_regular || self.file.metadata()?.len() == 0)
    }

    /// Takes over the successes that it has.
    pub fn resume(&mut self) -> io::Result<()> {
        if !self.is_regular {
            return Err(io::Error::other("--resume needs a regular file"));
        }
        let mut reader = BufReader::new(&self.file);
        let mut line = Vec::new();
        for number in 1.. {
            line.clear();
            let end = self.length + reader.read_until(b'\n', &mut line)? as u64;
            // The last line may have been cut short by whatever ended the run.
            if !line.ends_with(b"\n") && line.iter().zip(OPENING.as_bytes()).all(|(found, known)| found == known) {
                break;
            }
            let written = serde_json::from_slice::<Written>(&line).ok().filter(|_| line.ends_with(b"\n"));
            match written {
                Some(Written { custom_id, error: None, .. }) => {
                    self.earlier.insert(custom_id.to_string(), self.length..end);
                }
                None if !line.trim_ascii().is_empty() => {
                    return Err(io::Error::other(format!("its line {number} is not a result of a batch")));
                }
                _ => {}
            }
            self.length = end;
        }
        Ok(())
    }

    /// Drops all that has not been taken over.
    pub fn begin(&self) -> io::Result<()> {
        if self.is_regular { self.file.set_len(self.length) } else { Ok(()) }
    }

    /// Lets an earlier success with this id be the result of line `number`. Says whether there is one.
    pub fn reuse(&mut self, number: usize, id: &str) -> bool {
        self.earlier.remove(id).map(|place| self.placed.push((number, place))).is_some()
    }

    /// Adds the result of line `number`. If that fails, the file keeps its whole lines.
    pub fn append(&mut self, number: usize, line: &[u8]) -> io::Result<()> {
        self.file.write_all(line).inspect_err(|_| drop(self.begin()))?;
        let start = self.length;
        self.length += line.len() as u64;
        self.placed.push((number, start..self.length));
        Ok(())
    }

    /// Puts the results in order, without the failures of earlier runs. The file is replaced only by a whole copy.
    pub fn finish(mut self) -> io::Result<()> {
        if !self.is_regular {
            return Ok(());
        }
        self.file.sync_all()?;
        self.placed.extend(self.earlier.drain().map(|(_, place)| (usize::MAX, place)));
        self.placed.sort_unstable_by_key(|(number, place)| (*number, place.start));
        let tidy_end = self.placed.iter().try_fold(0, |end, (_, place)| (place.start == end).then_some(place.end));
        if tidy_end == Some(self.length) {
            return Ok(());
        }
        let path = self.path.canonicalize()?;
        let copy = path.with_added_extension("sorting");
        let copied = self.copy_in_order(&copy).and_then(|()| fs::rename(&copy, &path));
        if let Err(error) = copied {
            drop(fs::remove_file(&copy));
            return Err(io::Error::other(format!("its results are whole, but could not be put in order: {error}")));
        }
        Ok(())
    }

    fn copy_in_order(&self, path: &Path) -> io::Result<()> {
        let copy = File::create(path)?;
        copy.set_permissions(self.file.metadata()?.permissions())?;
        let mut writer = BufWriter::new(&copy);
        let mut line = Vec::new();
        for (_, place) in &self.placed {
            line.resize((place.end - place.start) as usize, 0);
            self.file.read_exact_at(&mut line, place.start)?;
            writer.write_all(&line)?;
        }
        writer.flush()?;
        copy.sync_all()
    }
}
