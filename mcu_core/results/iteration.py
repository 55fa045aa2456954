"""The outputs of one inference."""

import os
import tempfile
import weakref
from collections.abc import Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.base.errors import McuError
from mcu_core.model.signature import as_array

SWAP_VARIABLE = "MCU_SWAP_THRESHOLD_MB"


def _swap_threshold() -> float:
    try:
        return float(os.environ.get(SWAP_VARIABLE, "16")) * 2**20
    except ValueError:
        raise McuError(f"{SWAP_VARIABLE} must be a number of megabytes.") from None


class _Swapped:
    """An array in a temporary file, which goes when this does."""

    def __init__(self, array: Array) -> None:
        with tempfile.NamedTemporaryFile(prefix="mcuflow-", suffix=".npy", delete=False) as file:
            self._path = Path(file.name)
            weakref.finalize(self, self._path.unlink, missing_ok=True)
            np.save(file, array, allow_pickle=False)

    def load(self) -> Array:
        return np.asarray(np.load(self._path, allow_pickle=False))


class IterationResult(MutableMapping[str, Array]):
    """Output names to arrays, in order. `runtime` is the host's time in seconds.

    Arrays larger than MCU_SWAP_THRESHOLD_MB (16 by default) wait on disk.
    """

    def __init__(
        self,
        outputs: Mapping[str, Any] | None = None,
        runtime: float | None = None,
        runner_name: str | None = None,
    ) -> None:
        self.runtime = runtime
        self.runner_name = runner_name or "runner"
        self._outputs: dict[str, Array | _Swapped] = {}
        self.update(outputs or {})

    def __getitem__(self, name: str) -> Array:
        stored = self._outputs[name]
        return stored.load() if isinstance(stored, _Swapped) else stored

    def __setitem__(self, name: str, value: Any) -> None:
        array = as_array(value)
        self._outputs[name] = _Swapped(array) if array.nbytes > _swap_threshold() else array

    def __delitem__(self, name: str) -> None:
        del self._outputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, IterationResult)
            and (self.runner_name, self.runtime) == (other.runner_name, other.runtime)
            and list(self) == list(other)
            and all(np.array_equal(self[name], other[name], equal_nan=True) for name in self)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy, or one sent to another process, must not share this one's swap files.
        return IterationResult, (dict(self), self.runtime, self.runner_name)

    def __repr__(self) -> str:
        return f"IterationResult({list(self)}, runner_name={self.runner_name!r})"
