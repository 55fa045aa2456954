"""Resize and Upsample. Along each axis, a resize is a choice of indices or a matrix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mcu_core.frontend.importers.onnx.call import (
    Call,
    Converters,
    UnsupportedNodeError,
    axis_of,
    constant,
    integers,
    require_small,
)
from mcu_core.fx.builder import Operand, aten, dtype_of, is_float, rank_of, shape_of

converters = Converters()


@dataclass(frozen=True)
class _Axis:
    """`region` is the part of the input that is kept, from 0 to 1."""

    index: int
    old: int
    new: int
    scale: float
    region: tuple[float, float]


def _is_given(value: Any) -> bool:
    return value is not None and 0 not in shape_of(value)


def _axes(call: Call, shape: Sequence[int], region: Any, scales: Any, sizes: Any) -> list[_Axis]:
    chosen = [axis_of(axis, len(shape)) for axis in call["axes"] or range(len(shape))]
    old = [shape[axis] for axis in chosen]
    regions = [(0.0, 1.0)] * len(chosen)
    if call["coordinate_transformation_mode"] == "tf_crop_and_resize":
        regions = [(low, high) for low, high in constant(region, "region").view(2, -1).T.tolist()]
    if _is_given(sizes):
        new = integers(sizes, "sizes")
        factors = [after / before for after, before in zip(new, old, strict=True)]
        policy = {"stretch": None, "not_larger": min, "not_smaller": max}
        if choose := policy[call.get("keep_aspect_ratio_policy", "stretch")]:
            factors = [choose(factors)] * len(old)
            new = [math.floor(size * factors[0] + 0.5) for size in old]
    else:
        factors = constant(scales, "scales").tolist()
        new = [int(np.float32(size) * np.float32(f)) for size, f in zip(old, factors, strict=True)]
    axes = [_Axis(*row) for row in zip(chosen, old, new, factors, regions, strict=True)]
    grown = {axis.index: axis.new for axis in axes}
    require_small(max(size, grown.get(index, 0)) for index, size in enumerate(shape))
    return [x for x in axes if (x.old, x.scale, x.region) != (x.new, 1, (0, 1))]


def _sources(call: Call, axis: _Axis) -> Tensor:
    """Where each result lies in the input. In float32, so that ties fall as in onnxruntime."""
    at, scale = torch.arange(axis.new, dtype=torch.float32), torch.tensor(axis.scale)
    centred = (at + 0.5) / scale - 0.5
    match call.get("coordinate_transformation_mode", "asymmetric"):
        case "half_pixel":
            return centred
        case "pytorch_half_pixel":
            return centred if axis.new > 1 else at
        case "half_pixel_symmetric":
            return centred + axis.old / 2 * (1 - axis.new / (axis.scale * axis.old))
        case "asymmetric":
            return at / scale
        case "tf_half_pixel_for_nn":
            return (at + 0.5) / scale
        case "align_corners":
            return at * (axis.old - 1) / max(axis.new - 1, 1)
        case "tf_crop_and_resize":
            low, high = axis.region
            if not 0 <= min(low, high) <= max(low, high) <= 1:
                raise UnsupportedNodeError("its region reaches outside its input")
            share = at / (axis.new - 1) if axis.new > 1 else at + 0.5
            return (low + share * (high - low)) * (axis.old - 1)
    raise ValueError(
        f"coordinate_transformation_mode is {call['coordinate_transformation_mode']!r}"
    )


def _nearest(call: Call, axis: _Axis) -> Tensor:
    sources = _sources(call, axis)
    rounded = {
        "round_prefer_floor": (sources - 0.5).ceil(),
        "round_prefer_ceil": (sources + 0.5).floor(),
        "floor": sources.floor(),
        "ceil": sources.ceil(),
    }[call.get("nearest_mode", "floor" if axis.scale >= 1 else "ceil")]
    return rounded.clamp(0, axis.old - 1).long()


def _matrix(call: Call, axis: _Axis) -> Tensor:
    """[new, old]: the weight of each input in each result."""
    radius = {"linear": 1, "bilinear": 1, "cubic": 2}[call["mode"]]
    stretch = min(axis.scale, 1) if call["antialias"] else 1
    margin = math.ceil(radius / stretch) + 1
    require_small([axis.new, axis.old + 2 * margin])
    places = torch.arange(-margin, axis.old + margin)
    distance = (_sources(call, axis).double()[:, None] - places).abs() * stretch
    if radius == 1:
        weights = (1 - distance).clamp(min=0)
    else:
        a = call["cubic_coeff_a"]
        near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
        far = a * (((distance - 5) * distance + 8) * distance - 4)
        weights = torch.where(distance <= 1, near, far * (distance < 2))
    if call["exclude_outside"]:
        weights = weights * ((places >= 0) & (places < axis.old))
    weights = (weights / weights.sum(1, keepdim=True)).float()
    return torch.zeros(axis.new, axis.old).index_add(1, places.clamp(0, axis.old - 1), weights)


def _by_torch_bilinear(call: Call, x: Operand, axes: list[_Axis], matrices: list[Tensor]) -> Any:
    """Torch's operator has a much cheaper integer form. None if it samples other places."""
    if rank_of(x) not in (3, 4) or any(axis.index < 2 for axis in axes):
        return None
    size, factors = list(shape_of(x)[2:]), [1.0] * (rank_of(x) - 2)
    for axis in axes:
        size[axis.index - 2], factors[axis.index - 2] = axis.new, axis.scale

    def matches(axis: _Axis, matrix: Tensor, corners: bool, by_size: bool) -> bool:
        require_small([axis.old, axis.old])
        arguments = ([axis.new], corners, None) if by_size else (None, corners, [axis.scale])
        own = aten.upsample_linear1d.vec(torch.eye(axis.old)[None], *arguments)[0].T
        return bool(own.shape == matrix.shape and torch.allclose(own, matrix, atol=1e-4))

    target = aten.upsample_linear1d.vec if rank_of(x) == 3 else aten.upsample_bilinear2d.vec
    for corners, by_size in ((False, True), (True, True), (False, False)):
        if all(matches(*pair, corners, by_size) for pair in zip(axes, matrices, strict=True)):
            arguments = (size, corners, None) if by_size else (None, corners, factors)
            return call.b.call(target, x, *arguments)
    return None


def _resize(call: Call, x: Operand, axes: list[_Axis]) -> Any:
    b = call.b
    if not axes:
        return x
    if call["mode"] == "nearest":
        places = [_nearest(call, axis) for axis in axes]
        repeats = (torch.arange(axis.old).repeat_interleave(axis.new // axis.old) for axis in axes)
        is_image = rank_of(x) == 4 and [axis.index for axis in axes] == [2, 3] and is_float(x)
        if is_image and all(map(torch.equal, places, repeats)):
            return b.call(aten.upsample_nearest2d.vec, x, [axis.new for axis in axes], None)
        for axis, taken in zip(axes, places, strict=True):
            x = b.take(x, axis.index, taken)
        return x
    dtype, x = dtype_of(x), b.cast(x, torch.float32)
    matrices = [_matrix(call, axis) for axis in axes]
    if (result := _by_torch_bilinear(call, x, axes, matrices)) is None:
        result = x
        for axis, matrix in zip(axes, matrices, strict=True):
            rows = b.call(aten.linear.default, b.move_axis(result, axis.index, -1), matrix)
            result = b.move_axis(rows, -1, axis.index)
    return b.cast(result, dtype)


@converters.on("Resize", moves=True)
def _any_resize(call: Call, x: Operand, *given: Any) -> Any:
    region, scales, sizes = (None, *given, None) if call.opset < 11 else (*given, None, None)[:3]
    return _resize(call, x, _axes(call, shape_of(x), region, scales, sizes))


@converters.on("Upsample", moves=True)
def _upsample(call: Call, x: Operand, scales: Any = None) -> Any:
    scales = torch.tensor(call["scales"]) if scales is None else scales
    return _resize(call, x, _axes(call, shape_of(x), None, scales, None))
