"""Takes back as little int16 as it must, where `auto` has widened a model beyond its RAM."""

import bisect
from collections.abc import Callable, Collection
from dataclasses import replace

from mcu_core.base.errors import BudgetError
from mcu_core.quantizer.draft import Draft
from mcu_core.quantizer.grouping import Group
from mcu_core.quantizer.planning import Choices
from mcu_core.quantizer.work import size_of

# Each trial plans the memory again, so only this many large tensors get a second chance.
_SECOND_CHANCES = 6


def narrowed_to_fit(
    draft: Draft, required: Choices, ram_error: Callable[[Draft], BudgetError | None]
) -> Draft:
    """The draft itself, or one with less int16. What is `required` stays int16.

    If none fits, raises the error of the narrowest, which says how much RAM it needs.
    """
    groups, grids = draft.planner.groups, draft.plan.grids
    kept = {groups[node] for node in required.wide}
    # In the order in which they were chosen, which is that of their worth.
    wide = dict.fromkeys(groups[x] for x in reversed(list(draft.choices.wide)))
    optional = [x for x in wide if x not in kept and grids[x.members[0]].dtype == "int16"]
    if not optional or not ram_error(draft):
        return draft
    sizes = {group: max(map(size_of, group.members)) for group in optional}

    def without(dropped: Collection[Group]) -> Draft:
        left = {x: why for x, why in draft.choices.wide.items() if groups[x] not in dropped}
        return replace(draft, choices=replace(draft.choices, wide=left))

    def fits_without(dropped: Collection[Group]) -> bool:
        return not ram_error(without(dropped))

    def at_least(size: int) -> list[Group]:
        return [group for group in optional if sizes[group] >= size]

    limits = sorted(set(sizes.values()), reverse=True)
    if error := ram_error(without(optional)):
        raise error
    first = bisect.bisect_left(limits[:-1], True, key=lambda x: fits_without(at_least(x)))
    dropped = at_least(limits[first])
    # Not every large tensor is alive at the peak.
    for group in dropped[:_SECOND_CHANCES]:
        fewer = [other for other in dropped if other is not group]
        if fewer and fits_without(fewer):
            dropped = fewer
    return without(dropped)
