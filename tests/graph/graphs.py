"""Block graphs of checkpoints, and stock ONNX Runtime fed by hand."""

import numpy as np

from qiln.graph.assemble import assemble
from qiln.graph.bake import bake_adapters
from qiln.graph.ops import BlockModel
from qiln.graph.writer import write_onnx
from qiln.models import translate
from tests.models.editing import read_config
from tests.support.files import read_weights


def graph_of(folder, form="plain"):
    translation = translate(read_config(folder))
    return assemble(
        translation, read_weights(folder), name="tiny", form=form, stop_ids=[1, 2]
    ).graph()


def model_of(graph):
    return BlockModel(graph.info, {graph.declared.name: graph.ops})


def baked(graph, adapters):
    return bake_adapters(model_of(graph), adapters).graph()


def written(graph, folder):
    write_onnx(model_of(graph), folder / "model.onnx")
    return folder / "model.onnx"


class StockSession:
    """Carries the caches from run to run. They start out full of rubbish, as a used slot is."""

    def __init__(self, path, slots=1, ctx_len=32):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(path, options)
        rng = np.random.default_rng(0)
        self.caches = {
            each.name: rng.standard_normal((slots, each.shape[1], ctx_len, each.shape[3]), "f")
            for each in self.session.get_inputs()
            if each.name.startswith("past_")
        }

    def run(self, **inputs):
        """Returns the logits, [batch, vocab]."""
        feed = {name: np.array(rows, np.int64) for name, rows in inputs.items()}
        wanted = ["logits", *(f"{name}_RetainedState" for name in self.caches)]
        logits, *caches = self.session.run(wanted, feed | self.caches)
        self.caches = dict(zip(self.caches, caches, strict=True))
        return logits[:, 0]

    def step(self, rows, length, **inputs):
        """Each row is its start position and tokens; it is padded on the right to `length`."""
        padding = [length - len(tokens) for _, tokens in rows]
        return self.run(
            input_ids=[
                [*tokens, *[0] * pad] for (_, tokens), pad in zip(rows, padding, strict=True)
            ],
            position_ids=[
                [*range(start, start + len(tokens)), *[-1] * pad]
                for (start, tokens), pad in zip(rows, padding, strict=True)
            ],
            **inputs,
        )
