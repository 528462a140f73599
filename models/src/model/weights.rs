//! The way to a model's weights: where they come from, and whether they are quantised as they load.

use std::sync::Arc;

use jumar_devices::quantize::Scheme;
use jumar_devices::{Encoding, Graph, Role, Tensor, WeightSource};

use super::grafting::{self, JointWeights};
use super::{Model, OpenOptions};
use crate::builder::Blueprint;
use crate::checkpoint::{Checkpoint, Format};
use crate::dummy::Dummy;
use crate::error::bail;
use crate::quantizing::quantizer;
use crate::views::Views;
use crate::{Gguf, Location, Result, gguf};

impl Model {
    /// Opens the checkpoint, and checks that it holds the tensors of [`Self::graph`] in the right shapes.
    pub fn weights(&self) -> Result<Arc<dyn WeightSource>> {
        let model = self.own_weights()?;
        let Some(drafts) = &self.drafts else { return Ok(model) };
        Ok(Arc::new(JointWeights { model, drafter: drafts.weights(self)? }))
    }

    /// Those without a drafter's.
    fn own_weights(&self) -> Result<Arc<dyn WeightSource>> {
        if !self.dummy_weights
            && let Some(weights) = self.listed_weights()?
        {
            return Ok(weights);
        }
        let blueprint = self.blueprint();
        let stored = self.stored_weights(&blueprint)?;
        Ok(blueprint.views.over(stored))
    }

    /// The weights of a GGUF model. Its header lists their encodings, even if they have not been downloaded.
    pub(super) fn listed_weights(&self) -> Result<Option<Arc<dyn WeightSource>>> {
        let Location::Gguf(gguf) = &self.location else { return Ok(None) };
        let graph = self.blueprint().graph;
        let source = Arc::new(gguf::Weights::open(gguf, &graph, self.network.config().heads)?);
        Ok(Some(if gguf.quantized_bits().is_some() {
            source
        } else {
            self.quantizing(source, &graph, &Views::default())
        }))
    }

    /// The tensors as a folder has them, without the graph's views.
    pub(crate) fn stored_weights(&self, blueprint: &Blueprint) -> Result<Arc<dyn WeightSource>> {
        let source: Arc<dyn WeightSource> = if self.dummy_weights {
            Arc::new(Dummy::new(self.network.config().dtype, blueprint.views.clone()))
        } else {
            let folder = self.location.path();
            Arc::new(Checkpoint::open(folder, blueprint, self.names(), self.format.as_ref(), self.own_layers)?)
        };
        Ok(self.quantizing(source, &blueprint.graph, &blueprint.views))
    }

    /// Tells how each tensor of [`Self::graph`] will be encoded, without reading weights. A quantised checkpoint is
    /// asked if its files are at hand. Otherwise its settings count, for every projection of the layers.
    pub fn encodings(&self) -> Result<impl Fn(&Tensor) -> Result<Encoding> + '_> {
        let real = Self { dummy_weights: false, scheme: None, ..self.clone() };
        let source = match self.format {
            Some(_) => real.own_weights().ok(),
            None if matches!(self.location, Location::Gguf(_)) => self.listed_weights()?,
            None => Some(Self { dummy_weights: true, ..self.clone() }.own_weights()?),
        };
        let drafter = self.drafts.as_ref().map(|drafts| drafts.weights(self)).transpose()?;
        Ok(move |tensor: &Tensor| {
            if let Some((drafter, tensor)) = drafter.as_ref().zip(grafting::of_drafter(tensor)) {
                return Ok(drafter.encoding(&tensor)?);
            }
            if let Some(source) = &source {
                return Ok(source.encoding(tensor)?);
            }
            let format = self.format.as_ref().filter(|_| matches!(tensor.role, Role::Linear | Role::Expert));
            let expected = format.map(|format| format.expected_encoding(tensor)).transpose()?.flatten();
            Ok(expected.unwrap_or(Encoding::Float(self.network.config().dtype)))
        })
    }

    fn quantizing(&self, source: Arc<dyn WeightSource>, graph: &Graph, views: &Views) -> Arc<dyn WeightSource> {
        match self.scheme {
            Some(scheme) => Arc::new(quantizer(source, scheme, graph, views)),
            None => source,
        }
    }
}

/// What `--quantization` asks of a checkpoint in `format`. Dummy weights get the width that the real ones would have.
pub(super) fn scheme(options: &OpenOptions, format: Option<&Format>) -> Result<Option<Scheme>> {
    let name = options.quantization.as_deref().map(str::to_lowercase).filter(|name| name != "none");
    let asked = match name.as_deref() {
        Some("w8a8") => Some(Scheme::W8A8),
        Some("w4a8") => Some(Scheme::W4A8),
        Some("ascend") if options.dummy_weights && format.is_none() => Some(Scheme::W8A8),
        Some(name) => Format::check_name(format, name).map(|()| None)?,
        None => None,
    };
    let Some(format) = format else { return Ok(asked) };
    let alike = [Scheme::W8A8, Scheme::W4A8].into_iter().find(|scheme| scheme.bits() == format.bits());
    if options.dummy_weights {
        return Ok(asked.or(alike));
    } else if asked.is_some() && asked != alike {
        let name = name.unwrap_or_default();
        let bits = format.bits();
        bail!(
            "--quantization is {name}, but the checkpoint is already {} with {bits} bits; drop the flag",
            format.name()
        );
    }
    Ok(None)
}

/// The same for a GGUF model, which can be quantised while it loads only if it is all floats.
pub(super) fn scheme_for_gguf(options: &OpenOptions, gguf: &Gguf) -> Result<Option<Scheme>> {
    let name = options.quantization.as_deref().map(str::to_lowercase);
    match (name.filter(|name| name != "none" && name != gguf::NAME), gguf.quantized_bits()) {
        (None, None) => Ok(None),
        (Some(_), None) => scheme(options, None),
        (None, Some(bits)) => Ok(options.dummy_weights.then_some(if bits < 6 { Scheme::W4A8 } else { Scheme::W8A8 })),
        (Some(name), Some(_)) => {
            bail!("--quantization is {name}, but the GGUF file is already quantised; drop the flag")
        }
    }
}
