"""Removes channels that cannot affect an output: those that nothing reads, and constant ones.

Weight decay and pruning leave many. A constant channel moves into the bias of the layers that
read it, which is exact in integers.
"""

import dataclasses
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mcu_core import ir
from mcu_core.base.arrays import Array
from mcu_core.passes.dead_channels.links import DEPTHWISE, Filters, channels_of, is_dense, links_of
from mcu_core.passes.dead_channels.ranges import (
    Ranges,
    centred_input,
    channel_ranges,
    products,
    sum_ranges,
)
from mcu_core.stages.context import Context
from mcu_core.stages.passes import Pass

# For each tensor, a bool for each channel.
Masks = dict[ir.Tensor, Array]


@dataclass(frozen=True)
class RemoveDeadChannels(Pass):
    """Layers keep a `multiple` of channels, since kernels are slower on the odd ones at the end."""

    name = "dead-channels"
    description = "Removes channels that are constant, or that nothing reads"
    priority = 10

    multiple: int = 4

    def run(self, graph: ir.Graph, context: Context) -> ir.Graph:
        ranges = channel_ranges(graph)
        needed = _needed(graph, ranges)
        if all(mask.all() for mask in needed.values()):
            return graph
        kept = _kept(graph, needed, self.multiple)
        tensors = {tensor: _narrowed(tensor, mask) for tensor, mask in kept.items()}
        if all(new is old for old, new in tensors.items()):
            return graph
        ops = tuple(
            replace(
                op,
                inputs=tuple(tensors[x] for x in op.inputs),
                outputs=tuple(tensors[x] for x in op.outputs),
                **_narrowed_fields(op, kept, needed, ranges),
            )
            for op in graph.ops
        )
        row = {
            "channels removed": sum(
                int((~kept[op.output]).sum()) for op in graph.ops if is_dense(op)
            ),
            "MACs before": sum(op.macs for op in graph.ops),
            "MACs after": sum(op.macs for op in ops),
        }
        context.diagnostics.record("Dead channels", [row])
        return replace(graph, ops=ops)


def _needed(graph: ir.Graph, ranges: dict[ir.Tensor, Ranges]) -> Masks:
    """The channels whose values matter, from the outputs backwards."""
    needed = {tensor: np.zeros(channels_of(tensor), bool) for tensor in graph.tensors()}
    for state in graph.states:
        needed[state.read][:] = needed[state.write][:] = True
    for tensor in (*graph.inputs, *graph.outputs):
        needed[tensor][:] = True
    for op in reversed(graph.ops):
        if is_dense(op):
            filters = op.weights[needed[op.output] & ~ranges[op.output].constant]
            is_read = filters.any(axis=tuple(range(filters.ndim - 1)))
            needed[op.input] |= is_read & ~centred_input(op, ranges[op.input]).constant
            continue
        links = links_of(op) or []
        for link in links:
            needed[link.source][link.inputs[needed[op.output][link.outputs]]] = True
        whole = {*op.inputs, *(() if links else op.outputs)} - {link.source for link in links}
        for tensor in whole:
            needed[tensor][:] = True
    return needed


def _kept(graph: ir.Graph, needed: Masks, multiple: int) -> Masks:
    """Those that are needed, those linked to them, and a few more to fill each multiple."""
    kept = {tensor: mask.copy() for tensor, mask in needed.items()}
    links = [(link, op.output) for op in graph.ops for link in links_of(op) or ()]
    made_by_filters = {op.output for op in graph.ops if is_dense(op)}

    def spread() -> None:
        changed = True
        while changed:
            changed = False
            for link, output in (*links, *reversed(links)):
                before, after = kept[link.source][link.inputs], kept[output][link.outputs]
                if (before != after).any():
                    either, changed = before | after, True
                    kept[link.source][link.inputs[either]] = True
                    kept[output][link.outputs[either]] = True

    spread()
    for tensor, mask in kept.items():
        count, step = int(mask.sum()), multiple if tensor in made_by_filters else 1
        spare = np.flatnonzero(~mask)[: -count % step if count else step]
        if spare.size:
            mask[spare] = True
            spread()
    return kept


def _narrowed(tensor: ir.Tensor, mask: Array) -> ir.Tensor:
    if mask.all():
        return tensor
    data = tensor.data
    return replace(
        tensor,
        shape=(*tensor.shape[:-1], int(mask.sum())),
        data=None if data is None else np.ascontiguousarray(data.reshape(tensor.shape)[..., mask]),
        source="",
        source_order=(),
    )


def _narrowed_fields(
    op: ir.Op, kept: Masks, needed: Masks, ranges: dict[ir.Tensor, Ranges]
) -> dict[str, Any]:
    if not is_dense(op) and links_of(op) is None:
        return {}
    mask = kept[op.output]
    fields = {
        field.name: _narrowed_rescales(value, mask)
        for field in dataclasses.fields(op)
        if isinstance(value := getattr(op, field.name), ir.Rescale)
        or field.name == "input_rescales"
    }
    if is_dense(op):
        weights, bias = _with_constants_in_bias(op, needed, ranges)
        weights = weights[mask][..., kept[op.input]]
        fields |= {"weights": np.ascontiguousarray(weights), "bias": bias[mask]}
    elif isinstance(op, DEPTHWISE):
        fields |= {"weights": np.ascontiguousarray(op.weights[..., mask]), "bias": op.bias[mask]}
    elif isinstance(op, ir.Slice):
        fields["starts"] = (*op.starts[:-1], int(kept[op.input][: op.starts[-1]].sum()))
    elif isinstance(op, ir.Pad):
        fields["before"] = (*op.before[:-1], int(mask[: op.before[-1]].sum()))
        fields["after"] = (*op.after[:-1], int(mask[len(mask) - op.after[-1] :].sum()))
    return fields


def _narrowed_rescales(value: Any, mask: Array) -> Any:
    if isinstance(value, tuple):
        return tuple(_narrowed_rescales(each, mask) for each in value)
    return ir.Rescale(value.multiplier[mask], value.shift[mask]) if value.per_channel else value


def _with_constants_in_bias(
    op: Filters, needed: Masks, ranges: dict[ir.Tensor, Ranges]
) -> tuple[Array, Array]:
    """Weights that read only the needed channels, and the bias that makes up for the others."""
    given, unread = ranges[op.input], ~needed[op.input]
    centred = centred_input(op, given)
    constants = np.where(unread & centred.constant, centred.low, 0)
    bias = op.bias + products(op, op.weights, constants)
    weights = np.where(unread, 0, op.weights).astype(np.int8)
    # A filter that is constant, or only fills a multiple, needs no weights. Any of its sums serves.
    idle = ranges[op.output].constant | ~needed[op.output]
    weights[idle], bias[idle] = 0, sum_ranges(op, given).low[idle]
    return weights, bias.astype(op.bias.dtype)
