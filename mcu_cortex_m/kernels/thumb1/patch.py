"""Copies a window into scratch, plus 128 so that `ldrb` can read it, and adds its values up."""

from collections.abc import Sequence

from mcu_core.ir.analysis.geometry import Geometry
from mcu_cortex_m.kernels.assembly import Slot, register_list
from mcu_cortex_m.kernels.thumb.emit import Style, loop, temporaries, unrolled
from mcu_cortex_m.kernels.thumb1.assembly import ByteCursor, Thumb1Assembly

# The sum of so many bytes fits in a halfword.
_PIECE = 256
_TOTAL, _FIRST, _END = "r12", "r8", "r9"


class Patch:
    """`channels` is how many of each pixel's channels the window takes."""

    def __init__(
        self, asm: Thumb1Assembly, geometry: Geometry, channels: int, zero_point: int, style: Style
    ) -> None:
        self.asm, self.geometry, self.channels, self.style = asm, geometry, channels, style
        self.padding = zero_point + 128
        self.unit = 1 if channels % 4 else 4

    def start(self, image: str, scratch: Slot) -> None:
        """Sets `corner` to where the first window starts, which may be in the padding."""
        asm, geometry = self.asm, self.geometry
        self.scratch = scratch
        with temporaries(asm, 1) as (value,):
            if geometry.rows.padded:
                asm.add(value, image, geometry.image_bytes)
                self.limits = asm.slot(image), asm.slot(value)
            if self.unit == 4:
                asm.constant(value, 0x80808080)
                self.signs = asm.slot(value)
        rows, columns = geometry.rows, geometry.columns
        asm.advance(image, -rows.before * geometry.row_bytes - columns.before * geometry.channels)
        self.corner = asm.slot(image)

    def emit(self, taps: Sequence[int], total: str) -> None:
        """The window at `corner`, of which the columns `taps` are inside. Moves on to the next."""
        asm, geometry = self.asm, self.geometry
        rows, columns = geometry.rows, geometry.columns
        self.total = total if self.unit == 1 else _TOTAL
        # Until the end, words keep their total elsewhere, and this register collects a piece's.
        self.lanes = total
        with temporaries(asm, 3) as (source, target, self.sign):
            self.source, self.target = ByteCursor(asm, source), ByteCursor(asm, target)
            if rows.padded:
                for register, slot in zip((_FIRST, _END), self.limits, strict=True):
                    asm(f"ldr {source}, {slot}", f"mov {register}, {source}")
            asm(f"ldr {source}, {self.corner}")
            asm.add(target, source, columns.stride * geometry.channels)
            asm(f"str {target}, {self.corner}", f"ldr {target}, {self.scratch}")
            asm.constant(
                total, rows.size * (columns.size - len(taps)) * self.channels * self.padding
            )
            if self.unit == 4:
                asm(f"mov {_TOTAL}, {total}", f"ldr {self.sign}, {self.signs}")
            else:
                asm.constant(self.sign, 128)
            asm.advance(source, (taps[0] if taps else 0) * columns.dilation * geometry.channels)
            units = columns.size * self.channels // self.unit
            copies = self.style.unroll(max(32 // units, 1))
            for _ in unrolled(asm, rows.size, copies, self.source, self.target, spill=True):
                self._row(taps)
        if self.unit == 4:
            asm(f"mov {total}, {_TOTAL}")

    def _row(self, taps: Sequence[int]) -> None:
        asm, geometry, channels = self.asm, self.geometry, self.channels
        columns, source, target = geometry.columns, self.source, self.target
        self._fill((taps[0] if taps else columns.size) * channels)
        if not taps:
            return
        blank, done = asm.label(), asm.label()
        row_step = geometry.rows.dilation * geometry.row_bytes
        if geometry.rows.padded:
            source.settle()
            target.settle()
            asm(f"cmp {source.register}, {_FIRST}", f"blo {blank}")
            asm(f"cmp {source.register}, {_END}", f"bhs {blank}")
        step = columns.dilation * geometry.channels
        stretches, length = (1, len(taps) * channels) if step == channels else (len(taps), channels)
        with loop(asm, stretches, source, target, spill=True):
            self._copy(length)
            source.move(step - length if stretches > 1 else -length)
        source.move(row_step - (stretches * step if stretches > 1 else 0))
        if geometry.rows.padded:
            lags = source.lag, target.lag
            source.lag = target.lag = 0
            asm(f"b {done}")
            asm.place(blank)
            self._fill(len(taps) * channels)
            if self.padding:
                with temporaries(asm, 1) as (value,):
                    asm.constant(value, len(taps) * channels * self.padding)
                    asm(f"add {self.total}, {value}")
            source.move(row_step)
            source.settle(lags[0])
            target.settle(lags[1])
            asm.place(done)
        self._fill((columns.size - 1 - taps[-1]) * channels)

    def _copy(self, count: int) -> None:
        asm = self.asm
        if self.unit == 4:
            pieces, rest = divmod(count, _PIECE)
            if pieces:
                with loop(asm, pieces, self.source, self.target, spill=True):
                    self._copy_words(_PIECE // 4)
            if rest:
                self._copy_words(rest // 4)
            return
        for _ in unrolled(asm, count, self.style.unroll(16, 2), self.source, self.target):
            with temporaries(asm, 1) as (value,):
                asm(f"ldrb {value}, {self.source.at()}", f"eors {value}, {self.sign}")
                asm(f"strb {value}, {self.target.at()}", f"add {self.total}, {value}")
            self.source.move(1)
            self.target.move(1)

    def _copy_words(self, count: int) -> None:
        """A word plus its `rev16` is 257 times a word that holds two sums of two bytes."""
        asm, lanes = self.asm, self.lanes

        def words(count: int) -> None:
            with temporaries(asm, count) as values:
                asm(f"ldm {self.source.register}!, {register_list(values)}")
                asm(*(f"eors {value}, {self.sign}" for value in values))
                asm(f"stm {self.target.register}!, {register_list(values)}")
                for value in values:
                    asm(f"add {lanes}, {value}", f"rev16 {value}, {value}", f"add {lanes}, {value}")

        self.source.settle()
        self.target.settle()
        asm(f"movs {lanes}, #0")
        for _ in unrolled(asm, count // 4, self.style.unroll(4), spill=True):
            words(4)
        if count % 4:
            words(count % 4)
        with temporaries(asm, 1) as (part,):
            asm.comment("Divide by 257 modulo 2^32, and add the halves")
            asm(f"lsls {part}, {lanes}, #8", f"subs {lanes}, {lanes}, {part}")
            asm(f"lsls {part}, {lanes}, #17", f"adds {lanes}, {lanes}, {part}")
            asm(f"lsrs {lanes}, {lanes}, #16", f"add {self.total}, {lanes}")

    def _fill(self, count: int) -> None:
        asm, target = self.asm, self.target
        if not count:
            return
        with temporaries(asm, 1) as (value,):
            asm.constant(value, self.padding * (0x01010101 if self.unit == 4 else 1))
            for _ in unrolled(asm, count // self.unit, self.style.unroll(8, 2), target):
                if self.unit == 4:
                    asm(f"str {value}, {target.at(reach=124)}")
                else:
                    asm(f"strb {value}, {target.at()}")
                target.move(self.unit)
