"""Matrix products and activations on every instruction set, against float64 and torch."""

import ml_dtypes
import numpy as np
import pytest
import torch

from tests.cpu.native import every_isa, linear, stored

FORMATS = {"float32": "f4", "float16": "f2", "bfloat16": ml_dtypes.bfloat16}
FORMATS |= dict.fromkeys(("int8", "mxfp6", "int4"), "f4")
every_format = pytest.mark.parametrize("format", FORMATS)


def as_multiplied(x, format):
    """The values that activations have once they are quantised to meet this format."""
    if "float" in format:
        return x
    blocks = np.pad(x, ((0, 0), (0, -x.shape[1] % 32))).reshape(len(x), -1, 32)
    peak = np.abs(blocks).max(axis=2, keepdims=True)
    if format != "int8":
        sums = np.abs(blocks).reshape(len(x), -1, 4, 4, 2).sum(axis=(2, 4), dtype="f8")
        peak = np.maximum(peak, sums.max(axis=2, keepdims=True) * 127 / 507).astype("f4")
    rounded = np.round(blocks * (np.float32(127) / peak)) * (peak / 127)
    return rounded.reshape(len(x), -1)[:, : x.shape[1]]


def assert_close(got, x, weights, tolerance=1e-6):
    x, weights = x.astype(np.float64), weights.astype(np.float64)
    assert (np.abs(got - x @ weights.T) <= tolerance * (np.abs(x) @ np.abs(weights.T))).all()


@every_isa
@every_format
def test_products_of_odd_sizes(format, isa):
    rng = np.random.default_rng(0)
    for rows, outputs, inputs in [(1, 1, 1), (1, 33, 31), (3, 5, 65), (7, 40, 300), (69, 70, 33)]:
        x = rng.standard_normal((rows, inputs)).astype("f4")
        weights = rng.standard_normal((outputs, inputs)).astype(FORMATS[format])
        got = linear(x, weights, format, isa)
        assert_close(got, as_multiplied(x, format), stored(weights, format))
        assert np.array_equal(got, linear(x, weights, format, "portable"))
        assert np.array_equal(got[-1:], linear(x[-1:], weights, format, isa))


@every_isa
@pytest.mark.parametrize("format", ["int8", "mxfp6", "int4"])
def test_extreme_values_do_not_saturate(format, isa):
    signs = np.array([[1] * 64, [-1] * 64, [1, -1] * 32, [1, 1, -1, -1] * 16], np.float32)
    # The last rows make int4's scale point the other way, which brings in its highest level.
    lopsided = np.array([[-7.5] + [6.2] * 31] * 2, np.float32).reshape(1, 64)
    weights = np.concatenate([7.5 * signs, lopsided, -lopsided])
    # Half of the inputs at full size; and sizes that fill a partial sum, and all round up.
    sparse = np.array([[127] * 16 + [0] * 16] * 2, np.float32).reshape(1, 64)
    brimming = np.array([([63.6] * 24 + [63.6, 65.8] * 4) * 2], np.float32)
    for x in (127 * signs, sparse * signs, brimming * signs):
        got = linear(x, weights, format, isa)
        assert_close(got, as_multiplied(x, format), stored(weights, format))


@every_isa
def test_extreme_values_do_not_saturate_two_terms(isa):
    signs = np.array([[1] * 64, [-1] * 64, [1, -1] * 32, [1, 1, -1, -1] * 16], np.float32)
    assert_close(linear(signs, signs, "int8", isa, terms=2), signs, stored(signs, "int8"))


@every_isa
def test_two_terms_keep_what_an_outlier_would_drown(isa):
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((2, 70, 96)).astype("f4")
    x[:, 5] = 300
    exact = x.astype(np.float64) @ stored(weights, "int8").T
    one, two = (np.abs(linear(x, weights, "int8", isa, terms=n) - exact).max() for n in (1, 2))
    assert two < one / 100
    for rows in range(1, 10):
        got = linear(x[:rows], weights, "int8", isa, terms=2)
        assert np.array_equal(got, linear(x, weights, "int8", "portable", terms=2)[:rows])


@every_isa
@every_format
def test_an_overflow_spoils_its_own_row_and_no_other(format, isa):
    x = np.ones((3, 40), np.float32)
    weights = np.ones((3, 40), FORMATS[format])
    x[1] = 3e38  # overflows the sum
    finite = np.isfinite(linear(x, weights, format, isa))
    assert finite[[0, 2]].all() and not finite[1].any()


@every_isa
@pytest.mark.parametrize("kind", ["silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2"])
def test_activations_equal_transformers(kind, isa):
    from transformers.activations import ACT2FN

    x = np.concatenate([np.linspace(-12, 12, 194), [0, 1e-9, 90, -90, 1e4, -1e4]]).astype("f4")
    got = linear(x[None], np.eye(200, dtype="f4"), "float32", isa, activation=kind)[0]
    want = ACT2FN[kind.replace("_tanh", "_new")](torch.from_numpy(x).double()).numpy()
    np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-6)
