"""What must run before what in a block of straight-line code, and which registers it can use."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from mcu_cortex_m.timing.instructions import Instruction, parse
from mcu_cortex_m.timing.mnemonics import Kind
from mcu_cortex_m.timing.pipeline import is_instruction

_TEMPORARY = re.compile(r"\b[rq](?:1[6-9]|[2-9]\d|\d{3,})\b")
_BARRIERS = (Kind.BRANCH, Kind.LOOP_START, Kind.LOOP_END, Kind.FLOAT, Kind.OTHER)
# Each letter of these mnemonics after the stem makes one more instruction conditional.
_CONDITIONS = re.compile(r"(?:i|vps?)(t[te]*)\b")
_STACK_SLOT = re.compile(r"(?:ldr|str) \w+, \[sp(?:, #(\d+))?\]")
# The result of these must not go to a register that they read.
_KEEPS_SOURCES = re.compile(r"vrev64|v(qd)?mull[bt]\.[su]32|vh?cadd\.[is]32")


def is_barrier(line: str) -> bool:
    if not is_instruction(line):
        return True
    instruction = parse(line.strip())
    moves_stack_or_jumps = "sp" in instruction.writes or "pc" in instruction.writes
    return instruction.kind in _BARRIERS or moves_stack_or_jumps or "pc" in instruction.reads


@dataclass
class Node:
    """Instructions that stay together: mostly one, or else a conditional block."""

    instructions: list[Instruction]
    # The nodes that must run before it, as a bit for each index.
    after: int = 0
    # The temporaries that it is the first to write, and all that it names.
    defines: list[str] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    # Whether a result may take the register of a source that is not needed again.
    reuses: bool = True
    # Whether all that it does to temporaries is to load one.
    only_loads: bool = False


class Block:
    """Sets of nodes are integers, with a bit for each index."""

    def __init__(self, code: Sequence[str], read_only: Sequence[str], pool: Sequence[str]) -> None:
        self.pool = pool
        self.nodes = [Node(group) for group in _groups(_renamed(code) if pool else code)]
        self._users: dict[str, int] = {}
        self._order_registers()
        self._order_memory(read_only)
        for index, node in enumerate(self.nodes if pool else ()):
            text = " ".join(instruction.text for instruction in node.instructions)
            node.names = list(dict.fromkeys(_TEMPORARY.findall(text)))
            node.defines = [name for name in node.names if name not in self._users]
            single = len(node.instructions) == 1 and node.instructions[0].kind is not Kind.GATHER
            node.reuses = single and not _KEEPS_SOURCES.match(text)
            node.only_loads = (
                node.instructions[0].kind.loads and len(node.defines) == len(node.names) == 1
            )
            for name in node.names:
                self._users[name] = self._users.get(name, 0) | 1 << index

    def live_after(self, index: int, done: int, live: int) -> int | None:
        """How many temporaries are in use once this node has run too. None if too many were."""
        node, waiting = self.nodes[index], ~(done | 1 << index)
        live = peak = live + len(node.defines)
        for name in node.names:
            if not self._users[name] & waiting:
                live -= 1
                peak -= node.reuses and name not in node.defines
        return live if peak <= len(self.pool) else None

    def can_finish(self, done: int, live: int) -> bool:
        """Whether the nodes that were passed over still find registers, in the order given."""
        while done & (done + 1):
            index = (~done & (done + 1)).bit_length() - 1
            if (then := self.live_after(index, done, live)) is None:
                return False
            done, live = done | 1 << index, then
        return True

    def text(self, order: Iterable[int], code: Sequence[str]) -> list[str]:
        """The lines in this order, with a register of the pool for each temporary.

        `code` is the block's own, or differs from it only in constants.
        """
        starts = [0, *accumulate(len(node.instructions) for node in self.nodes)]
        free, lines, waiting = list(self.pool), [], -1
        chosen: dict[str, str] = {}
        for index in order:
            node, waiting = self.nodes[index], waiting & ~(1 << index)
            ending = [name for name in node.names if not self._users[name] & waiting]
            early = [name for name in ending if node.reuses and name not in node.defines]
            free += [chosen[name] for name in early]
            if len(node.defines) > len(free):
                raise RuntimeError(f"no register is left for '{node.instructions[0].text}'")
            chosen.update((name, free.pop(0)) for name in node.defines)
            free += [chosen[name] for name in ending if name not in early]
            for line, instruction in enumerate(node.instructions, starts[index]):
                registers = map(chosen.__getitem__, _TEMPORARY.findall(instruction.text))
                first, *rest = _TEMPORARY.split(code[line])
                lines.append(first + "".join(map(str.__add__, registers, rest)))
        return lines

    def _order_registers(self) -> None:
        writer: dict[str, int] = {}
        readers: dict[str, int] = {}
        for index, node in enumerate(self.nodes):
            bit = 1 << index
            for instruction in node.instructions:
                for register in instruction.reads:
                    node.after |= writer.get(register, 0)
                    readers[register] = readers.get(register, 0) | bit
                for register in instruction.writes:
                    node.after |= writer.get(register, 0) | readers.pop(register, 0)
                    writer[register] = bit
            node.after &= ~bit

    def _order_memory(self, read_only: Sequence[str]) -> None:
        """A load through a `read_only` register reads nothing that an earlier store wrote."""
        earlier: list[tuple[int, Instruction]] = []
        for index, node in enumerate(self.nodes):
            accesses = [each for each in node.instructions if each.kind.loads or each.kind.stores]
            for access in accesses:
                if access.kind.loads and not access.address.isdisjoint(read_only):
                    continue
                for other_index, other in earlier:
                    if (access.kind.stores or other.kind.stores) and _may_alias(access, other):
                        node.after |= 1 << other_index
            earlier += [(index, access) for access in accesses]


def _may_alias(first: Instruction, second: Instruction) -> bool:
    """The generators reach their stack frame only through `sp`."""
    if ("sp" in first.address) != ("sp" in second.address):
        return False
    slots = _STACK_SLOT.fullmatch(first.text), _STACK_SLOT.fullmatch(second.text)
    return not (slots[0] and slots[1]) or int(slots[0][1] or 0) == int(slots[1][1] or 0)


def _renamed(code: Sequence[str]) -> Iterator[str]:
    """Gives a temporary a new name wherever it is written afresh, which unties its uses."""
    current: dict[str, str] = {}
    count = 16
    for line in code:
        instruction = parse(line)
        for name in dict.fromkeys(_TEMPORARY.findall(line)):
            if name not in current or name not in instruction.reads:
                current[name], count = f"{name[0]}{count}", count + 1
        yield _TEMPORARY.sub(lambda name: current[name[0]], line)


def _groups(code: Iterable[str]) -> Iterator[list[Instruction]]:
    group: list[Instruction] = []
    missing = 0
    for line in code:
        if is_barrier(line):
            raise ValueError(f"'{line}' cannot be part of a straight-line block")
        group.append(parse(line))
        conditions = _CONDITIONS.match(line)
        missing = len(conditions[1]) if conditions else max(missing - 1, 0)
        if not missing:
            yield group
            group = []
    if group:
        raise ValueError(f"the block ends before '{group[0].text}' does")
