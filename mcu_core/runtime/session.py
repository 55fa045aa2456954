"""A simulator at work on one build, with the user's own types on both sides."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.base.errors import SimulationError
from mcu_core.model.signature import Signature, is_torch_tensor
from mcu_core.runtime.saturation import SaturationWatch
from mcu_core.stages.simulation import Profile, Runner


class Session:
    """One simulator process for many samples. Model state carries over between calls."""

    def __init__(self, signature: Signature, simulator: str, runner: Runner) -> None:
        self.simulator = simulator
        self.runner = runner
        self._signature = signature
        self._close = weakref.finalize(self, runner.close)
        # One call says little about an output unless most of its values saturate.
        self._saturation = SaturationWatch(runner.artifact.outputs, share=0.5)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._close()

    def reset(self) -> None:
        """Returns model state to its initial value."""
        self._open_runner().reset()

    def run(self, *inputs: Any) -> Any:
        """Takes and returns what the model does. NumPy arrays in give NumPy arrays out."""
        outputs: list[Any] = self.run_arrays(self._signature.logical_inputs(inputs))
        self._saturation.add(outputs)
        self._saturation.report()
        if any(map(is_torch_tensor, self._signature.arguments.flatten(inputs))):
            import torch

            outputs = [torch.from_numpy(output) for output in outputs]
        return self._signature.result.rebuild(outputs)

    def run_arrays(self, inputs: Sequence[Array]) -> list[Array]:
        """Like `run`, on flat lists of arrays."""
        results = zip(
            self.runner.artifact.outputs, self.run_stored(self.encode(inputs)), strict=True
        )
        return [spec.to_logical(spec.decode(stored)) for spec, stored in results]

    def encode(self, inputs: Sequence[Array]) -> list[Array]:
        """The model's inputs as the artifact stores them."""
        pairs = zip(self.runner.artifact.inputs, inputs, strict=True)
        return [spec.encode(spec.to_physical(logical)) for spec, logical in pairs]

    def run_stored(self, inputs: Sequence[Array]) -> list[Array]:
        """Runs on physical arrays in the artifact's storage types."""
        artifact = self.runner.artifact
        self._check("got", artifact.inputs, inputs)
        outputs = self._open_runner().invoke(inputs)
        self._check("returned", artifact.outputs, outputs)
        return outputs

    def profile(self, *inputs: Any) -> Profile:
        """The cost of one inference, on seeded random inputs unless some are given."""
        if inputs:
            return self._open_runner().profile(self.encode(self._signature.logical_inputs(inputs)))
        random = np.random.default_rng(0)
        stored = []
        for spec in self.runner.artifact.inputs:
            if spec.scale is not None:
                values: Array = random.integers(-128, 128, spec.physical_shape)
                if spec.as_stored:
                    values = values.astype(spec.storage)
                else:
                    values = (values - spec.zero_point) * spec.scale
            else:
                values = np.zeros(spec.physical_shape)  # a valid index
            stored.append(spec.encode(np.asarray(values)))
        return self._open_runner().profile(stored)

    def _open_runner(self) -> Runner:
        if not self._close.alive:
            raise SimulationError("This runner is closed. Open another with `build.runner()`.")
        return self.runner

    def _check(self, verb: str, specs: Sequence[Any], arrays: Sequence[Array]) -> None:
        expected = [f"{spec.storage}{list(spec.physical_shape)}" for spec in specs]
        found = [f"{array.dtype.name}{list(array.shape)}" for array in arrays]
        if found != expected:
            raise SimulationError(
                f"The simulator '{self.simulator}' {verb} {', '.join(found) or 'nothing'}, "
                f"where the artifact has {', '.join(expected)}."
            )
