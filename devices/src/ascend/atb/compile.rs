//! Compiles the shim against the installed ATB, once, into the user's cache folder.

use std::ffi::OsString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::ascend::cann::Install;
use crate::{Error, Result};

const SOURCE: &str = include_str!("shim.cpp");
const USUAL_HOME: &str = "/usr/local/Ascend/nnal/atb/latest/atb/cxx_abi_1";

/// What the shim is built against.
struct Atb {
    includes: Vec<PathBuf>,
    library: PathBuf,
    /// ATB comes in both of libstdc++'s ABIs, and its folder says which this is.
    new_abi: bool,
}

impl Atb {
    fn find(install: &Install) -> Result<Self> {
        if let Some(include) = install.emulator.as_ref().and_then(|emulator| emulator.atb_include.clone()) {
            return Ok(Self { includes: vec![include], library: install.path.clone(), new_abi: true });
        }
        Self::at(&std::env::var_os("ATB_HOME_PATH").map_or(USUAL_HOME.into(), PathBuf::from), &install.path)
    }

    fn at(home: &Path, cann: &Path) -> Result<Self> {
        let library = home.join("lib/libatb.so");
        if !library.exists() || !home.join("include/atb/atb_infer.h").exists() {
            return Err(Error::Unsupported(format!(
                "attention on the Ascend 310P needs ATB, which is not at {}. Install CANN's NNAL package and run \
                 `source /usr/local/Ascend/nnal/atb/set_env.sh --cxx_abi=1`",
                home.display()
            )));
        }
        // `cann` may be the root, its lib64 or a library in that.
        let headers = cann.ancestors().map(|folder| folder.join("include")).find(|folder| folder.join("acl").is_dir());
        let includes = [home.join("include")].into_iter().chain(headers).collect();
        Ok(Self { includes, library, new_abi: !home.ends_with("cxx_abi_0") })
    }

    fn arguments(&self) -> Vec<OsString> {
        let abi = format!("-D_GLIBCXX_USE_CXX11_ABI={}", u8::from(self.new_abi));
        let mut arguments: Vec<OsString> = ["-std=c++17", "-O1", "-shared", "-fPIC", &abi].map(Into::into).into();
        arguments.extend(self.includes.iter().flat_map(|folder| ["-I".into(), folder.into()]));
        arguments.extend(["-x", "c++", "-", "-x", "none"].map(Into::into));
        arguments.push(self.library.clone().into());
        if let Some(folder) = self.library.parent() {
            arguments.extend(["-Xlinker".into(), "-rpath".into(), "-Xlinker".into(), folder.into()]);
        }
        arguments
    }

    /// A file name that changes with the source, the command and the installed ATB.
    fn shim_name(&self) -> String {
        let mut hasher = DefaultHasher::new();
        let library = self.library.metadata().ok().map(|metadata| (metadata.len(), metadata.modified().ok()));
        (SOURCE, std::env::consts::ARCH, self.arguments(), library).hash(&mut hasher);
        format!("atb-shim-{:016x}.so", hasher.finish())
    }
}

/// The compiled shim, from the cache if it is there.
pub fn shim(install: &Install) -> Result<PathBuf> {
    let atb = Atb::find(install)?;
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    let cache = variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let folder = cache.unwrap_or_else(|| ".cache".into()).join("jumar");
    let target = folder.join(atb.shim_name());
    if !target.exists() {
        std::fs::create_dir_all(&folder).map_err(|error| unwritable(&folder, &error))?;
        compile(&variable("CXX").unwrap_or_else(|| "c++".into()), &atb, &target)?;
    }
    Ok(target)
}

fn unwritable(path: &Path, error: &std::io::Error) -> Error {
    Error::Unsupported(format!(
        "cannot keep the ATB shim in {}: {error}. Set XDG_CACHE_HOME to a folder that can be written",
        path.display()
    ))
}

fn compile(compiler: &OsString, atb: &Atb, target: &Path) -> Result<()> {
    tracing::info!("compiling the ATB shim into {}", target.display());
    // Servers that start together must never load a half-written file.
    let partial = target.with_extension(format!("{:016x}.partial", fastrand::u64(..)));
    std::fs::write(&partial, "").map_err(|error| unwritable(target, &error))?;
    let mut command = Command::new(compiler);
    command.args(atb.arguments()).arg("-o").arg(&partial);
    let child = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn();
    let output = child.and_then(|mut child| {
        // A compiler that stops reading has failed, and its own words are the better message.
        let _ = child.stdin.take().map(|mut input| input.write_all(SOURCE.as_bytes()));
        let output = child.wait_with_output()?;
        // Under qemu, as behind a wrapper script, a missing program shows only in this exit status.
        if output.status.code() == Some(127) { Err(std::io::ErrorKind::NotFound.into()) } else { Ok(output) }
    });
    let refusal = match output {
        Ok(output) if output.status.success() => {
            let synced = std::fs::File::open(&partial).and_then(|file| file.sync_all());
            match synced.and_then(|()| std::fs::rename(&partial, target)) {
                Ok(()) => return Ok(()),
                Err(error) => unwritable(target, &error).to_string(),
            }
        }
        Ok(output) => format!(
            "the ATB shim did not compile against {}. Check that NNAL and CANN have the same version, and that the \
             disk has room:\n{}",
            atb.library.display(),
            String::from_utf8_lossy(&output.stderr).lines().take(12).collect::<Vec<_>>().join("\n")
        ),
        Err(error) => format!(
            "the first start on an Ascend 310P needs a C++ compiler, and {} did not run: {error}. Install g++, or name \
             another in CXX",
            compiler.display()
        ),
    };
    let _ = std::fs::remove_file(&partial);
    Err(Error::Unsupported(refusal))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_nnal_package_or_compiler_is_named() {
        let folder = tempfile::tempdir().unwrap();
        assert!(Atb::at(folder.path(), folder.path()).err().unwrap().to_string().contains("NNAL"));

        let atb = Atb { includes: Vec::new(), library: "libatb.so".into(), new_abi: true };
        let error = compile(&folder.path().join("no-compiler").into(), &atb, &folder.path().join("shim.so"));
        assert!(error.unwrap_err().to_string().contains("C++ compiler"));
        assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}
