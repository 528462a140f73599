//! Descriptors that outlive a call, for an operator that is planned anew in every layer of every step.
//!
//! A first phase is free to rewrite its descriptors, so this suits only an operator whose source shows that it does not.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use super::{Api, Failure, Handle, Tensor};

/// More than the recorded steps of any model use. Walked steps come in so many sizes that they would exceed any number.
const MOST_TENSORS: usize = 1 << 14;

type Destroy = unsafe fn(&Api, Handle) -> Result<(), Failure>;

/// A descriptor, which is destroyed with this value.
pub(super) struct Descriptor {
    pub api: &'static Api,
    pub handle: Handle,
    pub destroy: Destroy,
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the handle was paired with its own destructor, which fails only on a null handle.
        let _ = unsafe { (self.destroy)(self.api, self.handle) };
    }
}

/// What a descriptor describes.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Subject {
    Tensor(Tensor),
    List(Tensor),
}

/// The descriptors that have been made so far.
#[derive(Default)]
pub struct Descriptors {
    tensors: RefCell<HashMap<Subject, Descriptor>>,
    /// An array is known by its address, which spares reading it in every layer.
    arrays: RefCell<Vec<(Arc<[i64]>, Descriptor)>>,
}

impl Descriptors {
    /// Destroys those of arrays that nobody else holds. No call that uses any of them may be between its phases.
    pub fn sweep(&self) {
        self.arrays.borrow_mut().retain(|(array, _)| Arc::strong_count(array) > 1);
        let mut tensors = self.tensors.borrow_mut();
        if tensors.len() > MOST_TENSORS {
            tensors.clear();
        }
    }

    pub(super) fn of_tensor(
        &self,
        subject: Subject,
        make: impl FnOnce() -> Result<Descriptor, Failure>,
    ) -> Result<Handle, Failure> {
        let mut tensors = self.tensors.borrow_mut();
        match tensors.get(&subject) {
            Some(known) => Ok(known.handle),
            None => Ok(tensors.entry(subject).or_insert(make()?).handle),
        }
    }

    pub(super) fn of_array(
        &self,
        array: &Arc<[i64]>,
        make: impl FnOnce() -> Result<Descriptor, Failure>,
    ) -> Result<Handle, Failure> {
        let mut arrays = self.arrays.borrow_mut();
        if let Some((_, known)) = arrays.iter().find(|(known, _)| Arc::ptr_eq(known, array)) {
            return Ok(known.handle);
        }
        let descriptor = make()?;
        let handle = descriptor.handle;
        arrays.push((array.clone(), descriptor));
        Ok(handle)
    }
}
