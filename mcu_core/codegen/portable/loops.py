"""Loop nests for one shape, over operands with any strides."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from mcu_core.codegen.c_text import block, plus
from mcu_core.ir.analysis.strides import merged_axes
from mcu_core.stages.kernels import KernelContext

# Gives the statements for one point, from each operand's index there.
Body = Callable[[Mapping[str, str]], list[str]]


@dataclass(frozen=True)
class Loop:
    count: int
    strides: Mapping[str, int]  # by operand, in elements


def axes_of(shape: Sequence[int], **strides: Sequence[int]) -> list[Loop]:
    """`merged_axes`, for operands with names."""
    merged = merged_axes(shape, list(strides.values()))
    return [Loop(count, dict(zip(strides, steps, strict=True))) for count, steps in merged]


def unrolling(context: KernelContext, for_speed: int = 4) -> int:
    return for_speed if context.optimize == "speed" else 1


def nest(
    axes: Sequence[Loop],
    starts: Mapping[str, int | str],
    body: Body,
    *,
    unroll: int = 1,
    counter: str = "i",
) -> list[str]:
    """Loops over `axes` from each operand's start, with about `unroll` points to a pass."""

    def visit(depth: int, terms: Mapping[str, str], offsets: Mapping[str, int]) -> list[str]:
        if depth == len(axes):
            return body({name: _sum(terms[name], offsets[name]) for name in terms})
        axis, variable = axes[depth], f"{counter}{depth}"
        repeats = max(unroll // math.prod(inner.count for inner in axes[depth + 1 :]), 1)
        looped = axis.count - axis.count % repeats if axis.count >= 2 * repeats else 0

        def points(base: Mapping[str, str], indices: range) -> list[str]:
            moved = ({k: v + i * axis.strides[k] for k, v in offsets.items()} for i in indices)
            return [line for shifted in moved for line in visit(depth + 1, base, shifted)]

        rest = points(terms, range(looped, axis.count))
        if not looped:
            return rest
        step = f"{variable} += {repeats}" if repeats > 1 else f"++{variable}"
        head = f"for (int32_t {variable} = 0; {variable} < {looped}; {step})"
        inside = {name: term + _term(variable, axis.strides[name]) for name, term in terms.items()}
        return block(head, points(inside, range(repeats))) + rest

    terms = {k: f" + {v}" if isinstance(v, str) and v != "0" else "" for k, v in starts.items()}
    return visit(0, terms, {k: v if isinstance(v, int) else 0 for k, v in starts.items()})


def _term(variable: str, stride: int) -> str:
    product = variable if abs(stride) == 1 else f"{abs(stride)} * {variable}"
    return "" if stride == 0 else f" {'+' if stride > 0 else '-'} {product}"


def _sum(terms: str, offset: int) -> str:
    return terms[3:] + plus(offset) if terms.startswith(" + ") else f"{offset}{terms}"
