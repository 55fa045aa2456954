"""A graph builder that knows how each tensor will lie in the NPU's memory."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from mcu_core.base.arrays import Shape
from mcu_core.fx.builder import Builder, Operand, aten, name_of, rank_of, shape_of
from mcu_core.fx.cleanup import Rules
from mcu_core.model.memory_format import channels_last, dim_order_of, inverse, keeps_byte_order

# For operators on float tensors. Data movement applies to integers too.
rules = Rules()
movement_rules = Rules()

_WINDOWED = ("conv2d", "max_pool2d", "upsample_nearest2d")


class NpuBuilder(Builder):
    """Graphs stay in torch's logical axes, and a later pass cancels their permutes in pairs.

    Most reshapes would block that. So rules reshape in memory order, where no data moves.
    """

    def __init__(self) -> None:
        super().__init__()
        # The source, gain and offset of each layer that stands for several of them.
        self.affine_maps: dict[Node, tuple[Node, Tensor, Tensor]] = {}
        self._orders: dict[Node, Shape] = {}

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        result = super().call(target, *args, **kwargs)
        if isinstance(result, Node):
            self._orders[result] = self._infer_order(result)
        return result

    def order(self, x: Operand) -> Shape:
        """The axes from slowest to fastest, if no transpose is spent on this tensor."""
        contiguous = tuple(range(rank_of(x)))
        return self._orders.get(x, contiguous) if isinstance(x, Node) else contiguous

    def _infer_order(self, node: Node) -> Shape:
        name, rank = name_of(node), rank_of(node)
        sources = [x for x in node.all_input_nodes if x.op != "get_attr"]
        if name in _WINDOWED:
            return channels_last(rank)
        if name == "permute":
            positions = inverse(self.arguments(node)[1])
            return tuple(positions[axis] for axis in self.order(sources[0]))
        if name == "reshape":
            return self.reshaped_order(sources[0], shape_of(node)) or tuple(range(rank))
        tensors = [x for x in sources if isinstance(x.meta["val"], Tensor) and rank_of(x) == rank]
        if name in ("linear", "bmm") or not tensors:
            return tuple(range(rank))
        return max((math.prod(shape_of(x)), self.order(x)) for x in tensors)[1]

    def reshaped_order(self, x: Operand, shape: Sequence[int]) -> Shape | None:
        """The order in which a reshape of `x` moves no data, if there is one."""
        return order_after_reshape(shape_of(x), self.order(x), shape)

    def permute(self, x: Operand, order: Sequence[int]) -> Any:
        axes = [axis % len(order) for axis in order]
        if isinstance(x, Node) and name_of(x) == "permute":
            x, earlier = self.arguments(x)
            axes = [earlier[axis] for axis in axes]
        if keeps_byte_order(shape_of(x), axes):
            return self.reshape(x, [shape_of(x)[axis] for axis in axes])
        return super().permute(x, axes)

    def view(self, x: Operand, shape: Sequence[int]) -> Any:
        """A reshape that leaves the data where it is, if it can."""
        if tuple(shape) == shape_of(x):
            return x
        order = self.reshaped_order(x, shape)
        return (
            self.reshape(x, shape) if order is None else self.restore(self.stored(x), shape, order)
        )

    def stored(self, x: Operand) -> Any:
        """`x` with its axes in memory order."""
        return self.permute(x, self.order(x))

    def restore(self, stored: Operand, shape: Sequence[int], order: Sequence[int]) -> Any:
        """The tensor of this shape whose axes, in this order, are the elements of `stored`."""
        return self.permute(self.reshape(stored, [shape[axis] for axis in order]), inverse(order))

    def around(self, x: Operand, axis: int) -> Any:
        """`x` in memory order, as [everything slower, that axis, everything faster]."""
        order, shape = self.order(x), shape_of(x)
        outer = math.prod(shape[other] for other in order[: order.index(axis)])
        return self.reshape(self.stored(x), [outer, shape[axis], -1])

    def like(self, stored: Operand, x: Operand, axis: int) -> Any:
        """The inverse of `around(x, axis)`, after the length of that axis has changed."""
        shape = list(shape_of(x))
        shape[axis] = math.prod(shape_of(stored)) * shape[axis] // math.prod(shape)
        return self.restore(stored, shape, self.order(x))

    def pad(self, x: Operand, sides: Sequence[tuple[int, int]], value: float = 0.0) -> Any:
        """Pads the last axes, slowest first. A negative amount crops."""
        for axis, (before, after) in enumerate(sides, rank_of(x) - len(sides)):
            size = shape_of(x)[axis]
            x = self.slice(x, axis, max(-before, 0), size + min(after, 0))
        amounts = [max(amount, 0) for side in reversed(sides) for amount in side]
        return self.call(aten.constant_pad_nd.default, x, amounts, value) if any(amounts) else x

    def fit(self, x: Operand, axis: int, start: int, length: int) -> Any:
        """A stretch of one axis, which is zero where it lies outside the tensor."""
        side = (-start, start + length - shape_of(x)[axis])
        return self.pad(x, [side] + [(0, 0)] * (rank_of(x) - 1 - axis))

    def subsample(self, x: Operand, axis: int, step: int) -> Any:
        """Every `step`-th element, from the first."""
        if step == 1:
            return x
        count = -(-shape_of(x)[axis] // step)
        rows = self.around(self.fit(x, axis, 0, count * step), axis)
        outer, _, inner = shape_of(rows)
        kept = self.slice(self.reshape(rows, [outer * count, step * inner]), 1, 0, inner)
        return self.like(kept, x, axis)

    def weighted(self, target: Any, x: Operand, weight: Tensor, bias: Any, *rest: Any) -> Any:
        """Each layer gets its own constants, since a bias is quantized for its input's scale."""
        own_bias = None if bias is None else bias.float().clone()
        return self.call(target, x, weight.float().clone(), own_bias, *rest)


def order_after_reshape(shape: Shape, order: Shape, new_shape: Sequence[int]) -> Shape | None:
    """The memory order of a reshaped tensor, or None if the reshape must move data."""
    stored = torch.empty([shape[axis] for axis in order], device="meta")
    try:
        viewed = stored.permute(inverse(order)).view(tuple(new_shape))
    except RuntimeError:
        return None
    return dim_order_of(viewed.shape, viewed.stride())


def per_axis(value: int | Sequence[int], count: int) -> list[int]:
    """An ATen size argument with one entry for each spatial axis."""
    values = [value] if isinstance(value, int) else list(value)
    return values * count if len(values) == 1 else values


def with_size(shape: Sequence[int], axis: int, size: int) -> list[int]:
    return [size if index == axis else old for index, old in enumerate(shape)]


def as_image(b: NpuBuilder, x: Operand, spatial: int) -> Any:
    """A batch of signals or images, or a single one, as [N, C, H, W]."""
    shape = shape_of(x)
    leading = (1, 1, *shape[:-spatial])[-2:]
    return b.view(x, leading + (1,) * (2 - spatial) + shape[-spatial:])


def from_image(b: NpuBuilder, image: Operand, x: Operand, spatial: int) -> Any:
    """The inverse of `as_image(b, x, spatial)`, for a result."""
    shape = shape_of(image)
    return b.view(image, (shape[:2] + shape[-spatial:])[-rank_of(x) :])
