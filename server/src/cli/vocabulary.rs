//! Finds the flag that a name stands for. As in argparse, the start of a name will do if only one flag starts so.

use std::collections::{BTreeMap, BTreeSet};

use clap::{Arg, Command};

use super::switches::{is_switch, opposite, synonym};
use super::table::VLLM_FLAGS;

/// The long flags of one subcommand, under all their names.
pub struct Vocabulary<'a> {
    all: BTreeMap<&'a str, &'a Arg>,
    /// Those names that vLLM has too.
    vllm: BTreeMap<&'a str, &'a Arg>,
}

impl<'a> Vocabulary<'a> {
    /// That of `subcommand`, with the global flags of `root`.
    pub fn new(root: &'a Command, subcommand: &'a Command) -> Self {
        let mut all = BTreeMap::new();
        for arg in subcommand.get_arguments().chain(root.get_arguments()) {
            let names = arg.get_long().into_iter().chain(arg.get_all_aliases().unwrap_or_default());
            all.extend(names.map(|name| (name, arg)));
        }
        let mut vllm = BTreeMap::new();
        for (&name, &arg) in VLLM_FLAGS.current().filter_map(|name| all.get_key_value(name)) {
            vllm.insert(name, arg);
            if is_switch(arg) {
                let negations = [Some(opposite(name)), synonym(&opposite(name))];
                let known = negations.iter().flatten().filter_map(|name| all.get_key_value(name.as_str()));
                vllm.extend(known.map(|(&name, &arg)| (name, arg)));
            }
        }
        Self { all, vllm }
    }

    /// The flag that has `name`, which may have underscores for dashes, or else the only one that starts with it.
    ///
    /// # Errors
    /// If several flags start with it.
    pub fn find(&self, name: &str) -> Result<Option<&'a Arg>, String> {
        let name = name.replace('_', "-");
        if let Some(&arg) = self.all.get(name.as_str()) {
            return Ok(Some(arg));
        }
        // vLLM's names go first, so that a flag of our own never makes a working launch line ambiguous.
        for names in [&self.vllm, &self.all] {
            let candidates: Vec<_> = names.iter().filter(|(whole, _)| whole.starts_with(&name)).collect();
            let flags: BTreeSet<_> = candidates.iter().map(|(_, arg)| arg.get_id()).collect();
            match flags.len() {
                0 => {}
                1 => return Ok(Some(*candidates[0].1)),
                _ => {
                    let names: Vec<_> = candidates.iter().map(|(whole, _)| format!("--{whole}")).collect();
                    return Err(format!("--{name} is ambiguous: it could be {}", names.join(", ")));
                }
            }
        }
        Ok(None)
    }
}
