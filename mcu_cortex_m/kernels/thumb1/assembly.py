"""The assembly writer, within the limits of Armv6-M.

Arithmetic sets the flags and reaches only r0 to r7, though `mov`, `add` and `cmp` reach all
registers. Immediates have 8 bits, address offsets 5, and branches are short.
"""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

from mcu_cortex_m.kernels.assembly import CORE, LOW, Assembly, Function, Slot, register_list
from mcu_cortex_m.kernels.thumb.emit import Cursor, Style, temporaries

# Sums live here. `lr` is first, so that it is free again before any subroutine is called.
HIGH = ("lr", "r12", "r11", "r10", "r9", "r8")

_PAIRS = ("eq ne", "hs lo", "hi ls", "ge lt", "gt le", "mi pl")
_OPPOSITE = {a: b for pair in map(str.split, _PAIRS) for a, b in (pair, pair[::-1])}
_BRANCH = re.compile(rf"\s+b({'|'.join(_OPPOSITE)})? (\.L\w+)")
# How far a branch reaches with and without a condition, in bytes and with a little to spare.
_NEAR, _FAR = 250, 2040


class Thumb1Assembly(Assembly):
    """Unlike in Thumb-2, `constant`, `add` and `advance` change the flags.

    A branch too long for `b` becomes `bl`, so `lr` must not hold a value across one.
    """

    def __init__(self, *parameters: str) -> None:
        super().__init__(*parameters)
        self._subroutines: dict[Hashable, tuple[str, list[str]]] = {}
        self._borrowed: list[Slot] = []

    def free(self, pool: Sequence[str] = CORE) -> list[str]:
        return super().free(LOW if pool is CORE else pool)

    def constant(self, register: str, value: int) -> None:
        value &= 0xFFFFFFFF
        ways = (
            _byte_by_byte(register, value),
            [*_byte_by_byte(register, -value & 0xFFFFFFFF), f"rsbs {register}, {register}, #0"],
        )
        self(*min(ways, key=len))

    def add(self, result: str, source: str, amount: int) -> None:
        """For an amount over 510, takes a free register if `result` is `source`."""
        operation, size = "adds" if amount > 0 else "subs", abs(amount)
        if result != source and size < 8:
            self(f"{operation} {result}, {source}, #{size}")
        elif result != source:
            self.constant(result, size)
            self(f"{operation} {result}, {source}, {result}")
        elif size <= 510:
            parts = min(size, 255), size - 255
            self(*(f"{operation} {result}, #{part}" for part in parts if part > 0))
        else:
            with temporaries(self, 1) as (step,):
                self.constant(step, size)
                self(f"{operation} {result}, {result}, {step}")

    def compare(self, register: str, value: int) -> None:
        """Takes a free register for a value outside 0..255."""
        if 0 <= value <= 255:
            self(f"cmp {register}, #{value}")
            return
        with temporaries(self, 1) as (limit,):
            self.constant(limit, value)
            self(f"cmp {register}, {limit}")

    def call(self, key: Hashable, write: Callable[[], None]) -> None:
        """Calls a subroutine, which `write` writes for the first call with this key."""
        if key not in self._subroutines:
            with self.aside() as lines:
                self.place(label := self.label())
                write()
            self._subroutines[key] = label, lines
        self(f"bl {self._subroutines[key][0]}")

    @contextmanager
    def borrowing(self, count: int, *, but: Sequence[str]) -> Iterator[list[str]]:
        """Low registers whose values wait on the stack, in slots that all borrowers share."""
        registers = [register for register in LOW if register not in but][:count]
        while len(self._borrowed) < count:
            self._borrowed.append(self.slot())
        pairs = list(zip(registers, self._borrowed, strict=False))
        self(*(f"str {register}, {slot}" for register, slot in pairs))
        yield registers
        self(*(f"ldr {register}, {slot}" for register, slot in pairs))

    def finish(self, stem: str, summary: str = "", subroutines: Sequence[str] = ()) -> Function:
        own = [line for _, lines in self._subroutines.values() for line in lines]
        return super().finish(stem, summary, [*subroutines, *own])

    def _entry_and_exit(self, code: str) -> tuple[list[str], list[str]]:
        """`push` cannot name r8 to r11, so they pass through r4 to r7."""
        low = register_list(LOW[4:])
        entry, leave = ["push {r4, r5, r6, r7, lr}"], ["pop {r4, r5, r6, r7, pc}"]
        pushed = 20
        if re.search(r"\br(8|9|10|11)\b", code):
            pairs = list(zip(LOW[4:], CORE[8:12], strict=True))
            entry += [*(f"mov {a}, {b}" for a, b in pairs), f"push {low}"]
            leave[:0] = [f"pop {low}", *(f"mov {b}, {a}" for a, b in pairs)]
            pushed += 16
        frame = self._frame + (self._frame + pushed) % 8
        entry.append(f"sub sp, sp, #{frame}")
        leave.insert(0, f"add sp, sp, #{frame}")
        if ".Larguments" in code:
            entry.insert(0, f".set .Larguments, {frame + pushed}")
        return entry, leave

    def _laid_out(self, lines: list[str]) -> list[str]:
        """Lengthens the branches that fall short, which may push others out of reach."""
        while (longer := self._lengthened(lines)) != lines:
            lines = longer
        return lines

    def _lengthened(self, lines: list[str]) -> list[str]:
        addresses = list(accumulate(map(_size, lines), initial=0))
        labels = {x[:-1]: at for x, at in zip(lines, addresses, strict=False) if x.endswith(":")}
        result = []
        for line, address in zip(lines, addresses, strict=False):
            match = _BRANCH.fullmatch(line)
            if not match or abs(labels[match[2]] - address) <= (_NEAR if match[1] else _FAR):
                result.append(line)
            elif match[1]:
                skip = self.label()
                result += [f"    b{_OPPOSITE[match[1]]} {skip}", f"    b {match[2]}", f"{skip}:"]
            else:
                result.append(f"    bl {match[2]}")
        return result


def _size(line: str) -> int:
    text = line.strip()
    return 0 if text.startswith((".", "/*")) else 4 if text.startswith("bl ") else 2


def _byte_by_byte(register: str, value: int) -> list[str]:
    """Builds an unsigned value from its top bits down."""
    left = max(value.bit_length() - 8, 0)
    lines = [f"movs {register}, #{value >> left}"]
    while left:
        value &= (1 << left) - 1
        after = max(value.bit_length() - 8, 0)
        lines.append(f"lsls {register}, {register}, #{left - after}")
        lines += [f"adds {register}, #{value >> after}"] * (value > 0)
        left = after
    return lines


class ByteCursor(Cursor):
    """`ldrb` and `strb` reach 31 bytes past a register, and nothing before it."""

    def at(self, offset: int = 0, reach: int = 31) -> str:
        if not 0 <= self.lag + offset <= reach:
            self.settle(-offset)
        return f"[{self.register}, #{self.lag + offset}]"


class Thumb1Style(Style):
    def assembly(self, *parameters: str) -> Thumb1Assembly:
        return Thumb1Assembly(*parameters)

    def cursor(self, asm: Assembly, register: str) -> Cursor:
        return ByteCursor(asm, register)

    @property
    def _library(self) -> str:
        return "thumb1"


def load_signed(asm: Assembly, register: str, source: Cursor, offset: int = 0) -> None:
    """`ldrsb` has no form with a constant offset."""
    asm(f"ldrb {register}, {source.at(offset)}", f"sxtb {register}, {register}")


def clamp(asm: Thumb1Assembly, value: str, limits: tuple[int, int], spare: str) -> None:
    """Clamps a value of at most 31 bits to a range within int8."""
    (low, high), inside = limits, asm.label()
    asm.advance(value, -low)
    asm(f"cmp {value}, #{high - low}", f"bls {inside}", f"asrs {spare}, {value}, #31")
    asm(f"movs {value}, #{high - low}", f"bics {value}, {spare}")
    asm.place(inside)
    asm.advance(value, low)
