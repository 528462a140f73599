//! The files of a model other than its config and weights, and whether a cached folder has them all.
//!
//! A model opens without its chat template or its sampling defaults, and then answers wrongly. So a folder that lacks
//! such a file is trusted only if the hub is known to lack it too.

use std::fs::File;
use std::path::Path;

use super::download::make_parent;
use super::retry::Retries;
use super::{Hub, is_plain};
use crate::adapter::RECIPE;
use crate::checkpoint::shards;
use crate::{Result, companions};

/// What a folder is expected to hold where no listing says more.
const EXPECTED: [&str; 4] =
    ["tokenizer.json", "tokenizer_config.json", "generation_config.json", "chat_template.jinja"];
/// What else it is expected to hold if it has no `tokenizer.json`.
const TOKENIZER_PARTS: [&str; 3] = ["vocab.json", "merges.txt", "added_tokens.json"];

/// The small files among the `names` of a listing.
pub(super) fn among<'a>(names: &[&'a str]) -> Vec<&'a str> {
    let (_, index) = shards::candidates(names);
    let describes_format =
        |name: &str| name == RECIPE || name.contains("quant") && name.ends_with(".json") && is_plain(name);
    let is_wanted = |name: &&str| Some(*name) == index || describes_format(name) || companions::includes(name);
    let mut small: Vec<_> = names.iter().copied().filter(is_wanted).filter(|name| shards::stays_inside(name)).collect();
    // The expected files come last, since a folder that has them is taken to have the others.
    small.sort_unstable_by_key(|&name| (EXPECTED.contains(&name), name));
    small
}

pub(super) fn has_tokenizer(folder: &Path) -> bool {
    ["tokenizer.json", "tokenizer_config.json"].iter().all(|name| folder.join(name).is_file())
}

/// Downloads the small files that the cached `folder` lacks. Where that cannot be done, the folder serves as it is.
/// `offline` is the variable that forbids downloads, if one does.
pub(super) fn complete(hub: &dyn Hub, model: &str, folder: &Path, offline: Option<&str>) {
    let doubtful = doubtful(hub, folder).join(", ");
    if doubtful.is_empty() {
        return;
    }
    let cause = match offline {
        Some(variable) => format!("{variable} forbids asking the hub"),
        None => match fetch_missing(hub, folder) {
            Ok(()) => return,
            Err(error) => error.to_string(),
        },
    };
    tracing::warn!("using the cached {model} without {}, which its hub may have: {cause}", doubtful.escape_debug());
}

/// The files that `folder` lacks and the hub may have.
fn doubtful(hub: &dyn Hub, folder: &Path) -> Vec<String> {
    let is_missing = |name: &&str| !folder.join(name).is_file();
    if let Some(listing) = hub.stored_listing(folder) {
        let names: Vec<_> = listing.iter().map(String::as_str).collect();
        return among(&names).into_iter().filter(is_missing).map(String::from).collect();
    }
    let marks = hub.absence_marks(folder);
    // A link without its target was once a file.
    let is_expected = |name: &&str| expected(folder).contains(name) || folder.join(name).is_symlink();
    let missing = companions::FIXED_NAMES.into_iter().filter(is_missing).filter(is_expected);
    missing.filter(|name| !marks.join(name).exists()).map(String::from).collect()
}

fn expected(folder: &Path) -> Vec<&'static str> {
    let mut names = EXPECTED.to_vec();
    if !folder.join("tokenizer.json").is_file() {
        names.extend(TOKENIZER_PARTS);
    }
    names
}

fn fetch_missing(hub: &dyn Hub, folder: &Path) -> Result<()> {
    let retries = if has_tokenizer(folder) { Retries::BRIEF } else { Retries::PATIENT };
    let snapshot = hub.list(Some(folder), retries)?;
    let names = snapshot.names();
    let mut missing = among(&names);
    missing.retain(|name| !folder.join(name).is_file());
    snapshot.fetch(&missing)?;
    mark_absent(hub, folder, &names);
    Ok(())
}

/// Notes which of the expected files are not among the `names` of a listing, so that the next start need not ask.
pub(super) fn mark_absent(hub: &dyn Hub, folder: &Path, names: &[&str]) {
    for name in expected(folder).into_iter().filter(|name| !names.contains(name)) {
        let mark = hub.absence_marks(folder).join(name);
        // A cache that cannot be written only costs that request again.
        if make_parent(&mark).is_ok() {
            drop(File::create(mark));
        }
    }
}
