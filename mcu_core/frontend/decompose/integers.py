"""Elementwise operators on counters and indices, which must be exact."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from mcu_core.frontend.decompose.decomposer import Decomposer, UnsupportedError
from mcu_core.fx import upstream
from mcu_core.fx.builder import Operand, dtype_of, is_float, name_of, nodes_in, rank_of, shape_of
from mcu_core.fx.cleanup import Rules
from mcu_core.fx.control import mcuflow
from mcu_core.fx.structure import INDEX_BOUND, SELECTING
from mcu_core.ir.analysis.failures import Span, arithmetic_span
from mcu_core.ir.ops.integers import COMPARISONS

# Each takes the result's dtype after the builder.
_rules = Rules()

WIDE_INTEGERS = (torch.int16, torch.int32, torch.int64)
_INT32 = (-(2**31), 2**31 - 1)
_SHORT_TABLE = 256
_HIGHEST_POWER = 4
# On masks these are a product and a maximum, for which there are faster kernels.
_MASK_LOGIC = {"logical_and", "bitwise_and", "__and__", "logical_or", "bitwise_or", "__or__", "mul"}


def emit_exact(b: Decomposer, target: Any, args: Any, kwargs: Any, result: Tensor) -> Any:
    """NotImplemented if the operator involves floats, or is better done as a table."""
    name, arguments = upstream.operator_name(target), upstream.all_arguments(target, args, kwargs)
    if name in COMPARISONS and _share_values(*arguments[:2]):
        return exact(b, name, arguments[0], arguments[1], torch.bool)
    tensors = [x for x in arguments if isinstance(x, Node | Tensor)]
    if (
        name not in _rules
        or any(map(is_float, [result, *tensors]))
        or any(isinstance(x, float) and not x.is_integer() for x in arguments)
        or (name in _MASK_LOGIC and all(dtype_of(x) == torch.bool for x in tensors))
        or _fits_a_table(b, tensors)
    ):
        return NotImplemented
    computed = _rules[name](b, result.dtype, *arguments)
    return computed if computed is NotImplemented else b.expand(computed, result.shape)


def _fits_a_table(b: Decomposer, tensors: list[Operand]) -> bool:
    """Whether the result is a function of one tensor that has few possible values."""
    root, *others = {b.roots.get(node, node) for node in nodes_in(tensors)}
    if others or any(isinstance(x, Tensor) and x.numel() > 1 for x in tensors):
        return False
    return dtype_of(root) not in WIDE_INTEGERS or 0 < root.meta.get(INDEX_BOUND, 0) <= _SHORT_TABLE


def _share_values(left: Any, right: Any) -> bool:
    """Whether both hold values of one float tensor, as a heat map and its max pool do."""

    def source(x: Node) -> Node:
        while name_of(x) in SELECTING:
            x = x.all_input_nodes[0]
        return x

    are_floats = all(isinstance(x, Node) and is_float(x) for x in (left, right))
    return are_floats and left is not right and source(left) is source(right)


def _operands(b: Decomposer, *given: Any) -> list[Any]:
    """As tensors of one rank."""
    tensors = [x if isinstance(x, Node | Tensor) else torch.tensor(int(x)) for x in given]
    for x in tensors:
        if isinstance(x, Tensor) and not is_float(x):
            low, high = _span(x)
            if low < _INT32[0] or high > _INT32[1]:
                raise UnsupportedError("with an integer beyond 32 bits")
    rank = max(map(rank_of, tensors))
    return [b.reshape(x, (1,) * (rank - rank_of(x)) + shape_of(x)) for x in tensors]


def _span(x: Operand) -> Span:
    if isinstance(x, Tensor):
        return int(x.min()), int(x.max())
    if dtype_of(x) == torch.bool:
        return 0, 1
    return (0, x.meta[INDEX_BOUND] - 1) if INDEX_BOUND in x.meta else _INT32


def exact(
    b: Decomposer, function: str, left: Any, right: Any, dtype: torch.dtype = torch.int64
) -> Any:
    """One of the functions of `ir.ops.integers`, on tensors or numbers."""
    left, right = _operands(b, left, right)
    arguments = (left, right, function, dtype)
    if not nodes_in(arguments):
        return mcuflow.exact(*arguments)
    result = b.keep(mcuflow.exact.default, *arguments)
    if dtype in WIDE_INTEGERS[1:]:
        low, high = arithmetic_span(function, _span(left), _span(right))
        if low >= 0 and high < _INT32[1]:
            result.meta[INDEX_BOUND] = high + 1
    return result


def reduce_exactly(b: Decomposer, function: str, x: Operand, axis: int, dtype: torch.dtype) -> Any:
    """A sum, minimum or maximum along an axis, which stays. Each step joins two halves."""
    while (length := shape_of(x)[axis]) > 1:
        half = length // 2
        first, second, odd = (
            b.slice(x, axis, *ends) for ends in pairwise((0, half, 2 * half, None))
        )
        x = b.cat([exact(b, function, first, second, dtype), odd], axis)
    if function == "add" and isinstance(x, Node) and x.meta.get(INDEX_BOUND, 0) > _SHORT_TABLE:
        # A count is mostly far below its bound, so its range as a float is better measured.
        del x.meta[INDEX_BOUND]
    return b.cast(x, dtype)


def _register(function: str, names: str = "") -> None:
    @_rules.on(f"{function} {names}")
    def binary(b: Decomposer, dtype: torch.dtype, left: Any, right: Any) -> Any:
        return exact(b, function, left, right, dtype)


for _function in (*COMPARISONS, "mul", "floor_divide", "remainder", "fmod"):
    _register(_function)
for _function in ("and", "or", "xor"):
    _register(f"bitwise_{_function}", f"__{_function}__")
_register("minimum", "clamp_max")
_register("maximum", "clamp_min")


def _register_logic(name: str) -> None:
    @_rules.on(f"logical_{name}")
    def logic(b: Decomposer, dtype: torch.dtype, *operands: Any) -> Any:
        left, right = (b.cast(x, torch.bool) for x in operands)
        return exact(b, f"bitwise_{name}", left, right, dtype)


for _function in ("and", "or", "xor"):
    _register_logic(_function)


def _times(b: Decomposer, dtype: torch.dtype, x: Any, factor: Any) -> Any:
    return x if factor == 1 else exact(b, "mul", x, factor, dtype)


@_rules.on("add")
def _add(b: Decomposer, dtype: torch.dtype, left: Any, right: Any, alpha: Any = 1) -> Any:
    function = "bitwise_or" if dtype == torch.bool else "add"
    return exact(b, function, left, _times(b, dtype, right, alpha), dtype)


@_rules.on("sub")
def _sub(b: Decomposer, dtype: torch.dtype, left: Any, right: Any, alpha: Any = 1) -> Any:
    return exact(b, "sub", left, _times(b, dtype, right, alpha), dtype)


@_rules.on("rsub")
def _rsub(b: Decomposer, dtype: torch.dtype, left: Any, right: Any, alpha: Any = 1) -> Any:
    return _sub(b, dtype, right, left, alpha)


@_rules.on("div")
def _div(b: Decomposer, dtype: torch.dtype, left: Any, right: Any, rounding: str) -> Any:
    return exact(b, f"{rounding}_divide", left, right, dtype)


@_rules.on("neg negative")
def _neg(b: Decomposer, dtype: torch.dtype, x: Any) -> Any:
    return exact(b, "sub", 0, x, dtype)


@_rules.on("abs absolute")
def _abs(b: Decomposer, dtype: torch.dtype, x: Any) -> Any:
    return exact(b, "maximum", x, _neg(b, dtype, x), dtype)


@_rules.on("bitwise_not")
def _invert(b: Decomposer, dtype: torch.dtype, x: Any) -> Any:
    return exact(b, "sub", -1, x, dtype)


@_rules.on("logical_not")
def _not(b: Decomposer, dtype: torch.dtype, x: Any) -> Any:
    return exact(b, "eq", x, 0, dtype)


@_rules.on("clamp clip hardtanh")
def _clamp(b: Decomposer, dtype: torch.dtype, x: Any, low: Any, high: Any) -> Any:
    for function, limit in (("maximum", low), ("minimum", high)):
        x = x if limit is None else exact(b, function, x, limit, dtype)
    return x


_rules["relu"] = lambda b, dtype, x: _clamp(b, dtype, x, 0, None)
_rules["sign"] = lambda b, dtype, x: _clamp(b, dtype, x, -1, 1)
_rules["square"] = lambda b, dtype, x: exact(b, "mul", x, x, dtype)


@_rules.on("pow")
def _pow(b: Decomposer, dtype: torch.dtype, x: Any, exponent: Any) -> Any:
    if not isinstance(exponent, int) or not 1 <= exponent <= _HIGHEST_POWER:
        return NotImplemented
    return x if exponent == 1 else exact(b, "mul", x, _pow(b, dtype, x, exponent - 1), dtype)


def _register_shift(names: str, function: str) -> None:
    @_rules.on(names)
    def shift(b: Decomposer, dtype: torch.dtype, x: Any, bits: Any) -> Any:
        if isinstance(bits, Node):
            bits = b.call(torch.ops.aten.index.Tensor, 2 ** torch.arange(31), [bits])
            return exact(b, function, x, bits, dtype)
        return exact(b, function, x, 2**bits, dtype)


_register_shift("bitwise_left_shift __lshift__", "mul")
_register_shift("bitwise_right_shift __rshift__", "floor_divide")


@_rules.on("to")
def _cast(b: Decomposer, dtype: torch.dtype, x: Any, *_: Any) -> Any:
    return exact(b, "ne" if dtype == torch.bool else "add", x, 0, dtype)


@_rules.on("where")
def _where(b: Decomposer, dtype: torch.dtype, condition: Any, first: Any, second: Any) -> Any:
    condition, *values = _operands(b, condition, first, second)
    values = [b.cast(x, dtype) for x in values]
    chosen = b.keep(mcuflow.select.default, condition, *values)
    b.inherit_bound(chosen, values)
    return chosen


@_rules.on("masked_fill")
def _masked_fill(b: Decomposer, dtype: torch.dtype, x: Any, mask: Any, value: Any) -> Any:
    return _where(b, dtype, mask, value, x)
