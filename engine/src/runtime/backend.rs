//! Chooses the back end.

use std::sync::Arc;

use jumar_devices::reference::Reference;
use jumar_devices::{Backend, Graph, WeightSource};

use crate::{Result, Settings};

pub(super) fn open_checked(_: &Graph, _: &dyn WeightSource, settings: &Settings) -> Result<Arc<dyn Backend>> {
    Ok(Arc::new(Reference::new(&super::topology(&settings.parallel)?)))
}
