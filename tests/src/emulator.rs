//! Runs tests on the CANN emulator, which cargo builds for a crate that lists it among its dev-dependencies.
//!
//! The emulator reads its settings from the environment, once for a process. So a test names its settings with
//! [`isolated`], which runs that part of it in a child process.

use std::ffi::{CString, c_char};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use jumar::{DeviceKind, Settings};
use libloading::Library;

/// A chip of each family: A2, A3, 950 and 310P.
pub const SOCS: [&str; 4] = ["Ascend910B3", "Ascend910_9382", "Ascend950PR_9579", "Ascend310P3"];

/// Tells a child which call of [`isolated`] it is for.
const MARKER: &str = "JUMAR_TEST_EMULATOR";

/// `libcann_emulator.so`, which lies beside the test binaries.
pub fn library() -> PathBuf {
    let library = std::env::current_exe().expect("the path of the test binary").with_file_name("libcann_emulator.so");
    assert!(library.exists(), "cargo did not build {}", library.display());
    library
}

/// Settings for a small engine on the emulator, which starts quickly.
pub fn settings() -> Settings {
    let mut settings = Settings::default();
    settings.device.kind = DeviceKind::Ascend;
    settings.device.cann_library = Some(library());
    settings.cache.blocks = Some(32);
    settings.cache.max_model_len = Some(512);
    settings.scheduling.max_sequences = 8;
    settings.scheduling.max_step_tokens = Some(96);
    settings
}

/// Runs `body` in a process of its own, with each `(name, value)` set as `CANN_EMULATOR_<name>`.
///
/// The child runs the calling test again and skips its other calls of this function, so a test may make several,
/// with different variables, and should do nothing else.
pub fn isolated(variables: &[(&str, &str)], body: impl FnOnce()) {
    const FINISHED: &str = "the isolated part has finished";
    let marker = format!("{variables:?}");
    if let Ok(wanted) = std::env::var(MARKER) {
        if wanted == marker {
            body();
            println!("{FINISHED}");
        }
        return;
    }
    let test = std::thread::current().name().expect("a test runs on a thread with its name").to_owned();
    let output = this_program(variables)
        .args(["--exact", &test, "--include-ignored", "--nocapture"])
        .env(MARKER, &marker)
        .output();
    let output = output.expect("the test binary starts again");
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(
        output.status.success() && stdout.contains(FINISHED),
        "with {marker}: {}\n{stdout}\n{stderr}",
        output.status
    );
}

/// A command that starts this binary again with those variables, under the same runner if it is cross-compiled.
pub fn this_program(variables: &[(&str, &str)]) -> Command {
    let runner = format!("CARGO_TARGET_{}_UNKNOWN_LINUX_GNU_RUNNER", std::env::consts::ARCH.to_uppercase());
    let mut words: Vec<PathBuf> =
        std::env::var(runner).unwrap_or_default().split_whitespace().map(Into::into).collect();
    words.push(std::env::current_exe().expect("the path of this binary"));
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).envs(variables.iter().map(|(name, value)| (format!("CANN_EMULATOR_{name}"), value)));
    // The 310P's shim is compiled into the build folder, and not into the developer's home.
    command.env("XDG_CACHE_HOME", library().with_file_name("emulator-cache"));
    command
}

/// The emulator's counters, in the process that uses it.
pub struct Counters(Library);

impl Counters {
    /// Finds them.
    pub fn open() -> Self {
        // SAFETY: it is the project's own library, and loading it runs no code.
        Self(unsafe { Library::new(library().as_os_str()) }.expect("the emulator loads"))
    }

    /// How often `symbol` has been called. A leading `*` stands for any text.
    pub fn calls(&self, symbol: &str) -> u64 {
        let symbol = CString::new(symbol).expect("a name");
        // SAFETY: that is the function's signature, and the name outlives the call.
        unsafe {
            self.0.get::<unsafe extern "C" fn(*const c_char) -> u64>("cannEmulatorCalls").expect("a counter")(
                symbol.as_ptr(),
            )
        }
    }

    /// The bytes that have been copied from the devices.
    pub fn bytes_to_host(&self) -> u64 {
        self.read("cannEmulatorBytesToHost")
    }

    /// The time that the devices have spent in layers, and between them, with `CANN_EMULATOR_LAYER_MICROS`.
    pub fn busy_and_idle(&self) -> [Duration; 2] {
        ["cannEmulatorBusyNanos", "cannEmulatorIdleNanos"].map(|counter| Duration::from_nanos(self.read(counter)))
    }

    /// The processor time that has been spent inside the emulator since this was first asked.
    pub fn time_inside(&self) -> Duration {
        Duration::from_nanos(self.read("cannEmulatorCpuNanos"))
    }

    fn read(&self, counter: &str) -> u64 {
        // SAFETY: all the counters that are read here have that signature.
        unsafe { self.0.get::<unsafe extern "C" fn() -> u64>(counter).expect("a counter")() }
    }
}
