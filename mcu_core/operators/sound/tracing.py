"""Follows values back through the operators of a decomposed graph that only move or scale them."""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from mcu_core.frontend.decompose.decomposer import Decomposer
from mcu_core.fx.builder import name_of, shape_of
from mcu_core.fx.folding import as_affine

_MOVES = ("reshape", "permute", "slice", "index_select")


def is_move(b: Decomposer, node: Node) -> bool:
    """Whether each value of the node is the one at a fixed place of its first input."""
    return name_of(node) in _MOVES and not any(isinstance(x, Node) for x in b.arguments(node)[1:])


def as_gain(b: Decomposer, node: Node) -> tuple[Node, Tensor] | None:
    """`(x, gain)` if the node is `x * gain` for a constant gain."""
    if name_of(node) == "neg":
        return b.arguments(node)[0], torch.tensor(-1.0)
    if name_of(node) == "addcmul" and node not in b.roots:
        offset, x, gain = b.arguments(node)[:3]
    elif affine := as_affine(b, node):
        x, gain, offset = affine
    else:
        return None
    return None if offset.any() else (x, gain)


def as_even_gain(b: Decomposer, node: Node) -> tuple[Node, float] | None:
    """`(x, gain)` if each value of the node is that of `x`, times `gain` or `-gain`."""
    if name_of(node) == "abs":
        return b.arguments(node)[0], 1.0
    scaled = as_gain(b, node)
    if scaled is None or len(sizes := scaled[1].abs().unique()) > 1 or not sizes.any():
        return None
    return scaled[0], float(sizes)


class Trace(NamedTuple):
    """Each value is the one at its place in the flattened `source`, times `gain` or `-gain`."""

    source: Node
    places: Tensor
    gain: float = 1.0


def source_of(b: Decomposer, node: Node, signed: bool) -> Node:
    """The source that `trace` finds, without the cost of finding the places."""
    if is_move(b, node):
        return source_of(b, b.arguments(node)[0], signed)
    if not signed and (scaled := as_even_gain(b, node)):
        return source_of(b, scaled[0], signed)
    if name_of(node) == "cat":
        first = b.arguments(node)[0][0]
        return source_of(b, first, signed) if isinstance(first, Node) else node
    return node


def trace(b: Decomposer, node: Node, signed: bool) -> Trace:
    """With `signed`, the values are exactly those of the source."""
    target: Any = node.target
    if is_move(b, node):
        given, *arguments = b.arguments(node)
        found = trace(b, given, signed)
        return found._replace(places=target(found.places, *arguments))
    if not signed and (scaled := as_even_gain(b, node)):
        found = trace(b, scaled[0], signed)
        return found._replace(gain=found.gain * scaled[1])
    if name_of(node) == "cat" and all(isinstance(x, Node) for x in b.arguments(node)[0]):
        given, axis = b.arguments(node)
        parts = [trace(b, x, signed) for x in given]
        if len({(x.source, x.gain) for x in parts}) == 1:
            return parts[0]._replace(places=torch.cat([x.places for x in parts], axis))
    return Trace(node, torch.arange(math.prod(shape_of(node))).reshape(shape_of(node)))


def same_values(b: Decomposer, left: Any, right: Any, transposed: bool = False) -> bool:
    """Whether two operands are always equal, as `z[..., 0]` is to a second `z[..., 0]`."""
    if not isinstance(left, Node) or not isinstance(right, Node):
        return False
    if left is right and not transposed:
        return True
    if source_of(b, left, True) is not source_of(b, right, True):
        return False
    first, second = trace(b, left, True), trace(b, right, True)
    places = second.places.mT if transposed else second.places
    return first.source is second.source and torch.equal(first.places, places)


def find_frames(b: Decomposer, node: Node) -> tuple[Node, int] | None:
    """`(samples, hop)` if the rows of the node are frames along the last axis of `samples`."""
    length = shape_of(node)[-1]
    while name_of(node) == "reshape":
        node = b.arguments(node)[0]
    if name_of(node) != "index_select" or not is_move(b, node):
        return None
    samples, axis, indices = b.arguments(node)
    if axis != len(shape_of(samples)) - 1 or len(indices) % length or len(indices) == length:
        return None
    first, hop = int(indices[0]), int(indices[length] - indices[0])
    starts = first + hop * torch.arange(len(indices) // length)
    if hop <= 0 or not torch.equal(indices, (starts[:, None] + torch.arange(length)).flatten()):
        return None
    last = int(starts[-1]) + length
    # Samples too few for another frame need not be cut off.
    return b.slice(samples, -1, first, None if shape_of(samples)[-1] < last + hop else last), hop


def rearranged(b: Decomposer, frames: Node, places: Tensor) -> Any:
    """The values at these places of a tensor [..., frames, row], with as few copies as it can."""
    shape = shape_of(frames)
    x = b.reshape(frames, (-1, *shape[-2:]))
    held = torch.arange(math.prod(shape)).reshape(shape_of(x))
    for axis, indices in enumerate(torch.unravel_index(places, held.shape)):
        used = indices.unique()
        x, held = b.take(x, axis, used), held.index_select(axis, used)
    for order in itertools.permutations(range(3)):
        if torch.equal(held.permute(order).flatten(), places.flatten()):
            return b.reshape(b.permute(x, order), places.shape)
    rows = places.reshape(-1, places.shape[-1] if places.dim() else 1)
    if torch.equal(
        rows - rows[0], (held[..., :1] - held[0, 0, 0]).reshape(-1, 1).expand(-1, rows.shape[1])
    ):
        return b.reshape(b.take(x, 2, torch.searchsorted(held[0, 0], rows[0])), places.shape)
    return b.reshape(b.take(b.reshape(frames, (-1,)), 0, places), places.shape)
