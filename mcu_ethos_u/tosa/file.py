"""Writes values as a TOSA 1.0 file."""

from collections.abc import Sequence
from typing import Any

import tosa_serializer as upstream

from mcu_ethos_u.tosa.builder import Value


def tosa_file(
    values: Sequence[Value], inputs: Sequence[Value], outputs: Sequence[Value]
) -> tuple[bytes, dict[str, str]]:
    """The file, and the layer of each tensor in it. `values` are in execution order."""
    needed = {*inputs, *outputs}
    for value in reversed(values):
        if value in needed:
            needed.update(value.inputs)
    # The closing letter keeps one name from being the start of another.
    names = {value: f"t{index}x" for index, value in enumerate(values) if value in needed}

    graph = upstream.TosaSerializer("", targetMinor=0, targetDraft=False)
    block = graph.currRegion.currBasicBlock
    for value, name in names.items():
        shape, dtype = list(value.shape), getattr(upstream.DType, value.dtype.upper())
        if value.data is not None:
            data = value.data.tolist() if value.dtype == "shape" else value.data
            graph.addConst(shape, dtype, data, name)
            continue
        block.addTensor(name, shape, dtype)
        if value.inputs:
            operator, attribute = getattr(upstream.Op, value.operator), _attribute(value)
            graph.addOperator(operator, [names[x] for x in value.inputs], [name], attribute)
    for value in inputs:
        block.addInput(names[value])
    for value in outputs:
        block.addOutput(names[value])
    return bytes(graph.serialize()), {name: value.layer for value, name in names.items()}


def _attribute(value: Value) -> Any:
    def member(item: Any) -> Any:
        return getattr(getattr(upstream, item[0]), item[1]) if isinstance(item, tuple) else item

    attribute = upstream.TosaSerializerAttribute()
    attribute.setAttribute(getattr(upstream.Op, value.operator), *map(member, value.attributes))
    return attribute
