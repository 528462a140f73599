//! What a config says of a vision tower. What it leaves out is as in the largest published models.

use jumar_devices::{Coordinate, Curve, Heads, Rope, Tower};

use super::VisionTower;
use crate::config::{Config, MAX_HEADS, MAX_LAYERS, MAX_WIDTH};
use crate::error::bail;
use crate::json::Fields;
use crate::{Error, Preprocessor, Result};

/// The object of a config that describes the tower.
pub(crate) const VISION: &str = "vision_config";

/// What a family's configs need not say of their tower.
#[derive(Clone, Copy)]
pub(crate) struct TowerConventions {
    /// `mrope_section`.
    pub sections: [usize; 3],
    /// `deepstack_visual_indexes`. With none, the family has no deepstack whatever its config says.
    pub deepstack: Option<&'static [usize]>,
}

impl VisionTower {
    /// Reads the config of a whole model, whose text model is `text` and whose pictures `preprocessor` prepares.
    pub fn read(
        json: Fields,
        conventions: TowerConventions,
        text: &Config,
        preprocessor: &Preprocessor,
    ) -> Result<Self> {
        let Some(vision) = json.object(VISION)? else { bail!("`{VISION}` is missing") };
        let tower = Self::read_own(vision, conventions, text.hidden, preprocessor);
        let tower = tower.map_err(|error| Error::new(format_args!("in `{VISION}`, {error}")))?;
        Ok(Self { text_axes: text_axes(json, conventions, text.rope.frequencies.len())?, ..tower })
    }

    fn read_own(
        json: Fields,
        conventions: TowerConventions,
        hidden: usize,
        preprocessor: &Preprocessor,
    ) -> Result<Self> {
        let size = |key, most, usual| Ok::<_, Error>(json.size(key, most)?.unwrap_or(usual));
        let &Preprocessor { patch, merge, temporal: frames, mean, std: deviation, .. } = preprocessor;
        for (key, usual, wanted, whose) in [
            ("patch_size", 16, patch, "the preprocessor's patches"),
            ("spatial_merge_size", 2, merge, "the preprocessor's tokens"),
            ("temporal_patch_size", 2, frames, "the preprocessor's frames"),
            ("in_channels", 3, 3, "pictures in colour"),
            ("out_hidden_size", 3584, hidden, "the text model's rows"),
        ] {
            let found = size(key, MAX_WIDTH, usual)?;
            if found != wanted {
                bail!("`{key}` is {found}, but {whose} need {wanted}");
            }
        }
        let depth = size("depth", MAX_LAYERS, 27)?;
        let width = size("hidden_size", MAX_WIDTH, 1152)?;
        let count = size("num_heads", MAX_HEADS, 16)?;
        if !width.is_multiple_of(4 * count) {
            bail!("`hidden_size` is {width}, but rope needs a multiple of 4 times `num_heads`, which is {count}");
        }
        let cells = size("num_position_embeddings", MAX_WIDTH, 2304)?;
        if cells.isqrt().pow(2) != cells {
            bail!("`num_position_embeddings` is {cells}, which is not a square");
        }
        let deepstack = deepstack(json, conventions, depth)?;
        let shape = Tower {
            patch,
            merge,
            frames,
            mean,
            deviation,
            room: preprocessor.max_tokens(),
            width,
            heads: Heads { query: count, kv: count, width: width / count },
            levels: 1 + deepstack.len(),
            level_width: hidden,
            costs: Vec::new(),
            row_cost: 0,
        };
        Ok(Self {
            rope: Rope::axial(theta(json)?, shape.heads.width),
            shape,
            depth,
            mlp_width: size("intermediate_size", MAX_WIDTH, 4304)?,
            curve: curve(json)?,
            cells,
            deepstack,
            text_axes: Vec::new(),
        })
    }
}

/// Pairs take time, row and column in turn, for as long as the sections of the last two reach. The rest take time.
fn text_axes(json: Fields, conventions: TowerConventions, pairs: usize) -> Result<Vec<Coordinate>> {
    if json.flag("mrope_interleaved")? == Some(false) {
        bail!("`mrope_interleaved` is false, but this architecture interleaves the coordinates");
    }
    let [_, rows, columns] = match json.indices("mrope_section")?[..] {
        [] => conventions.sections,
        // A fourth section, which llama.cpp has, is for no coordinate.
        [time, rows, columns, ..] => [time, rows, columns],
        _ => bail!("`mrope_section` must list three numbers"),
    };
    let axis = |pair: usize| match pair % 3 {
        1 if pair < 3 * rows => Coordinate::Row,
        2 if pair < 3 * columns => Coordinate::Column,
        _ => Coordinate::Time,
    };
    Ok((0..pairs).map(axis).collect())
}

fn deepstack(json: Fields, conventions: TowerConventions, depth: usize) -> Result<Vec<usize>> {
    const KEY: &str = "deepstack_visual_indexes";
    let Some(usual) = conventions.deepstack else { return Ok(Vec::new()) };
    let layers = if json.get(KEY).is_some() { json.indices(KEY)? } else { usual.to_vec() };
    if !layers.is_sorted_by(|a, b| a < b) || layers.last() >= Some(&depth) {
        bail!("`{KEY}` is {layers:?}, but must list some of the {depth} layers (`depth`) in rising order");
    }
    Ok(layers)
}

fn curve(json: Fields) -> Result<Curve> {
    let curve = json.read("hidden_act", "\"gelu_pytorch_tanh\" or \"gelu\"", |name| match name.as_str()? {
        "gelu_pytorch_tanh" | "gelu_new" => Some(Curve::Tanh),
        "gelu" => Some(Curve::Erf),
        _ => None,
    })?;
    Ok(curve.unwrap_or(Curve::Tanh))
}

fn theta(json: Fields) -> Result<f32> {
    let rope = json.object("rope_parameters")?.unwrap_or(json);
    rope.read("rope_type", "\"axial\"", |kind| (kind == "axial" || kind == "default").then_some(()))?;
    Ok(rope.positive("rope_theta")?.unwrap_or(10_000.0) as f32)
}
