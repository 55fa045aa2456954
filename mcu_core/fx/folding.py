"""Folds constant gains and offsets, such as a batch norm's, into the layer before them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from mcu_core.base.origin import read_origin, write_origin
from mcu_core.fx.builder import Builder, is_float, merged_origin, name_of, rank_of, shape_of

_LAYERS = ("linear", "conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d")


def as_affine(b: Builder, node: Node) -> tuple[Node, Tensor, Tensor] | None:
    """`(x, gain, offset)` if the node is `x * gain + offset` for finite constants."""
    if not name_of(node) or not is_float(node):
        return None
    parts = affine_parts(name_of(node), b.arguments(node))
    return parts if parts and shape_of(parts[0]) == shape_of(node) and is_float(parts[0]) else None


def affine_parts(name: str, arguments: list[Any]) -> tuple[Node, Tensor, Tensor] | None:
    if name not in ("add", "sub", "mul", "div"):
        return None
    left, right, *rest = arguments
    x, constant = (left, right) if isinstance(left, Node) else (right, left)
    if (
        isinstance(constant, Node)
        or rest not in ([], [1], [None])
        or (name == "div" and x is right)
    ):
        return None
    value = torch.as_tensor(constant, dtype=torch.float64)
    one, zero = torch.ones((), dtype=torch.float64), torch.zeros((), dtype=torch.float64)
    gain, offset = {
        "add": (one, value),
        "sub": (one, -value) if x is left else (-one, value),
        "mul": (value, zero),
        "div": (1 / value, zero),
    }[name]
    return (x, gain, offset) if gain.isfinite().all() and offset.isfinite().all() else None


def along_axis(constant: Tensor, shape: tuple[int, ...], axis: int) -> Tensor | None:
    """The constant as a vector, if broadcasting it to `shape` varies along that axis only."""
    full = constant.reshape((1,) * (len(shape) - constant.dim()) + constant.shape)
    if full.numel() != full.shape[axis]:
        return None
    return full.flatten().expand(shape[axis])


def fold_affine(b: Builder) -> None:
    """Needs a graph without dead code. A layer with a second consumer is left alone."""
    for node in list(b.graph.nodes):
        affine = as_affine(b, node)
        if affine is None or name_of(affine[0]) not in _LAYERS or len(affine[0].users) > 1:
            continue
        layer, gain, offset = affine
        arguments = b.arguments(layer)
        if (parameters := _folded(layer, arguments, gain, offset)) is None:
            continue
        # New constants, since another call may share the old ones.
        with b.graph.inserting_before(layer):
            weight, bias = b.lift(parameters)
        layer.args, layer.kwargs = (arguments[0], weight, bias, *arguments[3:]), {}
        write_origin(layer.meta, merged_origin(read_origin(layer.meta), read_origin(node.meta)))
        node.replace_all_uses_with(layer)
        b.graph.erase_node(node)


def _folded(
    layer: Node, arguments: list[Any], gain: Tensor, offset: Tensor
) -> tuple[Tensor, Tensor] | None:
    weight, bias = arguments[1:3]
    if isinstance(weight, Node) or isinstance(bias, Node) or weight.dim() < 2:
        return None
    axis = rank_of(layer) - weight.dim() + 1
    gains, offsets = (along_axis(x, shape_of(layer), axis) for x in (gain, offset))
    if gains is None or offsets is None or offsets.abs().max() >= 1e4 * gains.abs().max():
        return None
    if "transpose" in name_of(layer):
        groups = arguments[6]
        grouped = weight.reshape(groups, weight.shape[0] // groups, weight.shape[1], -1)
        scaled = _scaled(grouped, gains.reshape(groups, 1, -1, 1))
    else:
        scaled = _scaled(weight.flatten(1), gains[:, None])
    shifted = offsets if bias is None else bias * gains + offsets
    return scaled.reshape(weight.shape), shifted.to(weight.dtype).clone()


def _scaled(weight: Tensor, gains: Tensor) -> Tensor:
    """In float64, as torch would, but without its two float64 copies of all the weights."""
    result = torch.empty_like(weight)
    np.multiply(weight.detach().numpy(), gains.detach().numpy(), out=result.numpy())
    return result
