"""The Python side of harness.c.

Every message starts with 16 little-endian bytes. The model's state travels with each inference,
so any process, traced or not, can continue or repeat the work of another.

    INIT                           DONE, state
    INVOKE, state, inputs          LAYER after each layer if traced, then DONE, state, outputs
    READ, in answer to LAYER       those bytes of the arena or state
    RESUME, in answer to LAYER

At any time in an inference, the firmware may send NPU_JOB with a payload, weights and scratch. The
answer is the scratch after the job.
"""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, IntFlag
from pathlib import Path

from mcu_core.base.errors import SimulationError
from mcu_simulators.firmware.bundle import Bundle
from mcu_simulators.firmware.elf import function_at
from mcu_simulators.firmware.link import Stopped
from mcu_simulators.firmware.process import LogReader, Process
from mcu_simulators.npu.errors import StreamError

_Command = IntEnum("_Command", "INIT INVOKE READ RESUME")
_Reply = IntEnum("_Reply", "READY DONE LAYER FAILED FAULT NPU_JOB")
_START_SECONDS = 60.0


class Flag(IntFlag):
    NONE = 0
    MEASURE = 1
    INTERRUPTS = 2


class Failed(Stopped):
    """The model's invoke function returned an error."""


@dataclass(frozen=True)
class Request:
    state: bytes
    inputs: bytes
    poison: int  # fills the arena first
    flags: Flag = Flag.NONE
    capture: bool = False  # read each layer's outputs, if traced


@dataclass
class Result:
    """The costs mean something only after Flag.MEASURE."""

    state: bytes = b""
    outputs: list[bytes] = field(default_factory=list)
    instructions: int = 0
    stack_bytes: int = 0
    layer_instructions: list[int] = field(default_factory=list)
    captured: dict[str, dict[int, bytes]] = field(default_factory=dict)  # tensor, start, bytes


class Firmware:
    """A running image. After `Stopped` it is of no more use, and `next_layer` says where."""

    def __init__(
        self,
        bundle: Bundle,
        image: bytes,
        command: Callable[[Path], Sequence[str]],
        timeout: float,
        read_log: LogReader | None = None,
    ) -> None:
        self._bundle, self._image, self._timeout = bundle, image, timeout
        self.next_layer = 0
        self._process = Process(image, command, read_log)
        try:
            self._greet()
        except Stopped as stop:
            self.close()
            raise SimulationError(f"The firmware {stop} while starting.") from None
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._process.close()

    def initial_state(self, poison: int) -> bytes:
        self._process.allow(self._timeout)
        self._send(_Command.INIT, 0, poison)
        self._reply(_Reply.DONE)
        return self._process.receive(self._bundle.layout.state_bytes)

    def invoke(self, request: Request) -> Result:
        result, self.next_layer, ran_job = Result(), 0, False
        self._process.allow(self._timeout)
        self._send(_Command.INVOKE, request.flags, request.poison)
        self._process.send(request.state + request.inputs)
        while True:
            kind, small, large = self._reply(_Reply.LAYER, _Reply.DONE, _Reply.NPU_JOB)
            if kind == _Reply.NPU_JOB:
                self._run_npu_job(small)
                ran_job = True
                continue
            if kind == _Reply.DONE:
                break
            if small != self.next_layer or small >= len(self._bundle.layout.layers):
                raise Stopped(f"reported layer {small} out of turn")
            result.layer_instructions.append(max(large, 0))
            self._bundle.npu.ran[self._bundle.layout.layers[small].name], ran_job = ran_job, False
            if request.capture:
                self._capture(result)
            self.next_layer += 1
            self._process.allow(self._timeout)
            self._send(_Command.RESUME)
        result.stack_bytes, result.instructions = small, large
        result.state = self._process.receive(len(request.state))
        result.outputs = [self._process.receive(s.nbytes) for s in self._bundle.artifact.outputs]
        return result

    def _run_npu_job(self, payload_bytes: int) -> None:
        *sizes, fast_bytes = struct.unpack("<3I", self._process.receive(12))
        payload, weights, scratch = map(self._process.receive, (payload_bytes, *sizes))
        try:
            result = self._bundle.npu.run(payload, weights, scratch, fast_bytes)
        except StreamError as error:
            raise Stopped(f"stopped the NPU ({error})") from None
        self._process.allow(self._timeout)
        self._process.send(result)

    def _capture(self, result: Result) -> None:
        for part in self._bundle.layout.layers[self.next_layer].outputs:
            self._send(_Command.READ, part.region == "state", part.offset, part.nbytes)
            bands = result.captured.setdefault(part.tensor, {})
            bands[part.start] = self._process.receive(part.nbytes)

    def _greet(self) -> None:
        self._process.allow(max(self._timeout, _START_SECONDS))
        _, count, memory = self._reply(_Reply.READY)
        sizes = struct.unpack(f"<{count}I", self._process.receive(4 * count))
        in_header = [memory & 0xFFFFFFFF, memory >> 32, *sizes]
        layout, artifact = self._bundle.layout, self._bundle.artifact
        stated = [layout.arena_bytes, layout.state_bytes]
        stated += [spec.nbytes for spec in (*artifact.inputs, *artifact.outputs)]
        if in_header != stated:
            raise SimulationError(
                f"The C header gives the arena, state, inputs and outputs {in_header} bytes, "
                f"but the manifest says {stated}. Compile the model again."
            )

    def _send(self, command: _Command, first: int = 0, second: int = 0, third: int = 0) -> None:
        self._process.send(struct.pack("<4I", command, first, second, third))

    def _reply(self, *expected: _Reply) -> tuple[int, int, int]:
        kind, small, large = struct.unpack("<Iiq", self._process.receive(16))
        if kind == _Reply.FAILED:
            raise Failed(f"returned the error status {small}")
        if kind == _Reply.FAULT:
            cause = self._process.receive(small).decode(errors="replace")
            pc, address = large & 0xFFFFFFFF, large >> 32 & 0xFFFFFFFF
            if address:
                cause += f" ({address:#010x})"
            if pc:
                cause += f" at {function_at(self._image, pc) or hex(pc)}"
            raise Stopped(f"stopped on {cause}")
        if kind not in expected:
            raise Stopped("sent a corrupt reply")
        return kind, small, large
