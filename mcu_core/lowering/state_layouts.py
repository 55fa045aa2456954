"""The orders of axes in which a model's state might be kept."""

from torch.fx import Node

from mcu_core.base.arrays import Shape
from mcu_core.fx.builder import arguments_of, name_of, shape_of
from mcu_core.fx.structure import DEQUANTIZE, QUANTIZE
from mcu_core.model.memory_format import channels_last
from mcu_core.stages.programs import QuantizedProgram

_KEEPING_ROWS = (QUANTIZE, DEQUANTIZE, "reshape")


def state_layouts(program: QuantizedProgram) -> list[tuple[Shape, ...]]:
    """One or two candidates, each with an order for every state."""
    results = arguments_of(program.module.graph.output_node())[0]
    plain, image_like = [], []
    for write in results[len(program.signature.outputs) :]:
        rank = len(shape_of(write))
        needed = _order_for_matmul(write)
        plain.append(needed or tuple(range(rank)))
        image_like.append(needed or channels_last(rank))
    return list(dict.fromkeys([tuple(plain), tuple(image_like)]))


def _order_for_matmul(write: Node) -> Shape | None:
    """Attention multiplies by a whole cache on every call, and should find it as it needs it.

    A matmul reads its right side with the summed axis last.
    """
    shape = shape_of(write)
    axes, swapped = (
        tuple(range(len(shape))),
        (*range(len(shape) - 2), len(shape) - 1, len(shape) - 2),
    )
    pending = [(write, swapped)] if len(shape) > 1 else []
    while pending:
        node, order = pending.pop()
        for user in node.users:
            if name_of(user) == "matmul" and user.args[1] is node:
                return order
            if name_of(user) in _KEEPING_ROWS and shape_of(user)[-2:] == shape_of(node)[-2:]:
                pending.append((user, order))
            elif name_of(user) == "permute" and _swaps_the_last_two(arguments_of(user)[1]):
                pending.append((user, axes if order == swapped else swapped))
    return None


def _swaps_the_last_two(order: list[int]) -> bool:
    return [*order[:-2], *order[:-3:-1]] == sorted(order)
