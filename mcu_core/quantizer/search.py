"""`activations=auto`: finds the cheapest set of int16 tensors that recovers the loss."""

import bisect
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from torch import Tensor
from torch.fx import Node

from mcu_core.ir.grids import Grid
from mcu_core.quantizer.batching import Run
from mcu_core.quantizer.draft import Draft
from mcu_core.quantizer.judging import Judge
from mcu_core.quantizer.number_types import COSTLY
from mcu_core.quantizer.planning import Choices, Planner
from mcu_core.quantizer.sensitivity import Sensitivity
from mcu_core.quantizer.simulation import on_grid
from mcu_core.quantizer.work import conversion_work, size_of, total_work, work_of

# Distances from float, as `Judge` measures them. A model that is this near needs no int16.
FINE = 0.08
# Widening stops short of its goal within this factor of what int16 everywhere would reach.
_NEAR_ENOUGH = 1.15
# From this much work, a model takes long enough on any core for its time to come first.
_LARGE_MODEL = 10_000_000
_NEGLIGIBLE = 0.003
# Doubling the largest tensor, and with it the RAM, counts as this share of all the work.
_PEAK_PENALTY = 0.5
_LARGE_TENSOR = 1 << 15
_SECOND_THOUGHTS = 3

# A reader, and the tensor that it reads.
Read = tuple[Node, Node]


@dataclass(frozen=True)
class _Terms:
    """A model is widened until it reaches `goal`. After that, a step must pay for its work."""

    goal: float
    worth_of_all_work: float  # the squared distance that doubling the work must save


_ACCURACY_FIRST, _TIME_FIRST = _Terms(0.06, 0.06**2), _Terms(FINE, 0.12**2)


@dataclass(frozen=True)
class _Step:
    """Widens a group of tensors, and perhaps lets one costly layer read it."""

    tensor: Node
    readers: tuple[Node, ...]
    reads: frozenset[Read]  # that are no longer rounded to int8
    charges: Mapping[Hashable, float]  # work that several steps may have in common
    saving: float = 0.0  # of squared distance, after the steps before it
    work: float = 0.0


class _ReadCosts(Sensitivity):
    """What each reader loses by getting an int8 tensor in place of an int16 one."""

    def __init__(self, exact: Run, planner: Planner, choices: Choices) -> None:
        structure, plan = planner.structure, planner.plan(choices)
        super().__init__(exact.graph, exact.constants, structure, plan.grids)
        self._watched: dict[Read, tuple[Read, Grid, Grid]] = {}
        for group in dict.fromkeys(planner.groups.values()):
            wide = planner.wide_grid(group, choices)
            for reader, source in planner.reads(group):
                consumer = structure.consumers(reader, source)[0]
                if (grid := plan.grid_read(consumer, source)).dtype == "int8":
                    key = (reader if reader in structure.chains else consumer, source)
                    self._watched[key] = ((reader, source), grid, wide)

    def reading(self, reader: Node, source: Node, value: Tensor) -> Tensor:
        if (reader, source) not in self._watched:
            return value
        key, narrow, wide = self._watched[reader, source]
        exact = value.detach()
        return self.watch(key, value, on_grid(exact, narrow) - exact.clamp(*wide.range))

    def by_read(self, judge: Judge) -> dict[Read, float]:
        reads = [key for key, _, _ in self._watched.values()]
        try:
            costs = self.costs(judge)
        except RuntimeError as error:
            if "autograd" not in str(error) and "derivative" not in str(error):
                raise
            costs = {}  # a plugin's operator has no gradient
        return {key: costs.get(key, 0) for key in reads}


def all_wide(planner: Planner, choices: Choices, why: str) -> Choices:
    return choices.widening(planner.structure.stored, why, planner.structure.stored)


def cheap_only(planner: Planner, choices: Choices) -> Choices:
    """Forbids int16 in the costly layers that do not have it yet."""
    structure = planner.structure
    costly = {x for x in structure.stored if structure.kind(x) in COSTLY - {"softmax"}}
    wide = {planner.groups[x] for x in choices.wide}
    free = {x for x in costly - choices.wide_readers if planner.groups[x] not in wide}
    return replace(choices, narrow=choices.narrow | free)


def widen_where_it_pays(draft: Draft, judge: Judge) -> Choices:
    """Gradients put the steps in order, and runs of the model show how many are needed."""
    planner, choices = draft.planner, draft.choices
    whole = total_work(planner.structure)
    terms = _TIME_FIRST if whole >= _LARGE_MODEL else _ACCURACY_FIRST
    goal, price = terms.goal, terms.worth_of_all_work / whole
    floors = replace(draft, choices=all_wide(planner, choices, "")).distances(judge)
    # A part that cannot reach the goal must not hide the loss of those that can.
    factors = [goal / max(goal, _NEAR_ENOUGH * floor) for floor in floors]
    judge = judge.scaled(factors)
    costs = _ReadCosts(draft.exact, planner, choices).by_read(judge)
    steps = _in_order(_possible_steps(planner, choices), costs)

    def distance(candidate: Choices) -> float:
        return replace(draft, choices=candidate).distance(judge)

    def after(count: int) -> float:
        return distance(_taking(choices, steps[:count]))

    # Growing quickly first keeps the usual short answers quick.
    enough = 1
    while enough < len(steps) and after(enough) > goal:
        enough *= 4
    enough = min(enough, len(steps))
    goal = max(goal, after(enough))
    count = bisect.bisect_left(range(enough), True, enough // 4, key=lambda n: after(n) <= goal)
    taken = steps[:count]
    # An early step may be needless beside later ones, or the last may do alone.
    for step in sorted(taken[:-1], key=lambda x: -x.work)[:_SECOND_THOUGHTS]:
        others = [x for x in taken if x is not step]
        if _profit(step, price) < 0 and distance(_taking(choices, others)) <= goal:
            taken = others

    reached = distance(_taking(choices, taken))
    # A step's work leaves out what earlier steps have paid for, so none can be skipped.
    profits = [0.0, *accumulate(_profit(step, price) for step in steps[count:])]
    bargains = steps[count : count + profits.index(max(profits))]
    if bargains and (nearer := distance(_taking(choices, taken + bargains))) <= reached:
        taken, reached = taken + bargains, nearer
    return _with_headroom(planner, choices, _taking(choices, taken), reached, distance)


def _profit(step: _Step, price: float) -> float:
    return step.saving - max(price * step.work, _NEGLIGIBLE**2)


def _taking(choices: Choices, steps: Sequence[_Step]) -> Choices:
    savings: dict[Node, float] = {}
    for step in steps:
        savings[step.tensor] = savings.get(step.tensor, 0) + step.saving
    total = sum(savings.values()) or 1.0
    for step in steps:
        share = savings[step.tensor] / total
        why = f"{share:.1%} of the loss that int16 recovers" if share else "needed in trial runs"
        choices = choices.widening([step.tensor], why, step.readers)
    return choices


def _with_headroom(
    planner: Planner,
    before: Choices,
    chosen: Choices,
    reached: float,
    distance: Callable[[Choices], float],
) -> Choices:
    """int16 can mostly spare a bit for values beyond the calibrated ones. Tables cannot."""
    roomy = {
        tensor
        for tensor in chosen.wide.keys() - before.wide.keys()
        if all(x not in planner.structure.chains for x, _ in planner.reads(planner.groups[tensor]))
    }
    candidate = replace(chosen, roomy=chosen.roomy | roomy)
    return candidate if roomy and distance(candidate) <= 1.05 * reached + 1e-3 else chosen


def _possible_steps(planner: Planner, choices: Choices) -> list[_Step]:
    structure, steps = planner.structure, []
    largest = max(size_of(x) for x in structure.stored if x.op != "get_attr")
    peak_work = _PEAK_PENALTY * total_work(structure) if largest >= _LARGE_TENSOR else 0
    for group in dict.fromkeys(planner.groups.values()):
        writers = planner.writers(group)
        if not any(planner.may_write_wide(x, choices) for x in writers):
            continue
        reads = planner.reads(group)
        able = [pair for pair in reads if planner.may_read_wide(*pair, choices)]
        cheap = [pair for pair in able if structure.kind(pair[0]) not in COSTLY]
        costly = dict.fromkeys(reader for reader, source in able if (reader, source) not in cheap)
        for readers in [(), *((reader,) for reader in costly)]:
            gained = frozenset(cheap + [pair for pair in able if pair[0] in readers])
            layers = [*group.members, *(reader for reader, _ in gained)]
            charges: dict[Hashable, float] = {x: work_of(structure, x) for x in layers}
            charges |= {(x, "copy"): conversion_work(x) for r, x in reads if (r, x) not in gained}
            sizes = {size_of(x) for x in group.members if x.op != "get_attr"}
            charges |= {x: peak_work * (2 * x / largest - 1) for x in sizes if 2 * x > largest}
            steps.append(_Step(writers[0], readers, gained, charges))
    return steps


def _in_order(steps: list[_Step], costs: Mapping[Read, float]) -> list[_Step]:
    """Greedily, by the saving for each unit of work that earlier steps have not paid for.

    Steps with no saving come last, the cheapest first: no gradient passes a comparison or an index.
    """
    unsaved, paid, ordered = dict(costs), set[Hashable](), []
    negligible = 1e-6 * min(sum(costs.values()), _ACCURACY_FIRST.goal**2)

    def valued(step: _Step) -> tuple[float, float]:
        work = math.fsum(x for key, x in step.charges.items() if key not in paid)
        return math.fsum(unsaved.get(read, 0) for read in step.reads), work

    values = {index: valued(step) for index, step in enumerate(steps)}
    while values := {index: value for index, value in values.items() if value[0] > negligible}:
        best = max(values, key=lambda index: values[index][0] / (values[index][1] + 1))
        step, (saving, work) = steps[best], values.pop(best)
        ordered.append(replace(step, saving=saving, work=work))
        paid.update(step.charges)
        for read in step.reads:
            unsaved.pop(read, None)
        for index in values:
            if not step.charges.keys().isdisjoint(steps[index].charges):
                values[index] = valued(steps[index])
    rest = [x for x in steps if not x.reads.isdisjoint(unsaved)]
    return ordered + sorted((replace(x, work=valued(x)[1]) for x in rest), key=lambda x: x.work)
