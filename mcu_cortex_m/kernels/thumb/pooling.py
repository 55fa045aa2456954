"""Pools and reductions, a word of channels at a time. Each kind of border has its own code."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from mcu_core.ir import MaxPool, Op, Pool, ReduceMax, ReduceSum
from mcu_core.ir.analysis.geometry import Axis, Geometry
from mcu_core.ir.ops.wide import WideMaxPool, WidePool
from mcu_core.stages.kernels import Kernel
from mcu_cortex_m.kernels.assembly import Assembly
from mcu_cortex_m.kernels.thumb.emit import (
    Cursor,
    Style,
    loop,
    per_image,
    pointers_of,
    store_of,
    temporaries,
    unrolled,
)
from mcu_cortex_m.kernels.thumb.requantize import for_one_channel, narrow

_GROUP = 4
_MAX_BORDERS = 25
# So many int8 values add up within a halfword.
_HALFWORD_TERMS = 256


def pool(op: Pool | WidePool, style: Style) -> Kernel | None:
    geometry = Geometry.of(op).with_long_rows()
    if len(geometry.rows.runs()) * len(geometry.columns.runs()) > _MAX_BORDERS:
        return None
    if isinstance(op, MaxPool | WideMaxPool):
        return _kernel(op, geometry, _maximum(op, style, op.clamp), style)
    halfwords = style.dsp and geometry.rows.size * geometry.columns.size <= _HALFWORD_TERMS
    return _kernel(op, geometry, _Average(op, halfwords, op.clamp), style)


def reduction(op: ReduceMax | ReduceSum, style: Style) -> Kernel | None:
    """A pool whose windows lie side by side in one row."""
    outer, count, inner = op.input.shape
    geometry = Geometry(1, Axis(1, 1), Axis(outer * count, outer, count, count), inner, inner)
    if isinstance(op, ReduceMax):
        limits = np.iinfo(op.input.dtype)
        return _kernel(op, geometry, _maximum(op, style, (limits.min, limits.max)), style)
    if op.rescale.per_channel:
        return None
    return _kernel(op, geometry, _RescaledSum(op, style), style)


class _Reducer(ABC):
    """Folds the taps of a word's channels into `totals`, and stores them."""

    # Whether it loads a whole word, however few channels are left.
    loads_words = False

    def __init__(self, op: Op) -> None:
        self.op, self.item = op, op.input.itemsize

    @abstractmethod
    def tap(self, asm: Assembly, source: Cursor, totals: Sequence[str], first: bool) -> None: ...

    @abstractmethod
    def store(self, asm: Assembly, output: str, totals: Sequence[str], taps: int) -> None: ...


class _ByteMaximum(_Reducer):
    def __init__(self, op: Op, clamp: tuple[int, int]) -> None:
        super().__init__(op)
        self.clamp = clamp

    def tap(self, asm: Assembly, source: Cursor, totals: Sequence[str], first: bool) -> None:
        with temporaries(asm, 0 if first else len(totals)) as values:
            _load_bytes(asm, source, values or totals)
            for total, value in zip(totals, values, strict=False):
                asm(f"cmp {value}, {total}", "it gt", f"movgt {total}, {value}")

    def store(self, asm: Assembly, output: str, totals: Sequence[str], taps: int) -> None:
        for total in totals:
            narrow(asm, total, self.clamp)
            asm(f"strb {total}, [{output}], #1")


class _WordMaximum(_ByteMaximum):
    loads_words = True

    def tap(self, asm: Assembly, source: Cursor, totals: Sequence[str], first: bool) -> None:
        with temporaries(asm, 1) as (value,):
            asm(f"ldr {totals[0] if first else value}, {source.at()}")
            if not first:
                self._select(asm, totals[0], value, greater=True)

    def store(self, asm: Assembly, output: str, totals: Sequence[str], taps: int) -> None:
        best, bits = totals[0], 8 * self.item
        for limit, greater in zip(self.clamp, (True, False), strict=True):
            if limit != (-(1 << bits - 1) if greater else (1 << bits - 1) - 1):
                with temporaries(asm, 1) as (value,):
                    asm.constant(value, limit % 2**bits * (0xFFFFFFFF // (2**bits - 1)))
                    self._select(asm, best, value, greater)
        if len(totals) * self.item == _GROUP:
            asm(f"str {best}, [{output}], #4")
            return
        for index in range(len(totals)):
            asm(*[f"lsr {best}, {best}, #8"] * (index > 0))
            asm(f"{store_of(self.op.output)} {best}, [{output}], #{self.item}")

    def _select(self, asm: Assembly, best: str, value: str, greater: bool) -> None:
        """`ssub8` and `ssub16` flag the lanes where the first operand is not the lesser."""
        left, right = (value, best) if greater else (best, value)
        with temporaries(asm, 1) as (unused,):
            asm(f"ssub{8 * self.item} {unused}, {left}, {right}", f"sel {best}, {value}, {best}")


def _maximum(op: Op, style: Style, clamp: tuple[int, int]) -> _Reducer:
    return _WordMaximum(op, clamp) if style.dsp else _ByteMaximum(op, clamp)


class _Sum(_Reducer):
    """With `halfwords`, two registers hold four sums of int8 until they are stored."""

    def __init__(self, op: Op, halfwords: bool) -> None:
        super().__init__(op)
        self.halfwords = halfwords and self.item == 1
        self.loads_words = self.halfwords or self.item == 2

    def tap(self, asm: Assembly, source: Cursor, totals: Sequence[str], first: bool) -> None:
        if self.loads_words:
            if self.halfwords:
                forms = (
                    ("sxtb16 {t}, {w}", "sxtb16 {t}, {w}, ror #8")
                    if first
                    else ("sxtab16 {t}, {t}, {w}", "sxtab16 {t}, {t}, {w}, ror #8")
                )
            else:
                forms = (
                    ("sxth {t}, {w}", "asr {t}, {w}, #16")
                    if first
                    else ("sxtah {t}, {t}, {w}", "add {t}, {t}, {w}, asr #16")
                )
            with temporaries(asm, 1) as (word,):
                asm(f"ldr {word}, {source.at()}")
                asm(*(form.format(t=t, w=word) for form, t in zip(forms, totals, strict=False)))
            return
        with temporaries(asm, 0 if first else len(totals)) as values:
            _load_bytes(asm, source, values or totals)
            asm(*(f"add {a}, {a}, {b}" for a, b in zip(totals, values, strict=False)))

    def store(self, asm: Assembly, output: str, totals: Sequence[str], taps: int) -> None:
        if self.halfwords:
            asm(*(f"asr {b}, {a}, #16" for a, b in zip(totals, totals[2:], strict=False)))
            asm(*(f"sxth {total}, {total}" for total in totals[:2]))
        self._finish(asm, totals, taps)
        result = self.op.output
        asm(*(f"{store_of(result)} {x}, [{output}], #{result.itemsize}" for x in totals))

    @abstractmethod
    def _finish(self, asm: Assembly, totals: Sequence[str], taps: int) -> None: ...


class _Average(_Sum):
    def __init__(self, op: Op, halfwords: bool, clamp: tuple[int, int]) -> None:
        super().__init__(op, halfwords)
        self.clamp = clamp

    def _finish(self, asm: Assembly, totals: Sequence[str], taps: int) -> None:
        """Adds half the divisor away from zero, and divides towards zero."""
        if taps & (taps - 1):
            with temporaries(asm, 3) as (divisor, half, sign):
                asm.constant(divisor, taps)
                asm.constant(half, taps // 2)
                for total in totals:
                    asm(f"eor {sign}, {half}, {total}, asr #31")
                    asm(f"add {sign}, {sign}, {total}, lsr #31")
                    asm(f"add {total}, {total}, {sign}", f"sdiv {total}, {total}, {divisor}")
        elif taps > 1:
            for total in totals:
                asm(f"add {total}, {total}, {total}, asr #31")
                asm.advance(total, taps // 2)
                asm(f"asr {total}, {total}, #{taps.bit_length() - 1}")
        for total in totals:
            narrow(asm, total, self.clamp, 8 * self.item)


class _RescaledSum(_Sum):
    def __init__(self, op: ReduceSum, style: Style) -> None:
        count = op.input.shape[1]
        super().__init__(op, style.dsp and count <= _HALFWORD_TERMS)
        bias = -count * op.input.zero_point
        least, greatest = op.input.limits
        bounds = bias + least * count, bias + greatest * count
        self.requantizer = for_one_channel(op, bounds, bias, style.dsp)

    def _finish(self, asm: Assembly, totals: Sequence[str], taps: int) -> None:
        values = self.requantizer.words()[0]
        with temporaries(asm, len(values) + 1) as (*words, spare):
            for register, value in zip(words, values, strict=True):
                asm.constant(register, int(value))
            for total in totals:
                asm.advance(total, int(self.requantizer.start[0]))
                self.requantizer.emit(asm, total, words, spare)


def _load_bytes(asm: Assembly, source: Cursor, registers: Sequence[str]) -> None:
    for index, register in enumerate(registers):
        asm(f"ldrsb {register}, {source.at(index)}")


def _kernel(op: Op, geometry: Geometry, reducer: _Reducer, style: Style) -> Kernel:
    kind, geometry = op.kind, geometry.in_bytes(op)
    rows, columns, channels = geometry.rows, geometry.columns, geometry.channels
    asm = Assembly(*pointers_of(op))
    source = Cursor(asm, asm.arguments[0])
    asm.advance(source.register, -rows.before * geometry.row_bytes - columns.before * channels)
    for down in rows.runs():
        with loop(asm, down.count, source, spill=True):
            for across in columns.runs():
                with loop(asm, across.count, source):
                    _pixel(asm, source, geometry, (down.taps, across.taps), reducer, style)
                    source.move((columns.stride - 1) * channels)
            source.move(
                rows.stride * geometry.row_bytes - columns.outputs * columns.stride * channels
            )
    summary = f"{kind} of {rows.size}x{columns.size} pixels of {channels} bytes."
    function = style.finish(asm, kind, summary)
    call = per_image(function, op, geometry.batch)
    overread = -channels % _GROUP if reducer.loads_words else 0
    return style.kernel(kind, [function], call, overlap={0: geometry.lead()}, overread=overread)


def _pixel(
    asm: Assembly,
    source: Cursor,
    geometry: Geometry,
    taps: tuple[Sequence[int], Sequence[int]],
    reducer: _Reducer,
    style: Style,
) -> None:
    """Moves `source` on by one pixel."""
    steps = (
        geometry.rows.dilation * geometry.row_bytes,
        geometry.columns.dilation * geometry.channels,
    )
    start = taps[0][0] * steps[0] + taps[1][0] * steps[1]
    height, width = map(len, taps)
    if width * steps[1] == steps[0]:
        height, width = 1, height * width
    most = style.unroll(16 if reducer.loads_words else 5)

    def group(channels: int) -> None:
        def row(count: int) -> None:
            for _ in unrolled(asm, count, most, source):
                reducer.tap(asm, source, totals, first=False)
                source.move(steps[1])
            source.move(steps[0] - width * steps[1])

        with temporaries(asm, channels // reducer.item) as totals:
            source.move(start)
            reducer.tap(asm, source, totals, first=True)
            source.move(steps[1])
            row(width - 1)
            for _ in unrolled(asm, height - 1, max(most // width, 1), source):
                row(width)
            source.move(channels - start - height * steps[0])
            reducer.store(asm, asm.arguments[1], totals, height * width)

    groups, rest = divmod(geometry.channels, _GROUP)
    if groups:
        with loop(asm, groups, source):
            group(_GROUP)
    if rest:
        group(rest)
