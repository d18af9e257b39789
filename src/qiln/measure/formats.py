"""The figures of `qiln check`: each weight format against exact weights with float32 KV."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from qiln.errors import OptionError
from qiln.llm import LLM
from qiln.measure import SCORED_WINDOW
from qiln.measure.quality import Fidelity
from qiln.options import CHOICES, ROTATED
from qiln.progress import notice, track
from qiln.targets.cpu.program import WEIGHTS_FILE
from qiln.tokenizer.opening import opening_ids, with_opening


def score_formats(
    llm_arguments: Mapping[str, Any], formats: Sequence[str] | None, text: str, most_tokens: int
) -> dict[str, tuple[Fidelity, int, str | None]]:
    """Each format's fidelity on the text, its weights' bytes, and its KV. None is every format."""
    with ExitStack() as opened:

        def open_model(weights: str, **changes: Any) -> LLM:
            changes |= {"weights": weights, "prefix_cache": False, "max_batch": 1}
            if weights not in ROTATED:
                changes["calibration"] = None
            return opened.enter_context(LLM(**{**llm_arguments, **changes}))

        exact = open_model("exact", kv="float32")
        if exact.info.source is not None:
            raise OptionError(
                f"{exact.info.name} is an encoder-decoder, so it cannot be checked on a text; "
                "`qiln compile` measures the format that it packs"
            )
        if exact.tokenizer is None:
            model = llm_arguments["model"]
            raise OptionError(f"{model} has no tokenizer, so it cannot be checked on a text")
        opening = opening_ids(exact.tokenizer)
        tokens = with_opening(opening, exact.tokenizer.encode(text))[:most_tokens]
        if len(tokens) < max(len(opening) + 1, 2):
            raise OptionError(f"the text holds {len(tokens)} tokens; at least 2 are needed")
        usual = (n for n in CHOICES["weights"] if n != "checkpoint" or exact.info.packed_bits)
        scores = {name: Fidelity() for name in formats or usual}
        models = {name: open_model(name) for name in scores}
        window = min(SCORED_WINDOW, exact.ctx_len)
        notice(f"scoring {len(tokens)} tokens, {window} at a time")
        stride = max(window - len(opening), 1)
        for first in track(range(len(opening), len(tokens), stride), "scoring"):
            ids = opening + tokens[first : first + stride]
            reference = exact.logits(ids)
            for name, llm in models.items():
                scores[name].add(ids, reference, llm.logits(ids))
        return {
            name: (scores[name], (llm.package.folder / WEIGHTS_FILE).stat().st_size, llm.options.kv)
            for name, llm in models.items()
        }
