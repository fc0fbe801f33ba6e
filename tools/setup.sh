#!/bin/sh
# Installs what is missing: `build` for building, `dist` for the wheel too, `test` for building, linting and testing.
# `conda` takes LLVM from conda-forge even where apt has it. With nothing missing, none needs root or a network.
set -eu
cd "$(dirname "$0")/.."

# LLVM's static libraries link against Polly, zstd and zlib; libclang generates the bindings to MLIR.
PACKAGES="g++ ca-certificates llvm-22-dev libmlir-22-dev liblld-22-dev libpolly-22-dev libclang-22-dev libzstd-dev zlib1g-dev"
CONDA_LLVM=22.1.0
# As old as that of PyTorch's own wheels.
CONDA_GLIBC=2.28
MATURIN=1.17.0
# runtime/python/tests/test_plugins.py runs the plug-ins in each of these.
ENGINES="vllm==0.20.2 vllm==0.36.0 sglang==1.0.1"

say() {
    printf 'setup: %s\n' "$@" >&2
}

fail() {
    say "$@"
    exit 1
}

has() {
    command -v "$1" >/dev/null 2>&1
}

# Installs those of the named Debian packages that are not installed, or says why it cannot and returns 1.
apt_install() {
    has apt-get || { say "this system has no apt-get"; return 1; }
    missing=
    for package; do
        dpkg-query -W -f '${Status}\n' "$package" 2>/dev/null | grep -q 'ok installed' || missing="$missing $package"
    done
    [ -n "$missing" ] || return 0
    sudo=
    if [ "$(id -u)" != 0 ]; then
        { has sudo && sudo true; } || { say "only root can run: apt-get install$missing"; return 1; }
        sudo=sudo
    fi
    say "installing$missing"
    # One unreachable third-party source fails the update, and need not stop the install.
    $sudo apt-get update -qq || true
    # shellcheck disable=SC2086 # $missing is a list of words
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing ||
        { say "apt could not install$missing"; return 1; }
}

# Puts LLVM in .llvm, with the C++ compiler that its libraries need, and points cargo at both.
from_conda() {
    has micromamba || fail "LLVM 22 can come from conda-forge, with no root, once micromamba is on PATH." \
        "docs/install.md has that, and the other ways to get it."
    [ "$(uname -sm)" = "Linux x86_64" ] || fail "LLVM comes from conda-forge only on x86-64 Linux"
    say "installing LLVM $CONDA_LLVM from conda-forge in .llvm"
    prefix=$PWD/.llvm
    micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
        "llvmdev=$CONDA_LLVM" "lld=$CONDA_LLVM" "libclang=$CONDA_LLVM" gxx_linux-64=14 \
        "sysroot_linux-64=$CONDA_GLIBC" libffi libxml2-devel zlib zstd
    # Named by its address, MLIR's package comes without the shared library that it depends on, which nothing here links.
    mlir=$(micromamba search --override-channels --channel conda-forge "mlir=$CONDA_LLVM" | awk '$1 == "URL" { print $2 }')
    [ -n "$mlir" ] || fail "conda-forge has no mlir $CONDA_LLVM"
    micromamba install --quiet --yes --prefix "$prefix" "$mlir"
    tools=$prefix/bin/x86_64-conda-linux-gnu
    # The distributions that lack LLVM 22 often have too old a libstdc++ for it too, so the linker is left only the static one.
    ln -sf "$("$tools-gcc" -print-file-name=libstdc++.a)" "$prefix/lib/libstdc++.a"
    rm -f "$prefix/lib/libstdc++.so"
    cat >.cargo/conda.toml <<EOF
[env]
MLIR_SYS_220_PREFIX = "$prefix"
TABLEGEN_220_PREFIX = "$prefix"
LLVM_SYS_221_PREFIX = "$prefix"
LIBCLANG_PATH = "$prefix/lib"
BINDGEN_EXTRA_CLANG_ARGS = "'--sysroot=$("$tools-gcc" -print-sysroot)' '-isystem$("$tools-gcc" -print-file-name=include)'"
CC = "$tools-gcc"
CXX = "$tools-g++"
AR = "$tools-ar"

[target.x86_64-unknown-linux-gnu]
linker = "$tools-gcc"
EOF
}

for_build() {
    has cargo || fail "cargo is not on PATH. Install Rust 1.95 or later: https://rustup.rs"
    if [ -n "${MLIR_SYS_220_PREFIX:-}" ]; then
        [ -x "$MLIR_SYS_220_PREFIX/bin/llvm-config" ] ||
            fail "MLIR_SYS_220_PREFIX is $MLIR_SYS_220_PREFIX, which has no bin/llvm-config"
    elif [ -e .cargo/conda.toml ]; then
        # A conda folder that was moved does not work.
        { grep -qF "\"$PWD/.llvm\"" .cargo/conda.toml && [ -e .llvm/lib/libMLIRIR.a ]; } || from_conda
    else
        # shellcheck disable=SC2086
        apt_install $PACKAGES || from_conda
    fi
}

make_venv() {
    [ ! -x .venv/bin/pip ] || return 0
    python3 -c 'import ensurepip' 2>/dev/null || apt_install python3-venv ||
        fail "this needs Python 3.11 or later, with its venv module"
    python3 -m venv .venv
}

pip_install() {
    .venv/bin/pip install --quiet --disable-pip-version-check "$@"
}

for_dist() {
    make_venv
    [ "$(.venv/bin/maturin --version 2>/dev/null)" = "maturin $MATURIN" ] || pip_install "maturin[patchelf]==$MATURIN"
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
    say "installing the tests' Python packages in .venv"
    # uv unpacks PyTorch's 5 GB several times as fast as pip does. It reads none of pip's settings, such as a mirror.
    pip_install uv==0.13.15
    .venv/bin/uv pip install --quiet --no-cache --python .venv/bin/python -r tools/requirements.txt ||
        pip_install --no-compile -r tools/requirements.txt
    ptxas=$(find "$PWD/.venv/lib" -type f -name ptxas -path '*/site-packages/nvidia/*' | head -n 1)
    [ -n "$ptxas" ] || fail "nvidia-cuda-nvcc brought no ptxas"
    ln -sf "$ptxas" .venv/bin/ptxas
    cp tools/requirements.txt .venv/requirements.txt
}

# Installs packages with no dependencies, in a folder of .venv/engines.
engine_install() {
    folder=.venv/engines/$1
    shift
    .venv/bin/uv pip install --quiet --no-cache --no-deps --python .venv/bin/python --target "$folder" "$@" ||
        pip_install --no-compile --no-deps --upgrade --target "$folder" "$@"
}

# The engines need other versions of PyTorch and of each other's packages, so they stay out of the venv's own path.
for_engine_tests() {
    wanted=$(echo "$ENGINES" && cat tools/engines.txt)
    [ "$wanted" != "$(cat .venv/engines/installed 2>/dev/null)" ] || return 0
    say "installing vLLM and SGLang in .venv/engines"
    rm -rf .venv/engines
    engine_install common -r tools/engines.txt
    for engine in $ENGINES; do
        engine_install "${engine%==*}-${engine#*==}" "$engine"
    done
    # The tests run on the CPU, and these are most of a gigabyte of GPU kernels.
    find .venv/engines/vllm-* -name '*.so' -delete
    echo "$wanted" >.venv/engines/installed
}

# A real editor for the language server's test. Without it, that test says that it skipped.
for_editor_test() {
    has nvim || apt_install neovim || say "Neovim is missing, so its test will be skipped"
}

# A real HIP runtime for the tests to load. Without it, that test says that it skipped.
for_hip_test() {
    [ ! -e .venv/rocm/lib/libamdhip64.so.6 ] && has micromamba || return 0
    say "installing a HIP runtime"
    micromamba create --quiet --yes --prefix "$PWD/.venv/rocm" --channel conda-forge hip-runtime-amd=6.3.3 ||
        say "micromamba could not install it, so its test will be skipped"
}

case "${1:-}" in
build) for_build ;;
conda) from_conda ;;
dist)
    for_build
    for_dist
    ;;
test)
    # Making the venv may need apt, so it comes first. Filling it does not, and goes on while LLVM is installed.
    make_venv
    { for_dist; for_test; for_engine_tests; for_hip_test; } &
    trap wait EXIT
    for_build
    for_editor_test
    wait $!
    ;;
*) fail "usage: tools/setup.sh build|conda|dist|test" ;;
esac
