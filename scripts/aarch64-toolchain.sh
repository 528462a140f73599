# shellcheck shell=bash
# Source this to build for aarch64 on an x86-64 Debian and to run the result under qemu. It installs what is missing.
# The toolchain is the oldest Rust that Jumar supports, from rustup, or from conda-forge where micromamba is at hand.

rust_version=$(sed -n 's/^rust-version = "\(.*\)"/\1.0/p' "$(dirname "${BASH_SOURCE[0]}")/../Cargo.toml")

if ! command -v aarch64-linux-gnu-gcc aarch64-linux-gnu-g++ qemu-aarch64 | wc -l | grep -qx 3; then
  sudo=$([ "$(id -u)" = 0 ] || echo sudo)
  $sudo apt-get update -qq
  $sudo apt-get install -y -qq g++-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user >/dev/null
fi

if command -v micromamba >/dev/null; then
  toolchain=${XDG_CACHE_HOME:-$HOME/.cache}/jumar-ci/rust-$rust_version
  [ -x "$toolchain/bin/cargo" ] || micromamba create --yes --quiet --prefix "$toolchain" --channel conda-forge \
    "rust=$rust_version" "rust-std-aarch64-unknown-linux-gnu=$rust_version"
  export PATH=$toolchain/bin:$PATH
else
  rustup toolchain install "$rust_version" --profile minimal --target aarch64-unknown-linux-gnu
  export RUSTUP_TOOLCHAIN=$rust_version
fi

# A folder of its own, or each change of compiler would rebuild the host's build scripts and macros.
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-target}/cross
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -L /usr/aarch64-linux-gnu"
