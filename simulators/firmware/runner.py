"""Runs a C bundle as firmware, and turns whatever goes wrong there into a clear error."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.base.errors import DataError, McuError, SimulationError
from mcu_core.codegen.layout import BundleLayout
from mcu_core.ir import Tensor
from mcu_core.ir.analysis.failures import CAUSES
from mcu_core.model.artifacts import Artifact
from mcu_core.stages.simulation import LayerProfile, Profile, Runner
from mcu_simulators.firmware.bundle import Bundle
from mcu_simulators.firmware.link import Stopped
from mcu_simulators.firmware.platforms import Platform
from mcu_simulators.firmware.protocol import Failed, Firmware, Flag, Request, Result

# They differ in every bit, and read as large values of opposite sign.
_POISON, _OTHER_POISON = 0x95, 0x6A


class FirmwareRunner(Runner):
    """Keeps an untraced process, and starts a traced one when layers matter.

    `timeout` is the seconds that one inference may take. `tensors` gives `trace` its shapes and
    types; a tensor that is not among them comes back as flat int8.
    """

    def __init__(
        self,
        artifact: Artifact,
        platform: Platform,
        simulator: str,
        timeout: float | None = None,
        interrupts: bool = False,
        tensors: Callable[[], Iterable[Tensor]] = tuple,
    ) -> None:
        self.artifact, self.platform, self.simulator = artifact, platform, simulator
        self.bundle = Bundle(artifact)
        if timeout is not None and not timeout > 0:
            raise McuError(f"The option timeout must be a positive number, not {timeout}.")
        self.timeout = timeout or 60 + sum(x.macs for x in self.bundle.layout.layers) // 10**6
        self._flags = Flag.INTERRUPTS if interrupts else Flag.NONE
        self._tensors = tensors
        self._running: dict[bool, Firmware] = {}
        self._poison_checked = False
        self._state = self._initial_state = self._read_initial_state()

    def invoke(self, inputs: Sequence[Array]) -> list[Array]:
        request = self.request(inputs, self._flags)
        result = self._run(request, traced=False)
        if not self._poison_checked or any(map(_looks_unwritten, result.outputs)):
            self._check_poison(request, result)
        self._state = result.state
        outputs = zip(self.artifact.outputs, result.outputs, strict=True)
        return [spec.from_bytes(data) for spec, data in outputs]

    def reset(self) -> None:
        self._state = self._initial_state

    def trace(self, inputs: Sequence[Array]) -> dict[str, Array]:
        request = dataclasses.replace(self.request(inputs, self._flags), capture=True)
        result = self._run(request, traced=True)
        self._state = result.state
        known = {tensor.name: tensor for tensor in self._tensors()}
        return {
            name: joined_bands(bands, known.get(name)) for name, bands in result.captured.items()
        }

    def profile(self, inputs: Sequence[Array]) -> Profile:
        return self.bundle.npu.add_to(self.profile_core(inputs))

    def profile_core(self, inputs: Sequence[Array]) -> Profile:
        """With one entry for each layer of the bundle."""
        request, layout = self.request(inputs, Flag.MEASURE), self.bundle.layout
        result = self._run(request, traced=False)
        counted = self.platform.counts_instructions
        counts = self._run(request, traced=True).layer_instructions if counted else []
        self._state = result.state
        profile = unmeasured_profile(layout, self.simulator)
        return dataclasses.replace(
            profile,
            instructions=result.instructions if counted else None,
            stack_bytes=result.stack_bytes if self.platform.measures_stack else None,
            flash_bytes=self.platform.flash_bytes(self.bundle),
            layers=tuple(
                dataclasses.replace(layer, instructions=count)
                for layer, count in zip_longest(profile.layers, counts)
            ),
        )

    def close(self) -> None:
        while self._running:
            self._running.popitem()[1].close()

    def request(self, inputs: Sequence[Array], flags: Flag = Flag.NONE) -> Request:
        """The next inference, from the present state."""
        parts = []
        for spec, values in zip(self.artifact.inputs, inputs, strict=True):
            parts.append(values.astype(values.dtype.newbyteorder("<"), copy=False).tobytes())
            if len(parts[-1]) != spec.nbytes:
                raise DataError(f"'{spec.name}' takes {spec.nbytes} bytes, not {len(parts[-1])}.")
        return Request(self._state, b"".join(parts), _POISON, flags)

    def _firmware(self, traced: bool) -> Firmware:
        if traced not in self._running:
            image = self.platform.image(self.bundle, traced)
            command = self.platform.command
            self._running[traced] = Firmware(self.bundle, image, command, self.timeout)
        return self._running[traced]

    def _read_initial_state(self) -> bytes:
        try:
            return self._firmware(traced=False).initial_state(_POISON)
        except Stopped as stop:
            self.close()
            raise SimulationError(f"On {self.simulator}, the model's init {stop}.") from None

    def _run(self, request: Request, traced: bool) -> Result:
        firmware = self._firmware(traced)
        try:
            return firmware.invoke(request)
        except Stopped as stop:
            self.close()
            layer = firmware.next_layer if traced else self._find_layer(request)
            raise self._explain(stop, layer) from None
        except BaseException:
            self.close()  # an interrupted exchange leaves the process out of step
            raise

    def _find_layer(self, request: Request) -> int | None:
        """Repeats a failed inference with tracing. None if it then succeeds."""
        firmware = self._firmware(traced=True)
        try:
            firmware.invoke(request)
        except Stopped:
            return firmware.next_layer
        finally:
            self.close()
        return None

    def _explain(self, stop: Stopped, index: int | None) -> McuError:
        layers = self.bundle.layout.layers
        failed = layers[index : index + 1] if isinstance(stop, Failed) and index is not None else ()
        if failed and (cause := CAUSES.get(failed[0].operator)):
            return DataError(f"Layer '{failed[0].name}' {cause}.")
        where = "but not when traced" if index is None else self.bundle.describe_layer(index)
        return SimulationError(f"On {self.simulator}, the model {stop} {where}.")

    def _check_poison(self, request: Request, result: Result) -> None:
        """Outputs must not depend on what the arena held before the call."""
        again = self._run(dataclasses.replace(request, poison=_OTHER_POISON), traced=False)
        outputs = zip(self.artifact.outputs, result.outputs, again.outputs, strict=True)
        for spec, first, second in outputs:
            if first != second:
                count = sum(a != b for a, b in zip(first, second, strict=True))
                raise SimulationError(
                    f"On {self.simulator}, {count} of the {spec.nbytes} bytes of output "
                    f"'{spec.name}' were never written, or come from uninitialised memory."
                )
        self._poison_checked = True


def unmeasured_profile(layout: BundleLayout, simulator: str) -> Profile:
    """What is known of a bundle without running it."""
    layers = tuple(
        LayerProfile(
            name=layer.name,
            operator=layer.operator,
            kernel=layer.kernel,
            modules=layer.modules,
            macs=layer.macs,
            arena_bytes=layer.arena_bytes,
            flash_bytes=layer.constant_bytes,
        )
        for layer in layout.layers
    )
    return Profile(
        simulator,
        "c",
        arena_bytes=layout.arena_bytes,
        state_bytes=layout.state_bytes,
        layers=layers,
    )


def _looks_unwritten(output: bytes) -> bool:
    """Whether the poison is more common than chance would make it."""
    return output.count(_POISON) > len(output) // 64


def joined_bands(bands: dict[int, bytes], tensor: Tensor | None) -> Array:
    data = bytearray(max(start + len(band) for start, band in bands.items()))
    for start, band in bands.items():
        data[start : start + len(band)] = band
    if tensor is None or tensor.nbytes != len(data):
        return np.frombuffer(data, np.int8)
    return np.frombuffer(data, np.dtype(tensor.dtype).newbyteorder("<")).reshape(tensor.shape)
