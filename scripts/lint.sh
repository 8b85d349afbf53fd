#!/usr/bin/env bash
# Every static check, after `make lint` has installed the tools and configured build/. All run even if one fails.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

failed=()
check() {
  echo "== $1"
  "${@:2}" || failed+=("$1")
}
files() { git ls-files -z --cached --others --exclude-standard "$@"; }
format_c() { files '*.c' '*.h' '*.cpp' '*.hpp' '*.cu' '*.cuh' | xargs -0 clang-format-14 --dry-run --Werror; }
python_version() { build/python-env/bin/python -c 'import sysconfig; print(sysconfig.get_python_version())'; }

# The release preset has one translation unit for each layer, so the system's headers are read once for each.
tidy() {
  sed -En 's/^ *"file": "(.*)",?$/\1/p' build/compile_commands.json | grep -v /nanobind | sort -u |
    xargs -d '\n' -n 1 -P "$(nproc)" clang-tidy-14 -p build --quiet \
      "--header-filter=^$(pwd -P)/(benchmarks|cli|dropin|examples|include|src|tests|tools)/" 2>&1 |
    sed '/ warnings\? generated\.$/d'
}

check layers python3 scripts/check_layers.py
check clang-format format_c
check ruff build/linters/bin/ruff check .
check "ruff format" build/linters/bin/ruff format --check .
check mypy env PYTHONPATH=build/linters python3 -m mypy --python-executable build/python-env/bin/python --python-version "$(python_version)"
check clang-tidy tidy

if ((${#failed[@]})); then
  echo "Failed: ${failed[*]}" >&2
  exit 1
fi
