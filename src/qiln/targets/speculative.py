"""The program of a speculation target: its decode step takes a token and k drafts, and scores each.

There is a decode shape for each draft length k. Only the length of the input `num_logits_to_keep`
matters: it is 1 in prefill and k + 1 in decode, which tells the two apart at equal widths.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import get_args

import numpy as np

from qiln.info import Input
from qiln.targets.fixed.session import Session, View
from qiln.targets.fixed.signature import PADDING, Array, Binding, Signature

KEEP = "num_logits_to_keep"
_PER_TOKEN = "position_ids", "logits", *get_args(Input)


def with_drafts(
    shapes: Sequence[Mapping[str, int]], lengths: Sequence[int] | None
) -> list[dict[str, int]]:
    """From a model's specialisations, those of the same model as a target."""
    if not lengths:
        return [dict(each) for each in shapes]
    prefill = {**shapes[0], KEEP: 1}
    decodes = [{**shapes[-1], "seq_len": k + 1, KEEP: k + 1} for k in lengths]
    return [prefill, *(each for each in decodes if each != prefill)]


def target_signature(plain: Signature, lengths: Sequence[int]) -> Signature:
    keep = Binding(KEEP, len(plain.bindings), np.dtype(np.int64), True, (1, 1))
    allowed = [(*plain.allowed_shapes[0], (8, [1, 1]))]
    for length in lengths:
        decode = [*plain.allowed_shapes[-1], (8, [length + 1, 1])]
        for index in (binding.index for binding in plain.bindings if binding.name in _PER_TOKEN):
            itemsize, dims = decode[index]
            decode[index] = (itemsize, [dims[0], length + 1, *dims[2:]])
        if tuple(decode) not in allowed:
            allowed.append(tuple(decode))
    return replace(plain, bindings=(*plain.bindings, keep), allowed_shapes=tuple(allowed))


class ColumnByColumn(View):
    """A target over a graph that scores one token a row, so it takes a run for each column."""

    def __init__(self, inner: Session, lengths: Sequence[int]) -> None:
        super().__init__(inner, target_signature(inner.signature, lengths))

    def _run(
        self, specialisation: int, inputs: Mapping[str, Array], outputs: Collection[str]
    ) -> dict[str, Array]:
        given = {name: array for name, array in inputs.items() if name != KEEP}
        if specialisation == 0:
            return self.inner.run(given, outputs)
        logits = np.zeros(self.signature.dims("logits", specialisation), np.float32)
        real = np.flatnonzero((inputs["position_ids"] != PADDING).any(0))
        last = int(real.max(initial=0))
        for column in range(last + 1):
            given |= {name: inputs[name][:, [column]] for name in inputs if name in _PER_TOKEN}
            results = self.inner.run(given, {"logits", *(outputs if column == last else ())})
            logits[:, column] = results["logits"][:, 0]
            given = {name: given[name] for name in self.inner.signature.feeds}
        return {name: logits if name == "logits" else results[name] for name in outputs}


class WithoutDrafts(View):
    """A compiled target as the engine wants it, with a decode step of one token."""

    def __init__(self, inner: Session) -> None:
        full = inner.signature
        self._decode = min(1, len(full.allowed_shapes) - 1)  # the narrowest
        kept = [binding for binding in full.bindings if binding.name != KEEP]
        prefill, decode = (
            [full.allowed_shapes[choice][binding.index] for binding in kept]
            for choice in (0, self._decode)
        )
        for place, binding in enumerate(kept):
            if binding.name in _PER_TOKEN:
                itemsize, dims = decode[place]
                decode[place] = (itemsize, [dims[0], 1, *dims[2:]])
        bindings = tuple(replace(binding, index=place) for place, binding in enumerate(kept))
        super().__init__(inner, Signature(bindings, (tuple(prefill), tuple(decode)), full.adapters))

    def _run(
        self, specialisation: int, inputs: Mapping[str, Array], outputs: Collection[str]
    ) -> dict[str, Array]:
        keep = np.zeros(self.inner.signature.dims(KEEP, specialisation and self._decode), np.int64)
        # The token is repeated, since padding would overwrite the cache's last row.
        wide = {name: x.repeat(len(keep), 1) for name, x in inputs.items() if name in _PER_TOKEN}
        results = self.inner.run({**inputs, **wide, KEEP: keep}, outputs)
        return {name: x[:, :1] if name == "logits" else x for name, x in results.items()}


def engine_view(session: Session) -> Session:
    return WithoutDrafts(session) if KEEP in session.signature.inputs else session
