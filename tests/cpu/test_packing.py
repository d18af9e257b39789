"""The weight formats, against ml_dtypes and their own definitions."""

import ml_dtypes
import numpy as np
import pytest

from tests.cpu.native import every_isa, pack, stored

QUANTIZED = ("int8", "mxfp6", "int4")


def varied(shape, seed=0):
    rng = np.random.default_rng(seed)
    return (rng.standard_normal(shape) * 2.0 ** rng.integers(-6, 6, (shape[0], 1))).astype("f4")


def e2m3(values):
    return np.clip(values, -7.5, 7.5).astype(ml_dtypes.float6_e2m3fn).astype(np.float32)


@every_isa
def test_mxfp6_rounds_like_ml_dtypes_at_every_tie(isa):
    values = np.arange(-240, 241, dtype=np.float32) / 32
    values = np.concatenate([values, np.nextafter(values, 0), np.nextafter(values[1:-1], 9)])
    blocks = np.zeros((len(values), 32), np.float32)
    blocks[:, :2] = 7.5, 0.125  # only the standard exponent holds both
    blocks[:, 2:8] = 0.125
    blocks[:, 31] = values
    assert np.array_equal(stored(blocks, "mxfp6", isa), e2m3(blocks))


def test_mxfp6_takes_the_better_of_two_exponents():
    blocks = varied((2000, 32))
    standard = 2.0 ** (np.floor(np.log2(np.abs(blocks).max(axis=1, keepdims=True))) - 2)
    lower, upper = (e2m3(blocks / scale) * scale for scale in (standard, 2 * standard))
    got = stored(blocks, "mxfp6")
    is_lower, is_upper = (got == lower).all(axis=1), (got == upper).all(axis=1)
    assert (is_lower | is_upper).all() and not is_lower.all()
    error, *offers = (((each - blocks) ** 2).sum(axis=1) for each in (got, lower, upper))
    assert (error <= np.minimum(*offers) * 1.0001).all()


@pytest.mark.parametrize(("format", "bits"), [("int8", 8.5), ("mxfp6", 6.25), ("int4", 4.5)])
def test_packed_size(format, bits):
    assert pack(varied((64, 96)), format).size * 8 == bits * 64 * 96


@pytest.mark.parametrize(("format", "top"), [("int8", 127), ("int4", -8)])
def test_integer_formats_beat_plain_rounding(format, top):
    blocks = np.random.default_rng(0).standard_normal((2000, 32)).astype("f4")
    scale = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1)[:, None], axis=1) / top
    plain = np.clip(np.round(blocks / scale), -abs(top), 127 if top > 0 else 7) * scale
    assert ((stored(blocks, format) - blocks) ** 2).mean() < 0.9 * ((plain - blocks) ** 2).mean()


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_exact_weights_keep_every_bit(dtype):
    weights = varied((45, 77)).astype(dtype)
    weights[0, :3] = 6e-8, -3e-6, 65000  # float16's subnormals, and its largest binade
    assert np.array_equal(stored(weights, weights.dtype.name), weights.astype(np.float32))


@every_isa
@pytest.mark.parametrize("format", QUANTIZED)
def test_every_instruction_set_packs_the_same_bytes(format, isa):
    weights = varied((45, 77))
    weights[3], weights[4] = 0, 1e-42
    assert np.array_equal(pack(weights, format, isa), pack(weights, format, "portable"))
    assert not stored(weights, format, isa)[3:5].any()


@pytest.mark.parametrize("format", [*QUANTIZED, "float32"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_weights_that_are_not_finite_are_refused(format, bad):
    weights = varied((45, 77))
    weights[44, 76] = bad
    assert pack(weights, format) is None
