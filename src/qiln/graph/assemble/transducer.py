"""Assembles one step of a transducer's decoder, under Parakeet's names.

The caller keeps the LSTMs' state, since a step that gives a blank must leave it as it was. So the
graph takes the last token, with a row of [encoder's frame, state before that token], and gives
[scores of tokens, scores of durations, state after it]. A state is each layer's h and c.
"""

from dataclasses import replace

import numpy as np

from qiln.adapters.fingerprint import fingerprint
from qiln.graph import ops
from qiln.graph.assemble.steps import Steps
from qiln.info import GraphInfo, Site
from qiln.models.speech.spec import TransducerSpec
from qiln.models.towers.spec import Project
from qiln.tensor import Tensor

_LSTM = "decoder.lstm"


class Transducer(Steps):
    def build(self, spec: TransducerSpec) -> GraphInfo:
        vocab, width, module = self.spec.vocab_size, self.width, "decoder.embedding"
        table = replace(self.weights.take(f"{module}.weight", (vocab, width)), name="embed.weight")
        site = Site("embed", module, vocab, width, ((0, width),), True, fingerprint(table))
        self.sites.append(site)
        x = self.add(ops.Embed("embed", "embed", table))
        zeros = self.add(ops.Adjust("zeros", x, 0.0))
        frame, *state = (
            self.add(ops.TakeRows(f"given.{part}", zeros, width, part))
            for part in range(1 + 2 * spec.layers)
        )
        for index in range(spec.layers):
            own = slice(2 * index, 2 * index + 2)
            x, _ = state[own] = self._lstm(index, x, *state[own])
        x = self.step("predicted", x, Project("decoder.decoder_projector", width))
        x = self.add(ops.AddResidual("joint", x, frame))
        x = self.add(ops.Activate("joint.activated", x, spec.activation))
        x = self.step("scores", x, Project("joint.head", vocab + spec.durations))
        for index, part in enumerate(state):
            x = self.add(ops.JoinColumns(f"with_state.{index}", x, part))
        self.add(ops.Pool("result", x, "first"))
        return GraphInfo(
            "decoder",
            self.inputs(),
            {"pooled": self.width + len(state) * width},
            row_width=(1 + len(state)) * width,
            whole_inputs=True,
            form="cacheless",
        )

    def _lstm(self, index: int, x: str, hidden: str, cell: str) -> tuple[str, str]:
        name, add = f"lstm.{index}", self.add
        x = add(ops.JoinColumns(f"{name}.inputs", x, hidden))
        write, keep, new, read = (self._gate(index, gate, x) for gate in range(4))
        kept = add(ops.Gate(f"{name}.kept", cell, keep))
        written = add(ops.Gate(f"{name}.written", add(ops.Tanh(f"{name}.new", new)), write))
        cell = add(ops.AddResidual(f"{name}.cell", kept, written))
        return add(ops.Gate(f"{name}.hidden", add(ops.Tanh(f"{name}.shown", cell)), read)), cell

    def _gate(self, index: int, gate: int, x: str) -> str:
        """One matrix for the input and the hidden state together."""
        width, out = self.width, f"lstm.{index}.gate.{gate}"
        rows, take = slice(gate * width, (gate + 1) * width), self.weights.take
        matrices = [take(f"{_LSTM}.weight_{s}h_l{index}", (4 * width, width)) for s in "ih"]
        first, second = (take(f"{_LSTM}.bias_{s}h_l{index}", (4 * width,)) for s in "ih")

        def joined() -> np.ndarray:
            return np.hstack([each.read()[rows].astype(np.float32) for each in matrices])

        def added() -> np.ndarray:
            return first.as_float32()[rows] + second.as_float32()[rows]

        weight = Tensor(out, (width, 2 * width), "float32", joined)
        projection = self.projection(out, f"{_LSTM}.l{index}_{gate}", weight)
        bias = Tensor(f"{out}.bias", (width,), "float32", added)
        return self.add(ops.Linear(out, x, replace(projection, bias=bias)))
