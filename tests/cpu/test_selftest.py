"""Installing does not build the native self-test, so nothing else notices it fall behind."""

import os
import platform
import subprocess
from pathlib import Path

import pytest

NATIVE = Path(__file__).parents[2] / "native"
SELFTEST = NATIVE / "selftest"


def assert_compiles(*arguments):
    compiler = os.environ.get("CXX", "c++"), "-std=c++17", "-fsyntax-only", f"-I{NATIVE}"
    done = subprocess.run([*compiler, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:2000]


def test_its_own_sources_compile():
    assert_compiles(*SELFTEST.glob("*.cpp"))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulation runs on AVX2")
@pytest.mark.parametrize("header", sorted(file.name for file in SELFTEST.glob("emulated_*.h")))
def test_the_kernels_compile_over_each_emulation(header):
    names = f'-DQILN_ISA_HEADER="selftest/{header}"', '-DQILN_ISA_NAME=""', "-DQILN_ISA_TABLE=table"
    assert_compiles("-mavx2", "-mfma", "-mf16c", *names, NATIVE / "kernels" / "table.cpp")
