//! Lets every switch be turned both ways, by all the names that vLLM has for that.

use clap::{Arg, ArgAction, Command};

/// The name of the flag that undoes the switch `name`.
pub fn opposite(name: &str) -> String {
    name.strip_prefix("no-").map_or_else(|| format!("no-{name}"), str::to_owned)
}

/// The other name of a switch: `disable-x` is `no-enable-x`, and `enable-x` is `no-disable-x`.
pub fn synonym(name: &str) -> Option<String> {
    const PAIRS: [[&str; 2]; 2] = [["disable-", "no-enable-"], ["enable-", "no-disable-"]];
    let mut both_ways = PAIRS.into_iter().flat_map(|[one, other]| [(one, other), (other, one)]);
    both_ways.find_map(|(from, to)| Some(format!("{to}{}", name.strip_prefix(from)?)))
}

/// Whether `arg` takes no value.
pub fn is_switch(arg: &Arg) -> bool {
    matches!(arg.get_action(), ArgAction::SetTrue)
}

/// Gives every switch a hidden opposite, and each of the two its synonym. The later of a pair wins.
pub fn with_opposites(command: Command) -> Command {
    let opposites: Vec<Arg> = command
        .get_arguments()
        .filter(|arg| is_switch(arg))
        .filter_map(|arg| {
            let name = opposite(arg.get_long()?);
            Some(Arg::new(name.clone()).long(name).action(ArgAction::SetTrue).overrides_with(arg.get_id()).hide(true))
        })
        .collect();
    command.args(opposites).mut_args(|arg| match arg.get_long().and_then(synonym) {
        Some(name) if is_switch(&arg) => arg.alias(name),
        _ => arg,
    })
}
