"""Joins convolutions with their residual adds, which saves a pass over memory."""

from collections import Counter
from dataclasses import replace

from mcu_core.base.origin import Origin
from mcu_core.codegen.selection import Selector
from mcu_core.ir import Add, Conv2d, ConvAdd, Graph, Op


def fuse(graph: Graph, selector: Selector) -> Graph:
    uses = Counter(tensor for op in graph.ops for tensor in op.inputs)
    uses.update([*graph.outputs, *(state.write for state in graph.states)])
    private = {op.output: op for op in graph.ops if isinstance(op, Conv2d) and uses[op.output] == 1}
    position = {op: index for index, op in enumerate(graph.ops)}
    replaced: dict[Op, Op | None] = {}
    for add in graph.ops:
        if not isinstance(add, Add) or not _is_residual(add):
            continue
        # The later convolution keeps its place in the order.
        candidates = [private[tensor] for tensor in add.inputs if tensor in private]
        for conv in sorted(candidates, key=position.__getitem__, reverse=True):
            fused = _join(conv, add)
            if _loses_no_kernel(fused, add, selector):
                replaced |= {conv: None, add: fused}
                break
    kept = (replaced.get(op, op) for op in graph.ops)
    return replace(graph, ops=tuple(op for op in kept if op is not None))


def _is_residual(add: Add) -> bool:
    tensors = (*add.inputs, add.output)
    return all(t.dtype == "int8" and t.shape == add.output.shape for t in tensors) and not any(
        rescale.per_channel for rescale in (add.rescale, *add.input_rescales)
    )


def _join(conv: Conv2d, add: Add) -> ConvAdd:
    if add.input is not conv.output:
        first, second = add.input_rescales
        add = replace(add, inputs=add.inputs[::-1], input_rescales=(second, first))
    modules = tuple(dict.fromkeys(conv.origin.modules + add.origin.modules))
    return ConvAdd(
        name=f"{conv.name}+{add.name}",
        inputs=(conv.input, add.inputs[1]),
        outputs=add.outputs,
        origin=Origin(add.origin.node, modules, conv.origin.line),
        conv=conv,
        add=add,
    )


def _loses_no_kernel(fused: ConvAdd, add: Add, selector: Selector) -> bool:
    # No library comes before the first, so there is no need to generate the parts' kernels.
    if selector.libraries and selector.choose(fused).library is selector.libraries[0]:
        return True
    library = selector.choose(fused.conv).library
    if library is None and selector.choose(add).library is not None:
        return False
    return selector.choose(fused).library is library
