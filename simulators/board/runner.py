"""Runs a build on a board, over either link."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from mcu_core.base.arrays import Array
from mcu_core.base.errors import DataError, MissingToolError, SimulationError
from mcu_core.ir.analysis.failures import CAUSES
from mcu_core.model.build_data import BuildData
from mcu_core.runtime.simulator_choice import choose_simulator
from mcu_core.stages.simulation import Profile, Runner
from mcu_simulators.board.protocol import Board, Flag, Inference
from mcu_simulators.board.serial_port import SerialLink
from mcu_simulators.firmware.bundle import Bundle, graph_tensors
from mcu_simulators.firmware.link import Link, Stopped
from mcu_simulators.firmware.runner import joined_bands, unmeasured_profile

_PATIENCE_SECONDS = 10.0
# What a UART's buffers hold, and what a debugger moves in one go.
_SERIAL_CHUNK, _PROBE_CHUNK = 256, 32768
_SLOWEST_MACS_PER_SECOND = 200_000


class BoardRunner(Runner):
    """Takes over the link, and closes it if the board fails."""

    def __init__(self, build: BuildData, link: Link, timeout: float | None) -> None:
        artifact = build.artifact("c")
        assert artifact is not None
        self.artifact, self._build, self._layout = artifact, build, Bundle(artifact).layout
        self._is_serial = is_serial = isinstance(link, SerialLink)
        chunk = _SERIAL_CHUNK if is_serial else _PROBE_CHUNK
        self._board = board = Board(link, timeout or _PATIENCE_SECONDS, chunk)
        macs = sum(layer.macs for layer in self._layout.layers)
        self._inference_seconds = timeout or _PATIENCE_SECONDS + macs // _SLOWEST_MACS_PER_SECOND
        with self._talking():
            self._stops_after_layers = board.greet(may_be_busy=is_serial)
            identity = self._layout.identity
            if board.identity() != identity or (is_serial and not identity):
                raise SimulationError(
                    "The board's firmware was built from another model, or another compile of it. "
                    "Build the firmware with this build's c/ and link/ folders, and load it again."
                )
            self._inputs = [board.offset(False, index) for index in range(len(artifact.inputs))]
            self._outputs = [board.offset(True, index) for index in range(len(artifact.outputs))]
            board.init()

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except Stopped as stop:
            self.close()
            raise SimulationError(f"The board {stop}.") from None
        except DataError:
            raise
        except BaseException:
            self.close()  # an interrupted exchange leaves the board out of step
            raise

    def close(self) -> None:
        self._board.link.close()

    def reset(self) -> None:
        with self._talking():
            self._board.init()

    def invoke(self, inputs: Sequence[Array]) -> list[Array]:
        with self._talking():
            self._run(inputs, Flag.NONE)
            places = zip(self.artifact.outputs, self._outputs, strict=True)
            return [spec.from_bytes(self._board.read(at, spec.nbytes)) for spec, at in places]

    def trace(self, inputs: Sequence[Array]) -> dict[str, Array]:
        if not self._stops_after_layers:
            raise SimulationError(
                "The board's firmware cannot stop after each layer. Build it with -DMCUFLOW_TRACE."
            )
        captured: dict[str, dict[int, bytes]] = {}

        def capture(index: int, cycles: int | None) -> None:
            for part in self._layout.layers[index].outputs:
                data = self._board.read(part.offset, part.nbytes, part.region == "state")
                captured.setdefault(part.tensor, {})[part.start] = data

        with self._talking():
            self._run(inputs, Flag.STOP_AFTER_LAYERS, capture)
        known = {tensor.name: tensor for tensor in graph_tensors(self._build)}
        return {name: joined_bands(bands, known.get(name)) for name, bands in captured.items()}

    def profile(self, inputs: Sequence[Array]) -> Profile:
        by_layer: dict[int, int | None] = {}
        with self._talking():
            state = self._board.read(0, self._layout.state_bytes, in_state=True)
            whole = self._run(inputs, Flag.MEASURE)
            cycles = whole.cycles
            if self._stops_after_layers:
                self._board.write(0, state, in_state=True)
                flags = Flag.MEASURE | Flag.STOP_AFTER_LAYERS
                # SysTick runs out after 2**24 cycles, which a single layer seldom takes.
                summed = self._run(inputs, flags, by_layer.__setitem__).cycles
                cycles = cycles or summed
        profile = self._estimate(inputs)
        named = {self._layout.layers[index].name: count for index, count in by_layer.items()}
        notes = [f"Only the cycles were measured on the board, with {whole.counter}."]
        if cycles is None:
            notes = ["Cycles were not measured: the board's counter stood still, or ran out."]
        elif not self._stops_after_layers:
            notes.append("For cycles by layer, build the firmware with -DMCUFLOW_TRACE.")
        if cycles is not None and not self._is_serial:
            notes.append(
                "The test firmware keeps the chip's reset clock. At full speed, flash may add "
                "wait states: measure those in your own firmware, with serial=PORT."
            )
        return replace(
            profile,
            simulator="board",
            cycles=cycles,
            layers=tuple(replace(layer, cycles=named.get(layer.name)) for layer in profile.layers),
            notes=(*notes, *profile.notes),
        )

    def _estimate(self, inputs: Sequence[Array]) -> Profile:
        """QEMU's figures, where it is installed."""
        try:
            simulator, options = choose_simulator(self._build, "qemu", None)
        except (MissingToolError, SimulationError):
            return unmeasured_profile(self._layout, "board")
        runner = simulator.open(self._build, options)
        try:
            return runner.profile(inputs)
        finally:
            runner.close()

    def _run(
        self,
        inputs: Sequence[Array],
        flags: Flag,
        after_layer: Callable[[int, int | None], None] = lambda index, cycles: None,
    ) -> Inference:
        for offset, values in zip(self._inputs, inputs, strict=True):
            self._board.write(offset, values.astype(values.dtype.newbyteorder("<")).tobytes())
        result = self._board.invoke(flags, self._inference_seconds, after_layer)
        causes = [CAUSES[x.operator] for x in self._layout.layers if x.operator in CAUSES]
        if result.status > 1 and causes:
            raise DataError(f"On the board, a layer {' or '.join(dict.fromkeys(causes))}.")
        if result.status:
            hint = " (its arena and state must be aligned to 16 bytes)" * (result.status == 1)
            raise Stopped(f"returned the error status {result.status}{hint}")
        return result
