"""Leads for `Kernel.overlap`: how far below its input a kernel's output must start."""

import numpy as np
from numpy.typing import ArrayLike

from mcu_core.ir import Tensor, Window


def lead(read_starts: ArrayLike, write_ends: ArrayLike, *, buffered: bool = False) -> int:
    """The lead of a kernel that works in steps.

    Step `i` reads no input byte below `read_starts[i]`, and writes only output bytes below
    `write_ends[i]`. `buffered` says that each step ends its reads before its first write.
    """
    starts, ends = np.ravel(read_starts), np.ravel(write_ends)
    still_needed = np.minimum.accumulate(starts[::-1])[::-1]
    gaps = ends[:-1] - still_needed[1:] if buffered else ends - still_needed
    return int(gaps.max(initial=0))


def row_lead(
    rows: int, input_bytes: int, output_bytes: int, *, tile: int = 1, buffered: bool = False
) -> int:
    """For a kernel that turns rows of `input_bytes` into rows of `output_bytes`, `tile` at once."""
    first = np.arange(0, rows, tile)
    ends = np.minimum(first + tile, rows) * output_bytes
    return lead(first * input_bytes, ends, buffered=buffered)


def elementwise_lead(source: Tensor, output: Tensor) -> int:
    """For a kernel that reads each element before it writes the one in the same place."""
    return max(output.nbytes - source.nbytes, 0)


def window_lead(
    source: Tensor,
    output: Tensor,
    window: Window,
    *,
    tile: int = 1,
    across_rows: bool = False,
    buffered: bool = False,
) -> int:
    """For an NHWC kernel that finishes `tile` output pixels at once, in row-major order.

    Tiles start afresh on each row, unless they run on `across_rows` (and across the batch).
    """
    _, height, width, channels = source.shape
    image, y, x = (index.ravel() for index in np.indices(output.shape[:3]))
    row = np.maximum(y * window.stride[0] - window.padding[0], 0)
    column = np.maximum(x * window.stride[1] - window.padding[2], 0)
    starts = ((image * height + row) * width + column) * channels
    first = np.flatnonzero((np.arange(x.size) if across_rows else x) % tile == 0)
    ends = np.append(first[1:], x.size) * output.shape[3]
    return lead(np.minimum.reduceat(starts, first), ends, buffered=buffered)
