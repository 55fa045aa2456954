"""Leads for `Kernel.overlap`: how far below its input a kernel's output must start."""

import numpy as np
from numpy.typing import ArrayLike

from mcu_core.ir import Tensor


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
