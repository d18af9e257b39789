"""Assembles an encoder of sound, from samples or spectra to a row for each frame."""

from math import log

import numpy as np

from qiln.graph import ops
from qiln.graph.assemble.conformer import add_conformer
from qiln.graph.assemble.convolutions import convolution
from qiln.graph.assemble.layer import add_layer
from qiln.graph.assemble.parts import Layer
from qiln.graph.assemble.steps import Steps
from qiln.graph.weights import Weights
from qiln.info import ENCODER, GraphInfo
from qiln.models import Translation
from qiln.models.speech.spec import (
    AddConvolved,
    AddSinusoids,
    Amplify,
    AudioSpec,
    AudioStep,
    ConformerSpec,
    Subsample,
)
from qiln.tensor import Tensor


class AudioEncoder(Steps):
    """It is the main graph if nothing reads its rows."""

    def __init__(self, translation: Translation, audio: AudioSpec, weights: Weights) -> None:
        super().__init__(translation, weights, None if audio.reader == "ctc" else ENCODER)
        self.audio, self.names = audio, audio.names

    def build(self) -> GraphInfo:
        audio, first = self.audio, self.audio.before[0]
        assert isinstance(first, Subsample)
        row_width = first.steps * first.bins
        x = self.add(ops.TakeRows(f"{self.prefix}sound", None, row_width))
        x = self._stage("before", x, audio.before)
        for index, spec in enumerate(audio.layers):
            if isinstance(spec, ConformerSpec):
                x = add_conformer(Layer(self, index), x, spec)
            else:
                x = add_layer(Layer(self, index), x, spec)
        self._stage("after", self.add(ops.Pool(f"{self.prefix}frames", x, "none")), audio.after)
        return GraphInfo(
            ENCODER,
            self.inputs(),
            {"hidden": self.width},
            row_width=row_width,
            whole_inputs=True,
            form="cacheless",
            length=audio.most_rows if self.graph else None,
            table_taps=sum(op.taps for op in self.ops if isinstance(op, ops.AddTableRows)),
            skip=first.skip,
        )

    def _stage(self, part: str, x: str, steps: tuple[AudioStep, ...]) -> str:
        for index, step in enumerate(steps):
            out = f"{self.prefix}{part}.{index}"
            match step:
                case Subsample():
                    x = self._subsample(out, x, step)
                case AddConvolved():
                    layers = (convolution(self.weights, out, step.convolution, self.width),)
                    added = self.add(ops.Convolutions(out, x, layers, channels=self.width))
                    x = self.add(ops.AddResidual(f"{out}.sum", x, added))
                case AddSinusoids():
                    table = _sinusoids(f"{out}.weight", step.rows, self.width)
                    x = self.add(ops.AddTableRows(out, x, table, 1))
                case Amplify():
                    x = self.add(ops.Adjust(out, x, step.factor))
                case _:
                    x = self.step(out, x, step)
        return x

    def _subsample(self, out: str, x: str, step: Subsample) -> str:
        layers, channels, bins = [], 1, step.bins
        for index, spec in enumerate(step.layers):
            layers.append(convolution(self.weights, f"{out}.{index}", spec, channels))
            channels, bins = spec.channels, (bins - 1) // spec.stride + 1
        self.width = channels * bins
        op = ops.Convolutions(out, x, tuple(layers), step.steps, step.bins, skip=step.skip)
        return self.add(op)


def _sinusoids(name: str, rows: int, width: int) -> Tensor:
    def read() -> np.ndarray:
        angles = np.outer(np.arange(rows), np.exp(np.linspace(0, -log(1e4), width // 2)))
        return np.hstack([np.sin(angles), np.cos(angles)]).astype(np.float32)

    return Tensor(name, (rows, width), "float32", read)
