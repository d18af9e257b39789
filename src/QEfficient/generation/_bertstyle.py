"""Generation with no KV cache, for measuring what the cache saves."""

from collections.abc import Sequence
from time import perf_counter

import numpy as np

from QEfficient._package import tokenizer_of
from QEfficient._target import PathLike
from QEfficient.generation._exec_info import rate
from QEfficient.generation._stepping import greedy
from QEfficient.generation.cloud_infer import QAICInferenceSession, session_for
from qiln.checkpoint.hub import Hub
from qiln.errors import OptionError


def latency_stats_bertstyle(
    model_name: str,
    qpc_path: PathLike,
    seq_len: int,
    prompt: str,
    device_id: Sequence[int] | None = None,
    session: QAICInferenceSession | None = None,
) -> None:
    """Runs the whole window again for each token, until a stop token or a full window."""
    loaded = session_for(qpc_path, device_id, False, session).loaded
    signature = loaded.program.signature
    if "attention_mask" not in signature.inputs:
        raise OptionError("this package has a KV cache; use cloud_ai_100_exec_kv, or kv=False")
    rows, window = signature.dims("input_ids")
    if seq_len != window:
        raise OptionError(f"seq_len={seq_len}, but the package's window is {window}; pass that")
    tokenizer = tokenizer_of(model_name, Hub(), loaded.package)
    ids = loaded.llm(tokenizer).check(prompt)
    prompt_length, steps, start = len(ids), 0, perf_counter()
    while len(ids) < window:
        padding = window - len(ids)
        inputs = {
            "input_ids": np.array([[loaded.pad_id] * padding + ids] * rows),
            "attention_mask": np.array([[0] * padding + [1] * len(ids)] * rows),
        }
        token = int(greedy(loaded.program.run(inputs)["logits"][0, -1]))
        steps += 1
        if token in loaded.stop_ids:
            break
        ids.append(token)
    seconds = perf_counter() - start
    # Decoded together with the prompt, so that a space between the two is kept.
    before = tokenizer.decode(ids[:prompt_length])
    print(prompt + tokenizer.decode(ids).removeprefix(before))
    print(f"{rate(steps, seconds):.2f} tok/s")
