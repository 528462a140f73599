//! The flags of `vllm serve`, as `vllm_flags.yaml` classes them.

use std::sync::LazyLock;

use serde::Deserialize;
use yaml_rust2::YamlLoader;

/// The table.
pub static VLLM_FLAGS: LazyLock<Table> = LazyLock::new(|| {
    let documents = YamlLoader::load_from_str(include_str!("vllm_flags.yaml")).expect("the table is YAML");
    serde_json::from_value(super::config::json(&documents[0])).expect("the table has the shape of `Table`")
});

/// Every flag under its fate. Names have no leading dashes.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Table {
    /// Flags that Jumar carries out.
    pub ours: Vec<String>,
    /// Flags that end the start, unless their value is neutral.
    pub refused: Vec<Group>,
    /// Flags that are taken with a note.
    pub harmless: Vec<Group>,
}

/// Flags that have the same fate for the same reason.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Group {
    /// The reason, which follows a colon in a message.
    pub why: String,
    /// The values with which a refused flag is taken.
    pub unless: Vec<String>,
    /// If there are any, a refused flag is taken unless its JSON sets one of them.
    pub members: Vec<String>,
    former: bool,
    switches: Vec<String>,
    values: Vec<String>,
    lists: Vec<String>,
}

/// How many words follow a flag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arity {
    /// None.
    Switch,
    /// One.
    Value,
    /// One or more.
    List,
}

impl Table {
    /// The refused groups, and then the harmless ones.
    pub fn groups(&self) -> impl Iterator<Item = &Group> {
        self.refused.iter().chain(&self.harmless)
    }

    /// The names that vLLM knows today.
    pub fn current(&self) -> impl Iterator<Item = &str> {
        let foreign = self.groups().filter(|group| !group.former).flat_map(Group::flags);
        self.ours.iter().map(String::as_str).chain(foreign.map(|(name, _)| name))
    }
}

impl Group {
    /// Each flag's name and arity.
    pub fn flags(&self) -> impl Iterator<Item = (&str, Arity)> {
        [(&self.switches, Arity::Switch), (&self.values, Arity::Value), (&self.lists, Arity::List)]
            .into_iter()
            .flat_map(|(names, arity)| names.iter().map(move |name| (name.as_str(), arity)))
    }
}
