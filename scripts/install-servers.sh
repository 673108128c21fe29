#!/bin/sh
# Installs the servers that the storage tests run, from conda-forge into .servers/.
# Never fails for want of micromamba: tests whose server is missing skip, and say so.
set -eu

prefix="$(cd "$(dirname "$0")/.." && pwd)/.servers"
PATH="$prefix/bin:$PATH"

packages=""
command -v valkey-server >/dev/null || packages="$packages valkey-server"
command -v weed >/dev/null || packages="$packages seaweedfs"
[ -n "$packages" ] || exit 0

if ! command -v micromamba >/dev/null; then
    echo "Some storage tests will skip. To run them, install micromamba or put these on PATH:$packages"
    exit 0
fi

if [ -d "$prefix/conda-meta" ]; then action=install; else action=create; fi
echo "Installing into $prefix:$packages"
# shellcheck disable=SC2086  # One word a package.
micromamba "$action" --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge $packages
