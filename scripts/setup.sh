#!/usr/bin/env bash
# Says what the build lacks, then installs it: Debian's packages and, where no CUDA toolkit suits the driver,
# NVIDIA's wheels under build/wheels. With --lint, the linters instead; with --python, what the Python tests need.
set -euo pipefail
cd "$(dirname "$0")/.."

# CUDA's headers, and the two libraries that tilehound opens at run time.
cuda_wheels=(nvidia-cuda-runtime==13.0.96 nvidia-cuda-crt==13.0.88 nvidia-cuda-cccl==13.0.85
  nvidia-cuda-nvrtc==13.0.88 nvidia-cublas==13.1.0.3)
# A CUDA 12 driver runs neither CUDA 13's cuBLAS nor what its NVRTC compiles.
cuda12_wheels=(nvidia-cuda-nvrtc-cu12==12.9.86 nvidia-cublas-cu12==12.9.1.4)
# For their headers only. The second is the smallest wheel that has cudnn.h.
cudnn_wheels=(--no-deps nvidia-cudnn-frontend==1.18.0 nvidia-cudnn-jit-cu13==9.19.0.56)
lint_wheels=(ruff==0.17.8 mypy==2.5.0)
python_wheels=(expecttest==0.3.0 nanobind==3.1.0 pytest==9.1.1 mcp==2.4.1 ray==2.61.0 transformers==5.27.1
  diffusers==0.44.0 peft==0.22.0)

packages=()
need_command() { command -v "$1" >/dev/null || packages+=("$2"); }
need_header() {
  printf '#if !__has_include(<%s>)\n#error\n#endif\n' "$1" | "${CXX:-g++}" -E -x c++ - &>/dev/null ||
    packages+=("$2")
}

install_packages() {
  ((${#packages[@]})) || return 0
  echo "Missing, and about to be installed with apt-get: ${packages[*]}" >&2
  if ! command -v apt-get >/dev/null; then
    echo "There is no apt-get here. Install your system's equivalents, then run this again." >&2
    exit 1
  fi
  local as_root=(env DEBIAN_FRONTEND=noninteractive)
  ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
  "${as_root[@]}" apt-get update -qq >&2 || echo "Going on with the package lists that are here." >&2
  "${as_root[@]}" apt-get install -qq --no-install-recommends "${packages[@]}" >&2
  packages=()
}

# install_wheels FOLDER WHEEL...: the list is written last, so an interrupted download is started again.
install_wheels() {
  local folder=$1
  shift
  [[ -f $folder/installed && $(<"$folder/installed") == "$*" ]] && return
  python3 -m pip --version &>/dev/null || packages+=(python3-pip)
  install_packages
  echo "Missing, and about to be installed from PyPI into $folder: $*" >&2
  rm -rf "$folder"
  PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --only-binary :all: --target "$folder" "$@" >&2
  echo "$*" >"$folder/installed"
}

# 12 or 13; nothing without a whole toolkit of those versions.
toolkit_major() {
  local toolkit=${CUDA_HOME:-${CUDA_PATH:-/usr/local/cuda}} file
  for file in include/{cuda,nvrtc,cublasLt}.h 'lib*/lib'{nvrtc,cublas}'.so.1[23]'; do
    compgen -G "$toolkit/$file" >/dev/null || return 0
  done
  sed -En 's/^#define CUDA_VERSION (1[23]).*/\1/p' "$toolkit/include/cuda.h"
}

# The latest major version of CUDA that the driver runs; nothing without a driver.
driver_major() {
  python3 -c 'import ctypes
version = ctypes.c_int()
ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
print(version.value // 1000)' 2>/dev/null || true
}

install_cuda() {
  local toolkit wheels=()
  toolkit=$(toolkit_major)
  [[ -n $toolkit ]] || wheels+=("${cuda_wheels[@]}")
  [[ $(driver_major) != 12 || $toolkit == 12 ]] || wheels+=("${cuda12_wheels[@]}")
  ((${#wheels[@]} == 0)) || install_wheels build/wheels "${wheels[@]}"
}

# A Python with PyTorch: python3's own if it has one, else conda-forge's for the CPU, else PyPI's, which brings
# several GB of CUDA libraries.
install_python() {
  local folder=$PWD/build/python-env wheels=("${python_wheels[@]}")
  [[ -f $folder/installed && $(<"$folder/installed") == "${python_wheels[*]}" ]] && return
  [[ -f $folder/installed ]] || rm -rf "$folder"
  if [[ -d $folder ]]; then
    rm "$folder/installed" # Only the list of wheels has changed.
  elif python3 -c 'import torch' &>/dev/null || ! command -v micromamba >/dev/null; then
    python3 -c 'import ensurepip' &>/dev/null || packages+=(python3-venv)
    [[ -f $(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h ]] ||
      packages+=(python3-dev)
    install_packages
    python3 -m venv "$folder"
    # Unlike --system-site-packages, this also reaches the packages of a virtual environment.
    python3 -c 'import sys; print(*filter(None, sys.path), sep="\n")' \
      >"$("$folder/bin/python" -c 'import site; print(site.getsitepackages()[0])')/outer.pth"
    wheels+=('torch>=2.10' numpy)
  else
    echo "Missing, and about to be installed from conda-forge into $folder: python pytorch-cpu" >&2
    micromamba create --quiet --yes --prefix "$folder" --channel conda-forge python=3.12 pytorch-cpu=2.13 numpy pip >&2
  fi
  echo "About to be installed from PyPI into $folder, if missing: ${wheels[*]}" >&2
  PIP_ROOT_USER_ACTION=ignore "$folder/bin/python" -m pip install --quiet --only-binary :all: "${wheels[@]}" >&2
  echo "${python_wheels[*]}" >"$folder/installed"
}

if [[ ${1:-} == --python ]]; then
  install_python
  scripts/fetch-vllm.sh
elif [[ ${1:-} == --lint ]]; then
  # Other versions format and warn differently.
  need_command clang-format-14 clang-format-14
  need_command clang-tidy-14 clang-tidy-14
  need_command git git
  install_packages
  install_wheels build/linters "${lint_wheels[@]}"
else
  need_command "${CXX:-g++}" g++
  need_command cmake cmake
  need_command ninja ninja-build
  need_command python3 python3
  need_header CLI/CLI.hpp libcli11-dev
  need_header curl/curl.h libcurl4-openssl-dev
  need_header eigen3/Eigen/Core libeigen3-dev
  need_header fmt/core.h libfmt-dev
  need_header gtest/gtest.h libgtest-dev
  need_header nlohmann/json.hpp nlohmann-json3-dev
  need_header sqlite3.h libsqlite3-dev
  need_header xxhash.h libxxhash-dev
  need_header zlib.h zlib1g-dev
  install_packages
  install_cuda
  install_wheels build/cudnn "${cudnn_wheels[@]}"
fi
