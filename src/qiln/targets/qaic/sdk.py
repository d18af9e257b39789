"""Finds the vendor's SDK: its compiler, and the modules of its runtime."""

import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module, invalidate_caches
from pathlib import Path
from typing import Any

from qiln.errors import TargetError
from qiln.wording import first_line

ROOT_VARIABLE = "QILN_QAIC_SDK"
USUAL_ROOT = "/opt/qti-aic"
PROGRAM_FILE = "programqpc.bin"
PROGRAM_FOLDER = "qpcs"
SCRIPT = "compile.sh"
STAMP = "compiled-for.json"


@dataclass(frozen=True)
class Compiler:
    name: str  # in the SDK's exec folder
    hardware: str
    opset: int
    named_specialisations: bool
    needs_compile_only: bool

    @property
    def path(self) -> Path:
        return root() / "exec" / self.name


QAIC_COMPILE = Compiler("qaic-compile", "ai100", 17, True, False)
QAIC_EXEC = Compiler("qaic-exec", "2.0", 13, False, True)
# By the first version of each, newest first. The name says little: a late 1.21 has qaic-compile.
GENERATIONS = {
    (1, 22): QAIC_COMPILE,
    (1, 21): Compiler("qaic-exec", "ai100", 17, False, True),
    (0, 0): QAIC_EXEC,
}


def root() -> Path:
    return Path(os.environ.get(ROOT_VARIABLE) or USUAL_ROOT).absolute()


def is_qpc(folder: Path | str) -> bool:
    return (Path(folder) / PROGRAM_FILE).is_file()


def find_compiler() -> Compiler | None:
    usual = next((each for each in (QAIC_COMPILE, QAIC_EXEC) if each.path.is_file()), None)
    if usual is None:
        return None
    compiler = usual
    if found := re.match(r"([0-9]+)\.([0-9]+)", version() or ""):
        installed = int(found[1]), int(found[2])
        compiler = next(each for first, each in GENERATIONS.items() if installed >= first)
    if compiler is QAIC_COMPILE and _has_ai200():
        compiler = replace(compiler, hardware="ai200")
    return replace(compiler, name=usual.name)


def version() -> str | None:
    """The compiler's release and build, such as 1.21.6.0, if the SDK states them."""
    with suppress(OSError):
        text = (root() / "versions" / "apps.xml").read_text(errors="replace")
        parts = [re.search(rf"<{tag}>\s*([^<\s]+)", text) for tag in ("base_version", "build_id")]
        if parts[0]:
            return ".".join(part[1] for part in parts if part)
    return None


def _has_ai200() -> bool:
    import subprocess

    with suppress(OSError, subprocess.TimeoutExpired):  # compiling needs no card or driver
        query = [str(root() / "tools" / "qaic-util"), "-q"]
        report = subprocess.run(query, capture_output=True, timeout=60, check=False).stdout
        return re.search(rb"FW IMAGE_VARIANT.*AIC200", report) is not None
    return False


def import_runtime() -> tuple[Any, Any]:
    """The modules `qaicrt` and `QAicApi_pb2`."""
    import platform

    dev = root() / "dev"
    return _import("qaicrt", dev / "lib" / platform.machine()), _import(
        "QAicApi_pb2", dev / "python"
    )


def _import(name: str, folder: Path) -> Any:
    try:
        with suppress(ImportError):
            return import_module(name)
        if folder.is_dir() and str(folder) not in sys.path:
            sys.path.append(str(folder))
            invalidate_caches()
        return import_module(name)
    except Exception as error:  # protobuf refuses old generated code with a TypeError, or its own
        fix = f"Install the Cloud AI SDK and 'qiln[qaic]', or set {ROOT_VARIABLE} to its folder."
        if name.endswith("_pb2") and not isinstance(error, ModuleNotFoundError):
            fix = (
                "It does not fit the installed protobuf: set "
                "PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION=python, or upgrade the SDK."
            )
        raise TargetError(
            f"the qaic target cannot import {name} from {folder} ({first_line(error)}).\n{fix}"
        ) from error


def available_devices() -> list[int]:
    runtime, _ = import_runtime()
    status, ids = runtime.Util().getDeviceIds()
    if status != runtime.QStatus.QS_SUCCESS:
        raise TargetError(
            f"the Cloud AI runtime cannot list its devices ({status}); check the driver, and "
            f"your access to it, with: {root()}/tools/qaic-util -q"
        )
    return [int(each) for each in ids]
