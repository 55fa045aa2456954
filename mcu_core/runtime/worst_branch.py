"""Profiles a model with branches along its costliest path, whatever the inputs would choose."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import TypeVar

from mcu_core.base.errors import DataError
from mcu_core.codegen.c_text import braces
from mcu_core.codegen.layout import BundleLayout
from mcu_core.model.build_data import BuildData
from mcu_core.stages.simulation import Profile

B = TypeVar("B", bound=BuildData)


def worst_profile(build: B, profile: Callable[[B], Profile]) -> Profile:
    """`profile` measures one inference. It gets copies of the build whose C forces each branch."""
    measured, bundle = profile(build), build.artifact("c")
    branches = BundleLayout.of(bundle).branches if bundle and measured.artifact == "c" else ()
    if not branches or _cost(measured) is None:
        return measured
    stacks = [measured.stack_bytes]

    @cache
    def along(sides: tuple[bool, ...]) -> Profile:
        found = profile(_forced(build, sides))
        stacks.append(found.stack_bytes)
        return found

    def with_sides(changes: Mapping[int, bool]) -> Profile:
        return along(tuple((dict(enumerate(worst)) | dict(changes)).values()))

    # Costs add up, so each branch can be settled alone, once those inside it are.
    worst = [True] * len(branches)
    try:
        for index in sorted(range(len(branches)), key=lambda index: -len(branches[index].within)):
            reached = dict(branches[index].within)
            costs = [_cost(with_sides(reached | {index: side})) or 0 for side in (False, True)]
            worst[index] = costs[1] >= costs[0]
        measured = with_sides({})
        note = "The model has branches. These figures are for the costliest side of each."
    except DataError:
        note = (
            "The model has branches, and one side fails on the profile's inputs. These figures "
            "may not be the worst: profile each side with real inputs, through `build.runner()`."
        )
    stack_bytes = max(filter(None, stacks), default=measured.stack_bytes)
    return replace(measured, stack_bytes=stack_bytes, notes=(*measured.notes, note))


def _cost(profile: Profile) -> int | None:
    cycles: int | None = profile.cycles
    return cycles or profile.estimated_cycles or profile.instructions


def _forced(build: B, sides: tuple[bool, ...]) -> B:
    bundle = build.artifact("c")
    assert bundle is not None
    name = BundleLayout.of(bundle).name
    # The table is volatile, so that the compiler keeps the tests that the real code has.
    macro = (
        f"static const volatile char forced_sides[] = {braces(sides)};\n"
        f"#define {name.upper()}_BRANCH(index, condition) ((condition) = forced_sides[index])\n"
    )
    source = f"c/{name}.c"
    changed = replace(bundle, files={**bundle.files, source: macro.encode() + bundle.files[source]})
    return replace(build, artifacts=tuple(changed if x is bundle else x for x in build.artifacts))
