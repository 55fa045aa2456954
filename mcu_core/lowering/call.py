"""One operator of the quantized graph, as its lowering sees it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.fx import Node

from mcu_core.base.arrays import Array, Shape
from mcu_core.fx.builder import arguments_of, constant_of, name_of, shape_of
from mcu_core.ir.grids import Grid
from mcu_core.lowering.emitter import Emitter
from mcu_core.lowering.views import View

NHWC = (0, 2, 3, 1)


@dataclass(frozen=True)
class Call:
    """`grid` is the result's, and `clamp` its limits with any fused activation."""

    out: Emitter
    node: Node
    view: Callable[[Node], View]
    grid: Grid
    clamp: tuple[int, int]

    @property
    def name(self) -> str:
        return name_of(self.node)

    @property
    def args(self) -> list[Any]:
        return arguments_of(self.node)

    @property
    def input(self) -> View:
        return self.view(self.args[0])

    @property
    def shape(self) -> Shape:
        return shape_of(self.node)

    def constant(self, position: int) -> Array:
        """An argument that the lowering lists in its `parameters`."""
        return array_of(self.args[position])


def array_of(node: Node) -> Array:
    return constant_of(node).numpy()


def steps_and_scales(node: Node) -> tuple[Array, Array]:
    """The integers and scales behind a dequantized weight."""
    steps, scales = node.all_input_nodes[:2]
    return array_of(steps), array_of(scales).astype(np.float64)
