"""Reads elementwise torch operators as the steps of a `PowerFunction`."""

import math
from typing import Any

from torch import Tensor
from torch.fx import Node

from mcu_core.frontend.decompose.decomposer import Decomposer
from mcu_core.fx.builder import is_float, name_of
from mcu_core.fx.folding import as_affine
from mcu_core.fx.power_function import Step
from mcu_core.fx.structure import clamp_limits

_LOG = Step("log")
_PLAIN = {
    "sqrt": [Step("pow", 0.5)],
    "rsqrt": [Step("pow", -0.5)],
    "reciprocal": [Step("pow", -1.0)],
    "square": [Step("pow", 2.0)],
    "neg": [Step("mul", -1.0)],
    "log": [_LOG],
    "log2": [_LOG, Step("mul", 1 / math.log(2))],
    "log10": [_LOG, Step("mul", 1 / math.log(10))],
    "log1p": [Step("add", 1.0), _LOG],
}
_WITH_A_NUMBER = {
    **dict.fromkeys(("maximum", "fmax", "clamp_min"), "max"),
    **dict.fromkeys(("minimum", "fmin", "clamp_max"), "min"),
}


def _number(x: Any) -> float | None:
    is_one = isinstance(x, int | float) or (isinstance(x, Tensor) and x.numel() == 1)
    return float(x) if is_one else None


def steps_of(b: Decomposer, node: Node) -> list[Step] | None:
    """What a node does to its one variable input, or None if steps cannot say it."""
    name, arguments = name_of(node), b.arguments(node)
    if node not in b.roots or not is_float(node):
        return None
    if name in _PLAIN:
        return _PLAIN[name]
    if affine := as_affine(b, node):
        return [Step("mul", float(affine[1])), Step("add", float(affine[2]))]
    if limits := clamp_limits(node):
        ends = zip(("max", "min"), limits, strict=True)
        return [Step(action, float(end)) for action, end in ends if math.isfinite(end)]
    if name == "mul" and arguments[0] is arguments[1]:
        return _PLAIN["square"]
    first, second, *others = (*map(_number, arguments), None)
    if name == "pow" and second is not None:
        return [Step("pow", second)]
    if name == "div" and first is not None and arguments[2:] in ([], [None]):
        return [Step("pow", -1.0), Step("mul", first)]
    if name in ("clamp", "clip") and isinstance(arguments[0], Node):
        if not any(isinstance(x, Node) for x in arguments[1:]):
            given = {"max": second, "min": others[0]}
            return [Step(action, end) for action, end in given.items() if end is not None]
    elif name in _WITH_A_NUMBER and (number := second if first is None else first) is not None:
        return [Step(_WITH_A_NUMBER[name], number)]
    return None
