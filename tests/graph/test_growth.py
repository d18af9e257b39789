"""Ops can gain fields, and new ops can appear, without an old file or a target going wrong."""

import json
from dataclasses import MISSING, dataclass, fields, replace
from typing import get_args, get_type_hints

import numpy as np
import pytest

from qiln import _native
from qiln.errors import PackageError, UnsupportedError
from qiln.graph import ops
from qiln.graph.fields import from_leaves
from qiln.graph.ops.base import Value
from qiln.models.spec import Activation
from qiln.options import CHOICES, Options
from qiln.pipeline import prepare
from qiln.runner import Chunk
from qiln.targets import get_target
from qiln.targets.cpu.compile.compiler import compile_model
from qiln.targets.torch.module import GraphModule
from tests.cpu.native import linear, pack
from tests.graph.graphs import graph_of, model_of


def test_a_field_that_an_export_lacks_takes_its_default():
    op = from_leaves(ops.AddResidual, {"out": "c", "x": "a", "branch": "b"})
    assert op == ops.AddResidual("c", "a", "b", scale=1.0)
    with pytest.raises(ValueError, match="branch is missing"):
        from_leaves(ops.AddResidual, {"out": "c", "x": "a"})


def test_an_optional_field_defaults_to_none_since_none_is_not_written():
    for kind in ops.Op.__subclasses__():
        hints = get_type_hints(kind)
        for field in fields(kind):
            if type(None) in get_args(hints[field.name]):
                assert field.default in (None, MISSING), (kind, field.name)


@pytest.mark.parametrize("target", ["cpu", "torch"])
def test_a_target_refuses_an_op_that_it_lacks_by_name(tiny_llama, tmp_path, target):
    @dataclass(frozen=True)
    class Novel(ops.Op):
        x: Value

    graph = graph_of(tiny_llama)
    graph = replace(graph, ops=(*graph.ops, Novel("novel", graph.ops[-1].out)))
    with pytest.raises(UnsupportedError, match=f"op Novel, which the {target} target lacks"):
        if target == "cpu":
            compile_model(model_of(graph), "exact", tmp_path)
        else:
            GraphModule(graph)


@pytest.mark.parametrize(
    ("change", "message"), [({"novel": 1}, "Norm: the field 'novel'"), ({"is": "Novel"}, "Novel")]
)
def test_a_package_with_an_unknown_op_or_field_is_refused(tiny_llama, tmp_path, change, message):
    package, options = prepare(tiny_llama, Options())
    program = json.loads((package.folder / "program.json").read_text())
    next(op for op in program["ops"] if op["is"] == "Norm").update(change)
    (tmp_path / "program.json").write_text(json.dumps(program))
    (tmp_path / "weights.bin").symlink_to(package.folder / "weights.bin")
    with pytest.raises(PackageError, match=message):
        get_target("cpu").open(replace(package, folder=tmp_path), options)


def test_both_languages_know_the_same_kinds():
    one = np.ones((1, 1), np.float32)
    for activation in get_args(Activation):
        assert linear(one, one, "float32", "portable", activation=activation) > 0
    formats = set(CHOICES["weights"]) - {"exact", "checkpoint"}  # those two choose among others
    assert all(_native.packed_size(name, 1, 1) for name in formats)
    assert all(_native.kv_page_bytes(name, 1, 1, 0) for name in CHOICES["kv"])


@pytest.mark.parametrize("isa", _native.instruction_sets())
@pytest.mark.parametrize("formats", [("int8", "mxfp6"), ("float32", "int4"), ("int4", "float32")])
def test_projections_of_one_input_may_differ_in_format(isa, formats):
    x, gate, up = np.random.default_rng(0).standard_normal((3, 70, 40)).astype("f4")
    packed = [pack(x, "float32"), *map(pack, (gate, up), formats)]
    program, offset = _native.Program(np.concatenate(packed)), 0
    for format, data in zip(("float32", *formats), packed, strict=True):
        program.add("Matrix", {"offset": offset, "format": format, "outputs": 70, "inputs": 40})
        offset += len(data)
    for width in (40, 70):
        program.add("Buffer", {"width": width})
    program.add("Embed", {"out": 0, "matrix": 0, "site": 0})
    program.add("SelectRows", {"buffers": [0]})
    halves = {"first": {"matrix": 1, "site": 1}, "second": {"matrix": 2, "site": 2}}
    program.add("Project", {"x": 0, "branches": [{"out": 1, "kind": "relu", **halves}]})
    got = np.empty((70, 96), np.float32)
    model = _native.Model(program, 1, isa, [(2, [])], True, "float32", 1)
    model.step([Chunk(range(70), 0, [0] * 3, wanted=70)], [None], [got])
    want = linear(x, gate, formats[0], isa, activation="relu") * linear(x, up, formats[1], isa)
    assert np.array_equal(got[:, :70], want)
