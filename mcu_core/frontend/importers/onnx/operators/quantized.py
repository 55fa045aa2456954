"""QDQ and QOperator models, as float operators between quantize and dequantize pairs.

That is the form of a PT2E-converted module too, so one quantizer keeps the scales of both.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # Registers quantized_decomposed.
from onnx import TensorProto
from torch import Tensor

from mcu_core.frontend.importers.onnx.call import (
    Call,
    Convert,
    Converters,
    DynamicallyQuantized,
    Quantized,
    UnsupportedNodeError,
    axis_of,
    constant,
)
from mcu_core.frontend.importers.onnx.operators import elementwise, layers, normalization, pooling
from mcu_core.frontend.importers.onnx.operators.movement import concatenate
from mcu_core.frontend.importers.onnx.reading import DTYPES, type_name
from mcu_core.fx.builder import Operand, aten, dtype_of

converters = Converters()

_MICROSOFT = "com.microsoft"
_pt2e: Any = torch.ops.quantized_decomposed
_LIMITS: dict[int, tuple[int, int]] = {
    TensorProto.INT2: (-2, 1),
    TensorProto.UINT2: (0, 3),
    TensorProto.INT4: (-8, 7),
    TensorProto.UINT4: (0, 15),
    TensorProto.INT8: (-128, 127),
    TensorProto.UINT8: (0, 255),
    TensorProto.INT16: (-32768, 32767),
    TensorProto.UINT16: (0, 65535),
}


def _parameters(call: Call, x: Any, scale: Any, zero_point: Any, axis: int) -> list[Tensor]:
    """The scale and zero point, shaped to broadcast against `x`."""
    scale = constant(scale, "scale")
    if not isinstance(x, Tensor) and not bool(((scale > 1e-30) & (scale < 1e30)).all()):
        raise ValueError("its scale is not a positive number")
    zero_point = torch.zeros(()) if zero_point is None else constant(zero_point, "zero point")
    shaped = []
    for part in (scale, zero_point.float()):
        if bool((part == part.flatten()[0]).all()):
            shaped.append(part.flatten()[0])
        elif not isinstance(x, Tensor):
            raise UnsupportedNodeError("it gives an activation more than one scale")
        elif block := call["block_size"]:
            shaped.append(part.index_select(axis, torch.arange(x.shape[axis]) // block))
        else:
            shaped.append(part.view(-1, *(1,) * (x.dim() - 1 - axis_of(axis, x.dim()))))
    return shaped


def _real(call: Call, x: Any, scale: Any, zero_point: Any = None, *, axis: int = 0) -> Any:
    """The real values that an integer tensor stands for."""
    b = call.b
    scales, zeros = _parameters(call, x, scale, zero_point, axis)
    if isinstance(x, Tensor):
        return ((x.double() - zeros) * scales).float()
    if not isinstance(x, Quantized):
        real = b.mul(b.sub(b.cast(x, torch.float32), float(zeros)), float(scales))
        kind = _element_type(dtype_of(x))
        return _quantized(call, real, scales, zeros, kind).real if kind in _LIMITS else real
    if (x.scale, x.zero_point) == (float(scales), int(zeros)):
        return x.real
    return _real(call, x.steps(b), scales, zeros)


def _element_type(dtype: torch.dtype) -> int:
    return int(TensorProto.DataType.Value(str(dtype).removeprefix("torch.").upper()))


def _quantized(
    call: Call, x: Operand, scale: Any, zero_point: Any, kind: int, axis: int = 0
) -> Any:
    if kind not in _LIMITS:
        raise UnsupportedNodeError(f"it quantizes to {type_name(kind)}")
    (low, high), dtype = _LIMITS[kind], DTYPES[kind]
    scales, zeros = _parameters(call, x, scale, zero_point, axis)
    if isinstance(x, Tensor):
        return ((x / scales).round() + zeros).clamp(low, high).to(dtype)
    if not low <= int(zeros) <= high:
        raise ValueError("its zero point is outside the range of its type")
    grid = (float(scales), int(zeros), low, high, dtype)
    steps = call.b.call(_pt2e.quantize_per_tensor.default, x, *grid)
    real = call.b.call(_pt2e.dequantize_per_tensor.default, steps, *grid)
    return Quantized(real, float(scales), int(zeros), dtype)


@converters.on("QuantizeLinear")
@converters.on("QuantizeLinear", _MICROSOFT)
def _quantize(call: Call, x: Operand, scale: Operand, zero_point: Any = None) -> Any:
    if zero_point is None:
        kind = call["output_dtype"] or TensorProto.UINT8
    else:
        kind = call.stored_types[2] or _element_type(constant(zero_point, "zero point").dtype)
    x = call.b.cast(x, torch.float32)
    return _quantized(call, x, scale, zero_point, kind, call.get("axis", 1))


@converters.on("DequantizeLinear", reads_quantized=True)
@converters.on("DequantizeLinear", _MICROSOFT, reads_quantized=True)
def _dequantize(call: Call, x: Any, scale: Operand, zero_point: Any = None) -> Any:
    return _real(call, x, scale, zero_point, axis=call.get("axis", 1))


def _result(call: Call, real: Operand, like: Any, scale: Operand, zero_point: Any = None) -> Any:
    """Without a zero point, a result has the type of the input `like`."""
    typed = like if zero_point is None else zero_point
    dtype = typed.dtype if isinstance(typed, Tensor | Quantized) else dtype_of(typed)
    return _quantized(call, real, scale, zero_point, _element_type(dtype))


@converters.on("QLinearConv", reads_quantized=True)
def _convolution(call: Call, *inputs: Any) -> Any:
    x, weight = _real(call, *inputs[:3]), _real(call, *inputs[3:6])
    bias = inputs[8] if len(inputs) > 8 else None
    if bias is not None:
        bias = _real(call, bias, inputs[1].flatten() * inputs[4].flatten())
    return _result(call, layers.convolution(call, x, weight, bias), inputs[0], *inputs[6:8])


@converters.on("QLinearMatMul", reads_quantized=True)
def _matmul(call: Call, *inputs: Any) -> Any:
    left, right = _real(call, *inputs[:3], axis=-2), _real(call, *inputs[3:6], axis=-1)
    return _result(call, layers.matmul(call, left, right), inputs[0], *inputs[6:])


@converters.on("QGemm", _MICROSOFT, reads_quantized=True)
def _gemm(call: Call, *inputs: Any) -> Any:
    bias, scale, zero_point = (*inputs[6:], None, None, None)[:3]
    left = _real(call, *inputs[:3])
    right = _real(call, *inputs[3:6], axis=0 if call["transB"] else 1)
    if bias is not None:
        bias = constant(bias, "bias") * inputs[1] * inputs[4] * call.get("alpha", 1.0)
    product = layers.gemm(call, left, right, bias)
    return product if scale is None else _result(call, product, inputs[0], scale, zero_point)


def _register(name: str, operands: int, convert: Convert) -> None:
    """The inputs are a tensor, a scale and a zero point for each operand, and then the result's."""

    @converters.on(f"QLinear{name}", _MICROSOFT, reads_quantized=True)
    def quantized(call: Call, *inputs: Any) -> Any:
        reals = [_real(call, *inputs[3 * index : 3 * index + 3]) for index in range(operands)]
        if call["channels_last"]:
            real = call.b.move_axis(convert(call, call.b.move_axis(reals[0], -1, 1)), 1, -1)
        else:
            real = convert(call, *reals)
        return _result(call, real, inputs[0], *inputs[3 * operands :])


def _softmax(call: Call, x: Operand) -> Any:
    with_axis = replace(call, attributes={"axis": call.get("axis", -1)})
    return normalization.along_rows(with_axis, x, call["opset"], normalization.softmax)


_register("Add", 2, elementwise.add)
_register("Mul", 2, elementwise.multiply)
_register("Sigmoid", 1, lambda call, x: call.b.call(aten.sigmoid.default, x))
_register("LeakyRelu", 1, elementwise.leaky_relu)
_register("Softmax", 1, _softmax)
_register("AveragePool", 1, pooling.average_pool)
_register("GlobalAveragePool", 1, pooling.global_average_pool)


@converters.on("QLinearConcat", _MICROSOFT, reads_quantized=True)
def _concatenate(call: Call, scale: Operand, zero_point: Any, *inputs: Any) -> Any:
    parts = [_real(call, *inputs[first : first + 3]) for first in range(0, len(inputs), 3)]
    return _result(call, concatenate(call, *parts), inputs[0], scale, zero_point)


@converters.on("QLinearWhere", _MICROSOFT, reads_quantized=True)
def _where(call: Call, condition: Operand, *inputs: Any) -> Any:
    first, second = _real(call, *inputs[:3]), _real(call, *inputs[3:6])
    return _result(
        call, call.b.call(aten.where.self, condition, first, second), inputs[0], *inputs[6:]
    )


@converters.on("DynamicQuantizeLinear")
def _quantize_dynamically(call: Call, x: Operand) -> Any:
    scale, zero_point = torch.tensor(1.0), torch.tensor(0, dtype=torch.uint8)
    return DynamicallyQuantized(x, 1.0, 0, torch.uint8), scale, zero_point


def _centred(call: Call, x: Any, zero_point: Any, axis: int) -> Any:
    return _real(call, x, torch.tensor(1.0), zero_point, axis=axis)


@converters.on("MatMulInteger", reads_quantized=True)
def _integer_matmul(call: Call, left: Operand, right: Operand, *zero_points: Any) -> Any:
    """The sums stay in float, since a cast and a scale always follow."""
    first, second = (*zero_points, None, None)[:2]
    return layers.matmul(call, _centred(call, left, first, -2), _centred(call, right, second, -1))


@converters.on("ConvInteger", reads_quantized=True)
def _integer_convolution(call: Call, x: Operand, weight: Operand, *zero_points: Any) -> Any:
    first, second = (*zero_points, None, None)[:2]
    return layers.convolution(call, _centred(call, x, first, 0), _centred(call, weight, second, 0))
