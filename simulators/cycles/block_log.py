"""Counts the blocks of straight-line code that QEMU logs, layer by layer.

The log describes a block when QEMU translates it, and then names it each time that it runs.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

LOG_ITEMS = "in_asm,exec,nochain"

# An instruction and its encoding. A QEMU without a disassembler prints bytes on separate lines.
_DESCRIPTION = re.compile(rb"0x([0-9a-f]+): +((?:[0-9a-f]{4} ){0,2})|OBJD-T: ([0-9a-f]+)")

Block = tuple[int, int]  # from its first address to the one after its last instruction
# How often each block ran after each other one, as (before, block). That matters to a pipeline.
LayerBlocks = Counter[tuple[Block, Block]]


def count_layers(log: Iterable[bytes], entry: int, marker: int) -> list[LayerBlocks]:
    """Starts at the function at `entry`. Each call to `marker` ends a layer, and is left out."""
    layers, layer = [], LayerBlocks()
    awaited: int | None = entry
    before = (entry, entry)
    for block in _executed(log):
        if awaited is not None:
            if block[0] != awaited:
                continue
            awaited = None
        if block[0] == marker:
            layers.append(layer)
            layer, awaited = LayerBlocks(), before[1]
            continue
        layer[before, block] += 1
        before = block
    return layers


def _executed(log: Iterable[bytes]) -> Iterator[Block]:
    known: dict[bytes, Block] = {}
    described: Block | None = None
    # A block is logged before it starts, and the next line may take that back.
    announced: Block | None = None
    for line in log:
        if line.startswith(b"Trace"):
            if announced:
                yield announced
            if described:
                known[line], described = described, None
            announced = known.get(line)
        elif line.startswith(b"Stopped execution"):
            announced = None
        elif line.startswith(b"IN:"):
            described = None
        elif match := _DESCRIPTION.match(line):
            address, halfwords, raw = match.groups()
            if address:
                start = int(address, 16)
                described = described[0] if described else start, start + 2 * len(halfwords.split())
            elif described:
                described = described[0], described[1] + len(raw) // 2
    if announced:
        yield announced
