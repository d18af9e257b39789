"""Drives a model's runner directly, so that a test chooses how a sequence is cut into steps."""

import numpy as np

from qiln import LLM
from qiln.runner import Chunk
from tests.models.editing import read_config
from tests.support.adapters import tiny_adapter
from tests.support.checkpoints import BOS
from tests.support.oracle import assert_logits_match

IDS = np.random.default_rng(7).integers(0, BOS, 54).tolist()
TARGETS = ("cpu", "onnxruntime", "torch")


def open_model(model, target="cpu", **options):
    """Unless the options say otherwise, nothing is rounded."""
    exact = {"weights": "exact", **({"kv": "float32"} if target == "cpu" else {})}
    sizes = {"ctx_len": 64, "max_batch": 2, "prefill_chunk": 8}
    threads = {"threads": 1} if target in ("cpu", "onnxruntime") else {}
    return LLM(model, target=target, **{**exact, **sizes, **threads, **options})


def adapter_on_every_layer(base, folder):
    """PEFT refuses to adapt the output projection of Nemotron's Mamba layers."""
    if read_config(base)["model_type"] != "nemotron_h":
        return tiny_adapter(base, folder)
    return tiny_adapter(base, folder, target_modules=r".*\.(in|[qkvo]|up|down)_proj")


def pages_of(runner, sequence):
    count = -(-runner.limits.ctx_len // runner.limits.page_size)
    return range(sequence * count, (sequence + 1) * count)


def chunk_of(runner, sequence, tokens, start, adapter=0, wanted=1):
    """A chunk of the sequence that has the pages and the recurrent state of this number."""
    states = (sequence, sequence) if runner.limits.state_slots else None
    return Chunk(tokens, start, pages_of(runner, sequence), adapter, wanted, states=states)


def stepped_logits(runner, ids, prompt, chunk, adapter=0):
    """Prefills `prompt` tokens in chunks and decodes the rest: {position: its logits}."""
    stops = [*range(chunk, prompt, chunk), *range(prompt, len(ids) + 1)]
    return {
        stop - 1: runner.step([chunk_of(runner, 1, ids[start:stop], start, adapter)]).logits[0]
        for start, stop in zip([0, *stops], stops, strict=False)
    }


def assert_steps_match(llm, want, *, prompt=21, chunk=8, adapter=0):
    """`want` holds the reference's logits for the start of IDS."""
    got = stepped_logits(llm.runner, IDS[: len(want)], prompt, chunk, adapter)
    assert_logits_match(list(got.values()), want[list(got)])


def assert_matches_everywhere(folder, want, *, prompt=21, targets=TARGETS, **options):
    for target in targets:
        with open_model(folder, target, **options) as llm:
            assert_steps_match(llm, want, prompt=prompt)
