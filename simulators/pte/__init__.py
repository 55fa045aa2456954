"""The `pte` simulator, and the .pte interpreter that other simulators build on."""

from dataclasses import dataclass

from mcu_core import Runner, Simulator, hookimpl
from mcu_core.base.errors import McuError, unknown_name
from mcu_core.base.options import option
from mcu_core.model.build_data import BuildData
from mcu_core.model.targets import Target
from mcu_core.stages.registry import registry
from mcu_simulators.pte.runner import PteRunner, pte_artifact


@dataclass(frozen=True)
class PteOptions:
    core: str = option("", "The target to run the file on, if not the one it was compiled for")


def _cmsis_instruction_set(target: Target) -> str:
    return next((name.upper() for name in ("mve", "dsp") if name in target.features), "SCALAR")


class Pte(Simulator):
    name = "pte"
    description = "The .pte file's own instructions, in Python"
    Options = PteOptions
    oracle = "reference"

    def why_not(self, build: BuildData) -> str | None:
        artifact = build.artifact("pte")
        if artifact is None:
            return "it has no .pte file"
        return "its .pte file is for an NPU" if "npu" in artifact.details else None

    def open(self, build: BuildData, options: PteOptions) -> Runner:
        target = build.target
        if options.core:
            targets = registry().targets
            if options.core not in targets:
                raise McuError(unknown_name("core", options.core, targets))
            target = targets[options.core]
        instruction_set = _cmsis_instruction_set(target)
        return PteRunner(pte_artifact(build), self.name, instruction_set=instruction_set)


@hookimpl
def mcu_simulators() -> list[Simulator]:
    return [Pte()]
