"""Writes one Thumb-2 function: named registers, stack slots, loops and the calling convention."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from mcu_core.stages.kernels import Kernel
from mcu_cortex_m.kernels.unwinding import with_unwinding

LOW = tuple(f"r{number}" for number in range(8))
CORE = (*LOW, "r8", "r9", "r10", "r11", "r12", "lr")
VECTOR = tuple(f"q{number}" for number in range(8))
_CALLEE_SAVED = CORE[4:12]


def is_immediate(value: int) -> bool:
    """Whether a data-processing instruction can hold the value."""
    value &= 0xFFFFFFFF
    low, second = value & 0xFF, value & 0xFF00
    if value in (low, low * 0x00010001, low * 0x01010101, second * 0x00010001):
        return True
    return value // (value & -value) < 256


def register_list(registers: Sequence[str]) -> str:
    return "{" + ", ".join(sorted(registers, key=CORE.index)) + "}"


@dataclass(frozen=True)
class Slot:
    """A word of the stack frame. It prints as its address."""

    offset: int

    def __str__(self) -> str:
        return f"[sp, #{self.offset}]"


@dataclass(frozen=True)
class Function:
    """A finished function, named after its code, so that equal code is emitted once."""

    name: str
    declaration: str
    source: str
    # The files of the routines that it shares with other functions, as (name, text).
    shared: tuple[tuple[str, str], ...] = ()

    @property
    def sources(self) -> dict[str, str]:
        return {f"{self.name}.S": self.source, **dict(self.shared)}

    def call(self, *arguments: object) -> str:
        return f"{self.name}({', '.join(map(str, arguments))});"

    def kernel(self, name: str, *arguments: object, **fields: Any) -> Kernel:
        """A kernel that is one call of this function."""
        return Kernel(name, self.call(*arguments), self.declaration, self.sources, **fields)


def kernel_of(name: str, call: str, functions: Sequence[Function], **fields: Any) -> Kernel:
    """A kernel whose C statements call several functions."""
    declarations = "\n".join(dict.fromkeys(function.declaration for function in functions))
    sources = {file: text for function in functions for file, text in function.sources.items()}
    return Kernel(name, call, declarations, sources, **fields)


class Assembly:
    """The body of a `void` function. Call it with lines of assembly.

    `parameters` are C declarations of words, such as "const int8_t *input". The first four arrive
    in r0 to r3, which start out taken. The body must leave `sp` alone, and may use `bl`.
    """

    def __init__(self, *parameters: str) -> None:
        self.parameters = parameters
        self.arguments = CORE[: min(len(parameters), 4)]
        self.lines: list[str] = []
        self._taken = set(self.arguments)
        self._labels = 0
        self._frame = 0
        self._shared: dict[str, str] = {}

    def __call__(self, *lines: str) -> None:
        self.lines += [f"    {line}" for line in lines]

    def comment(self, text: str) -> None:
        self(f"/* {text} */")

    def free(self, pool: Sequence[str] = CORE) -> list[str]:
        return [register for register in pool if register not in self._taken]

    def take(self, name: str, pool: Sequence[str] = CORE) -> str:
        """The first free register of `pool`. A name is noted in the listing."""
        if not (free := self.free(pool)):
            raise RuntimeError(f"no register is left for '{name}'")
        self._taken.add(free[0])
        if name:
            self.comment(f"{free[0]}: {name}")
        return free[0]

    def release(self, *registers: str) -> None:
        for register in registers:
            self._taken.remove(register)

    @contextmanager
    def registers(self, *names: str, pool: Sequence[str] = CORE) -> Iterator[list[str]]:
        """A register for each name, until the block ends."""
        taken = [self.take(name, pool) for name in names]
        yield taken
        self.release(*taken)

    def slot(self, initial: str | None = None) -> Slot:
        """A new stack word, set from a register if one is given."""
        slot = Slot(self._frame)
        self._frame += 4
        if initial:
            self(f"str {initial}, {slot}")
        return slot

    def load_argument(self, register: str, index: int) -> None:
        """Fetches the fifth or a later parameter."""
        self(f"ldr {register}, [sp, #.Larguments + {4 * (index - 4)}]")

    def label(self) -> str:
        self._labels += 1
        return f".L{self._labels}"

    def place(self, label: str) -> None:
        self.lines.append(f"{label}:")

    def constant(self, register: str, value: int) -> None:
        """Sets a register without a literal pool. Keeps the flags."""
        value &= 0xFFFFFFFF
        if is_immediate(value):
            self(f"mov {register}, #{value}")
        elif is_immediate(~value):
            self(f"mvn {register}, #{~value & 0xFFFFFFFF}")
        else:
            self(f"movw {register}, #{value & 0xFFFF}")
            if value >> 16:
                self(f"movt {register}, #{value >> 16}")

    def add(self, result: str, source: str, amount: int) -> None:
        """`result = source + amount`, for any amount, with no other register. Keeps the flags."""
        operation, left = "add" if amount > 0 else "sub", abs(amount)
        if not left and result != source:
            self(f"mov {result}, {source}")
        while left:
            dropped = 0 if left < 4096 else left.bit_length() - 8
            part = left >> dropped << dropped
            self(f"{operation}{'' if is_immediate(part) else 'w'} {result}, {source}, #{part}")
            source, left = result, left - part

    def advance(self, pointer: str | Slot, amount: int) -> None:
        """Adds to a register, or to a slot by way of a free register."""
        if isinstance(pointer, str):
            self.add(pointer, pointer, amount)
        elif amount:
            with self.registers("") as (value,):
                self(f"ldr {value}, {pointer}")
                self.add(value, value, amount)
                self(f"str {value}, {pointer}")

    @contextmanager
    def repeat(
        self, count: int, name: str = "count", pool: Sequence[str] = CORE, *, spill: bool = False
    ) -> Iterator[None]:
        """Runs the block `count` >= 1 times. A count of 1 costs no register and no instruction.

        With `spill`, the counter lives on the stack, and needs a free register only at both ends.
        """
        if count < 1:
            raise ValueError("a loop runs at least once")
        if count == 1:
            yield
            return
        counter, top = self.take(name, pool), self.label()
        self.constant(counter, count)
        if spill:
            slot = self.slot()
            self.place(top)
            self(f"str {counter}, {slot}")
            self.release(counter)
            yield
            self(f"ldr {self.take('', [counter])}, {slot}")
        else:
            self.place(top)
            yield
        self(f"subs {counter}, {counter}, #1", f"bne {top}")
        self.release(counter)

    def finish(self, stem: str, summary: str = "", subroutines: Sequence[str] = ()) -> Function:
        """Adds entry and exit, which save what the body names. `stem` starts with the prefix.

        `subroutines` are lines to place after the exit.
        """
        code = re.sub(
            r"/\*.*?\*/", "", "\n".join([*self.lines, *subroutines, *self._shared.values()])
        )
        entry, leave = self._entry_and_exit(code)
        lines = [*(f"    {x}" for x in entry), *self.lines, *(f"    {x}" for x in leave)]
        body = "\n".join(self._laid_out([*lines, *subroutines]))
        signature = ", ".join(self.parameters) or "void"
        digest = hashlib.sha256(f"{summary}{signature}{body}".encode()).hexdigest()
        name = f"{stem}_{digest[:8]}"
        declaration = f"void {name}({signature});"
        described = "\n".join(with_unwinding(body.split("\n")))
        source = _FILE.format(name=name, summary=summary, declaration=declaration, body=described)
        return Function(name, declaration, source, tuple(self._shared.items()))

    def share(self, stem: str, lines: Sequence[str]) -> str:
        """Makes a subroutine that is emitted once for all functions that have it, and names it.

        It uses its caller's registers and stack slots, and may take nothing in r12 or `lr`.
        """
        labels: dict[str, str] = {}
        body = re.sub(
            r"\.L\d+", lambda old: labels.setdefault(old[0], f".L{len(labels)}"), "\n".join(lines)
        )
        name = f"{stem}_{hashlib.sha256(body.encode()).hexdigest()[:8]}"
        summary = "A part of several kernels, which works in their stack frame."
        self._shared[f"{name}.S"] = _FILE.format(
            name=name, summary=summary, declaration="It cannot be called from C.", body=body
        )
        return name

    def _entry_and_exit(self, code: str) -> tuple[list[str], list[str]]:
        named = set(re.findall(r"\b[rq]\d+\b", code))
        saved = [register for register in _CALLEE_SAVED if register in named]
        vectors = max((VECTOR.index(q) - 3 for q in VECTOR[4:] if q in named), default=0)
        # An even number of words keeps the stack aligned to 8.
        frame = self._frame + (self._frame + 4 * len(saved) + 4) % 8
        entry, leave = [f"push {register_list([*saved, 'lr'])}"], []
        if vectors:
            entry.append(f"vpush {{d8-d{7 + 2 * vectors}}}")
            leave.append(f"vpop {{d8-d{7 + 2 * vectors}}}")
        if frame:
            entry.append(f"sub sp, sp, #{frame}")
            leave.insert(0, f"add sp, sp, #{frame}")
        leave.append("pop {" + ", ".join([*saved, "pc"]) + "}")
        if ".Larguments" in code:
            entry.insert(0, f".set .Larguments, {frame + 16 * vectors + 4 * len(saved) + 4}")
        return entry, leave

    def _laid_out(self, lines: list[str]) -> list[str]:
        """A last look at the whole function, for an instruction set that needs one."""
        return lines

    @contextmanager
    def aside(self) -> Iterator[list[str]]:
        """Collects the block's lines in a list of their own, such as for a subroutine."""
        main, self.lines = self.lines, []
        yield self.lines
        self.lines = main


_FILE = """\
/* {summary}
 * {declaration}
 */
    .syntax unified
    .thumb
    .section .text.{name}, "ax", %progbits
    .balign 4
    .global {name}
    .type {name}, %function
    .thumb_func
{name}:
    .cfi_sections .debug_frame
    .cfi_startproc
#ifdef __ARM_FEATURE_BTI_DEFAULT
    .inst.w 0xF3AF800F /* bti, for a call through a linker's veneer */
#endif
{body}
    .cfi_endproc
    .size {name}, . - {name}
"""
