//! vLLM's flags that have no counterpart here. Each is taken with a note, or refused, as [`VLLM_FLAGS`] says.

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use serde_json::Value;

use super::switches::opposite;
use super::table::{Arity, Group, VLLM_FLAGS};
use super::values::object;

/// The foreign flags that were given.
#[derive(Debug)]
pub struct ForeignArgs {
    /// A line for each, which says why it has no effect.
    pub notes: Vec<String>,
}

impl Args for ForeignArgs {
    fn augment_args(command: Command) -> Command {
        command.args(VLLM_FLAGS.groups().flat_map(Group::flags).map(|(name, arity)| {
            // There are hundreds, which would bury our own flags in the help.
            let arg = Arg::new(name).long(name).hide(true).short((name == "optimization-level").then_some('O'));
            match arity {
                Arity::Switch => arg.action(ArgAction::SetTrue),
                Arity::Value => arg.value_name("VALUE"),
                Arity::List => arg.value_name("VALUE").num_args(1..),
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for ForeignArgs {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        for group in &VLLM_FLAGS.refused {
            if let Some((name, _)) = group.flags().find(|&(name, arity)| !is_neutral(matches, name, arity, group)) {
                let message = format!("--{name} is not supported: {}\n", group.why);
                return Err(clap::Error::raw(ErrorKind::InvalidValue, message));
            }
        }
        let mut notes = Vec::new();
        for group in VLLM_FLAGS.groups() {
            for name in group.flags().filter_map(|(name, arity)| given(matches, name, arity)) {
                notes.push(format!("--{name} has no effect here: {}", group.why));
            }
        }
        Ok(Self { notes })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|given| *self = given)
    }
}

/// The flag's name, or its opposite's, if it was given.
fn given(matches: &ArgMatches, name: &str, arity: Arity) -> Option<String> {
    match arity {
        Arity::Switch => [name.to_owned(), opposite(name)].into_iter().find(|id| matches.get_flag(id)),
        Arity::Value | Arity::List => matches.contains_id(name).then(|| name.to_owned()),
    }
}

/// Whether a refused flag is absent, or asks for nothing but what happens anyway.
fn is_neutral(matches: &ArgMatches, name: &str, arity: Arity, group: &Group) -> bool {
    if arity == Arity::Switch {
        return !matches.get_flag(name);
    }
    matches.get_many::<String>(name).into_iter().flatten().all(|value| {
        matches!(value.trim(), "" | "None") || group.unless.contains(value) || spares(value, &group.members)
    })
}

/// Whether `members` are all that count in the JSON `value`, and it sets none of them.
fn spares(value: &str, members: &[String]) -> bool {
    let is_set = |member: Option<&Value>| !matches!(member, None | Some(Value::Null | Value::Bool(false)));
    !members.is_empty() && object(value).is_ok_and(|json| !members.iter().any(|name| is_set(json.get(name))))
}
