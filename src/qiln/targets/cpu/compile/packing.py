"""From block ops to weights and a step program, calibrating first if the format needs it."""

from functools import partial
from pathlib import Path

from qiln.errors import OptionError
from qiln.graph.ops import BlockModel
from qiln.options import ROTATED, Options
from qiln.targets.cpu.compile.calibration import calibrate
from qiln.targets.cpu.compile.compiler import compile_model
from qiln.targets.cpu.compile.matrices import Matrices
from qiln.targets.cpu.compile.passages import passages, read_calibration
from qiln.tokenizer.tokenizer import load_tokenizer


def pack_model(model: BlockModel, options: Options, folder: Path, tokenizer_folder: Path) -> None:
    assert options.weights is not None
    weights, balances = options.weights, {}
    if weights in ROTATED:
        tokens = passages(model.info, load_tokenizer(tokenizer_folder), _own_text(options))
        # In a short text's vector, few tokens' errors average out, so it needs this even at 8 bits.
        compensate = weights != "q8" or not model.info.generates
        balances = calibrate(model, tokens, folder, compensate=compensate)
    compile_model(model, weights, folder, partial(Matrices, balances=balances))


def _own_text(options: Options) -> str | None:
    if options.calibration is None:
        return None
    text, digest = read_calibration(options.calibration)
    if digest != options.calibration_digest:
        raise OptionError(f"{options.calibration} changed while compiling; try again")
    return text
