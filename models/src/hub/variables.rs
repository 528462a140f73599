//! The environment variables that the hubs' own clients honour, as a value that tests can make.

use std::collections::HashMap;
use std::path::PathBuf;

#[derive(Clone, Default)]
pub(super) struct HubVariables(pub HashMap<String, String>);

impl HubVariables {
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

    /// A path from a variable. Unit files and `.env` files leave `~` and `$NAME` in it, and Python expands both.
    pub fn path(&self, names: &[&str]) -> Option<PathBuf> {
        self.get(names).map(|path| self.expand_home(&self.expand_names(path)))
    }

    /// A shell leaves the `~` in `--model=~/x`.
    pub fn expand_home(&self, path: &str) -> PathBuf {
        let path = PathBuf::from(path);
        path.strip_prefix("~").map_or_else(|_| path.clone(), |rest| self.home().join(rest))
    }

    /// Replaces `$NAME` and `${NAME}` where that variable is set.
    fn expand_names(&self, text: &str) -> String {
        let mut parts = text.split('$');
        let mut expanded = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let braced = part.strip_prefix('{').and_then(|rest| rest.split_once('}'));
            let end = part.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(part.len());
            let (name, rest) = braced.unwrap_or(part.split_at(end));
            match self.0.get(name) {
                Some(value) => expanded.extend([value, rest]),
                None => expanded.extend(["$", part]),
            }
        }
        expanded
    }

    pub fn home(&self) -> PathBuf {
        self.get(&["HOME"]).map(PathBuf::from).or_else(std::env::home_dir).unwrap_or_else(std::env::temp_dir)
    }
}
