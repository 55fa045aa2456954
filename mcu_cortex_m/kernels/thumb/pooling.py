"""Pools and reductions over int8, four channels at a time. Each kind of border has its own code."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from mcu_core.ir import MaxPool, Pool, ReduceMax, ReduceSum
from mcu_core.ir.analysis.geometry import Axis, Geometry
from mcu_core.stages.kernels import Kernel
from mcu_cortex_m.kernels.assembly import Assembly
from mcu_cortex_m.kernels.thumb.emit import Cursor, Style, loop, per_image, temporaries, unrolled
from mcu_cortex_m.kernels.thumb.requantize import for_one_channel, narrow

_GROUP = 4
_MAX_BORDERS = 25
# So many int8 values add up within a halfword.
_HALFWORD_TERMS = 256


def pool(op: Pool, style: Style) -> Kernel | None:
    geometry = Geometry.of(op).with_long_rows()
    if len(geometry.rows.runs()) * len(geometry.columns.runs()) > _MAX_BORDERS:
        return None
    if isinstance(op, MaxPool):
        return _kernel(op.kind, geometry, _maximum(style, op.clamp), style)
    taps = geometry.rows.size * geometry.columns.size
    return _kernel(
        op.kind, geometry, _Average(style.dsp and taps <= _HALFWORD_TERMS, op.clamp), style
    )


def reduction(op: ReduceMax | ReduceSum, style: Style) -> Kernel | None:
    """A pool whose windows lie side by side in one row."""
    outer, count, inner = op.input.shape
    geometry = Geometry(1, Axis(1, 1), Axis(outer * count, outer, count, count), inner, inner)
    if isinstance(op, ReduceMax):
        return _kernel(op.kind, geometry, _maximum(style, (-128, 127)), style)
    if op.rescale.per_channel:
        return None
    return _kernel(op.kind, geometry, _RescaledSum(op, style), style)


class _Reducer(ABC):
    """Folds the taps of up to four channels into `totals`, and stores them."""

    # Whether it loads the four channels as one word, however many there are.
    loads_words = False

    @abstractmethod
    def tap(self, asm: Assembly, source: Cursor, totals: Sequence[str], first: bool) -> None: ...

    @abstractmethod
    def store(self, asm: Assembly, output: str, totals: Sequence[str], taps: int) -> None: ...


class _ByteMaximum(_Reducer):
    def __init__(self, clamp: tuple[int, int]) -> None:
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
        best = totals[0]
        for limit, greater in zip(self.clamp, (True, False), strict=True):
            if limit != (-128 if greater else 127):
                with temporaries(asm, 1) as (value,):
                    asm.constant(value, (limit & 0xFF) * 0x01010101)
                    self._select(asm, best, value, greater)
        if len(totals) == _GROUP:
            asm(f"str {best}, [{output}], #4")
            return
        for index in range(len(totals)):
            asm(*[f"lsr {best}, {best}, #8"] * (index > 0), f"strb {best}, [{output}], #1")

    @staticmethod
    def _select(asm: Assembly, best: str, value: str, greater: bool) -> None:
        """`ssub8` flags the bytes where its first operand is no less than its second."""
        left, right = (value, best) if greater else (best, value)
        with temporaries(asm, 1) as (unused,):
            asm(f"ssub8 {unused}, {left}, {right}", f"sel {best}, {value}, {best}")


def _maximum(style: Style, clamp: tuple[int, int]) -> _Reducer:
    return _WordMaximum(clamp) if style.dsp else _ByteMaximum(clamp)


class _Sum(_Reducer):
    """With `halfwords`, two registers hold the four sums until they are stored."""

    def __init__(self, halfwords: bool) -> None:
        self.loads_words = halfwords

    def tap(self, asm: Assembly, source: Cursor, totals: Sequence[str], first: bool) -> None:
        if self.loads_words:
            with temporaries(asm, 1) as (word,):
                asm(f"ldr {word}, {source.at()}")
                for total, rotation in zip(totals, ("", ", ror #8"), strict=False):
                    start = f"sxtb16 {total}" if first else f"sxtab16 {total}, {total}"
                    asm(f"{start}, {word}{rotation}")
            return
        with temporaries(asm, 0 if first else len(totals)) as values:
            _load_bytes(asm, source, values or totals)
            asm(*(f"add {a}, {a}, {b}" for a, b in zip(totals, values, strict=False)))

    def store(self, asm: Assembly, output: str, totals: Sequence[str], taps: int) -> None:
        if self.loads_words:
            asm(*(f"asr {b}, {a}, #16" for a, b in zip(totals, totals[2:], strict=False)))
            asm(*(f"sxth {total}, {total}" for total in totals[:2]))
        self._finish(asm, totals, taps)
        asm(*(f"strb {total}, [{output}], #1" for total in totals))

    @abstractmethod
    def _finish(self, asm: Assembly, totals: Sequence[str], taps: int) -> None: ...


class _Average(_Sum):
    def __init__(self, halfwords: bool, clamp: tuple[int, int]) -> None:
        super().__init__(halfwords)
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
            narrow(asm, total, self.clamp)


class _RescaledSum(_Sum):
    def __init__(self, op: ReduceSum, style: Style) -> None:
        count = op.input.shape[1]
        super().__init__(style.dsp and count <= _HALFWORD_TERMS)
        bias = -count * op.input.zero_point
        bounds = bias - 128 * count, bias + 127 * count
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


def _kernel(kind: str, geometry: Geometry, reducer: _Reducer, style: Style) -> Kernel:
    rows, columns, channels = geometry.rows, geometry.columns, geometry.channels
    asm = Assembly("const int8_t *input", "int8_t *output")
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
    summary = f"{kind} of {rows.size}x{columns.size} pixels with {channels} channels."
    function = style.finish(asm, kind, summary)
    call = per_image(function, geometry)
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

        with temporaries(asm, channels) as totals:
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
