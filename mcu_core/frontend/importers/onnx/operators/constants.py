"""Operators whose results are known when compiling, since every shape is."""

import math
from typing import Any

import torch
from torch import Tensor

from mcu_core.frontend.importers.onnx.call import (
    Call,
    Converters,
    Labels,
    Quantized,
    constant,
    integers,
    require_small,
)
from mcu_core.frontend.importers.onnx.reading import DTYPES
from mcu_core.fx.builder import Operand, dtype_of, shape_of

converters = Converters()


@converters.on("Constant")
def _constant(call: Call) -> Any:
    ((kind, value),) = call.attributes.items()
    if kind.startswith("value_string"):
        return Labels(len(value) if isinstance(value, list) else 1)
    if kind in ("value", "sparse_value"):
        return value
    return torch.tensor(value, dtype=torch.float32 if "float" in kind else torch.int64)


def _shape_of(x: Operand | Quantized) -> tuple[int, ...]:
    return shape_of(x.real if isinstance(x, Quantized) else x)


@converters.on("Shape", reads_quantized=True)
def _shape(call: Call, x: Operand | Quantized) -> Tensor:
    return torch.tensor(_shape_of(x)[call["start"] : call["end"]], dtype=torch.int64)


@converters.on("Size", reads_quantized=True)
def _size(call: Call, x: Operand | Quantized) -> Tensor:
    return torch.tensor(math.prod(_shape_of(x)))


@converters.on("ConstantOfShape")
def _filled(call: Call, shape: Operand) -> Tensor:
    sizes, value = integers(shape, "shape"), call.get("value", torch.zeros(1))
    require_small(sizes)
    return torch.full(sizes, value.item(), dtype=value.dtype)


@converters.on("Range")
def _range(call: Call, *given: Operand) -> Tensor:
    start, limit, step = (constant(x, "limits").item() for x in given)
    count = max(math.ceil((limit - start) / step), 0)
    require_small([count])
    return (start + step * torch.arange(count)).to(dtype_of(given[0]))


@converters.on("EyeLike")
def _eye(call: Call, x: Operand) -> Tensor:
    ones = torch.ones(shape_of(x), dtype=DTYPES[call["dtype"]] if call["dtype"] else dtype_of(x))
    return ones.tril(call["k"]).triu(call["k"])


@converters.on("NonZero", only_constants=True)
def _nonzero(call: Call, x: Tensor) -> Tensor:
    return (x if x.dim() else x[None]).nonzero().T


@converters.on("MelWeightMatrix", only_constants=True)
def _mel_weights(call: Call, *given: Tensor) -> Tensor:
    """Triangles between whole frequency bins, as the standard defines them."""
    bands, length, rate = (int(x) for x in given[:3])
    require_small([bands + 2, length])
    low, high = (2595 * math.log10(1 + float(x) / 700) for x in given[3:])
    mels = low + torch.arange(bands + 2, dtype=torch.float64) * (high - low) / (bands + 2)
    edges = ((length + 1) * 700 * (10 ** (mels / 2595) - 1) / rate).floor()
    left, centre, right = edges[:-2], edges[1:-1], edges[2:]
    bins = torch.arange(length // 2 + 1)[:, None]
    rising = (bins - left) / (centre - left).clamp(min=1)
    falling = (right - bins) / (right - centre).clamp(min=1)
    return torch.where(bins == centre, 1, torch.minimum(rising, falling).clamp(min=0)).float()
