//! Rewrites the safetensors file of a fixture's copy.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use jumar_devices::{DType, Slab};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

pub type Tensors = BTreeMap<String, Owned>;

#[derive(Clone)]
pub struct Owned {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub data: Vec<u8>,
}

/// The folder's one safetensors file.
pub fn weights_file(folder: &Path) -> PathBuf {
    let mut paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.find(|path| path.extension().is_some_and(|extension| extension == "safetensors")).unwrap()
}

pub fn edit_tensors(folder: &Path, edit: impl FnOnce(&mut Tensors)) {
    let path = weights_file(folder);
    let bytes = fs::read(&path).unwrap();
    let own = |(name, view): (String, TensorView)| {
        (name, Owned { dtype: view.dtype(), shape: view.shape().to_vec(), data: view.data().to_vec() })
    };
    let mut tensors: Tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(own).collect();
    edit(&mut tensors);
    let views = tensors.iter().map(|(name, it)| (name, TensorView::new(it.dtype, it.shape.clone(), &it.data).unwrap()));
    fs::write(&path, safetensors::serialize(views, None).unwrap()).unwrap();
}

/// For a tensor in bf16.
pub fn edit_numbers(tensor: &mut Owned, edit: impl FnOnce(&mut [f32])) {
    let mut numbers = Slab::floats(DType::BF16, tensor.data.len() / 2, 1, tensor.data.clone()).to_f32();
    edit(&mut numbers);
    tensor.data = Slab::from_f32(&numbers, 1, DType::BF16).data;
}
