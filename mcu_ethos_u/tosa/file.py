"""Writes values as a TOSA 1.0 file."""

from collections.abc import Sequence
from typing import Any

import tosa_serializer as upstream

from mcu_ethos_u.tosa.builder import Value

# From this input on, an operator takes only sizes, zero points, scales or a table.
_FIRST_PARAMETER = {
    **dict.fromkeys(("RESCALE", "RESHAPE", "SLICE", "TABLE"), 1),
    "MUL": 2,
    "CONV2D": 3,
}


def tosa_file(
    values: Sequence[Value], inputs: Sequence[Value], outputs: Sequence[Value]
) -> tuple[bytes, dict[str, str]]:
    """The file, and the layer of each tensor in it. `values` are in execution order."""
    shared = _first_of_equal_parameters(values)
    needed = {*inputs, *outputs}
    for value in reversed(values):
        if value in needed:
            needed.update(shared.get(x, x) for x in value.inputs)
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
            graph.addOperator(
                operator, [names[shared.get(x, x)] for x in value.inputs], [name], attribute
            )
    for value in inputs:
        block.addInput(names[value])
    for value in outputs:
        block.addOutput(names[value])
    return bytes(graph.serialize()), {name: value.layer for value, name in names.items()}


def _first_of_equal_parameters(values: Sequence[Value]) -> dict[Value, Value]:
    """The serializer's time grows with the square of the tensors, and most are such constants."""
    first: dict[tuple[str, bytes], Value] = {}
    return {
        x: first.setdefault((x.dtype, x.data.tobytes()), x)
        for value in values
        for x in value.inputs[_FIRST_PARAMETER.get(value.operator, len(value.inputs)) :]
        if x.data is not None
    }


def _attribute(value: Value) -> Any:
    def member(item: Any) -> Any:
        return getattr(getattr(upstream, item[0]), item[1]) if isinstance(item, tuple) else item

    attribute = upstream.TosaSerializerAttribute()
    attribute.setAttribute(getattr(upstream.Op, value.operator), *map(member, value.attributes))
    return attribute
