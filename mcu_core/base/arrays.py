"""Names for the NumPy types that every layer passes around."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]

# One inference on physical arrays in the model's dtypes. State carries over between calls.
Step: TypeAlias = Callable[[Sequence[Array]], list[Array]]
# Checked samples in order, each a tuple of physical arrays in the model's dtypes.
Calibration: TypeAlias = Sequence[tuple[Array, ...]]
