"""A window that slides over a longer signal."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mcu_core.base.arrays import Array, Step
from mcu_core.base.errors import McuError
from mcu_core.model.memory_format import TensorSpec


@dataclass(frozen=True)
class Stream:
    """Each call takes `hop` new frames along `axis` of the model's inputs, not a whole window."""

    axis: int
    hop: int

    def __post_init__(self) -> None:
        if not isinstance(self.axis, int) or not isinstance(self.hop, int) or self.hop < 1:
            raise McuError(f"{self} needs a whole number for its axis, and a hop of at least 1.")


@dataclass(frozen=True)
class Streaming:
    """How a build streams: the `inputs` at these positions have `window` frames along `axis`."""

    axis: int
    hop: int
    window: int
    inputs: tuple[int, ...]

    @property
    def calls(self) -> int:
        """How many calls feed a whole window."""
        return -(-self.window // self.hop)

    def on_windows(self, step: Step, specs: Sequence[TensorSpec]) -> Step:
        """Lets a streamed step take whole windows, by feeding each a hop at a time."""

        def run(inputs: Sequence[Array]) -> list[Array]:
            # Where hops do not divide the window, the first one starts before it.
            frames = np.arange(self.window - self.calls * self.hop, self.window).clip(0)
            for chosen in frames.reshape(self.calls, self.hop):
                hops = list(inputs)
                for index in self.inputs:
                    hops[index] = np.take(inputs[index], chosen, self._place(specs[index]))
                outputs = step(hops)
            return outputs

        return run

    def on_hops(self, step: Step, specs: Sequence[TensorSpec]) -> Step:
        """Lets a step on whole windows take hops. Zeros come before them, as in a stream."""
        windows: dict[int, Array] = {}

        def run(inputs: Sequence[Array]) -> list[Array]:
            for index in self.inputs:
                axis, hop = self._place(specs[index]), inputs[index]
                if index not in windows:
                    windows[index] = np.zeros_like(hop).repeat(self.calls, axis)
                joined = np.concatenate([windows[index], hop], axis)
                windows[index] = np.take(joined, range(-self.window, 0), axis)
            return step([windows.get(index, x) for index, x in enumerate(inputs)])

        return run

    def _place(self, spec: TensorSpec) -> int:
        """The axis of time in the physical array."""
        return spec.dim_order.index(self.axis)
