"""The block formats that hold a quantised checkpoint's values as they are."""

from dataclasses import replace

import numpy as np
import pytest

from qiln import _native
from qiln.targets.cpu.compile.block_formats import choose_format, lay_out
from qiln.tensor import Part
from tests.cpu.native import every_isa, product
from tests.support.packed import random_packed

FORMATS = {
    "Q4_0": "q4_0",
    "Q4_1": "q4_1",
    "Q5_0": "q5_0",
    "Q5_1": "q5_1",
    "Q8_0": "q8_0",
    "Q1_0": "q1_0",
    "TQ2_0": "ternary",
    "Q3_K": "q3_k",
    "Q4_K": "q4_k",
    "Q5_K": "q5_k",
    "Q6_K": "q6_k",
    "MXFP4": "mxfp4",
    "AWQ": "zero128",
    "GPTQ": "zero32",
    "W4A16": "zero128",
}
every_scheme = pytest.mark.parametrize("scheme", FORMATS)


def laid_out(packing, shape, terms=1):
    """The bytes, their format, and the values in the order in which they are stored."""
    format, rows = choose_format(packing, shape[1], terms), slice(0, shape[0])
    return lay_out(packing, format, rows), format, replace(packing, order=None).expand(rows)


def multiplied(x, packing, shape, isa, terms=1):
    data, format, _ = laid_out(packing, shape, terms)
    return product(x, data, {"format": format, "terms": terms}, shape, isa)


def whole_numbers(rng, rows, inputs):
    """Activations that eight bits hold exactly."""
    x = rng.integers(-40, 41, (rows, inputs)).astype("f4")
    x[:, ::32], x[:, 1::32] = 127, -1
    return x


def assert_close(got, x, weights):
    """An offset is added apart from its code, so the error follows the largest weight."""
    error = np.abs(got - x.astype("f8") @ weights.T.astype("f8"))
    assert (error <= 1e-6 * np.abs(x).sum(1, keepdims=True) * np.abs(weights).max()).all()


@every_scheme
@pytest.mark.parametrize("shape", [(1, 1), (33, 95), (64, 512), (5, 300)])
def test_values_are_kept_exactly(scheme, shape):
    data, format, want = laid_out(random_packed(scheme, shape).packing, shape)
    assert format == FORMATS[scheme] or shape[1] < 128  # a short row is one group
    got = np.empty(shape, np.float32)
    _native.unpack(data, format, got)
    assert np.array_equal(got, want)


@every_isa
@every_scheme
def test_products_have_the_same_bits_in_any_batch_and_instruction_set(scheme, isa):
    rng, shape = np.random.default_rng(0), (70, 300)
    packing = random_packed(scheme, shape).packing
    x = whole_numbers(rng, 69, 300)
    assert_close(multiplied(x, packing, shape, isa), x, laid_out(packing, shape)[2])
    x = rng.standard_normal(x.shape, "f4")
    for terms in (1, 2):
        want = multiplied(x, packing, shape, "portable", terms)
        for rows in (1, 2, 3, 7, 69):
            assert np.array_equal(multiplied(x[:rows], packing, shape, isa, terms), want[:rows])


@every_isa
@every_scheme
def test_extreme_codes_do_not_saturate(scheme, isa):
    shape = (12, 256)
    packing = random_packed(scheme, shape).packing
    extremes = [np.argmin(packing.levels), np.argmax(packing.levels)]
    codes = np.resize(np.array(extremes, "u1"), (256, 12)).T.copy()
    codes[-2:] = np.resize(extremes, 256), np.resize(extremes[::-1], 256)
    packing = replace(packing, codes=Part("uint8", 1, codes.__getitem__))
    if scheme == "Q6_K":
        largest = np.resize(np.array([-128, 127, -128], "i1"), (12, 16))
        packing = replace(
            packing, scales=(packing.scales[0], Part("int8", 16, largest.__getitem__))
        )
    x = 127 * np.array([[1] * 256, [-1] * 256, [1, 1, -1, -1] * 64], np.float32)
    # For q8_0: sizes that fill a pair of inputs, or four, and then all round up.
    brimming = [[127, 0, 0, 0] * 64, [63.5, 63.5, 0, 0, 0, 0, 0, 0] * 32, [127, -127, 0, 0] * 64]
    x = np.concatenate([x, brimming, np.negative(brimming), [[63.6, -63.6] * 128]], dtype="f4")
    got, weights = multiplied(x, packing, shape, isa), laid_out(packing, shape)[2]
    assert np.array_equal(got, multiplied(x, packing, shape, "portable"))
    assert (np.abs(got - x @ weights.T) <= 0.01 * np.abs(x) @ np.abs(weights.T) + 1e-2).all()


@pytest.mark.parametrize("scheme", ["Q4_K", "Q6_K"])
def test_two_terms_keep_what_an_outlier_would_drown(scheme):
    x, shape = np.random.default_rng(0).standard_normal((9, 256), "f4"), (40, 256)
    x[:, 5] = 300
    packing = random_packed(scheme, shape).packing
    exact = x.astype(np.float64) @ laid_out(packing, shape)[2].T
    errors = [np.abs(multiplied(x, packing, shape, "portable", n) - exact).max() for n in (1, 2)]
    assert errors[1] < errors[0] / 100


@every_isa
def test_an_overflow_stays_in_its_own_row(isa):
    x, shape = np.ones((3, 40), np.float32), (3, 40)
    x[1] = 3e38
    packing = random_packed("Q4_1", shape).packing
    packing = replace(packing, offsets=packing.scales)  # so that no weight is negative
    finite = np.isfinite(multiplied(x, packing, shape, isa))
    assert finite[[0, 2]].all() and not finite[1].any()


def test_mxfp4_takes_the_smallest_exponents_and_refuses_nan():
    import ml_dtypes

    def with_exponent(exponent):
        values = np.full((1, 1), exponent, np.uint8).view(ml_dtypes.float8_e8m0fnu)
        scales = (Part("float8_e8m0fnu", 32, values.__getitem__),)
        return replace(random_packed("MXFP4", (1, 32)).packing, scales=scales)

    ones = np.ones((1, 32), np.float32)
    for exponent in (0, 1, 2):
        assert abs(multiplied(ones, with_exponent(exponent), (1, 32), "portable")) < 1e-30
    assert lay_out(with_exponent(255), "mxfp4", slice(0, 1)) is None
