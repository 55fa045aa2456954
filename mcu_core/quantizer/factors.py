"""The range that a factor needs, judged by the product that it goes into.

A division multiplies by a reciprocal. In `x / (norm(x) + 1e-6)`, one silent row makes that a
million, and a grid that reaches so far rounds all the usual values to zero. But the million only
ever meets zeros, so it may saturate.
"""

import math

import numpy as np
from torch import Tensor
from torch.fx import Node

from mcu_core.fx.builder import name_of
from mcu_core.fx.structure import Structure

_INT16_STEPS = 32767
# An error in the product, against its size, that is worth paying for a larger range.
_NEGLIGIBLE = 0.003
# A limit must divide the product's squared error by this much, or nothing is clipped.
_MUCH_BETTER = 4.0
# The sizes of float32 values, an octave apart.
_LOWEST_EXPONENT = -149
_OCTAVE_TOPS = 2.0 ** np.arange(_LOWEST_EXPONENT, 129)


def factors_of(structure: Structure, product: Node) -> list[Node]:
    """The operands of a multiplication that are results of functions, and so may have poles."""
    operands = product.all_input_nodes
    if name_of(product) != "mul" or product in structure.roots or len(operands) != 2:
        return []
    stored = (x for x in operands if x in structure.stored)
    kinds = {x: structure.kind(structure.before_moves(x)) for x in stored}
    return [x for x, kind in kinds.items() if kind in ("chain", "mcuflow::power")]


class FactorRecorder:
    """For each octave of a factor's size, sums what shows the error of a product."""

    def __init__(self) -> None:
        # The other operand's square, times the factor's size to the powers 0, 1 and 2.
        self._moments = np.zeros((3, len(_OCTAVE_TOPS)))
        self._largest = 0.0

    def add(self, factor: Tensor, other: Tensor) -> None:
        """The two have the same rank, and broadcast."""
        squares = other.double().square().nan_to_num_(0, 0, 0)
        shape = np.broadcast_shapes(factor.shape, other.shape)
        weights = squares.expand(shape).sum_to_size(factor.shape).numpy().ravel()
        sizes = factor.abs().nan_to_num_(0, 0, 0).double().numpy().ravel()
        octaves = np.frexp(sizes)[1] - _LOWEST_EXPONENT
        octaves[sizes == 0] = 0
        for row in self._moments:
            row += np.bincount(octaves, weights, len(row))
            weights = weights * sizes
        self._largest = max(self._largest, float(sizes.max()))

    def limit(self) -> float:
        """The size at which the factor should saturate: infinity, unless that harms the product."""
        weights, firsts, seconds = self._moments
        limits = np.append(_OCTAVE_TOPS[self._largest > _OCTAVE_TOPS], self._largest)[:, None]
        clipping = seconds - 2 * limits * firsts + limits**2 * weights
        # A value that rounds to zero loses no more than itself.
        rounding = np.minimum(weights * (limits / _INT16_STEPS) ** 2 / 12, seconds)
        is_clipped = limits <= _OCTAVE_TOPS / 2
        errors = np.where(is_clipped, clipping, rounding).sum(1)
        tolerated = errors.min() + _NEGLIGIBLE**2 * seconds.sum()
        if errors[-1] <= _MUCH_BETTER * tolerated:
            return math.inf
        return float(limits[errors <= tolerated].max())
