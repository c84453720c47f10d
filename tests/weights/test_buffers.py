import tracemalloc

import gguf
import numpy as np
import pytest

from leadout.errors import ModelError
from leadout.weights.buffers import DType, Layout, WeightBuffer

VALUES = np.random.default_rng(0).normal(size=(1056, 96)).astype(np.float32)
WRITABLE = [DType.F32, DType.F16, DType.BF16, DType.Q8_0, DType.Q4_0, DType.Q5_0]


def stored_as(dtype, layout):
    stored = gguf.quantize(VALUES if layout is Layout.ROW else VALUES.T.copy(), dtype.ggml)
    return WeightBuffer("w", dtype, layout, VALUES.shape, stored.view(np.uint8))


@pytest.mark.parametrize("layout", Layout)
@pytest.mark.parametrize("dtype", WRITABLE)
def test_every_view_gives_the_stored_values(dtype, layout):
    buffer = stored_as(dtype, layout)
    values = buffer.to_float32()
    tolerance = {"f32": 0, "f16": 0.003, "bf16": 0.02, "q8_0": 0.03, "q5_0": 0.3, "q4_0": 0.6}[dtype]
    np.testing.assert_allclose(values, VALUES, atol=tolerance, rtol=0)
    np.testing.assert_array_equal(buffer.rows([1055, 3, 3]), values[[1055, 3, 3]])
    assert buffer.rows([]).shape == (0, 96)
    assert buffer.in_rows().layout is Layout.ROW
    assert buffer.converted(DType.F16).data.tobytes() == values.astype(np.float16).tobytes()


@pytest.mark.parametrize("dtype", [DType.Q4_K, DType.Q5_K, DType.Q6_K])
def test_k_quants_are_read_by_whole_rows(dtype):
    stored = np.random.default_rng(1).integers(0, 60, (5, 2 * dtype.block_bytes), np.uint8)
    buffer = WeightBuffer("w", dtype, Layout.ROW, (5, 512), stored)
    np.testing.assert_array_equal(buffer.to_float32(), gguf.dequantize(stored, dtype.ggml))
    np.testing.assert_array_equal(buffer.rows([4]), gguf.dequantize(stored[4:], dtype.ggml))


def test_q8_0_rounds_halves_away_from_zero_and_keeps_empty_blocks():
    row = np.zeros(64, np.float32)
    row[:5] = [127, 0.5, -0.5, 2.5, -1.49]
    data = WeightBuffer.from_array("w", row).converted(DType.Q8_0).data
    assert data[:2].view(np.float16) == 1
    assert data[2:7].view(np.int8).tolist() == [127, 1, -1, 3, -1]
    assert not data[7:].any()


def test_conversion_makes_no_float32_copy_of_the_whole_tensor():
    buffer = WeightBuffer.from_array("w", np.ones((4096, 1024), np.float16))
    tracemalloc.start()
    buffer.converted(DType.Q8_0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < buffer.data.size


def test_from_array_takes_any_strides_and_keeps_half_precision():
    np.testing.assert_array_equal(WeightBuffer.from_array("w", VALUES.T).to_float32(), VALUES.T)
    assert WeightBuffer.from_array("w", VALUES.astype(np.float16)).dtype is DType.F16
    assert WeightBuffer.from_array("w", VALUES.astype(np.float64)).dtype is DType.F32


@pytest.mark.parametrize(
    ("dtype", "layout", "shape", "data", "message"),
    [
        (DType.F32, Layout.ROW, (2, 2), np.zeros(15, np.uint8), "needs 16 bytes"),
        (DType.F32, Layout.ROW, (2, 2), np.zeros(16, np.float32), "float32"),
        (DType.F32, Layout.ROW, (1, 2, 2), np.zeros(16, np.uint8), "vector or a matrix"),
        (DType.Q8_0, Layout.ROW, (32, 16), np.zeros(544, np.uint8), "whole blocks"),
        (DType.Q8_0, Layout.COLUMN, (16, 32), np.zeros(544, np.uint8), "whole blocks"),
    ],
)
def test_bytes_that_do_not_match_the_shape_are_refused(dtype, layout, shape, data, message):
    with pytest.raises(ModelError, match=f"gate .*{message}"):
        WeightBuffer("gate", dtype, layout, shape, data)


def test_impossible_conversions_are_refused():
    with pytest.raises(ModelError, match="not to q4_k"):
        WeightBuffer.from_array("w", VALUES).converted(DType.Q4_K)
    with pytest.raises(ModelError, match="rows of 48 values"):
        WeightBuffer.from_array("w", VALUES[:, :48]).converted(DType.Q8_0)
