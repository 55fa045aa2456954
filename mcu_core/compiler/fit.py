"""Compares one integer graph across chips."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from mcu_core.base.errors import BudgetError, MissingToolError
from mcu_core.codegen.flash import flash_of
from mcu_core.codegen.layout import BundleLayout
from mcu_core.compiler.pipeline import build_graph
from mcu_core.ir import Graph
from mcu_core.model.chips import STACK_BYTES
from mcu_core.model.targets import Target
from mcu_core.runtime.build import Build
from mcu_core.stages.simulation import Profile


@dataclass(frozen=True)
class Fit:
    """A model that does not fit has only the figure of the memory that is too small."""

    chip: str
    fits: bool
    ram_bytes: int | None = None
    flash_bytes: int | None = None
    estimated_milliseconds: float | None = None
    note: str = ""


def fit(
    graph: Graph, targets: Iterable[Target], options: Mapping[str, Any], keep_bytes: bool = False
) -> Iterator[Fit]:
    """Chips on which the model is the same code share one measurement."""
    measured: dict[object, Profile] = {}
    for target in targets:
        assert target.chip is not None
        try:
            build = build_graph(graph, target, options=options, keep_bytes=keep_bytes)
        except BudgetError as error:
            needed = {"RAM": (error.needed, None), "flash": (None, error.needed)}[error.memory]
            note = f"{error.shortfall:,} bytes short of {error.memory}"
            yield Fit(target.name, False, *needed, note=note)
            continue
        if (bundle := build.artifact("c")) is None:
            yield Fit(target.name, False, note="it has no C bundle for this chip")
            continue
        # With an NPU there are two clocks, so the time does not scale with the chip's.
        npu = (target.chip.npu, target.chip.clock_mhz) if target.chip.npu else None
        code = (target.chip.core, npu, BundleLayout.of(bundle))
        if code not in measured:
            measured[code] = _measure(build)
        profile, clock_mhz = measured[code], target.chip.clock_mhz
        time = profile.estimated_milliseconds
        if time is not None and profile.clock_mhz and target.chip.npu is None:
            time *= profile.clock_mhz / clock_mhz
        note = "" if time is not None else "no estimate of cycles for this core, or no QEMU"
        yield Fit(target.name, True, profile.ram_bytes, profile.flash_bytes, time, note)


def _measure(build: Build) -> Profile:
    try:
        return build.profile("qemu")
    except MissingToolError:
        bundle = build.artifact("c")
        assert bundle is not None
        layout, flash = BundleLayout.of(bundle), flash_of(bundle, build.target.toolchain)

        return Profile(
            "",
            "c",
            arena_bytes=layout.arena_bytes,
            state_bytes=layout.state_bytes,
            stack_bytes=STACK_BYTES,
            flash_bytes=flash.nbytes,
        )
