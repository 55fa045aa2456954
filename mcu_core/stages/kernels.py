"""The interface of kernel libraries, which offer C or assembly for integer operators."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Literal

from mcu_core.base.arrays import Array
from mcu_core.model.targets import Target

if TYPE_CHECKING:
    from mcu_core.ir import Op


@dataclass(frozen=True)
class KernelContext:
    """Every global symbol of a kernel starts with `prefix`, so that models link side by side."""

    target: Target
    prefix: str = "model_"
    optimize: Literal["speed", "size"] = "speed"


@dataclass(frozen=True, eq=False)
class Kernel:
    """How to run one operator.

    `call` is C statements. They see `input0`, `input1`, ... and `output0`, ... as typed pointers
    aligned to 4 bytes, `scratch` as a `void *` aligned to 16, and each key of `constants` as a
    typed pointer aligned to 16. They may `return` a nonzero int to fail the inference.

    `declarations` is C at file scope, such as prototypes and includes. `sources` maps file names
    (.c, .h or .S) to text. Equal declarations, sources and constants are emitted once, and two
    sources with one name must be equal.

    `overlap` maps an input's index to a lead in bytes: `output0` may overlap that input provided
    that it starts at least so far below it. A lead of 0 allows running in place. The kernel may
    read, and must ignore, up to `overread` bytes past the end of each input.

    A kernel that drives an accelerator may give `scratch_offsets`: where in its scratch each input,
    and then each output, must lie. It may overwrite those inputs. Its scratch starts on a cache
    line, and so does each constant to which `sections` gives a linker section.
    """

    name: str
    call: str
    declarations: str = ""
    sources: Mapping[str, str] = field(default_factory=dict)
    constants: Mapping[str, Array] = field(default_factory=dict)
    scratch_bytes: int = 0
    overlap: Mapping[int, int] = field(default_factory=dict)
    overread: int = 0
    scratch_offsets: tuple[int, ...] = ()
    sections: Mapping[str, str] = field(default_factory=dict)


class KernelLibrary(ABC):
    """Kernels for the operators and shapes that it is good at. Portable C covers the rest.

    Every kernel gives the reference's bytes for all inputs.
    """

    name: str
    description: str = ""
    # Libraries are asked in order of falling priority.
    priority: int = 0
    # A preprocessor condition under which the kernels build. Elsewhere portable C takes over.
    condition: str = "1"
    # The parts of that condition, each with the cause to print where it fails.
    requirements: Mapping[str, str] = MappingProxyType({})
    # Lines of a Zephyr Kconfig entry that ask for what the kernels need.
    kconfig: tuple[str, ...] = ()

    @abstractmethod
    def supports(self, target: Target) -> bool: ...

    @abstractmethod
    def select(self, op: Op, context: KernelContext) -> Kernel | None: ...

    def copy(self, nbytes: int, context: KernelContext) -> Kernel | None:
        """Copies `input0` to `output0`, where the memory plan needs that, as to store a state.

        Both are `uint8_t` pointers aligned to 4, and `output0` may overlap `input0` from below. The
        kernel gets no scratch or constants. A library is asked only if it also runs a layer.
        """
        return None
