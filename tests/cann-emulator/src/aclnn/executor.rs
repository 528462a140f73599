//! The two phases that every operator goes through, and the executor between them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::{Memory, Operand, Tensor, descriptor};
use crate::abi::{Handle, Out, Status, entry, lock};
use crate::error::Result;
use crate::math::dtype::DType;
use crate::release::Release;
use crate::runtime::{Access, Current, Kernel, Kind, POISON, Region};
use crate::settings::{Family, Settings};

/// What an operator that needs scratch space asks for at least. The figure is arbitrary.
const SCRATCH: usize = 4096;

/// An operator's arithmetic.
pub(crate) struct Planned {
    compute: Arc<Compute>,
    /// The operands into which it goes by indices, and the rows that those name.
    pools: Option<(Vec<Operand>, Arc<NamedRows>)>,
}

type Compute = dyn Fn(&Memory) -> Result + Send + Sync;
type NamedRows = dyn Fn(&Memory) -> Vec<i64> + Send + Sync;

impl Planned {
    /// Says that it touches only some `rows` along the first dimension of each of `pools`.
    pub fn within_rows(
        self,
        pools: &[Operand],
        rows: impl Fn(&Memory) -> Vec<i64> + Send + Sync + 'static,
    ) -> Result<Self> {
        let are_dense = pools.iter().all(|pool| pool.is_contiguous() && pool.count() > 0);
        Ok(Self { pools: are_dense.then(|| (pools.to_vec(), Arc::new(rows) as _)), ..self })
    }
}

/// The regions, with those of `pools` cut down to `rows`. An index outside a pool is the kernel's to report.
fn narrowed(regions: &[(&str, Region)], pools: &[Operand], mut rows: Vec<i64>) -> Vec<Region> {
    rows.sort_unstable();
    rows.dedup();
    let mut narrowed = Vec::new();
    for &(name, region) in regions {
        let Some(pool) = pools.iter().find(|pool| pool.name == name) else {
            narrowed.push(region);
            continue;
        };
        let bytes = (region.end - region.start) / pool.dims[0];
        let inside = rows.iter().filter_map(|&row| usize::try_from(row).ok()).filter(|&row| row < pool.dims[0]);
        narrowed.extend(inside.map(|row| Region::solid(region.start + row * bytes, bytes, region.access)));
    }
    narrowed
}

struct Binding {
    /// NULL for a tensor that has no descriptor.
    descriptor: Handle,
    operand: Operand,
    access: Access,
}

/// One call of an operator, which collects its operands as they are checked.
pub(crate) struct Call {
    name: &'static str,
    pub family: Family,
    pub release: Release,
    bindings: Vec<Binding>,
    workspace: usize,
    /// Whether an output may be exactly an input.
    in_place: bool,
    /// Whether its first phase is known to leave its descriptors as they were.
    leaves_descriptors: bool,
}

impl Call {
    pub fn new(name: &'static str, settings: &Settings) -> Self {
        Self {
            name,
            family: settings.family,
            release: settings.release,
            leaves_descriptors: false,
            bindings: Vec::new(),
            workspace: 0,
            in_place: false,
        }
    }

    /// Takes a tensor in either format.
    pub fn bind(&mut self, name: &'static str, tensor: Tensor, dtypes: &[DType], access: Access) -> Result<Operand> {
        check!(!(self.family.is_310p() && tensor.dtype == DType::BF16), "{name} is bf16, which 310P does not have");
        check!(dtypes.contains(&tensor.dtype), "{name} is {:?}; it must be one of {dtypes:?}", tensor.dtype);
        check!(tensor.dtype != DType::F8 || self.family == Family::Ascend950, "{name} is FP8, which only 950 has");
        let tensor = if tensor.dtype == DType::I4 { tensor.in_pairs()? } else { tensor };
        let Tensor { dims, strides, offset, storage, .. } = &tensor;
        check!(
            tensor.count() == 0 || offset + tensor.extent() <= storage.iter().product(),
            "{name} {dims:?} with strides {strides:?} and offset {offset} reaches past its storage {storage:?}"
        );
        let operand = Operand { name, index: self.bindings.len(), tensor };
        self.bindings.push(Binding { descriptor: Handle::NULL, operand: operand.clone(), access });
        Ok(operand)
    }

    /// Takes a descriptor in either format.
    pub fn take(&mut self, name: &'static str, handle: Handle, dtypes: &[DType], access: Access) -> Result<Operand> {
        let operand = self.bind(name, descriptor::tensor(name, handle)?, dtypes, access)?;
        self.bindings[operand.index].descriptor = handle;
        Ok(operand)
    }

    fn row_major(&mut self, name: &'static str, handle: Handle, dtypes: &[DType], access: Access) -> Result<Operand> {
        let operand = self.take(name, handle, dtypes, access)?;
        check!(!operand.nz, "{name} is FRACTAL_NZ; it must be ND");
        if !operand.is_contiguous() {
            // The hidden copy that a real operator makes.
            self.workspace += (operand.count() * operand.dtype.size()).next_multiple_of(512);
        }
        Ok(operand)
    }

    pub fn input(&mut self, name: &'static str, handle: Handle, dtypes: &[DType]) -> Result<Operand> {
        self.row_major(name, handle, dtypes, Access::Read)
    }

    pub fn output(&mut self, name: &'static str, handle: Handle, dtypes: &[DType]) -> Result<Operand> {
        let operand = self.row_major(name, handle, dtypes, Access::Write)?;
        let repeats = operand.dims.iter().zip(&operand.strides).any(|(&dim, &stride)| dim > 1 && stride == 0);
        check!(!repeats || operand.count() == 0, "{name} has strides {:?}, so it overlaps itself", operand.strides);
        Ok(operand)
    }

    /// An input that may be NULL, and otherwise has these dimensions.
    pub fn optional(
        &mut self,
        name: &'static str,
        handle: Handle,
        dtypes: &[DType],
        dims: &[usize],
    ) -> Result<Option<Operand>> {
        (handle != Handle::NULL).then(|| self.input(name, handle, dtypes)?.shaped(dims)).transpose()
    }

    /// An output with the dtype and shape of `model`.
    pub fn output_like(&mut self, name: &'static str, handle: Handle, model: &Operand) -> Result<Operand> {
        self.output(name, handle, &[model.dtype])?.shaped(&model.dims)
    }

    /// Refuses arguments for modes that are not emulated, which also catches arguments in the wrong place.
    pub fn absent(&self, arguments: &[(&str, Handle)]) -> Result {
        let given = arguments.iter().find(|(_, handle)| *handle != Handle::NULL);
        given.map_or(Ok(()), |(name, _)| Err(error!(BAD_ARGUMENT, "{name} is not emulated, and must be NULL")))
    }

    pub fn offered(&self, offered: bool) -> Result {
        require!(offered, NO_KERNEL, "there is no kernel for {:?}", self.family);
        Ok(())
    }

    pub fn allow_in_place(&mut self) {
        self.in_place = true;
    }

    pub fn leave_descriptors(&mut self) {
        self.leaves_descriptors = true;
    }

    pub fn needs_scratch(&mut self, bytes: usize) {
        self.workspace += SCRATCH + bytes;
    }

    pub fn workspace(&self) -> u64 {
        self.workspace as u64
    }

    pub fn kernel(&self, compute: impl Fn(&Memory) -> Result + Send + Sync + 'static) -> Result<Planned> {
        Ok(Planned { compute: Arc::new(compute), pools: None })
    }

    /// Finds the operands' memory and hands the kernel to a stream.
    pub fn submit(&self, planned: Planned, workspace: usize, size: u64, stream: Handle) -> Result {
        let current = Current::get()?;
        let mut regions: Vec<(&'static str, Region)> = Vec::new();
        let mut memory = Memory(Vec::new());
        for Binding { operand, access, .. } in &self.bindings {
            let region = operand.region(operand.data + operand.offset * operand.dtype.size(), *access);
            let len = region.end - region.start;
            let span = (len > 0).then(|| current.device.span(region.start, len)).transpose();
            memory.0.push(span.map_err(|error| error.within(operand.name))?);
            regions.extend((len > 0).then_some((operand.name, region)));
        }
        check!(size >= self.workspace(), "the workspace has {size} bytes, and {} are needed", self.workspace);
        let mut scratch = None;
        if self.workspace > 0 {
            require!(workspace.is_multiple_of(32), MISALIGNED, "the workspace is not 32-byte aligned");
            current.device.span(workspace, size as usize).map_err(|error| error.within("workspace"))?;
            let span = scratch.insert(current.device.span(workspace, self.workspace)?);
            regions.push(("the workspace", Region::of(span, Access::Write)));
        }
        for (at, (name, region)) in regions.iter().enumerate() {
            for (other_name, other) in &regions[..at] {
                let in_place = self.in_place
                    && region.access != other.access
                    && Region { access: region.access, ..*other } == *region;
                check!(in_place || !region.conflicts(other), "{name} overlaps {other_name}");
            }
        }
        let spans = memory.0.iter().chain([&scratch]).flatten().cloned().collect();
        let writes = |binding: &Binding| binding.access == Access::Write && binding.operand.count() > 0;
        let has_output = self.bindings.iter().any(writes);
        let Planned { compute, pools } = planned;
        let memory = Arc::new(memory);
        let narrow = pools.map(|(pools, rows)| {
            let regions = regions.clone();
            let memory = memory.clone();
            Box::new(move || narrowed(&regions, &pools, rows(&memory))) as _
        });
        let run = Box::new(move || {
            if let Some(span) = &scratch {
                span.fill(POISON);
            }
            if has_output { compute(&memory) } else { Ok(()) }
        });
        let regions = regions.into_iter().map(|(_, region)| region).collect();
        current.submit(stream, Kernel { name: self.name, kind: Kind::Operator, regions, spans, run, narrow })
    }
}

struct Executor {
    call: Call,
    planned: Planned,
}

static EXECUTORS: Mutex<BTreeMap<Handle, Executor>> = Mutex::new(BTreeMap::new());

/// Runs the first phase named `symbol`. A `GetMaxWorkspaceSize` gives an executor that no second phase accepts.
pub(super) fn plan(
    symbol: &'static str,
    size: Out<u64>,
    executor: Out<Handle>,
    body: impl FnOnce(&mut Call) -> Result<Planned>,
) -> Status {
    entry(symbol, || {
        let (size, executor) = size.zip(executor).ok_or_else(|| error!(NULL_ARGUMENT, "a result pointer is NULL"))?;
        let settings = Current::get()?.device.settings.clone();
        settings.release.offer(symbol, settings.family)?;
        let mut call = Call::new(symbol.strip_suffix("GetWorkspaceSize").unwrap_or(symbol), &settings);
        let planned = if settings.dry { call.kernel(|_| Ok(())) } else { body(&mut call) }?;
        if !call.leaves_descriptors {
            for binding in &call.bindings {
                descriptor::mark_used(binding.descriptor, call.name);
            }
        }
        *size = call.workspace();
        *executor = Handle::fresh();
        lock(&EXECUTORS).insert(*executor, Executor { call, planned });
        Ok(())
    })
}

pub(super) fn launch(symbol: &'static str, workspace: usize, size: u64, handle: Handle, stream: Handle) -> Status {
    entry(symbol, || {
        require!(handle != Handle::NULL, NULL_ARGUMENT, "the executor is NULL");
        let spent = || error!(BAD_ARGUMENT, "the executor has already run; call the first phase again");
        let Executor { call, planned } = lock(&EXECUTORS).remove(&handle).ok_or_else(spent)?;
        check!(call.name == symbol, "the executor is from {}", call.name);
        for Binding { descriptor, operand, .. } in &call.bindings {
            check!(descriptor::is_live(*descriptor), "{} was destroyed before the second phase", operand.name);
        }
        call.submit(planned, workspace, size, stream)
    })
}
