#!/bin/sh
# Packs the binary BINARY into the folder DIR, laid out as a prefix such as ~/.local is.
set -eu
[ $# = 2 ] || { echo "usage: tools/dist/archive.sh BINARY DIR" >&2; exit 2; }
binary=$1 dir=$2 root=$(dirname "$0")/../..
version=$("$binary" --version)
name=tilewright-${version##* }-$(uname -m)-linux
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
share=$stage/$name/share

completion() {
    mkdir -p "$(dirname "$share/$2")"
    "$binary" completions "$1" >"$share/$2"
}

install -D "$binary" "$stage/$name/bin/tilewright"
# conda-forge's compiler has the binary look for libraries in the clone first. On another machine that path may be anyone's.
patchelf --remove-rpath "$stage/$name/bin/tilewright"
completion bash bash-completion/completions/tilewright
completion fish fish/vendor_completions.d/tilewright.fish
completion zsh zsh/site-functions/_tilewright
mkdir -p "$share/doc/tilewright" "$dir"
for part in README.md CHANGELOG.md LICENSE NOTICE licenses docs examples; do
    cp -R "$root/$part" "$share/doc/tilewright"
done
# The manual links to these.
(cd "$root" && cp -R --parents kernels-dsl/kernels .cargo/debian.toml "$share/doc/tilewright")
tar --create --gzip --owner=0 --group=0 --sort=name --exclude=__pycache__ -f "$dir/$name.tar.gz" -C "$stage" "$name"
echo "Built $dir/$name.tar.gz"
