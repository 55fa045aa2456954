"""Small pieces of scalar code that all the generators here use."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from mcu_core.base.arrays import Array
from mcu_core.ir import Op, Tensor
from mcu_core.ir.analysis.strides import LoopAxis
from mcu_core.stages.kernels import Kernel
from mcu_cortex_m.kernels.assembly import CORE, Assembly, Function, is_immediate, register_list
from mcu_cortex_m.kernels.scheduling import schedule
from mcu_cortex_m.timing import CoreTiming


@dataclass(frozen=True)
class Style:
    """What the generated code may use, and whether it should be small rather than fast."""

    prefix: str
    dsp: bool
    compact: bool
    # The timing model to order the code for, if any.
    core: CoreTiming | None = None
    # Whether the layer is a wide operator, though it is described by its int8 twin's class.
    wide: bool = False
    # How hard the scheduler searches. With 0, the code stays in the order written.
    effort: int = 1

    @property
    def dual_issue(self) -> bool:
        """Whether single loads can run beside the multiplies, where `ldm` cannot."""
        return self.core is not None and self.core.name == "cortex-m7"

    def unroll(self, fast: int, small: int = 1) -> int:
        return small if self.compact else fast

    def assembly(self, *parameters: str) -> Assembly:
        return Assembly(*parameters)

    def cursor(self, asm: Assembly, register: str) -> "Cursor":
        return Cursor(asm, register, singly=self.dual_issue)

    def cycles(self, asm: Assembly) -> int:
        """What straight-line code costs in a loop, once it is ordered for the core."""
        assert self.core
        return self.core.cycles(self.ordered(asm.lines), looping=True)

    def finish(self, asm: Assembly, kind: str, summary: str) -> Function:
        asm.lines = self.ordered(asm.lines)
        return asm.finish(f"{self.prefix}{self._library}_{kind}", summary)

    def kernel(
        self,
        kind: str,
        functions: Sequence[Function],
        call: str,
        constants: Mapping[str, Array] | None = None,
        *,
        scratch_bytes: int = 0,
        overlap: Mapping[int, int] | None = None,
        overread: int = 0,
    ) -> Kernel:
        return Kernel(
            name=f"{self._library}_{kind}",
            call=call,
            declarations="\n".join(dict.fromkeys(each.declaration for each in functions)),
            sources={name: text for each in functions for name, text in each.sources.items()},
            constants=constants or {},
            scratch_bytes=scratch_bytes,
            overlap=overlap or {},
            overread=overread,
        )

    def ordered(self, lines: list[str]) -> list[str]:
        if self.core and self.effort:
            return schedule(lines, self.core, effort=self.effort)
        return lines

    @property
    def _library(self) -> str:
        return ("dsp" if self.dsp else "thumb2") + "_wide" * self.wide


class Cursor:
    """A pointer whose moves are folded into address offsets, and reach its register late."""

    def __init__(self, asm: Assembly, register: str, *, singly: bool = False) -> None:
        """With `singly`, each word gets a load of its own."""
        self.asm, self.register, self.singly = asm, register, singly
        self.lag = 0  # how far the register is behind the pointer

    def move(self, amount: int) -> None:
        self.lag += amount

    def settle(self, lag: int = 0) -> None:
        """Brings the register up to the pointer, or to `lag` bytes behind it."""
        self.asm.add(self.register, self.register, int(self.lag - lag))
        self.lag = lag

    def at(self, offset: int = 0, reach: int = 4095) -> str:
        """The address `offset` bytes past the pointer."""
        if not -255 <= self.lag + offset <= reach:
            self.settle(-offset)
        return f"[{self.register}, #{self.lag + offset}]"

    def load_words(self, registers: Sequence[str], offset: int = 0) -> None:
        """Loads consecutive aligned words, and leaves the pointer where it is."""
        if self.singly:
            for index, register in enumerate(registers):
                self.asm(f"ldr {register}, {self.at(offset + 4 * index)}")
            return
        rising = list(registers) == sorted(registers, key=CORE.index)
        if self.lag + offset == 0 and rising:
            self.asm(transfer("ld", self.register, registers))
            self.lag -= 4 * len(registers)
            return
        for index in range(0, len(registers), 2):
            pair = registers[index : index + 2]
            address = self.at(offset + 4 * index, reach=1020)
            self.asm(f"ldr{'d' * (len(pair) - 1)} {', '.join(pair)}, {address}")

    def take_words(self, registers: Sequence[str]) -> None:
        """Loads consecutive aligned words, and moves past them."""
        self.load_words(registers)
        self.move(4 * len(registers))


def transfer(direction: str, pointer: str, registers: Sequence[str]) -> str:
    """Loads ("ld") or stores ("st") rising registers at an aligned pointer, which advances."""
    if len(registers) == 1:
        return f"{direction}r {registers[0]}, [{pointer}], #4"
    return f"{direction}m {pointer}!, {register_list(registers)}"


@contextmanager
def temporaries(asm: Assembly, count: int) -> Iterator[list[str]]:
    """Unnamed registers, in rising order."""
    with asm.registers(*[""] * count) as registers:
        yield registers


@contextmanager
def loop(asm: Assembly, count: int, *cursors: Cursor, spill: bool = False) -> Iterator[None]:
    """Repeats the block, which moves the cursors."""
    lags = [cursor.lag for cursor in cursors]
    with asm.repeat(count, "", spill=spill):
        yield
        if count > 1:
            for cursor, lag in zip(cursors, lags, strict=True):
                cursor.settle(lag)


@contextmanager
def nested_loops(
    asm: Assembly, axes: Sequence[LoopAxis], cursors: Sequence[Cursor]
) -> Iterator[None]:
    """Loops over all axes but the last. The block moves the cursors along the whole of that one."""
    if len(axes) == 1:
        yield
        return
    (count, steps), (inner_count, inner_steps) = axes[:2]
    with loop(asm, count, *cursors, spill=True):
        with nested_loops(asm, axes[1:], cursors):
            yield
        for cursor, step, inner_step in zip(cursors, steps, inner_steps, strict=True):
            cursor.move(step - inner_count * inner_step)


def unrolled(
    asm: Assembly, count: int, most: int, *cursors: Cursor, spill: bool = False
) -> Iterator[None]:
    """Makes the caller's `for` body run `count` times, written at most `most` times in a loop."""
    if count <= most:
        yield from [None] * count
        return
    factor = min(range(most, most // 2, -1), key=lambda copies: count % copies)
    with loop(asm, count // factor, *cursors, spill=spill):
        yield from [None] * factor
    yield from [None] * (count % factor)


def compare(asm: Assembly, register: str, value: int) -> None:
    if is_immediate(value):
        asm(f"cmp {register}, #{value & 0xFFFFFFFF}")
        return
    with temporaries(asm, 1) as (limit,):
        asm.constant(limit, value)
        asm(f"cmp {register}, {limit}")


def copy_bytes(asm: Assembly, target: str, source: str, count: int, *, aligned: bool) -> None:
    """Advances both pointers."""
    with temporaries(asm, 4) as values:
        if aligned:
            for _ in unrolled(asm, count // 16, 4):
                asm(transfer("ld", source, values), transfer("st", target, values))
            if rest := values[: count % 16 // 4]:
                asm(transfer("ld", source, rest), transfer("st", target, rest))
            return
        for suffix, size in _pieces(asm, count):
            asm(f"ldr{suffix} {values[0]}, [{source}], #{size}")
            asm(f"str{suffix} {values[0]}, [{target}], #{size}")


def fill_bytes(asm: Assembly, target: str, value: int, count: int) -> None:
    """Advances the pointer."""
    with temporaries(asm, 1) as (word,):
        asm.constant(word, (value & 0xFF) * 0x01010101)
        for suffix, size in _pieces(asm, count):
            asm(f"str{suffix} {word}, [{target}], #{size}")


def _pieces(asm: Assembly, count: int) -> Iterator[tuple[str, int]]:
    for _ in unrolled(asm, count // 4, 8):
        yield "", 4
    yield from [(suffix, size) for suffix, size in (("h", 2), ("b", 1)) if count & size]


def as_words(values: ArrayLike, dtype: str = "<i4") -> Array:
    """[rows, ...] cut to `dtype`, with each row's bytes padded and seen as int32 words."""
    narrow = np.asarray(values, np.int64).astype(dtype, order="C")
    raw = narrow.reshape(len(narrow), -1).view(np.uint8)
    return np.pad(raw, ((0, 0), (0, -raw.shape[1] % 4))).view("<i4")


def pad_rows(values: Array, multiple: int) -> Array:
    """Adds rows of zeros."""
    return np.pad(values, [(0, -len(values) % multiple)] + [(0, 0)] * (values.ndim - 1))


def load_of(tensor: Tensor) -> str:
    """The instruction that loads one of its values."""
    return {"int8": "ldrsb", "uint8": "ldrb", "int16": "ldrsh", "int32": "ldr"}[tensor.dtype]


def store_of(tensor: Tensor) -> str:
    return {1: "strb", 2: "strh", 4: "str"}[tensor.itemsize]


def pointers_of(op: Op) -> tuple[str, str]:
    """The C parameters for an operator's input and output."""
    return f"const {op.input.dtype}_t *input", f"{op.output.dtype}_t *output"


def per_image(function: Function, op: Op, images: int, *constants: str) -> str:
    """Calls `function(input, output, *constants)` for each image of the batch."""
    pointers = [("input0", 0, op.input.size // images), ("output0", 0, op.output.size // images)]
    return per_group_and_image(function, 1, images, pointers + [(x, 0, 0) for x in constants])


def per_group_and_image(
    function: Function, groups: int, images: int, pointers: Sequence[tuple[str, int, int]]
) -> str:
    """Calls `function` for each. `pointers` come with their steps for a group and for an image."""
    counts = {"group": groups, "image": images}
    arguments = []
    for pointer, *steps in pointers:
        moves = zip(counts, steps, strict=True)
        terms = [f"{name} * {step}" for name, step in moves if step and counts[name] > 1]
        arguments.append(" + ".join([pointer, *terms]))
    call = function.call(*arguments)
    for name, count in counts.items():
        call = for_each(name, count, call) if count > 1 else call
    return call


def for_each(variable: str, count: int, statement: str) -> str:
    """A C loop."""
    return f"for (int {variable} = 0; {variable} < {count}; {variable}++) {statement}"
