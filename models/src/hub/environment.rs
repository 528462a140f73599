//! The environment variables that the hubs' own clients honour, as a value that tests can make.

use std::collections::HashMap;
use std::path::PathBuf;

#[derive(Clone, Default)]
pub(super) struct Environment(pub HashMap<String, String>);

impl Environment {
    pub fn of_process() -> Self {
        let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        };
        Self(std::env::vars_os().filter_map(text).collect())
    }

    /// The first of the variables that is set and not blank.
    pub fn get(&self, names: &[&str]) -> Option<&str> {
        names.iter().filter_map(|name| self.0.get(*name)).map(|value| value.trim()).find(|value| !value.is_empty())
    }

    pub fn flag(&self, name: &str) -> bool {
        self.get(&[name]).is_some_and(|value| matches!(value.to_lowercase().as_str(), "1" | "true" | "yes" | "on"))
    }

    pub fn path(&self, names: &[&str]) -> Option<PathBuf> {
        self.get(names).map(|path| self.expand_home(path))
    }

    /// A shell leaves the `~` in `--model=~/x`, and a unit file leaves it anywhere.
    pub fn expand_home(&self, path: &str) -> PathBuf {
        path.strip_prefix("~/").map_or_else(|| path.into(), |rest| self.home().join(rest))
    }

    pub fn home(&self) -> PathBuf {
        self.get(&["HOME"]).map(PathBuf::from).or_else(std::env::home_dir).unwrap_or_else(std::env::temp_dir)
    }
}
