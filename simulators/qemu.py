"""The `qemu` simulator: the C bundle, cross-compiled, on an emulated core."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from mcu_core import McuError, Simulator, hookimpl
from mcu_core.base.options import option
from mcu_core.base.systems import install_line
from mcu_core.model.build_data import BuildData
from mcu_core.stages.registry import registry
from mcu_core.stages.simulation import Tool
from mcu_simulators.cycles import CycleRunner
from mcu_simulators.firmware import FirmwareRunner, graph_tensors
from mcu_simulators.firmware.bundle import core_of
from mcu_simulators.firmware.cmsis_nn import cmsis_nn_tool
from mcu_simulators.firmware.emulated import (
    BoardSimulator,
    FirmwareOptions,
    parts_of,
)


@dataclass(frozen=True)
class QemuOptions(FirmwareOptions):
    cycles: bool = option(True, "Estimates cycles in a profile, for cores with a timing model.")
    clock_mhz: float | None = option(
        None, "Turns estimated cycles into time. By default a typical clock for the core."
    )


class Qemu(BoardSimulator):
    name = "qemu"
    description = "The C bundle, cross-compiled, on an emulated core"
    Options = QemuOptions

    def command(self, build: BuildData, options: Any, image: Path) -> Sequence[str]:
        _, _, board = parts_of(build)
        return [
            *(board.emulator, "-machine", board.machine, *board.arguments),
            *("-display", "none", "-monitor", "none", "-serial", "none", "-nic", "none"),
            *("-semihosting-config", "enable=on,target=native", "-no-reboot"),
            *("-kernel", image.name),
        ]

    def open(self, build: BuildData, options: Any) -> FirmwareRunner:
        if options.clock_mhz is not None and not 0 < options.clock_mhz < math.inf:
            raise McuError(f"The option clock_mhz must be positive, not {options.clock_mhz}.")
        timing = registry().timing_model_for(core_of(build))
        if not options.cycles or timing is None:
            return super().open(build, options)
        bundle, toolchain, _ = parts_of(build)
        clock_mhz = options.clock_mhz or core_of(build).properties.get("clock_mhz")
        return CycleRunner(
            *(bundle.artifact, self.platform(build, options), self.name),
            *(options.timeout, options.interrupts, partial(graph_tensors, build)),
            timing=timing,
            objdump=(toolchain.compiler.removesuffix("gcc") + "objdump", *toolchain.objdump_flags),
            clock_mhz=float(clock_mhz) if clock_mhz else None,
        )

    def missing_emulator(self, build: BuildData, options: Any) -> str | None:
        _, _, board = parts_of(build)
        if shutil.which(board.emulator):
            return None
        return f"{board.emulator} is not on PATH. {install_line(board.packages)}."

    def tools(self) -> Sequence[Tool]:
        packages = {}
        for target in registry().targets.values():
            if target.toolchain and target.board:
                packages[target.toolchain.compiler] = target.toolchain.packages
                packages[target.board.emulator] = target.board.packages
        programs = (Tool(n, shutil.which(n), f"{install_line(p)}.") for n, p in packages.items())
        return [*programs, cmsis_nn_tool()]


@hookimpl
def mcu_simulators() -> list[Simulator]:
    return [Qemu()]
