"""Copies between regions: flat, strided, or gathering and scattering rows by index."""

import numpy as np

from mcu_simulators.npu.errors import StreamError
from mcu_simulators.npu.memory import Memory, Span
from mcu_simulators.npu.operations import Transfer, TransferEnd


def run_transfer(memory: Memory, transfer: Transfer) -> None:
    ends = (transfer.source, transfer.destination)
    if transfer.indices is None:
        source, destination = (
            memory.view(end.region, end.address, transfer.shape, (*end.strides, 1), "uint8")
            for end in ends
        )
        destination.copy_from(source)
        return
    planes, _, length = transfer.shape
    first, largest = transfer.indices.start, transfer.indices.largest
    for plane in range(planes):
        address = first.address + plane * (first.length + transfer.indices.gap)
        indices = np.frombuffer(memory.read(first._replace(address=address)), np.int32)
        for row, index in enumerate(indices.tolist()):
            if not 0 <= index <= largest:
                raise StreamError(f"the index {index} is outside 0 to {largest}")
            source, destination = (
                memory.flat(_row(end, plane, index if end.indexed else row, length)) for end in ends
            )
            destination.copy_from(source)


def _row(end: TransferEnd, plane: int, row: int, length: int) -> Span:
    return Span(end.region, end.address + plane * end.strides[0] + row * end.strides[1], length)
