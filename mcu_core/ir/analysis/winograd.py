"""Winograd's F(4, 3): four neighbouring outputs of a filter three wide, from six products.

`OUTPUTS @ ((WEIGHTS @ w) * (INPUTS @ x))` is SCALE times the plain sums, in integers. So it is
exact, even modulo 2**32, and the middle product can be summed over rows and channels first.
"""

import numpy as np

from mcu_core.base.arrays import Array

SCALE = 24
INPUTS = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
WEIGHTS = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]])
OUTPUTS = np.array(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
)


def transformed_weights(weights: Array) -> Array:
    """[filter, row, 3, channel] to [filter, product, row, channel]. Those of int8 fit in int16."""
    return np.asarray(np.einsum("pk,frkc->fprc", WEIGHTS, weights.astype(np.int64)))
