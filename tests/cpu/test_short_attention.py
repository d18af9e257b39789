"""An encoder's attention in 16-bit integers, against NumPy in float64."""

import numpy as np
import pytest

from qiln import _native
from qiln.runner import Chunk
from tests.cpu.native import ISAS, pack

SHARED = 2  # query heads on the one KV head


def attend(q, k, v, segments=None, isa=ISAS[0], threads=2, **rules):
    """Projections of ones and zeros take the three apart again."""
    rows, (count, dim) = np.hstack([q, k, v]).astype(np.float32), k.shape
    width = rows.shape[1]
    picks = np.split(np.eye(width, dtype=np.float32), [q.shape[1], q.shape[1] + dim])
    packed = [pack(each, "float32") for each in picks]
    program, offset = _native.Program(np.concatenate(packed)), 0
    for pick, data in zip(picks, packed, strict=True):
        shape = {"outputs": len(pick), "inputs": width}
        program.add("Matrix", {"offset": offset, "format": "float32", **shape})
        offset += len(data)
    for size in (q.shape[1], dim, dim, width, q.shape[1], q.shape[1]):
        program.add("Buffer", {"width": size})
    program.add("TakeRows", {"size": width, "out": 3})
    branches = [{"out": i, "first": {"matrix": i, "site": i}} for i in range(3)]
    program.add("Project", {"x": 3, "branches": branches})
    heads = {"heads": SHARED, "kv_heads": 1, "head_dim": dim, "scale": dim**-0.5}
    rules = {"causal": False, "in_shorts": True, "within_segments": segments is not None} | rules
    program.add("Attention", {"q": 0, "k": 1, "v": 2, "out": 4, **heads, **rules})
    program.add("MergeRows", {"x": 4, "count": 1, "kind": "join", "out": 5})
    model = _native.Model(program, 5, isa, [(threads, [])], True, "float32", 1)
    inputs = {"rows": rows} | ({} if segments is None else {"segment_ids": segments})
    result = np.empty((count, q.shape[1] + _native.GROUP), np.float32)
    model.step([Chunk([0] * count, 0, [], wanted=count, inputs=inputs)], [None], [result])
    return result[:, : q.shape[1]]


def reference(q, k, v):
    scores = q.reshape(-1, k.shape[1]) @ k.T / np.sqrt(k.shape[1])
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return (weights @ v / weights.sum(1, keepdims=True)).reshape(q.shape)


def assert_close(got, q, k, v):
    want = reference(q, k, v)
    assert (np.linalg.norm(got - want, axis=0) < 1e-3 * np.linalg.norm(want, axis=0)).all()


def draw(count, dim):
    random = np.random.default_rng(count)
    return [random.standard_normal((count, size)) for size in (SHARED * dim, dim, dim)]


@pytest.mark.parametrize(("count", "dim"), [(1, 5), (67, 7), (129, 72), (385, 64)])
def test_it_is_close_and_the_same_on_every_instruction_set(count, dim):
    q, k, v = draw(count, dim)
    got = attend(q, k, v)
    assert_close(got, q, k, v)
    for isa in ISAS:
        np.testing.assert_array_equal(attend(q, k, v, isa=isa, threads=1), got)


def test_each_dimension_keeps_its_own_precision_beside_outliers():
    q, k, v = draw(300, 64)
    k[:, 3] += 40  # a bias
    k[200] *= 10  # a sink, whose value is small
    v[200] *= 0.1
    v[:, 9] *= 1e6
    errors = (attend(q, k, v) - reference(q, k, v)).reshape(-1, 64)
    # A dimension's values share one step, of a thousandth of their mean size.
    assert (np.sqrt((errors**2).mean(0)) < 0.5e-3 * np.abs(v).mean(0)).all()


def test_no_sum_overflows_when_all_its_terms_are_greatest():
    q, k, v = (np.full_like(each, 3) for each in draw(256, 128))
    assert_close(attend(q, k, v), q, k, v)
    assert_close(attend(0 * q, 0 * k, v), q, k, v)


@pytest.mark.parametrize("column", [0, -1])  # of the keys, or of the values
def test_an_overflow_spoils_its_own_segment_and_no_other(column):
    (q, *kv), segments = draw(200, 16), np.arange(200) % 2
    kv[column][[1, 3], 0] = 3e38
    got = attend(q, *kv, segments)
    assert np.isnan(got[1::2, 0]).all()
    np.testing.assert_array_equal(got[::2], attend(q[::2], *(each[::2] for each in kv)))


@pytest.mark.parametrize("rule", [{"window": 4}, {"soft_cap": 5.0}, {"causal": True}])
def test_rules_that_it_lacks_are_refused(rule):
    with pytest.raises(ValueError, match="16-bit integers are for attention with plain scores"):
        attend(*draw(8, 8), **rule)
