#!/usr/bin/env bash
# Puts vLLM's Python files, and the packages that they import, into build/vllm, for tests/python/test_vllm.py.
# Installing vLLM would bring its compiled libraries and another PyTorch, which take several gigabytes.
set -euo pipefail
cd "$(dirname "$0")/.."

vllm=vllm==0.36.0
imported=(aiohappyeyeballs==2.7.1 aiohttp==3.14.5 aiosignal==1.4.0 apache-tvm-ffi==0.1.11 cachetools==8.0.5
  cbor2==6.4.0 cloudpickle==3.1.3 compressed-tensors==0.20.1 einops==0.8.2 frozenlist==1.8.0 jiter==0.21.0
  llguidance==1.7.6 loguru==0.8.0 msgspec==0.23.0 multidict==7.3.0 openai==3.77.0 oss-harmony==0.0.12
  prometheus-client==0.27.0 propcache==0.5.4 py-cpuinfo==9.0.0 pybase64==1.6.0 pyzmq==27.3.0 sniffio==1.3.1
  uvloop==0.24.0 xgrammar==0.2.9 yarl==1.25.1)
folder=build/vllm python=build/python-env/bin/python

[[ -f $folder/installed && $(<"$folder/installed") == "$vllm ${imported[*]}" ]] && exit
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
  echo "vLLM needs Python 3.11, so the plugin's tests will be skipped." >&2
  exit
fi
echo "Missing, and about to be unpacked from PyPI into $folder: $vllm ${imported[*]}" >&2
rm -rf "$folder"
"$python" -m pip download --quiet --no-deps --only-binary :all: --dest "$folder/wheels" "$vllm" "${imported[@]}" >&2
"$python" - "$folder" <<'PYTHON'
import pathlib, sys, zipfile

for path in pathlib.Path(sys.argv[1], "wheels").iterdir():
    with zipfile.ZipFile(path) as wheel:
        is_wanted = lambda name: not name.startswith("vllm/") or name.endswith(".py")
        wheel.extractall(sys.argv[1], filter(is_wanted, wheel.namelist()))
PYTHON
rm -r "$folder/wheels"
echo "$vllm ${imported[*]}" >"$folder/installed"
