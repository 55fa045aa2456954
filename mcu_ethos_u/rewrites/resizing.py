"""Interpolation. The NPU itself only repeats pixels 2, 4 or 8 times along both axes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mcu_core.fx.builder import Operand, aten, rank_of, shape_of
from mcu_ethos_u.rewrites.builder import NpuBuilder, as_image, from_image, rules, with_size
from mcu_ethos_u.rewrites.convolution import Sweep, convolve, mix
from mcu_ethos_u.rewrites.movement import extend

_NATIVE_FACTORS = (2, 4, 8)


def _repetition(length: int, factor: int) -> Tensor:
    return torch.eye(length).repeat_interleave(factor, 0)


def _tent(length: int, factor: int) -> Tensor:
    """The matrix of linear interpolation with `align_corners=False`."""
    lines = torch.eye(length)[None]
    return torch.nn.functional.interpolate(lines, scale_factor=factor, mode="linear")[0].T


def _matches(matrix: Tensor, build: Callable[[int, int], Tensor], factor: int) -> bool:
    new, old = matrix.shape
    return new == old * factor > 0 and torch.allclose(matrix, build(old, factor), atol=1e-5)


def _enlarge(b: NpuBuilder, x: Operand, factor: int) -> Any:
    return b.call(aten.upsample_nearest2d.vec, x, None, [float(factor)] * 2)


def _resize(b: NpuBuilder, x: Operand, matrices: list[Tensor]) -> Any:
    batch, channels, height, width = shape_of(x)
    factor = len(matrices[0]) // height
    if batch == 1 and factor in _NATIVE_FACTORS:
        if all(_matches(matrix, _repetition, factor) for matrix in matrices):
            return _enlarge(b, x, factor)
        if all(_matches(matrix, _tent, factor) for matrix in matrices):
            # Repeated pixels, smoothed by a box as wide as one of them.
            framed = extend(b, extend(b, x, 2, -1, height + 2), 3, -1, width + 2)
            taps = torch.tensor([0.5, *[1.0] * (factor - 1), 0.5]) / factor
            weight = torch.outer(taps, taps).expand(channels, 1, -1, -1)
            sweeps = [Sweep(len(matrix), before=-factor // 2) for matrix in matrices]
            return convolve(b, _enlarge(b, framed, factor), weight, None, sweeps, channels)
    for axis, matrix in enumerate(matrices, 2):
        factor = matrix.shape[0] // matrix.shape[1]
        if factor > 1 and _matches(matrix, _repetition, factor):
            outer, length, inner = shape_of(rows := b.around(x, axis))
            x = b.like(b.cat([b.reshape(rows, [outer * length, inner])] * factor, 1), x, axis)
        else:
            x = mix(b, x, axis, matrix)
    return x


def interpolate(b: NpuBuilder, target: Any, x: Operand, *arguments: Any) -> Any:
    """Any separable interpolation: torch's result for impulses gives each axis its matrix."""
    spatial = rank_of(x) - 2
    sizes = shape_of(x)[2:]
    matrices = [torch.eye(1)] * (2 - spatial)
    for axis, length in enumerate(sizes):
        impulses = torch.eye(length).reshape(1, length, *with_size([1] * spatial, axis, length))
        responses = target(impulses.expand(1, length, *sizes).contiguous(), *arguments)[0]
        by_position = responses.movedim(1 + axis, 0)
        matrices.append(by_position.reshape(len(by_position), length, -1)[..., 0])
    return from_image(b, _resize(b, as_image(b, x, spatial), matrices), x, spatial)


INTERPOLATIONS = frozenset(
    """upsample_nearest1d upsample_nearest2d _upsample_nearest_exact1d _upsample_nearest_exact2d
    upsample_linear1d upsample_bilinear2d upsample_bicubic2d _upsample_bilinear2d_aa""".split()  # noqa: SIM905
)


@rules.on("cumsum")
def _cumulative_sum(b: NpuBuilder, x: Operand, axis: int, *_: Any) -> Any:
    if not rank_of(x):
        return x
    length = shape_of(x)[axis]
    return mix(b, x, axis % rank_of(x), torch.ones(length, length).tril())
