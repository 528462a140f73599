//! How a model's last rows become an embedding, as the files of sentence-transformers say.
//!
//! Jumar takes the row of a text's last token, and may scale it to a length of one. Anything else is refused by name.

use std::path::Path;

use crate::checkpoint::shards::stays_inside;
use crate::error::{At, bail};
use crate::json::{Fields, Object, read_json, read_optional, required};
use crate::{Error, Result};

/// Lists what a text passes through, in order.
pub(crate) const MODULES: &str = "modules.json";
/// Where sentence-transformers saves the settings of the second module.
pub(crate) const USUAL_POOLING: &str = "1_Pooling/config.json";
/// The settings of the first.
pub(crate) const TRANSFORMER: &str = "sentence_bert_config.json";
/// The settings of the whole.
pub(crate) const GENERAL: &str = "config_sentence_transformers.json";

/// What is done with the last token's row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pooling {
    /// Whether it is scaled to a length of one.
    pub normalise: bool,
}

impl Pooling {
    /// For a folder that does not say. vLLM does the same.
    pub(crate) const USUAL: Self = Self { normalise: true };

    /// Reads a folder's files, unless they describe no pooling.
    pub(crate) fn read(folder: &Path) -> Result<Option<Self>> {
        let list = folder.join(MODULES);
        if list.symlink_metadata().is_err() {
            return Ok(None);
        }
        let modules: Vec<Object> = read_json(&list)?;
        let kinds = modules.iter().map(|module| kind(Fields(module))).collect::<Result<Vec<_>>>().at(&list)?;
        let normalise = match kinds[..] {
            ["Transformer", "Pooling"] => false,
            ["Transformer", "Pooling", "Normalize"] => true,
            _ if !kinds.contains(&"Pooling") => return Ok(None),
            _ => {
                let problem =
                    format!("lists the modules {kinds:?}, but Jumar computes only Transformer, Pooling and Normalize");
                return Err(Error::at(&list, problem));
            }
        };

        let settings = folder.join(settings_file(Fields(&modules[1])).at(&list)?);
        check_mode(Fields(&read_json(&settings)?)).at(&settings)?;
        for file in [TRANSFORMER, GENERAL].map(|name| folder.join(name)) {
            check_text(Fields(&read_optional(&file)?.unwrap_or_default())).at(&file)?;
        }
        Ok(Some(Self { normalise }))
    }
}

/// A module's class, without its package, which differs between versions.
fn kind(module: Fields<'_>) -> Result<&str> {
    let class = required("type", module.text("type")?)?;
    Ok(class.rsplit_once('.').map_or(class, |(_, name)| name))
}

fn settings_file(module: Fields) -> Result<String> {
    let file = format!("{}/config.json", required("path", module.text("path")?)?);
    if !stays_inside(&file) {
        bail!("the pooling's settings, {file:?}, lie outside the model's folder");
    }
    Ok(file)
}

fn check_mode(settings: Fields) -> Result<()> {
    let mut modes = settings.texts("pooling_mode")?;
    if modes.is_empty() {
        // Older versions have a switch for each mode.
        for key in settings.0.keys() {
            if let Some(mode) = key.strip_prefix("pooling_mode_")
                && settings.flag(key)? == Some(true)
            {
                modes.push(mode);
            }
        }
    }
    if modes != ["lasttoken"] {
        bail!("the pooling is by {modes:?}, but Jumar pools only by \"lasttoken\"");
    }
    Ok(())
}

/// Refuses what would change a text before it is tokenised.
fn check_text(settings: Fields) -> Result<()> {
    if settings.flag("do_lower_case")? == Some(true) {
        bail!("`do_lower_case` is true, but Jumar embeds a text as it is given");
    }
    if let Some(name) = settings.text("default_prompt_name")?
        && let Some(prompts) = settings.object("prompts")?
        && prompts.text(name)?.is_some_and(|prompt| !prompt.is_empty())
    {
        bail!(
            "`default_prompt_name` puts a prompt before every text, which Jumar does not; remove it, and add the \
             prompt yourself"
        );
    }
    Ok(())
}
