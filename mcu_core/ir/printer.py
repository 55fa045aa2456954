"""The integer graph as text, with one line for each operator."""

import dataclasses
from typing import Any

import numpy as np

from mcu_core.ir.fixed_point import Rescale
from mcu_core.ir.graph import Graph
from mcu_core.ir.ops.base import Op
from mcu_core.ir.ops.window import Window
from mcu_core.ir.tensor import Tensor

_SHOWN_APART = ("name", "inputs", "outputs", "origin")


def graph_text(graph: Graph) -> str:
    lines = [f"input {_declared(tensor)}" for tensor in graph.inputs]
    lines += [f"state {_declared(state.read)}" for state in graph.states]
    lines += [f"constant {_declared(t)}" for t in graph.tensors() if t.data is not None]
    lines += map(op_text, graph.ops)
    lines += [f"next {state.read.name} = {state.write.name}" for state in graph.states]
    outputs = zip(graph.output_specs, graph.outputs, strict=True)
    lines += [f"output {spec.name} = {tensor.name}" for spec, tensor in outputs]
    return "\n".join(lines)


def op_text(op: Op) -> str:
    """As in `y: int8[1, 4] ... = linear(x) weights=int8[4, 8] ...`. Defaults are left out."""
    results = ", ".join(map(_declared, op.outputs))
    call = f"{results} = {op.kind}({', '.join(tensor.name for tensor in op.inputs)})"
    return " ".join([call, *_settings(op)])


def _declared(tensor: Tensor) -> str:
    text = f"{tensor.name}: {tensor.dtype}{list(tensor.shape)}"
    if tensor.scale != 1:
        text += f" scale={tensor.scale:.3g}"
    return f"{text} zero={tensor.zero_point}" if tensor.zero_point else text


def _settings(owner: Any) -> list[str]:
    settings = []
    for field in dataclasses.fields(owner):
        value = getattr(owner, field.name)
        is_default = not isinstance(value, np.ndarray) and value == field.default
        if isinstance(value, Window):
            settings += _settings(value)
        elif field.name not in _SHOWN_APART and not is_default:
            settings.append(f"{field.name}={_brief(value)}")
    return settings


def _brief(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, Rescale):
        low, high = value.factor.min(), value.factor.max()
        return f"{low:.3g}" if low == high else f"{low:.3g}..{high:.3g}"
    if isinstance(value, Op | Tensor):
        return value.name
    if isinstance(value, Graph):
        return f"<{len(value.ops)} operators>"
    if isinstance(value, tuple):
        return f"({', '.join(map(_brief, value))})"
    if dataclasses.is_dataclass(value):
        return f"({' '.join(_settings(value))})"
    return str(value)
