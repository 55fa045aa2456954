"""RAM, flash and instructions against a budget."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from mcu_core.base.options import option
from mcu_core.stages.evaluator import Evaluation, Evaluator

if TYPE_CHECKING:
    from mcu_core.evaluators.trial import Trial
    from mcu_core.runtime.build import Build


@dataclass(frozen=True)
class Budget:
    ram: int | None = option(None, "most bytes of arena, state and stack")
    flash: int | None = option(None, "most bytes of code and constants")
    instructions: int | None = option(None, "most instructions for one inference")
    cycles: int | None = option(None, "most estimated cycles for one inference")


class Footprint(Evaluator):
    name = "footprint"
    description = "RAM, flash and instructions, against a budget"
    Options = Budget

    def evaluate(self, build: Build, data: Trial, options: Budget) -> Evaluation:
        profile = build.profile(data.simulator, data.simulator_options)
        rows = {
            "ram": ("ram_bytes", "bytes"),
            "flash": ("flash_bytes", "bytes"),
            "instructions": ("instructions", "instructions"),
            "cycles": ("estimated_cycles", "estimated cycles"),
        }
        figures, summary, failures = {}, {}, []
        for name, (key, unit) in rows.items():
            used, budget = getattr(profile, key), getattr(options, name)
            figures[key], figures[f"{name}_budget"] = used, budget
            if used is not None:
                summary[name] = f"{used:,} {unit}" + (
                    f" of {budget:,}" if budget is not None else ""
                )
            if budget is not None and used is None:
                failures.append(f"{name}: the simulator '{profile.simulator}' cannot measure it")
            elif budget is not None and used > budget:
                failures.append(f"{name}: {used:,} {unit} is {used - budget:,} over the budget")
        if "ram" in summary and profile.stack_bytes is None:
            summary["ram"] += " (stack not measured)"
        return Evaluation(self.name, figures, summary, tuple(failures), profile.simulator)
