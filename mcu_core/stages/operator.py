"""The interface of operators: all that the compiler knows of one, in one object."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from mcu_core.base.arrays import Shape
from mcu_core.ir import Op
from mcu_core.ir.random.draw import Draw
from mcu_core.stages.kernels import Kernel, KernelContext


@dataclass(frozen=True)
class Lowering:
    """How a torch operator becomes integer operators, and what the quantizer must know of it.

    `name` is the torch operator without its overload, as in "layer_norm" or "mylibrary::shrink".
    `lower` takes a `mcu_core.lowering.call.Call`, and returns the result's `View`.
    """

    name: str
    lower: Callable[[Any], Any]
    # The positions of constant tensors that `lower` reads as floats. They are not quantized.
    parameters: tuple[int, ...] = ()
    # Whether `lower` applies `call.clamp`, and so takes over a ReLU that follows.
    clamps: bool = False
    reads_int16: bool = False
    writes_int16: bool = False
    # Whether its inputs should be int16 whatever int8 would cost, as an FFT's samples should.
    prefers_int16: bool = False
    # Whether the result only holds values of its first input, or of all, and so shares their grid.
    grid: Literal["own", "first input", "all inputs"] = "own"


@dataclass(frozen=True)
class OperatorCase:
    """A model for conformance. It is run on random float inputs of these shapes."""

    name: str
    model: Callable[[], Any]
    inputs: tuple[Shape, ...]
    value_range: tuple[float, float] = (-1.0, 1.5)


@dataclass(frozen=True)
class Operator:
    """An integer operator: its class, its C, the torch operators that lead to it, and its tests.

    Whatever needs torch is given as a function, because integer files compile without torch.
    """

    op: type[Op]
    # C for any core. Without it, a backend with no kernel of its own uses `op.expand()`.
    portable: Callable[[Any, KernelContext], Kernel] | None = None
    # Calling this also defines any custom torch operator that the lowerings name.
    lowerings: Callable[[], Iterable[Lowering]] = tuple
    # Rewrites of other torch operators into those, by name. See `mcu_core.fx.cleanup.Rules`.
    rules: Callable[[], Mapping[str, Callable[..., Any]]] = dict
    # Takes and returns a FloatProgram before any rule runs, to replace a pattern of operators.
    rewrite: Callable[[Any], Any] | None = None
    # The same after the rules, when only the few operators that can be lowered remain.
    fuse: Callable[[Any], Any] | None = None
    # A random operator, on which conformance compares every kernel with the reference.
    draw: Callable[[Draw], Op] | None = None
    cases: Callable[[], Iterable[OperatorCase]] = tuple

    @property
    def name(self) -> str:
        return self.op.kind

    @property
    def description(self) -> str:
        return (self.op.__doc__ or "").partition("\n")[0]
