#!/usr/bin/env bash
# Runs the test programs and ends with a count of their cases. A bundle has this script as run-tests.
set -euo pipefail

usage() {
  echo "usage: $0 [--build FOLDER] [--jobs N] [--filter GTEST_FILTER] [--logs FOLDER] [--verbose] [NAME...]" >&2
  echo "NAME is a folder of tests/, such as jit; the default is all of them. The filter does not apply to python." >&2
  exit 2
}

build=$(dirname "$0") filter='*' logs='' verbose=false names=()
# Programs that share a GPU disturb each other's timing.
if [[ -e /dev/nvidiactl ]]; then jobs=1; else jobs=$(nproc); fi
while (($#)); do
  case $1 in
    --build | --jobs | --filter | --logs)
      (($# >= 2)) || usage
      printf -v "${1#--}" %s "$2"
      shift
      ;;
    --verbose) verbose=true ;;
    -*) usage ;;
    *) names+=("$1") ;;
  esac
  shift
done
[[ $jobs =~ ^[1-9][0-9]*$ ]] || usage
if ((${#names[@]} == 0)); then
  for program in "$build"/bin/*_tests; do names+=("$(basename "$program" _tests)"); done
  [[ ! -f $build/python/interpreter ]] || names+=(python)
fi

# A bundle is meant for a GPU host, where a skipped GPU test would hide a fault.
[[ -f $build/run-tests ]] && export TILEHOUND_REQUIRE_GPU=${TILEHOUND_REQUIRE_GPU:-1}

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
logs=${logs:-$scratch}
mkdir -p "$logs"

# Prints one program's result, and leaves "passed failed skipped" in a file. A case that never reported,
# because the program crashed first, has failed; so has a program that fails after its last case.
run_program() {
  local name=$1 log=$logs/$1.log status=0 start=$SECONDS total passed skipped failed
  if [[ $name == python ]]; then
    PYTHONPATH=$(realpath "$build/python") "$(<"$build/python/interpreter")" -m pytest --verbose --color=no \
      "$(realpath "$build/python/tests")" &>"$log" || status=$?
  else
    "$build/bin/${name}_tests" --gtest_color=no --gtest_print_time=1 "--gtest_filter=$filter" &>"$log" || status=$?
  fi
  total=$(sed -En 's/^(\[=+\] Running|collecting \.+ collected) ([0-9]+) (test|item).*/\2/p' "$log" | head -n 1)
  passed=$(grep -acE '\[       OK \] .* ms\)$| PASSED +\[ *[0-9]+%\]$' "$log" || true)
  skipped=$(grep -acE '\[  SKIPPED \] .* ms\)$| SKIPPED .*\[ *[0-9]+%\]$' "$log" || true)
  failed=$((${total:-0} - passed - skipped))
  ((status == 0 || failed > 0)) || failed=1
  echo "$passed $failed $skipped" >"$scratch/$name.counts"
  {
    flock 9
    if $verbose; then
      cat "$log"
    elif ((failed > 0)); then
      grep -avE '^\[(       OK |-+)\]| (PASSED|SKIPPED) .*%\]$|^$' "$log" || true
    fi
    printf '%-10s pass %-4d fail %-4d skip %-4d %4d s, exit status %d\n' \
      "$name" "$passed" "$failed" "$skipped" $((SECONDS - start)) "$status"
  } 9>"$scratch/output.lock"
}

# xargs keeps the programs in the foreground, where Ctrl-C reaches them.
export build filter logs verbose scratch
export -f run_program
printf '%s\0' "${names[@]}" | xargs -0 -n 1 -P "$jobs" bash -c 'run_program "$1"' _

awk '{ passed += $1; failed += $2; skipped += $3 }
     END { printf "%d passed, %d failed, %d skipped\n", passed, failed, skipped
           exit failed > 0 || passed + skipped == 0 }' "$scratch"/*.counts
