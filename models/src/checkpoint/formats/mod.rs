//! The quantised formats. Each has a reader that checks its settings, and describes a module's tensors as a
//! [`Quantized`] or leaves the module to be read as plain floats.

mod awq;
mod compressed;
mod fp8;
mod gptq;
mod modelslim;

use std::fmt::Debug;
use std::path::Path;
use std::sync::Arc;

use jumar_devices::{Encoding, Tensor};
use safetensors::Dtype;

use super::codes::{Codes, Packing};
use super::quantized::{Block, Description, Quantized, Scales};
use super::store::{Store, Stored};
use crate::error::{At, bail};
use crate::json::{self, Fields, Object};
use crate::{Error, Result, gguf};

const SUPPORTED: &str = "Jumar reads ModelSlim, compressed-tensors, FP8, AWQ, GPTQ and GGUF, and quantises a \
                         16-bit checkpoint itself with --quantization w8a8 or w4a8";

/// Far wider than any matrix.
const MAX_GROUP: usize = 1 << 30;

/// The format of a quantised checkpoint.
#[derive(Clone, Debug)]
pub(crate) struct Format(Arc<dyn Reader>);

trait Reader: Debug + Send + Sync {
    /// What `--quantization` may call it, the usual name first.
    fn names(&self) -> &'static [&'static str];

    /// The width of its narrowest weights.
    fn bits(&self) -> u8;

    /// How a projection is quantised, as far as the settings alone tell.
    fn expect(&self, module: &str) -> Option<Description>;

    /// Whether the hidden rows have been turned by a rotation that is folded into the weights.
    fn is_rotated(&self) -> bool {
        false
    }

    /// Nothing if the module is not quantised.
    fn find(&self, module: &Module) -> Result<Option<Quantized>>;
}

impl Format {
    /// Reads what the folder and its `config` say about quantisation; nothing for a plain checkpoint.
    pub fn detect(folder: &Path, config: Fields) -> Result<Option<Self>> {
        if let Some(path) = modelslim::description(folder) {
            return Self::new(modelslim::ModelSlim::parse(json::read_json(&path)?)).at(&path);
        }
        let path = folder.join("config.json");
        if let Some(settings) = config.object("quantization_config").at(&path)?.filter(|it| !it.0.is_empty()) {
            return Self::parse(settings, None).at(&path);
        }
        // The first releases of AutoGPTQ and AutoAWQ kept their settings in files of their own.
        for (file, method) in [("quantize_config.json", "gptq"), ("quant_config.json", "awq")] {
            let path = folder.join(file);
            if let Some(settings) = json::read_optional(&path)? {
                return Self::parse(Fields(&settings), Some(method)).at(&path);
            }
        }
        Ok(None)
    }

    fn parse(settings: Fields, usual: Option<&str>) -> Result<Option<Self>> {
        let has = |key| settings.get(key).is_some();
        match settings.text("quant_method")?.or(usual).map(str::to_lowercase).as_deref() {
            Some("compressed-tensors" | "compressed_tensors") => Self::new(compressed::Compressed::parse(settings)),
            Some("fp8") => Self::new(fp8::Fp8::parse(settings)),
            Some("awq") => Self::new(awq::Awq::parse(settings)),
            Some("gptq") => Self::new(gptq::Gptq::parse(settings)),
            _ if has("model_quant_type") => Self::new(modelslim::ModelSlim::parse(Object::clone(settings.0))),
            Some("ascend" | "modelslim") => {
                bail!("the format is ModelSlim's, but quant_model_description.json is missing")
            }
            Some(other) => Err(unsupported(format_args!("the quantisation method \"{other}\""))),
            None if has("load_in_4bit") || has("load_in_8bit") => Err(unsupported("bitsandbytes")),
            None => bail!("`quantization_config` has no `quant_method`; {SUPPORTED}"),
        }
    }

    fn new(reader: Result<impl Reader + 'static>) -> Result<Option<Self>> {
        Ok(Some(Self(Arc::new(reader?))))
    }

    /// Fails unless `name`, from `--quantization`, is the format of the checkpoint.
    pub fn check_name(format: Option<&Self>, name: &str) -> Result<()> {
        let known = [modelslim::NAMES, compressed::NAMES, fp8::NAMES, awq::NAMES, gptq::NAMES, &[gguf::NAME]];
        match format {
            Some(format) if format.0.names().contains(&name) => Ok(()),
            _ if !known.iter().any(|names| names.contains(&name)) => {
                Err(unsupported(format_args!("--quantization {name}")))
            }
            Some(format) => {
                bail!("--quantization is {name}, but the checkpoint's format is {}; drop the flag", format.name())
            }
            None => bail!(
                "--quantization is {name}, but the checkpoint is not quantised (it has no `quantization_config` and no \
                 quant_model_description.json); drop the flag, or pass w8a8 or w4a8 to quantise it while loading"
            ),
        }
    }

    pub fn name(&self) -> &'static str {
        self.0.names()[0]
    }

    pub fn bits(&self) -> u8 {
        self.0.bits()
    }

    pub fn is_rotated(&self) -> bool {
        self.0.is_rotated()
    }

    /// The encoding that the settings lead one to expect of a projection, unless it is floats.
    pub fn expected_encoding(&self, tensor: &Tensor) -> Result<Option<Encoding>> {
        let description = self.0.expect(tensor.name.trim_end_matches(".weight"));
        let encoding = description.map(|description| description.encoding(tensor)).transpose();
        encoding.map_err(|problem| Error::new(format_args!("the tensor `{}` {problem}", tensor.name)))
    }

    pub(super) fn find(&self, module: &Module) -> Result<Option<Quantized>> {
        self.0.find(module)
    }
}

fn unsupported(what: impl std::fmt::Display) -> Error {
    Error::new(format_args!("{what} is not supported; {SUPPORTED}"))
}

/// The width of a format's integers, under the first of `keys` that is present.
fn integer_bits(settings: Fields, keys: &[&str], format: &str) -> Result<u8> {
    let key = keys.iter().find(|key| settings.get(key).is_some()).unwrap_or(&keys[0]);
    match settings.required_size(key, 64)? {
        4 => Ok(4),
        8 => Ok(8),
        bits => bail!("{format} with {bits} bits is not supported; use a checkpoint with 4 or 8"),
    }
}

/// The groups of `key` columns, where -1 stands for whole rows.
fn group_block(settings: Fields, key: &str) -> Result<Option<Block>> {
    match settings.get(key) {
        Some(size) if size == -1 => Ok(Some(Block::ROW)),
        _ => Ok(settings.size(key, MAX_GROUP)?.map(|size| Block([1, size]))),
    }
}

/// A block given as `[rows, columns]` or as `"ROWSxCOLUMNS"`.
fn square_block(settings: Fields, key: &str) -> Result<Option<Block>> {
    let Some(value) = settings.get(key) else { return Ok(None) };
    let sides = match value.as_str() {
        Some(text) => text.split('x').map(|side| side.trim().parse().unwrap_or(0)).collect(),
        None => settings.indices(key)?,
    };
    match sides[..] {
        [] => Ok(None),
        [rows @ 1..=MAX_GROUP, columns @ 1..=MAX_GROUP] => Ok(Some(Block([rows, columns]))),
        _ => bail!("`{key}` is {:.80}, but must be two positive numbers", value.to_string()),
    }
}

/// The tensors of one linear layer or embedding.
pub(super) struct Module<'a> {
    pub store: &'a Store,
    pub name: &'a str,
    /// Of its weight: `[outputs, inputs]`.
    pub shape: [usize; 2],
}

impl Module<'_> {
    /// What the files call it, which may differ from the graph's name in its first words.
    pub fn stored_name(&self) -> &str {
        self.store.stored_name(&format!("{}.weight", self.name)).map_or(self.name, |it| it.trim_end_matches(".weight"))
    }

    pub fn has(&self, tensor: &str) -> bool {
        self.store.has(&format!("{}.{tensor}", self.name))
    }

    pub fn find(&self, tensor: &str) -> Option<&Arc<Stored>> {
        self.store.find(&format!("{}.{tensor}", self.name))
    }

    pub fn get(&self, tensor: &str) -> Result<&Arc<Stored>> {
        self.store.get(&format!("{}.{tensor}", self.name))
    }

    /// The weight, with a byte of `dtype` for each number.
    fn bytes(&self, dtype: Dtype) -> Result<Codes> {
        Ok(Codes::Bytes(self.get("weight")?.matrix(self.shape)?.of(dtype)?))
    }

    fn scales(&self, tensor: &str, block: Block) -> Result<Scales> {
        Scales::new(self.get(tensor)?.matrix(block.grid(self.shape))?, block)
    }

    /// A single positive or, with `signed`, any finite number. Some writers repeat it for every column.
    fn scalar(&self, tensor: &str, signed: bool) -> Result<f32> {
        let stored = self.get(tensor)?;
        let length = if stored.fits([self.shape[1], 1]) { self.shape[1] } else { 1 };
        match stored.matrix([length, 1])?.all_numbers()?[..] {
            [x, ref rest @ ..] if x.is_finite() && (signed || x > 0.0) && rest.iter().all(|&y| y == x) => Ok(x),
            _ => Err(stored.error("is not one usable number; quantise the model again")),
        }
    }

    /// `shape` numbers, packed into a tensor that has the inputs first.
    fn transposed_codes(&self, tensor: &str, shape: [usize; 2], packing: Packing) -> Result<Codes> {
        let [rows, columns] = packing.words(shape);
        Ok(Codes::Packed(self.get(tensor)?.matrix([columns, rows])?.of(Dtype::I32)?.transposed(), packing))
    }

    /// Scales that have the groups first.
    fn transposed_scales(&self, block: Block) -> Result<Scales> {
        let [rows, groups] = block.grid(self.shape);
        Scales::new(self.get("scales")?.matrix([groups, rows])?.transposed(), block)
    }

    /// Fails if `tensor`, which gives each column's group, is present and puts the columns in another order.
    fn refuse_activation_order(&self, tensor: &str, block: Block) -> Result<()> {
        let Some(stored) = self.find(tensor) else { return Ok(()) };
        let groups = stored.matrix([self.shape[1], 1])?.all_numbers()?;
        let in_order = groups.iter().enumerate().all(|(column, &group)| group == (column / block.0[1]) as f32);
        match in_order || groups.iter().all(|&group| group == -1.0) {
            true => Ok(()),
            false => Err(stored.error(format_args!("reorders the columns: {ACTIVATION_ORDER}"))),
        }
    }
}

const ACTIVATION_ORDER: &str =
    "activation order (`desc_act`, `actorder`) is not supported; use a checkpoint that was quantised without it";
