"""One delegate on one simulated NPU."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mcu_core.base.arrays import Array
from mcu_simulators.npu.blob import Blob, parse_blob
from mcu_simulators.npu.commands import parse_stream
from mcu_simulators.npu.decoder import decode, describe
from mcu_simulators.npu.dma import run_transfer
from mcu_simulators.npu.engine import Engine
from mcu_simulators.npu.errors import StreamError
from mcu_simulators.npu.memory import FAST_SCRATCH, INTERNAL, SCRATCH, Memory, Span
from mcu_simulators.npu.operations import Branch, Kernel, Stop, Transfer

_MOST_BRANCHES = 100_000


class Machine:
    """Decodes a delegate once, and runs it any number of times.

    The delegate does not say how much fast scratch it uses, so the caller does.
    """

    def __init__(self, delegate: bytes | Blob, fast_scratch_bytes: int = 0) -> None:
        self._blob = delegate if isinstance(delegate, Blob) else parse_blob(delegate)
        stream = parse_stream(self._blob.commands)
        self.npu = stream.npu
        self._steps = decode(stream)
        sizes = {
            SCRATCH: self._blob.scratch_bytes,
            FAST_SCRATCH: fast_scratch_bytes,
            INTERNAL: self.npu.internal_bytes,
        }
        self._memory = Memory(self._blob.constants, sizes)
        self._engine = Engine(self._memory)

    def run(
        self, inputs: Sequence[Array], outputs: Sequence[tuple[tuple[int, ...], str]]
    ) -> list[Array]:
        """`outputs` has the shape and type of each tensor that the program expects back."""
        blob = self._blob
        if (len(inputs), len(outputs)) != (len(blob.inputs), len(blob.outputs)):
            raise StreamError(
                f"the stream has {len(blob.inputs)} inputs and {len(blob.outputs)} outputs, "
                f"but the program has {len(inputs)} and {len(outputs)}"
            )
        self._memory.forget()
        self._engine.forget()
        for index, port in enumerate(blob.inputs):
            with _blame(f"the copy of input {index}"):
                port.copy_in(self._memory, inputs[index])
        self._execute()
        results = []
        for index, port in enumerate(blob.outputs):
            with _blame(f"the copy of output {index}"):
                results.append(port.copy_out(self._memory, *outputs[index]))
        return results

    def run_on(self, scratch: bytes) -> bytes:
        """Runs as the driver has it: on scratch that already holds the inputs. Returns that."""
        self._memory.forget()
        self._engine.forget()
        whole = Span(SCRATCH, 0, len(scratch))
        self._memory.write(whole, scratch)
        self._execute()
        return self._memory.flat(whole).values.tobytes()

    def _execute(self) -> None:
        index = branches = 0
        while index < len(self._steps):
            command, step = self._steps[index]
            index += 1
            try:
                if isinstance(step, Kernel):
                    self._engine.run(step)
                elif isinstance(step, Transfer):
                    run_transfer(self._memory, step)
                elif isinstance(step, Stop):
                    return
                elif self._is_taken(step):
                    branches += 1
                    if branches > _MOST_BRANCHES:
                        raise StreamError(f"it still loops after {_MOST_BRANCHES} branches")
                    index = bisect_left(self._steps, step.target, key=lambda s: s.command.offset)
            except StreamError as error:
                raise StreamError(f"{describe(command)}: {error}") from None
        raise StreamError("the stream ends without OP_STOP")

    def _is_taken(self, branch: Branch) -> bool:
        if not branch.conditional:
            return True
        condition = self._engine.last_output
        if condition is None or condition.size != 1:
            raise StreamError("its condition is not the single result of the operation before")
        return bool(condition.item())


@contextmanager
def _blame(place: str) -> Iterator[None]:
    try:
        yield
    except StreamError as error:
        raise StreamError(f"{place}: {error}") from None
