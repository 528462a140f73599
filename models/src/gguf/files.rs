//! Which of the GGUF files in a repository or a folder a tag such as `Q4_K_M` means.

use std::path::Path;

use crate::Result;
use crate::checkpoint::shards::{siblings, stays_inside};
use crate::error::bail;

const EXTENSION: &str = ".gguf";
/// Words in the names of files that go with a model but are none: vision towers, calibration data and draft heads.
const COMPANIONS: [&str; 2] = ["mmproj", "imatrix.gguf"];
const DRAFT_PREFIXES: [&str; 3] = ["mtp-", "eagle3-", "dflash-"];
/// How many names a message lists.
const MAX_LISTED: usize = 40;

pub(crate) fn has_extension(name: &str) -> bool {
    name.to_ascii_lowercase().ends_with(EXTENSION)
}

/// All the parts that `model-00001-of-00003.gguf` speaks of; any other name stands alone.
pub(crate) fn parts(name: &str) -> Vec<String> {
    siblings(name, EXTENSION)
}

/// The paths of the files in `folder` and in its subfolders, where repositories keep the parts of large models.
pub(crate) fn in_folder(folder: &Path) -> Vec<String> {
    let list = |folder: &Path| {
        let entries = folder.read_dir().into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok())
    };
    let mut names = Vec::new();
    for name in list(folder) {
        names.extend(list(&folder.join(&name)).map(|inner| format!("{name}/{inner}")));
        names.push(name);
    }
    names.retain(|name| folder.join(name).is_file());
    names
}

/// The parts of the one model among `names` that has `tag` in its name, or whose whole name that is.
pub(crate) fn choose(names: &[&str], tag: &str) -> Result<Vec<String>> {
    let is_named = |name: &&&str| **name == tag && has_extension(name) && stays_inside(name);
    let models = models(names);
    let mut tagged: Vec<&str> = models.iter().copied().filter(|name| has_tag(name, tag)).collect();
    // Some repositories offer a model both whole and in parts.
    tagged.retain(|name| !stem_of_part(name).is_some_and(|stem| models.contains(&&*format!("{stem}{EXTENSION}"))));
    let chosen = match (names.iter().find(is_named), &tagged[..]) {
        (Some(name), _) | (None, [name]) => name,
        _ if models.is_empty() => bail!("holds no GGUF model"),
        (None, []) => bail!("has no GGUF file for \"{tag}\"; it has {}", listing(&models)),
        (None, _) => bail!("has several GGUF files for \"{tag}\"; name one after the colon: {}", listing(&tagged)),
    };
    let parts = parts(chosen);
    if let Some(missing) = parts.iter().find(|part| !names.contains(&part.as_str())) {
        bail!("lacks {missing}, which belongs with {chosen}");
    }
    Ok(parts)
}

/// What to tell someone who named no file, if the `names` of a folder or a repository include GGUF models.
pub(crate) fn advice(names: &[&str]) -> Option<String> {
    let models = models(names);
    let advice = "holds GGUF files; add a colon and the type or the name of one, as in MODEL:Q4_K_M";
    (!models.is_empty()).then(|| format!("{advice}. It has {}", listing(&models)))
}

/// One name for each model.
fn models<'a>(names: &[&'a str]) -> Vec<&'a str> {
    let is_model = |path: &&str| {
        let name = path.rsplit('/').next().unwrap_or(path).to_ascii_lowercase();
        let is_companion = COMPANIONS.iter().any(|word| name.contains(word))
            || DRAFT_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
        // macOS leaves `._` twins in archives.
        has_extension(&name) && !is_companion && !name.starts_with('.') && stays_inside(path)
    };
    let mut models: Vec<_> = names.iter().copied().filter(is_model).collect();
    models.sort_unstable();
    models.dedup_by(|later, earlier| stem_of_part(later).is_some_and(|stem| Some(stem) == stem_of_part(earlier)));
    models
}

/// `model` of `model-00001-of-00003.gguf`.
fn stem_of_part(name: &str) -> Option<&str> {
    let (stem, number) = name.rsplit_once("-of-")?.0.rsplit_once('-')?;
    number.parse::<u16>().is_ok().then_some(stem)
}

/// Only a whole word counts: `F16` is not in `BF16`, nor `Q2_K` in `Q2_K_L`. Unsloth's `UD-Q4_K_M` is another file
/// than `Q4_K_M`, often in the same repository.
fn has_tag(name: &str, tag: &str) -> bool {
    let name = name.to_ascii_lowercase();
    name.match_indices(&tag.to_ascii_lowercase()).any(|(start, _)| {
        let before = &name[..start];
        let starts_word = before.is_empty() || before.ends_with(['-', '.', '_', '/']);
        let is_unsloths = before.ends_with("-ud-") || before == "ud-";
        starts_word && !is_unsloths && name[start + tag.len()..].starts_with(['-', '.', '/'])
    })
}

fn listing(names: &[&str]) -> String {
    let more = if names.len() > MAX_LISTED { " and more" } else { "" };
    names[..names.len().min(MAX_LISTED)].join(", ") + more
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAMES: [&str; 16] = [
        "README.md",
        "M-Q4_K_M.gguf",
        "M-UD-Q4_K_M.gguf",
        "M-Q2_K_L.gguf",
        "m.q2_k.gguf",
        "BF16/M-BF16-00002-of-00002.gguf",
        "BF16/M-BF16-00001-of-00002.gguf",
        "mmproj-BF16.gguf",
        "mmproj-F16.gguf",
        "M-Q8_0.gguf",
        "M-Q8_0-00001-of-00002.gguf",
        "M-Q8_0-00002-of-00002.gguf",
        "M-Q6_K-00002-of-00002.gguf",
        "A-Q4_0.gguf",
        "B-Q4_0.gguf",
        "../M-Q5_0.gguf",
    ];

    #[test]
    fn a_tag_means_one_model_with_all_its_parts() {
        for (tag, parts) in [
            ("Q4_K_M", &["M-Q4_K_M.gguf"][..]),
            ("ud-q4_k_m", &["M-UD-Q4_K_M.gguf"]),
            ("Q2_K", &["m.q2_k.gguf"]),
            ("BF16", &["BF16/M-BF16-00001-of-00002.gguf", "BF16/M-BF16-00002-of-00002.gguf"]),
            ("Q8_0", &["M-Q8_0.gguf"]),
            ("B-Q4_0.gguf", &["B-Q4_0.gguf"]),
        ] {
            assert_eq!(choose(&NAMES, tag).unwrap(), parts);
        }
    }

    #[test]
    fn a_tag_that_means_no_single_model_is_explained() {
        for (tag, words) in [
            ("F16", "it has A-Q4_0.gguf"),
            ("Q4_K", "no GGUF file"),
            ("Q5_0", "no GGUF file"),
            ("../M-Q5_0.gguf", "no GGUF file"),
            ("Q4_0", "several"),
            ("Q6_K", "lacks M-Q6_K-00001-of-00002.gguf"),
        ] {
            let error = choose(&NAMES, tag).unwrap_err().to_string();
            assert!(error.contains(words), "{tag}: {error}");
        }
    }
}
