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


def root() -> Path:
    return Path(os.environ.get(ROOT_VARIABLE) or USUAL_ROOT).absolute()


def is_qpc(folder: Path | str) -> bool:
    return (Path(folder) / PROGRAM_FILE).is_file()


def find_compiler() -> Compiler | None:
    if QAIC_COMPILE.path.is_file():
        return replace(QAIC_COMPILE, hardware="ai200") if _has_ai200() else QAIC_COMPILE
    if QAIC_EXEC.path.is_file():
        return (
            replace(QAIC_EXEC, hardware="ai100", opset=17) if _version() >= (1, 21) else QAIC_EXEC
        )
    return None


def _version() -> tuple[int, ...]:
    with suppress(OSError):
        text = (root() / "versions" / "apps.xml").read_text(errors="replace")
        if found := re.search(r"<base_version>\s*([0-9]+)\.([0-9]+)", text):
            return int(found[1]), int(found[2])
    return ()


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
    with suppress(ImportError):
        return import_module(name)
    if folder.is_dir() and str(folder) not in sys.path:
        sys.path.append(str(folder))
        invalidate_caches()
    try:
        return import_module(name)
    except ImportError as error:
        raise TargetError(
            f"the qaic target cannot import {name} from {folder} ({first_line(error)}).\n"
            f"Install the Cloud AI SDK and 'qiln[qaic]', or set {ROOT_VARIABLE} to its folder."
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
