"""Arithmetic over height and width: convolution, pooling, upscaling and resizing.

Tensors are int64, in the order height, width, depth, with their zero point taken off.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mcu_core.base.arrays import Array
from mcu_simulators.npu.arithmetic import divide_to_nearest
from mcu_simulators.npu.errors import StreamError

_FAR = 1 << 40  # beyond any element
_BAND_ELEMENTS = 1 << 20  # how much of a convolution is unrolled at a time
_FIXED_POINT = 16  # resizing and argmax leave their result this many bits up


@dataclass(frozen=True)
class Window:
    """Each pair is (vertical, horizontal). `extent` includes the gaps of dilation."""

    extent: tuple[int, int]
    stride: tuple[int, int]
    dilation: tuple[int, int]
    before: tuple[int, int]
    after: tuple[int, int]

    @property
    def padded(self) -> bool:
        return any(self.before + self.after)

    @property
    def taps(self) -> tuple[int, int]:
        height, width = (-(-e // d) for e, d in zip(self.extent, self.dilation, strict=True))
        return height, width

    def input_size(self, axis: int, outputs: int) -> int:
        """No register holds it: it is whatever the outputs need."""
        covered = (outputs - 1) * self.stride[axis] + self.extent[axis]
        return covered - self.before[axis] - self.after[axis]

    def slide(self, tensor: Array, padding: int = 0) -> Array:
        """Every position of the window, with the axes y, x, tap y, tap x and depth."""
        if self.padded:
            (top, left), (bottom, right) = self.before, self.after
            height, width, depth = tensor.shape
            shape = (top + height + bottom, left + width + right, depth)
            padded = np.full(shape, padding, tensor.dtype)
            padded[top : top + height, left : left + width] = tensor
            tensor = padded
        (stride_y, stride_x), (step_y, step_x) = self.stride, self.dilation
        if self.extent == (1, 1):
            return tensor[::stride_y, ::stride_x, None, None]
        windows = sliding_window_view(tensor, (*self.extent, tensor.shape[2]))
        return windows[::stride_y, ::stride_x, 0, ::step_y, ::step_x]


def convolve(tensor: Array, window: Window, weights: Array) -> Array:
    """`weights` are float64, one row an output channel. Sums stay below 2**53, so are exact."""
    patches = window.slide(tensor.astype(np.float64))
    sums = np.empty((*patches.shape[:2], len(weights)), np.int64)
    rows = max(_BAND_ELEMENTS // patches[0].size, 1)
    for top in range(0, len(sums), rows):
        band = patches[top : top + rows].reshape(-1, weights.shape[1]) @ weights.T
        sums[top : top + rows] = band.reshape(-1, *sums.shape[1:])
    return sums


def convolve_depthwise(tensor: Array, window: Window, weights: Array) -> Array:
    taps = np.ascontiguousarray(weights.T).reshape(*window.taps, -1)
    sums = np.einsum("yxijc,ijc->yxc", window.slide(tensor.astype(np.float64)), taps)
    return np.asarray(sums, np.int64)


def pool(tensor: Array, window: Window, mode: str) -> Array:
    taps = (2, 3)
    counts = np.array(math.prod(window.taps))
    if window.padded:
        counts = window.slide(np.ones((*tensor.shape[:2], 1), np.int64)).sum(taps)
        if mode not in ("sum", "reduce_sum") and not counts.all():
            raise StreamError("it pools a window that holds only padding")
    if mode == "max":
        return np.asarray(window.slide(tensor, -_FAR).max(taps))
    if mode == "min":
        return np.asarray(window.slide(tensor, _FAR).min(taps))
    if mode in ("argmax_y", "argmax_x"):
        along, across = taps if mode == "argmax_y" else taps[::-1]
        best = window.slide(tensor, -_FAR).max(across, keepdims=True)
        return np.asarray(best.argmax(along)[:, :, 0] << _FIXED_POINT, np.int64)
    sums: Array = window.slide(tensor).sum(taps)
    if mode == "reduce_sum":
        return np.asarray(sums.sum(-1, keepdims=True))
    return divide_to_nearest(sums, counts) if mode == "average" else sums


def upscale(tensor: Array, mode: str) -> Array:
    """Doubles height and width, by repeating each value or by putting zeros after it."""
    if mode == "nearest":
        return tensor.repeat(2, 0).repeat(2, 1)
    height, width, depth = tensor.shape
    spread = np.zeros((2 * height, 2 * width, depth), np.int64)
    spread[::2, ::2] = tensor
    return spread


@dataclass(frozen=True)
class ResizeAxis:
    """Output i lies at input position `(offset + i * step) / unit`."""

    outputs: int
    unit: int
    step: int
    offset: int


def resize(tensor: Array, axes: tuple[ResizeAxis, ResizeAxis], mode: str) -> Array:
    """Bilinear results are not normalised: they are larger by the units of both axes."""
    for index, axis in enumerate(axes):
        whole, part = np.divmod(axis.offset + axis.step * np.arange(axis.outputs), axis.unit)
        if mode == "nearest":
            tensor = tensor.take(whole + (2 * part >= axis.unit), index, mode="clip")
        else:
            near, far = (tensor.take(whole + side, index, mode="clip") for side in (0, 1))
            weight = part.reshape(-1, *(1,) * (2 - index))
            tensor = near * (axis.unit - weight) + far * weight
    return tensor << _FIXED_POINT
