"""Which operators lie in a branch, and so run only when it is taken.

The graph has no nested blocks. Both sides of a branch are ordinary operators, and a `Select` with
a condition of one value joins their results. An operator that only one side needs can be skipped
when the other side is chosen, provided that the condition is computed before it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.ir.ops.base import Op
from mcu_core.ir.ops.integers import Select
from mcu_core.ir.tensor import Tensor

if TYPE_CHECKING:
    from mcu_core.ir.graph import Graph

# Conditions, each with the truth that it must have. An inner branch's condition follows the outer
# one's, and holds a value only where those before it are met.
Guard: TypeAlias = tuple[tuple[Tensor, bool], ...]


def is_branch_end(op: Op) -> bool:
    return isinstance(op, Select) and op.input.size == 1 and op.input.data is None


def guards(graph: Graph) -> dict[Op, Guard]:
    """The guard of each operator that need not always run."""
    if not any(map(is_branch_end, graph.ops)):
        return {}
    written = {tensor: time for time, op in enumerate(graph.ops) for tensor in op.outputs}
    # For each tensor, the conditions that are met wherever it is used.
    needed_if: dict[Tensor, frozenset[tuple[Tensor, bool]]] = {}

    def use(tensor: Tensor, conditions: Iterable[tuple[Tensor, bool]]) -> None:
        met = frozenset(conditions)
        needed_if[tensor] = needed_if.get(tensor, met) & met

    for tensor in (*graph.outputs, *(state.write for state in graph.states)):
        use(tensor, ())
    found: dict[Op, Guard] = {}
    for time, op in reversed(list(enumerate(graph.ops))):
        uses = [needed_if[tensor] for tensor in op.outputs if tensor in needed_if]
        shared = frozenset.intersection(*uses) if uses else frozenset()
        known = [each for each in shared if written.get(each[0], -1) < time]
        if known:
            known.sort(key=lambda each: (written.get(each[0], -1), each[0].name, each[1]))
            found[op] = tuple(known)
        for index, tensor in enumerate(op.inputs):
            side = [(op.input, index == 1)] if index and is_branch_end(op) else []
            use(tensor, known + side)
    return found


def is_met(guard: Guard, values: Mapping[Tensor, Array]) -> bool:
    return all(bool(values[condition].any()) == side for condition, side in guard)


def taken_ops(
    ops: Iterable[Op], guarded: Mapping[Op, Guard], values: dict[Tensor, Array]
) -> Iterator[Op]:
    """The operators to run, while the caller fills `values`. Those skipped leave zeros there."""
    for op in ops:
        if is_met(guarded.get(op, ()), values):
            yield op
        else:
            values.update((x, np.zeros(x.shape, x.dtype)) for x in op.outputs)
