#!/usr/bin/env bash
# Prints the path of a minimal Debian root with the Python of .python-version. It is created once, under build/.
# Usage: debian-root.sh NAME SUITE [debootstrap's options]
set -euo pipefail
repository=$(realpath "$(dirname "$0")/..")
python_version=$(<"$repository/.python-version")
root=$repository/build/roots/$1-python$python_version

if [[ ! -d $root ]]; then
    echo "Creating a Debian root in $root" >&2
    rm -rf --one-file-system "$root.partial"
    mkdir -p "$root.partial"
    # In a private mount namespace, an interrupted debootstrap leaves nothing mounted.
    unshare --mount debootstrap --variant=minbase "${@:3}" "$2" "$root.partial" >"$root.log" 2>&1 ||
        { echo "debootstrap failed; it needs root and Debian's packages. See $root.log" >&2; exit 1; }
    # Debian's stable releases have an older Python.
    platform=()
    [[ $* != *--arch=arm64* ]] || platform=(--platform linux-aarch64)
    micromamba create --yes --quiet --no-pyc --always-copy --override-channels --channel conda-forge "${platform[@]}" \
        --prefix "$root.partial/opt/python" --relocate-prefix /opt/python "python=$python_version" pip >&2
    mkdir -p "$root.partial/usr/local/bin"
    ln -s /opt/python/bin/python3 "$root.partial/usr/local/bin"
    mv "$root.partial" "$root"
fi
echo "$root"
