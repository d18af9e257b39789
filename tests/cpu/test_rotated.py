"""The rotated formats' kernels, against a plain numpy statement of docs/rotated-formats.md."""

import hashlib

import numpy as np
import pytest

from qiln import _native
from tests.cpu.native import ISAS, ROTATED, every_isa, linear, pack, stored

every_format = pytest.mark.parametrize("format", ROTATED)
# Of a Gaussian, in its variance. Lloyd's unconstrained levels give 0.00064, 0.0025, 0.0095, 0.0345.
SQUARED_ERRORS = {"q8": 0.00008, "q6": 0.00078, "q5": 0.0027, "q4": 0.0098, "q3": 0.035}
SQUARED_ERRORS |= {"q8_bounded": 0.00008, "q8_split": 0.00008, "q6_bounded": 0.00078}
# A run's inputs, a lane's greatest length, and what rounding may add to it.
LANES = {"q8_bounded": (16, 181, 2), "q8_split": (16, 181, 2), "q6_bounded": (64, 255, 3)}


def rotation(width):
    """The matrix by which a row is multiplied."""
    size = -(-width // 32) * 32
    run = 1 << size.bit_length() - 1
    hadamard = np.ones((1, 1))
    while len(hadamard) < run:
        hadamard = np.block([[hadamard, hadamard], [hadamard, -hadamard]]) / np.sqrt(2)
    signs = np.array([-1 if n * n * 0x9E3779B1 & 2**31 else 1 for n in range(size + run)])
    rows = np.eye(width, size) * signs[:size]
    rows[:, :run] = rows[:, :run] @ hadamard
    if run == size:
        return rows
    rows[:, -run:] = rows[:, -run:] * signs[size:] @ hadamard
    front, back = np.split(rows, 2, axis=1)
    return np.hstack([front + back, front - back]) / np.sqrt(2)


def rotated(x, isa=ISAS[0]):
    out = np.empty((len(x), -(-x.shape[1] // 32) * 32), np.float32)
    _native.rotate(isa, x, np.ones(x.shape[1], np.float32), out)
    return out


def as_multiplied(x, format):
    run, limit, slack = LANES.get(format, (32, 234, 2))
    turned = rotated(x)
    gain = np.float32(127) / np.abs(turned).max(axis=1, keepdims=True)
    levels = np.pad(np.round(turned * gain), ((0, 0), (0, -turned.shape[1] % run)))
    squares = (levels**2).reshape(len(x), -1, run // 4, 2, 2).sum(axis=(2, 4))
    longest = np.sqrt(squares.max(axis=(1, 2)))[:, None]
    gain = np.where(longest > limit, gain * ((limit - slack - 1) / (longest + slack)), gain)
    return np.round(turned * gain) / gain @ rotation(x.shape[1]).T


def assert_product(x, weights, format, isa):
    got = linear(x, weights, format, isa)
    left, right = as_multiplied(x, format), stored(weights, format).astype(np.float64)
    reach = np.outer(np.linalg.norm(left, axis=1), np.linalg.norm(right, axis=1))
    assert (np.abs(got - left @ right.T) <= 1e-6 * reach).all()


@every_isa
@pytest.mark.parametrize("width", [1, 32, 33, 96, 128, 200, 300, 512, 576, 960, 1024])
def test_the_rotation_is_as_documented_and_spreads_every_column(width, isa):
    got = rotated(np.eye(width, dtype="f4"), isa)
    np.testing.assert_allclose(got, rotation(width), atol=1e-6)
    np.testing.assert_allclose(got @ got.T, np.eye(width), atol=1e-5)
    assert np.abs(got).max() <= 5 / np.sqrt(got.shape[1])
    assert np.array_equal(got, rotated(np.eye(width, dtype="f4"), "portable"))


@every_format
def test_rounding_is_near_the_best_whatever_the_weights_are_like(format):
    weights = np.random.default_rng(0).laplace(size=(64, 960)).astype("f4")
    weights[:, 7] *= 10
    error = ((stored(weights, format) - weights) ** 2).sum() / (weights**2).sum()
    assert error <= SQUARED_ERRORS[format]


def test_the_formats_never_change():
    weights = (np.arange(40 * 200).reshape(40, 200) ** 2 % 1009 - 504).astype("f4")
    digests = {
        "f5b33fd13dc019d3": ROTATED[:4],
        "8e2d34bd581d4078": ROTATED[4:7],
        "fdfda1f7627dd79f": ["q3"],
    }
    for isa in ISAS:
        for digest, formats in digests.items():
            packed = b"".join(pack(weights, format, isa).tobytes() for format in formats)
            assert hashlib.sha256(packed).hexdigest()[:16] == digest


@every_isa
@every_format
def test_products_are_exact(format, isa):
    rng = np.random.default_rng(0)
    for rows, outputs, inputs in [(1, 1, 32), (2, 33, 64), (7, 40, 608), (69, 70, 96)]:
        x, weights = (rng.standard_normal((n, inputs)).astype("f4") for n in (rows, outputs))
        assert_product(x, weights, format, isa)


@every_isa
@every_format
def test_any_number_of_rows_and_any_width_give_the_same_bits(format, isa):
    rng = np.random.default_rng(0)
    x, weights = (rng.standard_normal((n, 301)).astype("f4") for n in (75, 1100))
    wanted = linear(x, weights, format, "portable")
    for rows in (1, 2, 3, 4, 5, 8, 9, 16, 19, 33, 75):
        assert np.array_equal(linear(x[:rows], weights, format, isa), wanted[:rows])
    error = ((wanted - x @ weights.T) ** 2).mean() / 301
    assert error <= 1.1 * (SQUARED_ERRORS[format] + SQUARED_ERRORS["q8"])


@every_isa
@every_format
def test_rows_that_the_rotation_concentrates_do_not_overflow(format, isa):
    turned = np.zeros((4, 512))
    turned[0], turned[1, :64], turned[2, :16], turned[3, 64:96:4] = 1, -1, 1, 1
    rows = (turned @ rotation(512).T).astype("f4")
    assert_product(rows, rows, format, isa)
    assert_product(rows[1:2], rows, format, isa)


@every_isa
@every_format
def test_an_overflow_spoils_its_own_row_and_no_other(format, isa):
    x = np.ones((3, 40), np.float32)
    x[1] = 3e38
    finite = np.isfinite(linear(x, np.ones((3, 40), np.float32), format, isa))
    assert finite[[0, 2]].all() and not finite[1].any()


@every_format
def test_zeros_stay_and_damage_is_refused(format):
    weights = np.zeros((2, 40), np.float32)
    assert not stored(weights, format).any()
    for damage in (np.nan, np.inf, 1e7):
        weights[1, 39] = damage
        assert pack(weights, format) is None


def test_compensation_cancels_the_error_along_its_directions():
    rng = np.random.default_rng(0)
    weights, directions = (rng.standard_normal((n, 512)).astype("f4") for n in (32, 8))
    plain, steered = (stored(weights, "q4", directions=d) - weights for d in (None, directions))
    along = rotation(512) @ directions.T
    assert np.linalg.norm(steered @ along) < 0.25 * np.linalg.norm(plain @ along)
    assert np.linalg.norm(steered) < 1.05 * np.linalg.norm(plain)
    packed = [pack(weights, "q4", isa, directions) for isa in ISAS]
    assert all(np.array_equal(each, packed[0]) for each in packed)
