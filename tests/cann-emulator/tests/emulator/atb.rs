//! Compiles `atb.cpp` against the stand-in for ATB, as a back end compiles its shim, and runs it.

use std::env;
use std::ffi::CStr;
use std::path::Path;
use std::process::Command;

#[test]
fn a_cpp_program_writes_the_cache_and_attends_by_all_three_routes() {
    let runner = env::var(format!("CARGO_TARGET_{}_UNKNOWN_LINUX_GNU_RUNNER", env::consts::ARCH.to_uppercase()));
    let compiler = env::var_os("CXX").unwrap_or("c++".into());
    let target = Command::new(&compiler).arg("-dumpmachine").output().expect("a C++ compiler is installed");
    if !target.stdout.starts_with(env::consts::ARCH.as_bytes()) {
        assert!(runner.is_ok(), "{compiler:?} compiles for another architecture; set CXX");
        return eprintln!("skipped: these tests are cross-compiled, and CXX is no cross-compiler");
    }
    // SAFETY: it returns a static string.
    let include = unsafe { CStr::from_ptr(cann_emulator::atb::cannEmulatorAtbInclude()) }.to_str().unwrap();
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("atb-test");
    let mut compile = Command::new(compiler);
    compile.args(["-std=c++17", "-Wall", "-Wextra", "-Werror", "-I", include, "-o"]).arg(&program);
    compile.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/emulator/atb.cpp"));
    compile.arg(env::current_exe().unwrap().with_file_name("libcann_emulator.so"));
    let mut run = Command::new("env");
    run.env_clear().envs(env::vars_os().filter(|(name, _)| name == "PATH" || name == "QEMU_CPU"));
    run.env("CANN_EMULATOR_SOC", "Ascend310P3").args(runner.unwrap_or_default().split_whitespace()).arg(program);
    for mut command in [compile, run] {
        let output = command.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}
