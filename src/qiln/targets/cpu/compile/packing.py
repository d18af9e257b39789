"""From block ops to weights and a step program: calibrates, packs, and measures the result."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from qiln.errors import OptionError
from qiln.graph.ops import BlockModel
from qiln.info import DRAFT
from qiln.options import ROTATED, Options
from qiln.progress import notice
from qiln.targets.cpu import machine
from qiln.targets.cpu.accuracy import describe_errors, describe_formats
from qiln.targets.cpu.compile import samples
from qiln.targets.cpu.compile.balance import Multiplier
from qiln.targets.cpu.compile.calibration import calibrate, uncalibrated
from qiln.targets.cpu.compile.compiler import compile_model
from qiln.targets.cpu.compile.formats import Formats
from qiln.targets.cpu.compile.matrices import Matrices
from qiln.targets.cpu.compile.passages import read_calibration
from qiln.targets.cpu.compile.proof import KV_LIMIT, Errors, Proof
from qiln.targets.cpu.compile.trial import FloatModel, Trial
from qiln.tokenizer.tokenizer import load_tokenizer

MOST_OF_MEMORY = 0.75  # the default takes no finer format whose weights would need more


def pack_model(
    model: BlockModel, first: str, options: Options, folder: Path, tokenizer_folder: Path
) -> dict[str, Any]:
    """Begins with the format `first`, and goes on to finer ones unless the options name it.

    Returns the package's details.
    """
    formats = Formats.named(first, model)
    if first == "exact":
        compile_model(model, first, folder)
        return {"formats": formats.parts}
    if model.info.main.name == DRAFT:  # which cannot run without its model
        with ThreadPoolExecutor(machine.allowed_threads()) as workers:
            balances = uncalibrated(model.graph(), workers) if first in ROTATED else {}
        compile_model(model, first, folder, partial(Matrices, balances=balances))
        return {"formats": formats.parts}
    tokenizer = load_tokenizer(tokenizer_folder)
    seen = samples.for_calibration(model.info, tokenizer, _own_text(options))
    unseen = samples.held_out(model.info, tokenizer)
    with (
        TemporaryDirectory(dir=folder) as scratch,
        ThreadPoolExecutor(1) as beside,
        # It closes first, so that an error or Ctrl-C ends the proof at its next product.
        ThreadPoolExecutor(machine.allowed_threads()) as workers,
    ):
        floats = FloatModel(model, seen.prompts + unseen.prompts, Path(scratch))
        # In a short text's vector, few tokens' errors average out, so it needs this even at 8 bits.
        compensate = first != "q8" or not model.info.generates
        calibrated = cache(partial(calibrate, model, floats, seen, workers, compensate))
        # Calibrating and packing leave cores idle between their products, which this one takes.
        trial = floats.trial(lambda w, x: Multiplier(x).times_tensor(w, workers)[0])
        proof = beside.submit(Proof, trial, unseen)

        def pack(formats: Formats) -> Errors:
            balances = calibrated() if set(formats.parts.values()) & set(ROTATED) else {}
            matrices = partial(Matrices, balances=balances, exceptions=formats.exceptions(model))
            compile_model(model, formats.weights, folder, matrices)
            return proof.result().measure(Trial(folder, model.info, machine.allowed_threads()))

        errors = pack(formats)
        while options.weights is None and (finer := _finer(model, formats, errors)):
            notice(
                f"{describe_formats(formats.parts)} is too coarse for {model.info.name} "
                f"({describe_errors(errors.figures)}); taking more bits"
            )
            formats, errors = finer, pack(finer)
    kv = proof.result().q8_kv_error
    too_coarse = errors.blame_main or errors.blame_tower
    details = {"formats": formats.parts, "accuracy": errors.figures, "within_limit": not too_coarse}
    return (
        {**details, "q8_kv": {**asdict(kv), "within_limit": kv.mean <= KV_LIMIT}} if kv else details
    )


def _finer(model: BlockModel, formats: Formats, errors: Errors) -> Formats | None:
    if errors.blame_tower:
        return formats.finer_tower()
    finer = formats.finer_main(model) if errors.blame_main else None
    fits = finer and finer.least_bytes(model) <= MOST_OF_MEMORY * machine.total_memory()
    return finer if fits else None


def _own_text(options: Options) -> str | None:
    if options.calibration is None:
        return None
    text, digest = read_calibration(options.calibration)
    if digest != options.calibration_digest:
        raise OptionError(f"{options.calibration} changed while compiling; try again")
    return text
