"""A mangled export is read as a sound graph, or is refused."""

import json

import onnx
import pytest
from google.protobuf.json_format import MessageToDict, ParseDict, ParseError

from qiln.graph import layout
from qiln.graph.fields import leaves
from qiln.graph.reader import read_graph
from qiln.tensor import Tensor
from tests.graph.graphs import graph_of, written
from tests.support.checkpoints import tiny_checkpoint
from tests.support.fuzz import fuzz, mutate_bytes, mutate_json


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """Between them, these have every block op."""
    folders = {name: tmp_path_factory.mktemp(name) for name in ("qwen3_moe", "gemma2", "gpt2")}
    paths = [written(graph_of(tiny_checkpoint(at, name)), at) for name, at in folders.items()]
    return [(path, path.read_bytes()) for path in paths]


def read_all(path):
    for _, leaf in leaves(read_graph(path).ops):
        if isinstance(leaf, Tensor):
            assert leaf.read().shape == leaf.shape


def test_mangled_bytes(exports):
    def attempt(rng):
        path, data = rng.choice(exports)
        path.write_bytes(mutate_bytes(rng, data))
        read_all(path)

    assert fuzz(attempt)[1] > 150


def mangle_message(rng, message):
    while True:
        fields = mutate_json(rng, MessageToDict(message))
        try:
            return message.CopyFrom(ParseDict(fields, type(message)()))
        except (ParseError, TypeError, ValueError, OverflowError, SystemError):
            continue  # protobuf cannot even write this one


@pytest.mark.filterwarnings("ignore:Bool value")
def test_mangled_content_under_a_fresh_digest(exports):
    def attempt(rng):
        path, data = rng.choice(exports)
        model = onnx.ModelProto.FromString(data)
        metadata = {entry.key: entry for entry in model.metadata_props}
        info = metadata[layout.INFO_KEY]
        if rng.random() < 0.2:
            info.value = json.dumps(mutate_json(rng, json.loads(info.value)))
        else:
            mangle_message(rng, rng.choice([*model.graph.node, *model.graph.initializer]))
        metadata[layout.DIGEST_KEY].value = layout.digest(model, info.value)
        path.write_bytes(model.SerializeToString())
        read_all(path)

    assert min(fuzz(attempt)) > 10
