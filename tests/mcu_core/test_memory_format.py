import itertools

import numpy as np
import pytest
import torch

import mcu_core as mcu
from mcu_core.model.memory_format import dim_order_of, quantize


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_every_dim_order_is_found_and_undone(order):
    values = np.arange(210, dtype=np.float32).reshape(2, 3, 5, 7)
    spec = mcu.TensorSpec("x", values.shape, "float32", order, "float32")
    physical = spec.to_physical(values)
    logical = spec.to_logical(physical)
    assert physical.tobytes() == values.transpose(order).tobytes()
    assert dim_order_of(logical.shape, logical.strides) == order
    np.testing.assert_array_equal(logical, values)


@pytest.mark.parametrize(
    ("shape", "order"),
    [((1, 3, 5, 7), (0, 2, 3, 1)), ((1, 1, 49, 10), (0, 1, 2, 3)), ((2, 16, 1, 1), (0, 1, 2, 3))],
)
def test_ambiguous_strides_count_as_contiguous(shape, order):
    x = torch.empty(shape, memory_format=torch.channels_last)
    assert dim_order_of(x.shape, x.stride()) == order


def test_quantize_rounds_as_torch_does():
    import torch.ao.quantization.fx._decomposed

    x = torch.arange(-2000, 2000) * 0.05
    expected = torch.ops.quantized_decomposed.quantize_per_tensor(x, 0.3, 5, -128, 127, torch.int8)
    np.testing.assert_array_equal(quantize(x.numpy(), 0.3, 5, "int8"), expected)


def test_a_wrong_byte_count_is_refused():
    with pytest.raises(mcu.McuError, match="takes 6 bytes"):
        mcu.TensorSpec("y", (1, 6), "float32", (0, 1), "int8").from_bytes(bytes(8))
