import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leadout.captures.rows import RowFormat
from leadout.errors import CaptureError

DTYPES = ["q8_0", "bf16"]


def random_taps(seed, hidden, scale=1.0):
    return (np.random.default_rng(seed).standard_normal((3, 2, hidden)) * scale).astype(np.float32)


@given(st.integers(0, 2**32), st.integers(1, 100), st.integers(-4, 6))
def test_q8_is_within_half_a_step_of_each_block(seed, hidden, exponent):
    taps, rows = random_taps(seed, hidden, 10.0**exponent), RowFormat("q8_0", 2, hidden)
    error = np.abs(rows.decode(rows.encode(taps)) - taps)
    for start in range(0, hidden, 32):
        step = np.abs(taps[..., start : start + 32]).max(axis=2, keepdims=True) / 127
        assert (error[..., start : start + 32] <= 0.501 * step + 2**-25).all()


def test_q8_stays_within_its_budget():
    assert RowFormat("q8_0", 3, 960).row_bytes <= 1.1 * 3 * 960


def test_bf16_rounds_to_nearest_even():
    rows = RowFormat("bf16", 1, 4)
    taps = np.array([[[1 + 2**-8, 1 + 3 * 2**-8, -(1 + 2**-8 + 2**-20), 2.0**100]]], np.float32)
    assert rows.decode(rows.encode(taps)).ravel().tolist() == [1, 1 + 2**-6, -(1 + 2**-7), 2.0**100]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bits", [0x7FC00000, 0xFFFFFFFF, 0x7F800001, 0x7F800000, 0xFF800000, 0x7F7FFFFF])
def test_values_that_cannot_be_held_are_refused(dtype, bits):
    taps, rows = random_taps(0, 40), RowFormat(dtype, 2, 40)
    taps.view(np.uint32)[2, 1, 35] = bits
    with pytest.raises(CaptureError, match="position 12 are not finite"):
        rows.check(rows.encode(taps), 10)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_zero_layer_is_refused_and_a_zero_block_is_not(dtype):
    taps, rows = random_taps(0, 40), RowFormat(dtype, 2, 40)
    taps[1, 1, :39] = 0
    rows.check(rows.encode(taps), 10)
    taps[1, 1] = -0.0
    with pytest.raises(CaptureError, match="position 11 are all zero"):
        rows.check(rows.encode(taps), 10)
