"""The container in which ExecuTorch stores Vela's output, and how its runtime copies tensors."""

import math
import struct
from dataclasses import dataclass

import numpy as np

from mcu_core.base.arrays import Array
from mcu_simulators.npu.errors import StreamError
from mcu_simulators.npu.memory import SCRATCH, Memory, Span

_HEADER = struct.Struct("<16sIB11x")
_PORT = struct.Struct("<9i")
_ALIGNMENT = 16
_FIRST, _LAST = "vela_bin_stream", "vela_end_stream"
_CONTENTS = ("cmd_data", "weight_data", "scratch_size", "inputs", "outputs")


@dataclass(frozen=True)
class Port:
    """Where an input or output lies in scratch. The runtime uses no other region for them."""

    shape: tuple[int, ...]
    element_bytes: int
    offset: int

    @property
    def span(self) -> Span:
        return Span(SCRATCH, self.offset, math.prod(self.shape) * self.element_bytes)

    def copy_in(self, memory: Memory, tensor: Array) -> None:
        fits = tensor.itemsize == self.element_bytes and tensor.nbytes == self.span.length
        if not fits or tensor.dtype.kind not in "iub":
            raise StreamError(
                f"the stream takes {math.prod(self.shape)} integers of {self.element_bytes} "
                f"bytes, but the program passes {tensor.size} of {tensor.dtype}"
            )
        memory.write(self.span, tensor.tobytes())

    def copy_out(self, memory: Memory, shape: tuple[int, ...], dtype: str) -> Array:
        """Like the runtime, drops the end of each row where Vela's rows are the longer."""
        wanted = math.prod(shape) * np.dtype(dtype).itemsize
        rows = math.prod(self.shape[:-1])
        if wanted > self.span.length or wanted % rows:
            raise StreamError(
                f"the stream gives {self.span.length} bytes in {rows} rows, "
                f"but the program expects {wanted} bytes"
            )
        strides = (self.span.length // rows, 1)
        data = memory.view(SCRATCH, self.offset, (rows, wanted // rows), strides, "uint8").read()
        return data.copy().reshape(-1).view(dtype).reshape(shape)


@dataclass(frozen=True)
class Blob:
    commands: bytes
    constants: bytes
    scratch_bytes: int
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]


def parse_blob(data: bytes) -> Blob:
    blocks = _blocks(data)
    for name in _CONTENTS:
        if name not in blocks:
            raise StreamError(f"the delegate has no block '{name}'")
    if len(blocks["scratch_size"]) != 4:
        raise StreamError("block 'scratch_size' is not one 32-bit number")
    return Blob(
        commands=blocks["cmd_data"],
        constants=blocks["weight_data"],
        scratch_bytes=int.from_bytes(blocks["scratch_size"], "little"),
        inputs=_ports("inputs", blocks["inputs"]),
        outputs=_ports("outputs", blocks["outputs"]),
    )


def _blocks(data: bytes) -> dict[str, bytes]:
    if not data.startswith(_FIRST.encode()):
        raise StreamError(f"the delegate does not start with '{_FIRST}'")
    blocks: dict[str, bytes] = {}
    position = 0
    while _LAST not in blocks:
        if position + _HEADER.size > len(data):
            raise StreamError(f"the delegate ends before '{_LAST}'")
        label, length, external = _HEADER.unpack_from(data, position)
        name = label.rstrip(b"\0").decode("ascii", "replace")
        if name not in (_FIRST, _LAST, *_CONTENTS):
            raise StreamError(f"the delegate has an unknown block {name!r}")
        if external:
            raise StreamError(f"block '{name}' is stored outside the delegate")
        position += _HEADER.size
        blocks[name] = data[position : position + length]
        position += length + -length % _ALIGNMENT
    return blocks


def _ports(name: str, block: bytes) -> tuple[Port, ...]:
    count = int.from_bytes(block[:4], "little")
    if len(block) != 4 + count * _PORT.size:
        raise StreamError(f"block '{name}' does not hold the {count} tensors that it announces")
    ports = []
    for *shape, element_bytes, offset, region in _PORT.iter_unpack(block[4:]):
        if region != SCRATCH:
            raise StreamError(f"one of the {name} is in region {region}, not in scratch")
        if min(*shape, element_bytes) < 1:
            raise StreamError(f"one of the {name} has no size")
        ports.append(Port(tuple(shape), element_bytes, offset))
    return tuple(ports)
