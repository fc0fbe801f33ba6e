#!/bin/sh
# Installs what is missing: `build` for building, `test` for building, linting and testing.
# With nothing missing it does nothing, and needs neither root nor a network.
set -eu
cd "$(dirname "$0")/.."

# LLVM's static libraries link against Polly, zstd and zlib; libclang generates the bindings to MLIR.
PACKAGES="g++ ca-certificates llvm-22-dev libmlir-22-dev liblld-22-dev libpolly-22-dev libclang-22-dev libzstd-dev zlib1g-dev"

fail() {
    printf 'setup: %s\n' "$@" >&2
    exit 1
}

has() {
    command -v "$1" >/dev/null 2>&1
}

# Installs those of the named Debian packages that are not installed.
apt_install() {
    missing=
    for package; do
        dpkg-query -W -f '${Status}\n' "$package" 2>/dev/null | grep -q 'ok installed' || missing="$missing $package"
    done
    [ -n "$missing" ] || return 0
    sudo=
    if [ "$(id -u)" != 0 ]; then
        has sudo || fail "there is no sudo. As root, run: apt-get install$missing"
        sudo=sudo
    fi
    echo "setup: installing$missing" >&2
    # One unreachable third-party source fails the update, and need not stop the install.
    $sudo apt-get update -qq || true
    # shellcheck disable=SC2086 # $missing is a list of words
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing ||
        fail "apt could not install$missing." \
            "Debian 12 has LLVM 22 in bookworm-security, and apt.llvm.org has it for other releases."
}

for_build() {
    has cargo || fail "cargo is not on PATH. Install Rust 1.95 or later: https://rustup.rs"
    if [ -n "${MLIR_SYS_220_PREFIX:-}" ]; then
        [ -x "$MLIR_SYS_220_PREFIX/bin/llvm-config" ] ||
            fail "MLIR_SYS_220_PREFIX is $MLIR_SYS_220_PREFIX, which has no bin/llvm-config"
    elif has apt-get; then
        # shellcheck disable=SC2086
        apt_install $PACKAGES
    else
        fail "this system has no apt-get. Install a C++ compiler, zstd, zlib, and LLVM, MLIR, lld and libclang 22" \
            "with their static libraries, then set the variables that .cargo/config.toml lists."
    fi
}

for_test() {
    if ! { cargo fmt --version && cargo clippy --version; } >/dev/null 2>&1; then
        has rustup || fail "rustfmt or clippy is missing, and there is no rustup to add them"
        rustup component add rustfmt clippy
    fi
    # The copy is made last, so it stands for an install that finished.
    if cmp -s tools/requirements.txt .venv/requirements.txt; then
        return
    fi
    if ! python3 -c 'import ensurepip' 2>/dev/null; then
        has apt-get || fail "the tests need Python 3.11 or later, with its venv module"
        apt_install python3-venv
    fi
    python3 -m venv .venv
    .venv/bin/pip install --quiet --disable-pip-version-check -r tools/requirements.txt
    ptxas=$(find "$PWD/.venv/lib" -type f -name ptxas | head -n 1)
    [ -n "$ptxas" ] || fail "nvidia-cuda-nvcc brought no ptxas"
    ln -sf "$ptxas" .venv/bin/ptxas
    cp tools/requirements.txt .venv/requirements.txt
}

# A real HIP runtime for the tests to load. Without it, that test says that it skipped.
for_hip_test() {
    [ ! -e .venv/rocm/lib/libamdhip64.so.6 ] && has micromamba || return 0
    echo "setup: installing a HIP runtime" >&2
    micromamba create --quiet --yes --prefix "$PWD/.venv/rocm" --channel conda-forge hip-runtime-amd=6.3.3 ||
        echo "setup: micromamba could not install it, so its test will be skipped" >&2
}

case "${1:-}" in
build) for_build ;;
test)
    for_build
    for_test
    for_hip_test
    ;;
*) fail "usage: tools/setup.sh build|test" ;;
esac
