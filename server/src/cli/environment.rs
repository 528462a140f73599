//! The process's variables, read once so that tests can give their own.

use std::collections::BTreeMap;
use std::ffi::OsString;

use jumar::Hub;

use super::values::boolean;

/// The process's variables. One that is empty counts as unset.
pub struct Environment(BTreeMap<String, String>);

impl Environment {
    /// Those of this process.
    pub fn current() -> Self {
        let text = |text: OsString| text.to_string_lossy().into_owned();
        std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect()
    }

    /// The value of `name`.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.get_even_if_empty(name).filter(|value| !value.is_empty())
    }

    /// The value of a variable for which being empty is a mistake.
    pub fn get_even_if_empty(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// Every name with its value, by name.
    pub fn iter(&self) -> impl Iterator<Item = (&String, &String)> {
        self.0.iter().filter(|(_, value)| !value.is_empty())
    }

    /// All but those that have been seen to.
    pub fn without(&self, is_read: impl Fn(&str) -> bool) -> Self {
        self.0.clone().into_iter().filter(|(name, _)| !is_read(name)).collect()
    }

    /// Where hub ids are downloaded from.
    pub fn hub(&self) -> Hub {
        match self.get("VLLM_USE_MODELSCOPE").and_then(boolean) {
            Some(true) => Hub::ModelScope,
            _ => Hub::HuggingFace,
        }
    }
}

impl FromIterator<(String, String)> for Environment {
    fn from_iter<I: IntoIterator<Item = (String, String)>>(variables: I) -> Self {
        Self(variables.into_iter().collect())
    }
}
