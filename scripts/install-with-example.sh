#!/usr/bin/env bash
# Installs a build into PREFIX, then does what a user would: copies examples/c elsewhere and builds it against
# the installed package. Its program goes into PREFIX/bin.
set -euo pipefail
(($# == 2)) || {
  echo "usage: $0 BUILD_FOLDER PREFIX" >&2
  exit 2
}
prefix=$(realpath -m "$2")
outside=$(mktemp -d)
trap 'rm -rf "$outside"' EXIT

cmake --install "$1" --prefix "$prefix"
cp -r "$(dirname "$0")/../examples/c" "$outside/source"
cmake -S "$outside/source" -B "$outside/build" -G Ninja -DCMAKE_BUILD_TYPE=Release \
  "-DCMAKE_PREFIX_PATH=$prefix" "-DCMAKE_RUNTIME_OUTPUT_DIRECTORY=$prefix/bin" \
  -DCMAKE_BUILD_WITH_INSTALL_RPATH=ON '-DCMAKE_INSTALL_RPATH=$ORIGIN/../lib;$ORIGIN/../lib64'
cmake --build "$outside/build"
