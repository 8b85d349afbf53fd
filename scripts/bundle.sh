#!/usr/bin/env bash
# Copies a finished build into a folder that runs on a GPU host with no network and no compiler. The host needs
# the driver, NVRTC and cuBLAS (PyTorch's wheels will do), and a C and C++ runtime as new as this machine's.
set -euo pipefail
shopt -s nullglob
(($# == 1 || $# == 2)) || {
  echo "usage: $0 BUILD_FOLDER [BUNDLE_FOLDER]; the default is BUILD_FOLDER/bundle" >&2
  exit 2
}
source=$(realpath "$(dirname "$0")/..")
build=$(realpath "$1")
bundle=$(realpath -m "${2:-$build/bundle}")

if [[ -e $bundle && ! -f $bundle/run-tests && -n $(ls -A "$bundle") ]]; then
  echo "$bundle holds something other than a bundle; name a new folder" >&2
  exit 2
fi
if [[ ! -f $build/lib/libtilehound_cudnn.so ]]; then
  echo "$build has no cuDNN module, so attention would have no baseline; run scripts/setup.sh," \
    "then configure (cmake $build) and build again" >&2
  exit 1
fi
rm -rf "$bundle"
mkdir -p "$bundle"/{bin,lib}
cp "$source/scripts/run-tests.sh" "$bundle/run-tests"

# The package's tests need a compiler. The example that they build is bundled instead.
for program in "$build"/bin/*; do
  [[ $program == */package_tests ]] || cp "$program" "$bundle/bin"
done
cp -a "$build"/lib/*.so* "$build"/lib/fake-* "$bundle/lib"
"$source/scripts/install-with-example.sh" "$build" "$bundle" >/dev/null
strip "$bundle"/bin/* "$bundle"/lib/*.so.*.* "$bundle"/lib/libtilehound_{cudnn,dropin}.so

tar -C "$source" -c --exclude='tests/*.[ch]pp' data/search docs examples tests | tar -C "$bundle" -x
echo "$bundle ($(du -sh "$bundle" | cut -f 1)): copy it to the GPU host, and run its run-tests"
