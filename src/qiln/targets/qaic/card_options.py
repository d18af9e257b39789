"""Checks the options that only a card has, and fills in their defaults."""

import os
import re
from dataclasses import replace
from pathlib import Path

from qiln.errors import OptionError
from qiln.options import Options
from qiln.store.cache import Cache
from qiln.store.digests import digest_of, file_digest
from qiln.targets.qaic import sdk

MOST_CORES = 16
DEFAULT_CORES = 14  # what the smallest card has
MOST_DEVICES = 16

PARTITION_FLAG = "mdp-load-partition-config"
# The flags that Qiln writes itself, and what decides each.
_OWN_FLAGS = {
    "m": "the model",
    "aic-hw": "the target",
    "aic-binary-dir": "the output folder",
    "compile-only": "the compiler's generation",
    "convert-to-fp16": "weights",
    "mxfp6-matmul": "weights",
    "retained-state": "the export",
    "custom-IO-list-file": "kv",
    "network-specialization-config": "ctx_len, max_batch and prefill_chunk",
    "aic-num-cores": "cores",
    "mos": "mos",
    "aic-enable-depth-first": "depth_first",
}


def resolve_card_options(options: Options) -> Options:
    cores = options.cores or DEFAULT_CORES
    if cores > MOST_CORES:
        raise OptionError(f"cores={cores} is too many: a device has {MOST_CORES} at most")
    if options.mos and options.mos > cores:
        raise OptionError(f"mos={options.mos} cannot exceed cores={cores}")
    if options.devices and len(options.devices) > MOST_DEVICES:
        raise OptionError(f"devices lists too many: a model is sliced over {MOST_DEVICES} at most")
    # A program is tied to the SDK that made it. A script is not, and a package keeps its own.
    version = options.sdk_version or (None if options.emit_only else sdk.version())
    digest = options.compiler_files_digest or _files_digest(options)
    return _resolve_slicing(
        replace(options, cores=cores, sdk_version=version, compiler_files_digest=digest)
    )


def _files_digest(options: Options) -> str | None:
    """Of the files that `compiler_options` name, so that editing one compiles again."""
    flags = extra_flags(options)
    if sliced_over(options):
        del flags[PARTITION_FLAG]
    texts = (value for value in flags.values() if isinstance(value, str))
    files = [Path(text) for text in texts if os.access(text, os.R_OK) and os.path.isfile(text)]
    return digest_of([file_digest(file, Cache().digests) for file in files]) if files else None


def extra_flags(options: Options) -> dict[str, str | int | float | bool]:
    """`compiler_options`, by the compiler's own spelling of their names."""
    flags: dict[str, str | int | float | bool] = {}
    for name, value in options.compiler_options or ():
        flag = name.replace("_", "-").lstrip("-")
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9-]*", flag) or "\0" in str(value):
            raise OptionError(f"compiler_options has {name!r}, which cannot be a compiler flag")
        if flag in _OWN_FLAGS:
            raise OptionError(f"compiler_options cannot set {name}; it follows {_OWN_FLAGS[flag]}")
        if flag in flags:
            raise OptionError(f"compiler_options has {name} twice")
        flags[flag] = value
    return flags


def sliced_over(options: Options) -> int | None:
    """The number of devices in the tensor-slicing file that Qiln writes, if it writes one."""
    found = re.fullmatch(
        r"mdp_ts_([0-9]{1,2})\.json", str(extra_flags(options).get(PARTITION_FLAG))
    )
    return int(found[1]) if found else None


def _resolve_slicing(options: Options) -> Options:
    """Records the number of devices as a flag, so that it is in the cache key and ids are not."""
    devices, count = options.devices, sliced_over(options)
    if count is not None:
        if devices and len(devices) != count:
            raise OptionError(
                f"this package is sliced over {count} devices, but devices lists {len(devices)}; "
                f"list {count}, or compile it again"
            )
        return replace(options, devices=devices or tuple(range(count)))
    if devices is None or len(devices) == 1 or PARTITION_FLAG in extra_flags(options):
        return options
    slicing = (PARTITION_FLAG, f"mdp_ts_{len(devices)}.json")
    return replace(options, compiler_options=(*(options.compiler_options or ()), slicing))
