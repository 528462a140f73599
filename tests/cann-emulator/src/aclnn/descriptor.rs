//! Descriptors: tensors, lists of them, integer arrays and scalars.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::Tensor;
use crate::abi::{Handle, Status, array, entry, lock};
use crate::error::Result;
use crate::math::dtype::DType;

enum Descriptor {
    /// With the operator that it was given to, which was free to rewrite it.
    Tensor(Tensor, Option<&'static str>),
    List(Vec<Handle>),
    Integers(Vec<i64>),
    Scalar(Scalar),
}

#[derive(Clone, Copy)]
pub(super) struct Scalar {
    pub dtype: DType,
    pub value: f64,
}

impl Scalar {
    /// The value, for an operator that converts it to `dtype`.
    pub fn converted(self, name: &str, dtype: DType) -> Result<f64> {
        check!(self.dtype.converts_to(dtype), "{name} is {:?}, which does not convert to {dtype:?}", self.dtype);
        Ok(self.value)
    }
}

static LIVE: Mutex<BTreeMap<Handle, Descriptor>> = Mutex::new(BTreeMap::new());

fn with<T>(name: &str, kind: &str, handle: Handle, read: impl FnOnce(&mut Descriptor) -> Option<T>) -> Result<T> {
    require!(handle != Handle::NULL, NULL_ARGUMENT, "{name} is NULL");
    lock(&LIVE).get_mut(&handle).and_then(read).ok_or_else(|| error!(BAD_ARGUMENT, "{name} is not a live {kind}"))
}

/// A tensor that no operator has been given yet.
pub(super) fn tensor(name: &str, handle: Handle) -> Result<Tensor> {
    let (tensor, user) = with(name, "aclTensor", handle, |descriptor| match descriptor {
        Descriptor::Tensor(tensor, user) => Some((tensor.clone(), *user)),
        _ => None,
    })?;
    user.map_or(Ok(tensor), |user| {
        Err(error!(BAD_ARGUMENT, "{name} was already given to {user}, which may rewrite it; make a fresh descriptor"))
    })
}

pub(super) fn mark_used(handle: Handle, operator: &'static str) {
    if let Some(Descriptor::Tensor(_, user)) = lock(&LIVE).get_mut(&handle) {
        *user = Some(operator);
    }
}

pub(super) fn is_live(handle: Handle) -> bool {
    lock(&LIVE).contains_key(&handle)
}

pub(super) fn members(name: &str, handle: Handle) -> Result<Vec<Handle>> {
    with(name, "aclTensorList", handle, |descriptor| match descriptor {
        Descriptor::List(members) => Some(members.clone()),
        _ => None,
    })
}

/// The tensor in a list of one.
pub(super) fn only(name: &str, handle: Handle) -> Result<Handle> {
    let members = members(name, handle)?;
    check!(members.len() == 1, "{name} has {} tensors; only lists of one are emulated", members.len());
    Ok(members[0])
}

/// A copy of a host array, which is how a kernel freezes it.
pub(super) fn integers(name: &str, handle: Handle) -> Result<Vec<i64>> {
    with(name, "aclIntArray", handle, |descriptor| match descriptor {
        Descriptor::Integers(values) => Some(values.clone()),
        _ => None,
    })
}

pub(super) fn optional_integers(name: &str, handle: Handle) -> Result<Option<Vec<i64>>> {
    (handle != Handle::NULL).then(|| integers(name, handle)).transpose()
}

pub(super) fn scalar(name: &str, handle: Handle) -> Result<Scalar> {
    with(name, "aclScalar", handle, |descriptor| match descriptor {
        Descriptor::Scalar(value) => Some(*value),
        _ => None,
    })
}

pub(crate) fn dtype(code: i32) -> Result<DType> {
    DType::from_acl(code).ok_or_else(|| error!(BAD_ARGUMENT, "aclDataType {code} is not emulated"))
}

pub(crate) fn sizes(name: &str, values: &[i64]) -> Result<Vec<usize>> {
    check!(values.iter().all(|&value| value >= 0), "{name} {values:?} has a negative entry");
    Ok(values.iter().map(|&value| value as usize).collect())
}

fn create(symbol: &'static str, make: impl FnOnce() -> Result<Descriptor>) -> Handle {
    let handle = Handle::fresh();
    let status = entry(symbol, || make().map(|descriptor| _ = lock(&LIVE).insert(handle, descriptor)));
    if status == 0 { handle } else { Handle::NULL }
}

fn destroy(symbol: &'static str, handle: Handle, is_kind: fn(&Descriptor) -> bool) -> Status {
    entry(symbol, || {
        let mut live = lock(&LIVE);
        check!(
            handle == Handle::NULL || live.get(&handle).is_some_and(is_kind),
            "the descriptor is of another kind, or was destroyed before, perhaps with its list"
        );
        if let Some(Descriptor::List(members)) = live.remove(&handle) {
            let lost = members.iter().filter(|member| live.remove(member).is_none()).count();
            check!(lost == 0, "a list destroys its tensors, and {lost} of these were destroyed before");
        }
        Ok(())
    })
}

/// Describes a tensor, or returns NULL.
///
/// # Safety
/// `dims` has `rank` values, as has `strides` unless NULL, and `storage` has `storage_rank` unless NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclCreateTensor(
    dims: *const i64,
    rank: u64,
    data_type: i32,
    strides: *const i64,
    offset: i64,
    format: i32,
    storage: *const i64,
    storage_rank: u64,
    data: usize,
) -> Handle {
    create("aclCreateTensor", || {
        check!(rank <= 8 && storage_rank <= 8 && offset >= 0, "ranks go up to 8, and the offset is not negative");
        require!(data.is_multiple_of(32), MISALIGNED, "the data at {data:#x} is not 32-byte aligned");
        // SAFETY: the caller's promise.
        let read = |name, values, len| sizes(name, unsafe { array(values, len) }?);
        let mut tensor = Tensor::packed(dtype(data_type)?, read("viewDims", dims, rank)?, data);
        if !strides.is_null() {
            tensor.strides = read("stride", strides, rank)?;
        }
        if !storage.is_null() {
            tensor.storage = read("storageDims", storage, storage_rank)?;
        }
        Ok(Descriptor::Tensor(Tensor { offset: offset as usize, nz: Tensor::is_nz(format)?, ..tensor }, None))
    })
}

/// Copies host integers, or returns NULL.
///
/// # Safety
/// `values` has `len` values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclCreateIntArray(values: *const i64, len: u64) -> Handle {
    // SAFETY: the caller's promise.
    create("aclCreateIntArray", || Ok(Descriptor::Integers(unsafe { array(values, len) }?.to_vec())))
}

/// Copies a host value, or returns NULL.
///
/// # Safety
/// `value` points to one element of `data_type`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclCreateScalar(value: *const u8, data_type: i32) -> Handle {
    create("aclCreateScalar", || {
        let dtype = dtype(data_type)?;
        // SAFETY: the caller's promise.
        let bytes = unsafe { array(value, dtype.size() as u64) }?;
        Ok(Descriptor::Scalar(Scalar { dtype, value: dtype.numbers(bytes)[0] }))
    })
}

/// Makes a list that owns its tensors, or returns NULL.
///
/// # Safety
/// `tensors` has `len` values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn aclCreateTensorList(tensors: *const Handle, len: u64) -> Handle {
    // SAFETY: the caller's promise.
    create("aclCreateTensorList", || Ok(Descriptor::List(unsafe { array(tensors, len) }?.to_vec())))
}

/// Destroys a tensor's descriptor.
#[unsafe(no_mangle)]
pub extern "C" fn aclDestroyTensor(tensor: Handle) -> Status {
    destroy("aclDestroyTensor", tensor, |descriptor| matches!(descriptor, Descriptor::Tensor(..)))
}

/// Destroys an integer array.
#[unsafe(no_mangle)]
pub extern "C" fn aclDestroyIntArray(array: Handle) -> Status {
    destroy("aclDestroyIntArray", array, |descriptor| matches!(descriptor, Descriptor::Integers(_)))
}

/// Destroys a scalar.
#[unsafe(no_mangle)]
pub extern "C" fn aclDestroyScalar(scalar: Handle) -> Status {
    destroy("aclDestroyScalar", scalar, |descriptor| matches!(descriptor, Descriptor::Scalar(_)))
}

/// Destroys a list and its tensors.
#[unsafe(no_mangle)]
pub extern "C" fn aclDestroyTensorList(list: Handle) -> Status {
    destroy("aclDestroyTensorList", list, |descriptor| matches!(descriptor, Descriptor::List(_)))
}
