"""Vector loads and stores through moving pointers, loops, copies and fills."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

from mcu_core.ir import Tensor
from mcu_core.ir.analysis.strides import LoopAxis
from mcu_cortex_m.kernels.assembly import CORE, Assembly, Slot

VECTOR_BYTES = 16
# Loads and stores take whole vectors, so they may pass the last byte that matters by this much.
OVERRUN = VECTOR_BYTES - 1
# `lr` counts low-overhead loops.
GENERAL = CORE[:-1]
_WHOLE = {4: "w.32", 2: "h.16", 1: "b.8"}
_SCALE = {"w": 4, "h": 2, "b": 1}
_LOOP_REACH_LINES = 1000

# A number of rounds that is known, or that the caller leaves in a slot.
Count = int | Slot


class Pointer:
    """A register that is accessed by offset, and moved for free by write-back where it can be.

    Offsets count from where it pointed at first, and are multiples of `alignment`, as that
    address is. A `form` such as "b.s16" widens or narrows, and needs a register below r8.
    """

    def __init__(self, asm: Assembly, register: str, alignment: int = 4) -> None:
        self.asm = asm
        self.register = register
        self._whole = _WHOLE[math.gcd(alignment, 4)]
        self._at = 0
        self._last: tuple[int, str] | None = None
        # In a block that awaits scheduling: how far it has advanced, and the offset it must end at.
        self._deferred: tuple[int, int] | None = None

    def defer(self) -> None:
        """From now on, accesses are written with plain offsets, in or out of reach."""
        self._deferred, self._last = (0, self._at), None

    def resume(self) -> tuple[int, int]:
        """Ends `defer`. The caller must move the register from the first offset to the second."""
        assert self._deferred
        (advanced, end), start = self._deferred, self._at
        self._deferred, self._at = None, end - advanced
        return start, end

    def reaches(self, distance: int, form: str = "") -> bool:
        scale = _SCALE[(form or self._whole)[0]]
        return distance % scale == 0 and abs(distance) <= 127 * scale

    def load(self, vector: str, offset: int, form: str = "") -> None:
        self._access("vldr", vector, offset, form or self._whole.replace(".", ".u"))

    def store(self, vector: str, offset: int, form: str = "", *, masked: bool = False) -> None:
        """`masked` stores only the lanes that `mask_lanes` chose."""
        form = form or ("b.8" if masked else self._whole)
        self._access("vstr", vector, offset, form, masked)

    def load_words(self, registers: str, offset: int, count: int) -> None:
        self.seek(offset)
        self.asm(f"ldm {self.register}!, {registers}")
        self._at += 4 * count

    def seek(self, offset: int) -> None:
        if not self._write_back(offset):
            self.asm.add(self.register, self.register, offset - self._at)
            self._at = offset

    def advance(self, offset: int) -> None:
        """Moves to `offset`, and counts from there: the last step of a loop's body."""
        if self._deferred:
            self._deferred = (self._deferred[0] + offset,) * 2
            return
        self.seek(offset)
        self._at = 0

    @contextmanager
    def stepping(self, offset: int, total: int) -> Iterator[None]:
        """Goes around a loop that starts at `offset`, and advances by `total` in all."""
        self.advance(offset)
        yield
        self.passed(offset + total)

    def passed(self, offset: int) -> None:
        """Notes that a loop has left the register at `offset`."""
        self._at, self._last = offset, None

    def _access(self, verb: str, vector: str, offset: int, form: str, masked: bool = False) -> None:
        address = f"[{self.register}]"
        if self._deferred:
            address = f"[{self.register}, #{self._deferred[0] + offset}]"
        elif not self._write_back(offset) and self.reaches(offset - self._at, form):
            address, self._at = f"[{self.register}, #{offset - self._at}]!", offset
        else:
            self.seek(offset)
        if masked:
            self.asm("vpst")
        self.asm(f"{verb}{form[0]}{'t' if masked else ''}{form[1:]} {vector}, {address}")
        self._last = None if self._deferred else (len(self.asm.lines) - 1, form)

    def _write_back(self, offset: int) -> bool:
        """Tries to have the previous access leave the register at `offset`."""
        distance = offset - self._at
        if not distance or self._last is None:
            return not distance
        index, form = self._last
        lines = self.asm.lines
        # A label, a branch or another use in between would see the register move too early.
        barrier = re.compile(rf"\.L|\b{self.register}\b")
        if not lines[index].endswith(f"[{self.register}]") or not self.reaches(distance, form):
            return False
        if any(map(barrier.search, lines[index + 1 :])):
            return False
        lines[index] += f", #{distance}"
        self._at = offset
        return True


Steps = Sequence[tuple[Pointer, int, int]]


def repeated(value: int, tensor: Tensor) -> int:
    """The halfword that fills a tensor with this value."""
    return (value & 0xFF) * 0x101 if tensor.itemsize == 1 else value & 0xFFFF


def set_count(asm: Assembly, register: str, count: Count) -> None:
    if isinstance(count, Slot):
        asm(f"ldr {register}, {count}")
    else:
        asm.constant(register, count)


@contextmanager
def fast_loop(asm: Assembly, count: Count) -> Iterator[None]:
    """An innermost loop, which costs nothing per round on the core."""
    if count == 1:
        yield
        return
    with asm.registers("", pool=["lr"]):
        set_count(asm, "lr", count)
        asm.place(top := asm.label())
        start = len(asm.lines)
        yield
        if len(asm.lines) - start < _LOOP_REACH_LINES:
            asm(f"le lr, {top}")
        else:
            asm("subs lr, lr, #1", f"bne {top}")


@contextmanager
def _walking(steps: Steps, rounds: int, loop: AbstractContextManager[None]) -> Iterator[None]:
    with ExitStack() as stack:
        for pointer, start, step in steps:
            stack.enter_context(pointer.stepping(start, rounds * step))
        with loop:
            yield
            for pointer, _, step in steps:
                pointer.advance(step)


def strided_loop(
    asm: Assembly, count: int, steps: Steps, *, inner: bool = False
) -> AbstractContextManager[None]:
    """Moves each (pointer, start, step) on after each round. Offsets inside count from zero."""
    fast = inner and "lr" in asm.free()
    return _walking(steps, count, fast_loop(asm, count) if fast else asm.repeat(count, "", GENERAL))


def lane_loop(
    asm: Assembly, elements: int, lanes: int, steps: Steps
) -> AbstractContextManager[None]:
    """A round for each vector of `elements`. The last round touches only its own lanes."""

    @contextmanager
    def loop() -> Iterator[None]:
        with asm.registers("", pool=["lr"]):
            asm.constant("lr", elements)
            asm(f"dlstp.{128 // lanes} lr, lr")
            asm.place(top := asm.label())
            yield
            asm(f"letp lr, {top}")

    return _walking(steps, -(-elements // lanes), loop())


def mask_lanes(asm: Assembly, lanes: int, bits: int, pool: Sequence[str] = CORE) -> None:
    """Chooses the first lanes for masked stores."""
    with asm.registers("", pool=pool) as (count,):
        asm(f"mov {count}, #{lanes}", f"vctp.{bits} {count}")


def gather_sums(asm: Assembly, vector: str, sums: Sequence[str], used: int = 4) -> None:
    """Moves four core registers to the lanes of a vector."""
    for lane in range(min(used, 2)):
        asm(f"vmov {vector}[{lane + 2}], {vector}[{lane}], {sums[lane]}, {sums[lane + 2]}")


def splat(asm: Assembly, vector: str, value: int, bits: int = 32) -> None:
    if bits == 8:
        asm(f"vmov.i8 {vector}, #{value & 0xFF}")
        return
    if bits == 16:
        asm(f"vmov.i16 {vector}, #{value & 0xFF00}")
        asm(*[f"vorr.i16 {vector}, #{value & 0xFF}"] * bool(value & 0xFF))
        return
    with asm.registers("") as (word,):
        asm.constant(word, value)
        asm(f"vdup.{bits} {vector}, {word}")


def copy(
    source: tuple[Pointer, int] | str, target: Pointer, start: int, nbytes: int, unroll: int
) -> None:
    """Copies from (pointer, offset), or fills from a vector, in whole vectors. Uses q0."""
    vectors = -(-nbytes // VECTOR_BYTES)
    reads = [] if isinstance(source, str) else [source]

    def move(indices: range, read_at: int, write_at: int) -> None:
        for offset in (index * VECTOR_BYTES for index in indices):
            for pointer, _ in reads:
                pointer.load("q0", read_at + offset)
            target.store(source if isinstance(source, str) else "q0", write_at + offset)

    rounds = vectors // unroll if vectors > 2 * unroll else 0
    if rounds:
        steps = [(pointer, at, unroll * VECTOR_BYTES) for pointer, at in [*reads, (target, start)]]
        with strided_loop(target.asm, rounds, steps, inner=True):
            move(range(unroll), 0, 0)
    move(range(rounds * unroll, vectors), reads[0][1] if reads else 0, start)


@contextmanager
def nested_loops(axes: Sequence[LoopAxis], pointers: Sequence[Pointer]) -> Iterator[None]:
    with ExitStack() as stack:
        for count, steps in axes:
            walk = [(pointer, 0, step) for pointer, step in zip(pointers, steps, strict=True)]
            stack.enter_context(strided_loop(pointers[0].asm, count, walk))
        yield
