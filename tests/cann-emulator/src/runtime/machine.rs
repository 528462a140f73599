//! The process: start-up, devices and contexts.

use std::ffi::{CString, c_char};
use std::sync::{Arc, Mutex};

use super::memory::Heap;
use super::{Current, Device};
use crate::abi::{Handle, Out, Status, Text, count, entry, lock, out};
use crate::error::Result;
use crate::settings::{Lookup, Settings};

/// Everything between `aclInit` and `aclFinalize`.
pub(super) struct Machine {
    settings: Arc<Settings>,
    /// Each open device, with the number of its users.
    devices: Mutex<Vec<(Arc<Device>, usize)>>,
    pub pinned: Mutex<Heap>,
}

static MACHINE: Mutex<Option<Arc<Machine>>> = Mutex::new(None);

pub(super) fn get() -> Result<Arc<Machine>> {
    lock(&MACHINE).clone().ok_or_else(|| error!(NOT_INITIALISED, "aclInit has not been called"))
}

impl Machine {
    pub fn open_devices(&self) -> Vec<Arc<Device>> {
        lock(&self.devices).iter().map(|(device, _)| device.clone()).collect()
    }

    fn index(&self, id: i64) -> Result<usize> {
        let devices = self.settings.devices;
        require!((0..devices as i64).contains(&id), BAD_DEVICE, "there is no device {id}; {devices} are emulated");
        Ok(id as usize)
    }

    fn acquire(&self, id: i32) -> Result<Arc<Device>> {
        let id = self.index(id.into())?;
        let mut devices = lock(&self.devices);
        let at = devices.iter().position(|(device, _)| device.id == id).unwrap_or_else(|| {
            devices.push((Device::open(id, self.settings.clone()), 0));
            devices.len() - 1
        });
        devices[at].1 += 1;
        Ok(devices[at].0.clone())
    }

    fn release(&self, id: usize) -> Result {
        let mut devices = lock(&self.devices);
        let at = devices.iter().position(|(device, _)| device.id == id);
        let at = at.ok_or_else(|| error!(NO_CONTEXT, "device {id} was reset more often than it was set"))?;
        devices[at].1 -= 1;
        if devices[at].1 == 0 {
            devices.remove(at).0.close();
        }
        Ok(())
    }

    fn owner(&self, context: Handle) -> Result<Arc<Device>> {
        let owner = self.open_devices().into_iter().find(|device| device.lock().streams.contains_key(&context));
        owner.ok_or_else(|| error!(NO_CONTEXT, "this is not a live context"))
    }
}

/// A device that has been set.
pub(crate) fn open_device(id: i32) -> Result<Arc<Device>> {
    let device = get()?.open_devices().into_iter().find(|device| device.id as i64 == i64::from(id));
    device.ok_or_else(|| error!(BAD_DEVICE, "device {id} has not been set"))
}

fn environment(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

/// The settings in force, or before `aclInit` those that it would read.
pub(crate) fn settings() -> Result<Arc<Settings>> {
    get().map(|machine| machine.settings.clone()).or_else(|_| Settings::read(&environment).map(Arc::new))
}

fn start(lookup: Lookup) -> Status {
    entry("aclInit", || {
        let mut machine = lock(&MACHINE);
        require!(machine.is_none(), INITIALISED_TWICE, "it was called before");
        let settings = Arc::new(Settings::read(lookup)?);
        *machine = Some(Arc::new(Machine { settings, devices: Mutex::default(), pinned: Mutex::default() }));
        Ok(())
    })
}

/// [`aclInit`] with these variables in place of the environment, for Rust tests that link the emulator.
pub fn init_with(variables: &[(&str, &str)]) -> Status {
    start(&|name| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string()))
}

/// Reads the settings from the environment.
#[unsafe(no_mangle)]
pub extern "C" fn aclInit(_config_path: Text) -> Status {
    start(&environment)
}

/// Closes every device. A later [`aclInit`] reads the settings afresh.
#[unsafe(no_mangle)]
pub extern "C" fn aclFinalize() -> Status {
    entry("aclFinalize", || {
        for device in &get()?.open_devices() {
            device.close();
        }
        *lock(&MACHINE) = None;
        Ok(())
    })
}

/// The emulated SoC's name, valid for the life of the process, or NULL before [`aclInit`].
#[unsafe(no_mangle)]
pub extern "C" fn aclrtGetSocName() -> *const c_char {
    static NAMES: Mutex<Vec<CString>> = Mutex::new(Vec::new());
    count("aclrtGetSocName");
    let Some(name) = get().ok().and_then(|machine| CString::new(machine.settings.soc.as_str()).ok()) else {
        return std::ptr::null();
    };
    let mut names = lock(&NAMES);
    let at = names.iter().position(|known| *known == name).unwrap_or_else(|| {
        names.push(name);
        names.len() - 1
    });
    names[at].as_ptr()
}

/// Writes the emulated CANN version, whichever package is named.
#[unsafe(no_mangle)]
pub extern "C" fn aclsysGetVersionStr(package: Text, version: Out<[u8; 128]>) -> Status {
    entry("aclsysGetVersionStr", || {
        require!(package.get().is_some(), BAD_PARAMETER, "the package name is NULL");
        let text = format!("{}.0\0", settings()?.release.name());
        out(version)?[..text.len()].copy_from_slice(text.as_bytes());
        Ok(())
    })
}

/// The number of emulated devices.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtGetDeviceCount(devices: Out<u32>) -> Status {
    entry("aclrtGetDeviceCount", || {
        *out(devices)? = get()?.settings.devices as u32;
        Ok(())
    })
}

/// A device's cube cores (101, 102), vector cores (201), memory (301) or L2 (302).
#[unsafe(no_mangle)]
pub extern "C" fn aclrtGetDeviceInfo(device: u32, attribute: i32, value: Out<i64>) -> Status {
    entry("aclrtGetDeviceInfo", || {
        let machine = get()?;
        machine.index(device.into())?;
        let [cube_cores, vector_cores, l2] = machine.settings.family.geometry();
        *out(value)? = match attribute {
            101 | 102 => cube_cores,
            201 => vector_cores,
            301 => machine.settings.memory,
            302 => l2,
            _ => return Err(error!(UNSUPPORTED, "attribute {attribute} is not emulated")),
        } as i64;
        Ok(())
    })
}

/// Binds this thread to the device's default context.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtSetDevice(id: i32) -> Status {
    entry("aclrtSetDevice", || {
        let device = get()?.acquire(id)?;
        Current { context: device.default_context, device }.bind();
        Ok(())
    })
}

/// Undoes one [`aclrtSetDevice`]. The last one drops all that the device holds.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtResetDevice(id: i32) -> Status {
    entry("aclrtResetDevice", || {
        let machine = get()?;
        machine.release(machine.index(id.into())?)
    })
}

/// Binds this thread to a context.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtSetCurrentContext(context: Handle) -> Status {
    entry("aclrtSetCurrentContext", || {
        Current { context, device: get()?.owner(context)? }.bind();
        Ok(())
    })
}

/// This thread's context.
#[unsafe(no_mangle)]
pub extern "C" fn aclrtGetCurrentContext(context: Out<Handle>) -> Status {
    entry("aclrtGetCurrentContext", || {
        *out(context)? = Current::get()?.context;
        Ok(())
    })
}
