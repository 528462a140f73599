//! A back end whose commands can be watched or changed on their way to the device.

use std::sync::Arc;

use jumar_devices::{
    Backend, CacheSize, Capabilities, Command, Completion, Device, Extent, Memory, PlanId, Program, Rank, Rendezvous,
    Result, ValueId, WeightId, WeightSource,
};

/// A back end, or one of its devices, with a tap.
pub struct Tapped<T> {
    inner: T,
    tap: Arc<dyn Fn(&mut Command) + Send + Sync>,
}

impl<B: Backend> Tapped<B> {
    /// `tap` is given every command of every rank.
    pub fn new(inner: B, tap: impl Fn(&mut Command) + Send + Sync + 'static) -> Self {
        Self { inner, tap: Arc::new(tap) }
    }
}

impl<B: Backend> Backend for Tapped<B> {
    fn describe(&self) -> String {
        self.inner.describe()
    }

    fn capabilities(&self) -> &Capabilities {
        self.inner.capabilities()
    }

    fn open(&self, rank: Rank, rendezvous: &dyn Rendezvous) -> Result<Box<dyn Device>> {
        Ok(Box::new(Tapped { inner: self.inner.open(rank, rendezvous)?, tap: self.tap.clone() }))
    }

    fn abort(&self) {
        self.inner.abort();
    }
}

impl Device for Tapped<Box<dyn Device>> {
    fn memory(&self) -> Result<Memory> {
        self.inner.memory()
    }

    fn install(&mut self, program: Arc<Program>, block_size: usize, completion: Completion) -> Result<()> {
        self.inner.install(program, block_size, completion)
    }

    fn load_weight(&mut self, weight: WeightId, source: &dyn WeightSource) -> Result<()> {
        self.inner.load_weight(weight, source)
    }

    fn allocate_cache(&mut self, size: CacheSize) -> Result<()> {
        self.inner.allocate_cache(size)
    }

    fn mover(&mut self) -> Result<Box<dyn jumar_devices::Mover>> {
        self.inner.mover()
    }

    fn submit(&mut self, mut command: Command) -> Result<()> {
        (self.tap)(&mut command);
        self.inner.submit(command)
    }

    fn read_value(&mut self, plan: PlanId, value: ValueId, extent: Extent) -> Result<Vec<f32>> {
        self.inner.read_value(plan, value, extent)
    }
}
