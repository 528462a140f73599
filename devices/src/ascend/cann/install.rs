//! Finds CANN's libraries and loads them, once for the life of the process.

use std::ffi::{CString, c_char, c_void};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};

use super::api::Returned;
use super::{Api, Handle, Release};
use crate::{Error, Result};

const USUAL_ROOTS: [&str; 2] = ["/usr/local/Ascend/cann", "/usr/local/Ascend/ascend-toolkit/latest"];
/// The runtime's name, and the one that it had before.
const RUNTIMES: [&str; 2] = ["libacl_rt.so", "libascendcl.so"];
const SET_UP: &str = "run `source /usr/local/Ascend/cann/set_env.sh` (ascend-toolkit/set_env.sh before CANN 8.5) first";

/// A loaded CANN.
pub struct Install {
    /// The folder with `lib64`, or the one library.
    pub path: PathBuf,
    /// Its functions.
    pub api: Api,
    /// Set if this is not CANN but Jumar's emulator.
    pub emulator: Option<Emulator>,
    /// Why some libraries did not load, which may explain a missing symbol.
    pub problems: Vec<String>,
    /// CANN registers exit handlers and runs threads, so it is never unloaded.
    _libraries: Vec<Library>,
}

/// What the emulator says of itself.
pub struct Emulator {
    /// Its version.
    pub version: String,
    /// The headers of its stand-in for ATB.
    pub atb_include: Option<PathBuf>,
}

impl Install {
    /// Loads and starts the CANN at `path`, or the one in the usual places.
    pub fn open(path: Option<&Path>) -> Result<&'static Self> {
        static LOADED: Mutex<Vec<&'static Install>> = Mutex::new(Vec::new());
        let path = match path {
            Some(path) => path.canonicalize().map_err(|error| {
                Error::Unavailable(format!("cannot open --cann-library {}: {error}", path.display()))
            })?,
            None => usual_root()?,
        };
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(install) = loaded.iter().find(|install| install.path == path) {
            return Ok(install);
        }
        let install: &Self = Box::leak(Box::new(Self::load(path)?));
        install.api.start().map_err(|failure| {
            let path = install.path.display();
            Error::Unavailable(format!("CANN at {path} did not start: {failure}. Check the driver with `npu-smi info`"))
        })?;
        loaded.push(install);
        Ok(install)
    }

    fn load(path: PathBuf) -> Result<Self> {
        let files = if path.is_dir() { libraries_in(&path)? } else { vec![path.clone()] };
        let mut libraries = Vec::new();
        let mut problems = Vec::new();
        for file in files {
            // SAFETY: loading runs the library's initialisers, and the user has named it as CANN or installed it so.
            match unsafe { Library::open(Some(file.as_os_str()), RTLD_LAZY | RTLD_GLOBAL) } {
                Ok(library) => libraries.push(library),
                Err(error) => {
                    let cause = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
                    let problem = format!("cannot load {}: {cause}", file.display());
                    if libraries.is_empty() {
                        return Err(Error::Unavailable(format!("{problem}. If it is CANN's, {SET_UP}")));
                    }
                    problems.push(problem);
                }
            }
        }
        let exported = |name: &str| {
            // SAFETY: the symbol is only taken as an address here.
            let address = libraries.iter().find_map(|library| unsafe { library.get::<*mut c_void>(name) }.ok());
            address.map(|address| Handle(address.into_raw() as usize)).filter(|address| address.0 != 0)
        };
        // The emulator is one library for all releases, so it tells which of its symbols a release would have.
        let has = exported("cannEmulatorHas").map(|address| {
            // SAFETY: that is the function's signature.
            unsafe { std::mem::transmute::<Handle, unsafe extern "C" fn(*const c_char) -> bool>(address) }
        });
        let find = |name: &str| {
            let text = CString::new(name).ok()?;
            // SAFETY: the name ends with a NUL, and outlives the call.
            exported(name).filter(|_| has.is_none_or(|has| unsafe { has(text.as_ptr()) }))
        };
        if find("aclInit").is_none() {
            return Err(Error::Unavailable(format!(
                "{} is not CANN: it has no aclInit. Give --cann-library the folder that holds CANN's lib64",
                path.display()
            )));
        }
        // SAFETY: `find` looks functions up by name, in libraries that `Self` keeps.
        let api = unsafe { Api::resolve(find) };
        let ask = |name: &'static str| {
            // SAFETY: the emulator's own functions take nothing and return a static text.
            let text =
                unsafe { std::mem::transmute::<Handle, unsafe extern "C" fn() -> *const c_char>(exported(name)?)() };
            text.check(&api, name).ok().flatten()
        };
        let emulator = ask("cannEmulatorVersion")
            .map(|version| Emulator { version, atb_include: ask("cannEmulatorAtbInclude").map(PathBuf::from) });
        Ok(Self { path, api, emulator, problems, _libraries: libraries })
    }

    /// CANN's version, if it tells.
    pub fn version(&self) -> Option<String> {
        self.api.version(c"runtime").or_else(|| version_in(&self.path.join("runtime/version.info")))
    }

    /// CANN's release, if it tells. Symbols show what it has; this is for limits that differ behind the same symbol.
    pub fn release(&self) -> Option<Release> {
        Release::of(&self.version()?)
    }

    /// The driver's version, if one is installed.
    pub fn driver_version(install: Option<&Self>) -> Option<String> {
        let reported = install.and_then(|install| install.api.version(c"driver"));
        reported.or_else(|| version_in(Path::new("/usr/local/Ascend/driver/version.info")))
    }

    /// Refuses to go on without `missing`, which `what` needs.
    pub fn require(&self, what: &str, missing: &[&str]) -> Result<()> {
        if missing.is_empty() {
            return Ok(());
        }
        let version = self.version().map_or(String::new(), |version| format!(" {version}"));
        let advice = match self.problems.first() {
            Some(problem) => format!("{problem}; {SET_UP}"),
            None if self.release().is_some_and(|release| release >= Release::NEWEST) => {
                "Install the operator package for this chip".to_owned()
            }
            None => format!("Install CANN {} or later, with the operator package for this chip", Release::NEWEST),
        };
        let path = self.path.display();
        let missing = missing.join(", ");
        Err(Error::Unsupported(format!("CANN{version} at {path} lacks what {what} needs: {missing}. {advice}")))
    }

    /// Refuses a shell in which CANN would not find its kernels.
    pub fn require_environment(&self) -> Result<()> {
        if self.emulator.is_none() && std::env::var_os("ASCEND_OPP_PATH").is_none() {
            return Err(Error::Unsupported(format!("CANN cannot find its kernels without ASCEND_OPP_PATH: {SET_UP}")));
        }
        Ok(())
    }
}

fn usual_root() -> Result<PathBuf> {
    let named = ["ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME"].into_iter().filter_map(std::env::var_os).map(PathBuf::from);
    let mut roots = named.chain(USUAL_ROOTS.map(PathBuf::from));
    roots.find(|root| runtime_in(&root.join("lib64")).is_some()).ok_or_else(|| {
        Error::Unavailable(format!(
            "no CANN in $ASCEND_HOME_PATH, {}. Install the CANN toolkit and source its set_env.sh, or name it with \
             --cann-library",
            USUAL_ROOTS.join(" or ")
        ))
    })
}

fn runtime_in(folder: &Path) -> Option<PathBuf> {
    RUNTIMES.iter().map(|name| folder.join(name)).find(|file| file.exists())
}

/// The runtime first, and the operator libraries in the order in which torch_npu searches them.
fn libraries_in(root: &Path) -> Result<Vec<PathBuf>> {
    let folder = Some(root.join("lib64")).filter(|folder| folder.is_dir()).unwrap_or_else(|| root.to_owned());
    let runtime = runtime_in(&folder).ok_or_else(|| {
        let folder = folder.display();
        let runtimes = RUNTIMES.join(" nor ");
        Error::Unavailable(format!("{folder} has neither {runtimes}. Give --cann-library the CANN toolkit's folder"))
    })?;
    let entries = std::fs::read_dir(&folder).into_iter().flatten().flatten();
    let mut names: Vec<String> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    let prefixes = ["libascendcl.", "libnnopbase.", "libopapi_", "libopapi.", "libaclnn_", "libhccl.", "libhcomm."];
    let others = prefixes.iter().flat_map(|prefix| names.iter().filter(move |name| name.starts_with(prefix)));
    Ok([runtime].into_iter().chain(others.filter(|name| name.ends_with(".so")).map(|name| folder.join(name))).collect())
}

fn version_in(file: &Path) -> Option<String> {
    let text = std::fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix("Version=")).map(|version| version.trim().to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_install_is_searched_runtime_first_and_split_operator_libraries_before_the_old_one() {
        let root = tempfile::tempdir().unwrap();
        std::fs::create_dir(root.path().join("lib64")).unwrap();
        for name in ["libhccl.so", "libopapi.so", "libopapi_nn.so", "libopapi_nn.a", "libacl_rt.so", "libgraph.so"] {
            std::fs::write(root.path().join("lib64").join(name), "").unwrap();
        }
        let found = libraries_in(root.path()).unwrap();
        let names: Vec<_> = found.iter().map(|file| file.file_name().unwrap()).collect();
        assert_eq!(names, ["libacl_rt.so", "libopapi_nn.so", "libopapi.so", "libhccl.so"]);
    }

    #[test]
    fn what_is_not_cann_is_refused_with_the_way_out() {
        let folder = tempfile::tempdir().unwrap();
        let text = folder.path().join("notes.txt");
        std::fs::write(&text, "not a library").unwrap();
        for (path, advice) in
            [(folder.path(), "toolkit's folder"), (&text, "set_env.sh"), (&folder.path().join("absent"), "cannot open")]
        {
            let Err(Error::Unavailable(message)) = Install::open(Some(path)) else { panic!("{path:?} was taken") };
            assert!(message.contains(advice), "{message}");
        }
    }
}
