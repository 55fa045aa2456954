"""What a convolution can do with a tile's outputs, other than store them one after another."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from mcu_core.ir.analysis.transposed import Part
from mcu_cortex_m.kernels.assembly import Assembly
from mcu_cortex_m.kernels.thumb.each_element import Combiner
from mcu_cortex_m.kernels.thumb.emit import Cursor, copy_bytes, temporaries


class Ending(ABC):
    # Declarations of the function's fifth and later parameters.
    parameters: Sequence[str] = ()

    @abstractmethod
    def start(self, asm: Assembly) -> None: ...

    @abstractmethod
    def emit(self, asm: Assembly, waiting: str, output: str, pixels: int, filters: int) -> None:
        """Takes `pixels` by `filters` bytes from `waiting`, and advances `output`."""


class AddResidual(Ending):
    def __init__(self, adder: Combiner) -> None:
        self.adder = adder
        self.parameters = ["const int8_t *residual", *adder.parameters]

    def start(self, asm: Assembly) -> None:
        with temporaries(asm, 1) as (residual,):
            asm.load_argument(residual, 4)
            self.residual = asm.slot(residual)

    def emit(self, asm: Assembly, waiting: str, output: str, pixels: int, filters: int) -> None:
        with temporaries(asm, len(self.parameters)) as (residual, *tables):
            asm(f"ldr {residual}, {self.residual}")
            for index, register in enumerate(tables):
                asm.load_argument(register, 5 + index)
            cursors = [Cursor(asm, pointer) for pointer in (waiting, residual, output)]
            self.adder.emit(asm, cursors, tables, [(pixels * filters, (1, 1, 1))])
            for cursor in cursors[1:]:
                cursor.settle()
            asm(f"str {residual}, {self.residual}")


class Scatter(Ending):
    """Spreads the pixels out, for one phase of a transposed convolution."""

    def __init__(self, part: Part, item_bytes: int) -> None:
        self.steps = part.pixel_step * item_bytes, part.row_step * item_bytes
        self.width = part.geometry.columns.outputs

    def start(self, asm: Assembly) -> None:
        with temporaries(asm, 1) as (left,):
            asm.constant(left, self.width)
            self.left_in_row = asm.slot(left)

    def emit(self, asm: Assembly, waiting: str, output: str, pixels: int, filters: int) -> None:
        (pixel_step, row_step), same_row = self.steps, asm.label()
        with temporaries(asm, 1) as (left,):
            asm(f"ldr {left}, {self.left_in_row}")
            with asm.repeat(pixels, ""):
                copy_bytes(asm, output, waiting, filters, aligned=filters % 4 == 0)
                asm.advance(output, pixel_step - filters)
                asm(f"subs {left}, {left}, #1", f"bne {same_row}")
                asm.constant(left, self.width)
                asm.advance(output, row_step - self.width * pixel_step)
                asm.place(same_row)
            asm(f"str {left}, {self.left_in_row}")
