# Each target makes the environment that it needs. Only Python and a C++ compiler must be there.
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PROMPT ?= Why is the sky blue?
export MODEL PROMPT
# Modules are compiled when they are first used, and that must be kept for the next process.
unexport PYTHONDONTWRITEBYTECODE

NATIVE := $(shell find native -type f)
SOURCE := $(shell find src -type f -name '*.py')
DEV := .venv/bin
# The sanitizers' and the cross compiler's builds use the environment's CMake and Ninja.
CMAKE := PATH="$(CURDIR)/$(DEV):$$PATH" cmake
SELFTEST := -G Ninja -S native -DQILN_SELFTEST=ON

.PHONY: demo test lint collect sanitize cross-check fuzz

demo: .venv-demo/installed
	.venv-demo/bin/qiln run "$$MODEL" "$$PROMPT"

.venv-demo/installed: pyproject.toml $(NATIVE) $(SOURCE)
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet .
	touch $@

# torch comes first, or the other packages would pull in the newest, with gigabytes of CUDA.
.venv/installed: pyproject.toml $(NATIVE)
	$(PYTHON) -m venv .venv
	$(DEV)/pip install --quiet --no-compile torch==2.13.0
	$(DEV)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@

lint: .venv/installed
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy
	$(DEV)/lint-imports

# Every test process would compile the same modules. Here that takes the core that mypy leaves idle.
collect: .venv/installed
	-$(DEV)/pytest --collect-only >/dev/null

test:
	$(MAKE) --jobs 2 lint collect
	$(DEV)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --timeout 600

# The self-test under all three sanitizers, then the kernel tests and the fuzzer under the first two.
sanitize: .venv/installed
	$(CMAKE) $(SELFTEST) -B build/thread -DQILN_PYTHON=OFF -DQILN_SANITIZE=thread
	$(CMAKE) --build build/thread
	setarch --addr-no-randomize build/thread/selftest/selftest 20
	$(CMAKE) $(SELFTEST) -B build/address -DQILN_SANITIZE=address,undefined \
		-DPython_EXECUTABLE="$(CURDIR)/$(DEV)/python"
	$(CMAKE) --build build/address
	build/address/selftest/selftest
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 QILN_TEST_NATIVE=build/address \
		$(DEV)/pytest -p tests.support.other_native --capture=sys \
		tests/cpu tests/fuzz/test_step_program.py --ignore tests/cpu/test_accuracy.py

# Arm must give this machine's bits. Needs Debian's g++-aarch64-linux-gnu and qemu-user.
cross-check: .venv/installed
	$(CMAKE) $(SELFTEST) -B build/host -DQILN_PYTHON=OFF
	$(CMAKE) $(SELFTEST) -B build/arm -DQILN_PYTHON=OFF -DCMAKE_SYSTEM_NAME=Linux \
		-DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
	$(CMAKE) --build build/host
	$(CMAKE) --build build/arm
	build/host/selftest/selftest | tee build/host/digest
	qemu-aarch64 -cpu max -L /usr/aarch64-linux-gnu build/arm/selftest/selftest | cmp - build/host/digest

SECONDS_EACH ?= 600
fuzz: .venv/installed
	QILN_FUZZ_SECONDS=$(SECONDS_EACH) $(DEV)/pytest --numprocesses auto tests/fuzz
