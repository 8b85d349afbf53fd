# Each target first installs what it lacks, and says so. docs/building.md has the details.
.PHONY: all tune test sanitize lint bundle configure configure-python
.NOTPARALLEL:

all: configure
	cmake --build --preset release --target tilehound_cli tilehound

tune: configure
	cmake --build --preset release --target tilehound_cli
	build/bin/tilehound tune examples/transformer-layer.csv

test: configure-python
	cmake --build --preset release
	@scripts/run-tests.sh --build build

# Host code only: the CUDA driver cannot map its memory under AddressSanitizer. Up to GCC 13, the leak check
# may crash on the thread-local memory of a library that is opened late, as NVRTC is, unless it leaves that alone.
sanitize:
	@scripts/setup.sh
	cmake --preset sanitize
	cmake --build --preset sanitize
	@CUDA_VISIBLE_DEVICES= ASAN_OPTIONS=intercept_tls_get_addr=0 \
	  TILEHOUND_CUDA_LIBS="$$TILEHOUND_CUDA_LIBS$$(printf ':%s' "$(CURDIR)"/build/wheels/nvidia/*/lib)" \
	  scripts/run-tests.sh --build build/sanitize --filter '-Gpu*:*/Gpu*'

lint: configure-python
	@scripts/setup.sh --lint
	cmake --build --preset release --target th_jit
	@scripts/lint.sh

bundle: configure
	cmake --build --preset release
	@scripts/bundle.sh build

configure:
	@scripts/setup.sh
	cmake --preset release

configure-python:
	@scripts/setup.sh
	@scripts/setup.sh --python
	cmake --preset release "-DTILEHOUND_PYTHON=$(CURDIR)/build/python-env/bin/python"
