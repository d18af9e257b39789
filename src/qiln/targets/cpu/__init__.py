"""The CPU target: packed weights and a step program, run by the native kernels."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from qiln import _native
from qiln.errors import OptionError, UnsuitedOption
from qiln.info import DRAFT, GraphForm, ModelInfo
from qiln.options import ROTATED, Options
from qiln.progress import notice, warn
from qiln.runner import Runner
from qiln.store.artifacts import Package
from qiln.targets.base import Compilable, LinkPart, longest_picture, options_for
from qiln.targets.cpu import machine
from qiln.targets.cpu.run import resources

DEFAULT_WEIGHTS = "q6"
DEFAULT_BATCH = 16
DEFAULT_CHUNK = 256
# Embedders and classifiers are all prefill, of short texts, and they need 8 bits.
POOLED_WEIGHTS, POOLED_CONTEXT, POOLED_BATCH, POOLED_CHUNK = "q8", 32768, 64, 512
COMPILE_OPTIONS = {"target", "weights", "continuous_batching", "calibration", "calibration_digest"}
LIMITS = {
    "max_batch": _native.MAX_STEP_ROWS,
    "prefill_chunk": _native.MAX_STEP_ROWS,
    "threads": _native.MAX_THREADS,
}


class CpuTarget:
    run_options = frozenset(
        {"kv", "ctx_len", "max_batch", "prefill_chunk", "threads", "devices", "kv_memory"}
        | {"max_image_pixels"}
    )

    def require_library(self) -> None:
        """It has none."""

    def graph_form(self, options: Options) -> GraphForm:
        return "slots" if options.continuous_batching else "plain"

    def resolve(self, options: Options, info: ModelInfo) -> Options:
        for name, value in options.chosen().items():
            if name not in self.run_options | COMPILE_OPTIONS:
                raise OptionError(f"the cpu target cannot honour {name}; leave it out")
            if name in LIMITS and value > LIMITS[name]:
                raise OptionError(f"{name} is at most {LIMITS[name]} on the cpu target")
        if not info.generates:
            options = replace(
                options,
                ctx_len=options.ctx_len or min(POOLED_CONTEXT, info.trained_context),
                max_batch=options.max_batch or POOLED_BATCH,
                prefill_chunk=options.prefill_chunk or POOLED_CHUNK,
            )
        if options.ctx_len:  # the default depends on the machine, so the runner chooses it
            info.check_context(options.ctx_len)
        weights = options.weights
        if weights == "checkpoint" and not info.packed_bits:
            weights = "exact"  # which keeps the values of a float checkpoint
        return replace(
            options,
            weights=weights,
            calibration_digest=_calibration_digest(options, weights or _first_default(info)),
            kv=options.kv or _unmeasured_kv(info, weights),
            max_batch=options.max_batch or DEFAULT_BATCH,
            prefill_chunk=options.prefill_chunk or DEFAULT_CHUNK,
        )

    def compile(
        self, source: Compilable, folder: Path, options: Options, link_part: LinkPart
    ) -> Mapping[str, Any]:
        info = source.info
        first = options.weights or _first_default(info)
        machine.instruction_set()
        # What could never run is refused before the packing, not after it.
        least = resources.least_weight_bytes(info, first)
        resources.plan_pages(
            replace(options, weights=first, kv=options.kv or "q8"), info, info.main, least
        )

        def pack(part: Path) -> Mapping[str, Any]:
            from qiln.targets.cpu.compile.packing import pack_model

            return pack_model(source.block_model(), first, options, part, tokenizer_folder=folder)

        text = {"calibration": options.calibration_digest} if options.calibration_digest else {}
        details = link_part({"weights": options.weights or "default", **text}, pack)
        _report(details, info, is_named=options.weights is not None)
        rounds_kv = details.get("q8_kv", {}).get("within_limit")
        kv = _unmeasured_kv(info, options.weights) or ("q8" if rounds_kv else "float16")
        settled = {"weights": details["formats"]["weights"], "kv": kv}
        chosen = {name: value for name, value in settled.items() if not getattr(options, name)}
        return {**details, "defaults": {"kv": kv}, **({"chosen": chosen} if chosen else {})}

    def open(self, package: Package, options: Options, graph: str | None = None) -> Runner:
        from qiln.targets.cpu.run.runner import CpuRunner

        declared = package.info.graph(graph)
        if graph is None and options.ctx_len and options.ctx_len > package.info.trained_context:
            warn(
                f"ctx_len={options.ctx_len} is beyond the {package.info.trained_context} tokens "
                f"that {package.info.name} was trained for; long texts may be poor"
            )
        if graph is None:  # the scheduler still keeps to the caller's chunk, where it can
            chunk = max(options.prefill_chunk or 1, longest_picture(package.info, options))
            options = replace(options, prefill_chunk=chunk)
        return CpuRunner(package, declared, options_for(package.info, declared, options))


def _unmeasured_kv(info: ModelInfo, weights: str | None) -> str | None:
    """The default, unless compiling chooses it."""
    if weights == "exact" or not info.generates:
        return "float16"
    if info.source:  # decoding speech is bound by reading the source's KV, again for each token
        return "q8" if info.speech else "float16"
    return None


def _first_default(info: ModelInfo) -> str:
    """Compiling takes more bits if it measures too large an error with this."""
    if info.main.name == DRAFT and not info.packed_bits:
        return "q8"  # a separate head is small, and cannot be measured alone
    return (
        "checkpoint" if info.packed_bits else DEFAULT_WEIGHTS if info.generates else POOLED_WEIGHTS
    )


def _report(details: Mapping[str, Any], info: ModelInfo, is_named: bool) -> None:
    from qiln.targets.cpu.accuracy import describe_errors, describe_formats

    if not details.get("accuracy"):
        return
    formats, errors = describe_formats(details["formats"]), describe_errors(details["accuracy"])
    notice(f"{'packed' if is_named else 'chose'} {formats}: {errors}, against the float model")
    if not is_named and not details["within_limit"]:
        warn(
            f"{info.name} needs more bits than {formats} ({errors}), but this machine lacks the "
            "memory; for faithful answers, compile it on a larger one"
        )


def _calibration_digest(options: Options, weights: str) -> str | None:
    if options.calibration is None:
        return None
    # A package that is opened by its path has its digest, and needs no file.
    if options.calibration_digest:
        return options.calibration_digest
    if weights not in ROTATED:
        raise UnsuitedOption(
            f"calibration is for {', '.join(ROTATED)} weights, not {weights}; leave it out",
            "calibration",
        )
    from qiln.targets.cpu.compile.passages import read_calibration

    return read_calibration(options.calibration)[1]


TARGET = CpuTarget()
