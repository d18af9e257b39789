"""Assembles an encoder-decoder's encoder, which ends in its decoder's keys and values."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qiln.graph import ops
from qiln.graph.assemble.attention import give_cross_kv
from qiln.graph.assemble.layer import add_layer
from qiln.graph.assemble.parts import Layer, Parts
from qiln.graph.assemble.pooled import finish_embedding
from qiln.graph.weights import Weights, derived
from qiln.info import ENCODER, GraphInfo
from qiln.models import Translation
from qiln.models.encoder_decoders import EncoderSpec
from qiln.models.spec import FramesSpec
from qiln.tensor import Tensor


def under_usual_names(tensors: Mapping[str, Tensor], translation: Translation) -> dict[str, Tensor]:
    """Gives the decoder the shared table, whichever of its names the saver kept, and its bias."""
    names, found = translation.names, dict(tensors)
    keys = {names.modules.canonical(key): key for key in tensors}
    assert translation.encoder is not None
    shared, own = (f"{name}.weight" for name in (names.shared_embedding, names.embedding))
    if shared in keys:
        table = found.pop(keys[shared])
        found.setdefault(keys.get(own, own), table)
    elif own not in keys and (other := keys.get(f"{translation.encoder.names.embedding}.weight")):
        found[own] = found[other]
    if names.head_bias:
        shape = (translation.spec.vocab_size,)
        zeros = Tensor(names.head_bias, shape, "float32", lambda: np.zeros(shape, np.float32))
        stored = found.pop(names.head_bias, zeros)
        found[f"{names.head}.bias"] = derived(stored, stored.shape[-1:], np.ravel)
    return found


class Encoder(Parts):
    def __init__(self, translation: Translation, encoder: EncoderSpec, weights: Weights) -> None:
        super().__init__(translation, weights, ENCODER)
        self._decoder = translation
        self.spec, self.names = encoder.spec, encoder.names

    def build(self, table: Tensor) -> GraphInfo:
        """`table` is the decoder's embedding."""
        spec, prefix = self.spec, self.prefix
        x = self._convolve(spec.frames) if spec.frames else self.embed(self._own_table(table))
        x = finish_embedding(self, self.add_positions(x))
        for index, layer in enumerate(spec.layers):
            x = add_layer(Layer(self, index), x, layer)
        module = self.under_root(self.names.final_norm)
        x = self.norm(f"{prefix}final_norm", x, spec.final_norm, module, spec.width)
        columns = 0
        for index, layer in enumerate(self._decoder.spec.layers):
            if layer.cross is not None:
                give_cross_kv(Layer(self, index, self._decoder.names), x, layer.cross)
                columns += 2 * layer.cross.heads * layer.cross.head_dim
        self.add(ops.Pool(f"{prefix}rows", x, "none"))
        return GraphInfo(
            ENCODER,
            self.inputs(),
            {"hidden": spec.width, "memory": columns},
            row_width=2 * spec.frames.filters if spec.frames else 0,
            whole_inputs=True,
            form="cacheless",
            length=spec.trained_context if spec.frames else None,
        )

    def _own_table(self, shared: Tensor) -> Tensor:
        key = f"{self.under_root(self.names.embedding)}.weight"
        if self.weights.find(key) is None or self.weights.drop_if_equal(key, shared):
            return shared
        return replace(self.weights.take(key, shared.shape), name=f"{self.prefix}embed.weight")

    def _convolve(self, frames: FramesSpec) -> str:
        """A row holds two frames, so the first product makes two outputs, and the second one."""
        filters, width = frames.filters, self.width
        first, second = map(self.under_root, self.names.convolutions)
        x = self.add(ops.TakeRows(f"{self.prefix}frames", None, 2 * filters))
        x = self.add(ops.Unfold(f"{self.prefix}frames.unfolded", x, filters, filters))
        x = self._product(f"{self.prefix}conv1", x, first, filters, shifts=2)
        x = self.add(ops.Unfold(f"{self.prefix}conv1.unfolded", x, width, 0))
        return self._product(f"{self.prefix}conv2", x, second, width, shifts=1)

    def _product(self, out: str, x: str, module: str, channels: int, shifts: int) -> str:
        """The convolution at `shifts` neighbouring frames, side by side."""
        width = self.width
        kernel = self.weights.take(f"{module}.weight", (width, channels, 3))
        shape = shifts * width, (shifts + 2) * channels

        def banded(values: NDArray[Any]) -> NDArray[Any]:
            band = np.zeros((shifts, width, shifts + 2, channels), values.dtype)
            for shift in range(shifts):
                band[shift, :, shift : shift + 3] = values.transpose(0, 2, 1)
            return band.reshape(shape)

        bias = self.weights.take(f"{module}.bias", (width,))
        bias = derived(bias, shape[:1], lambda values: np.tile(values, shifts))
        projection = self.projection(out, module, derived(kernel, shape, banded))
        projection = replace(projection, bias=replace(bias, name=f"{out}.bias"))
        x = self.add(ops.Linear(out, x, projection))
        return self.add(ops.Activate(f"{out}.activated", x, "gelu"))
