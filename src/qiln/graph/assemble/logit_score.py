"""Makes a classifier's head of a language model's: one token's logit, less another's."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from qiln.errors import CheckpointError
from qiln.graph.weights import Weights
from qiln.models import Translation
from qiln.models.spec import LogitScore
from qiln.tensor import Tensor, take_rows


def with_logit_score(
    tensors: Mapping[str, Tensor], translation: Translation, score: LogitScore
) -> dict[str, Tensor]:
    """A soft cap comes between the two, so its rows are then a dense layer of their own."""
    names, spec, head = translation.names, translation.spec, score.head
    weights, key = Weights(tensors, names), f"{score.module}.weight"
    if head.tied and weights.find(key) is None:
        key = f"{names.root}.{names.embedding}.weight"
    parts = {"weight": weights.take(key, (spec.vocab_size, spec.embedding.width))}
    if head.bias:
        parts["bias"] = weights.take(f"{score.module}.bias", (spec.vocab_size,))
    if f"{names.head}.weight" in tensors:
        raise CheckpointError(f"the checkpoint has both a LogitScore module and {names.head}")
    signs, made = np.array([[1, -1][: len(score.tokens)]], np.float32), {}
    for kind, part in parts.items():
        rows = take_rows(part, score.tokens).as_float32() * np.float32(head.scale)
        if head.soft_cap:
            made[f"{score.capped}.{kind}"] = rows / np.float32(head.soft_cap)
        else:
            made[f"{names.head}.{kind}"] = signs @ rows
    if head.soft_cap:
        made[f"{names.head}.weight"] = signs * np.float32(head.soft_cap)
    return {**tensors, **{name: _tensor(name, values) for name, values in made.items()}}


def _tensor(name: str, values: NDArray[np.float32]) -> Tensor:
    return Tensor(name, values.shape, "float32", lambda: values)
