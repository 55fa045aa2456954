"""The `fvp` simulator: the firmware of `qemu`, on Arm's Corstone-300 Fixed Virtual Platform.

Untried: the command line follows Arm's and ExecuTorch's documentation, and has never met the FVP.
"""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mcu_core import Simulator, hookimpl
from mcu_core.base.options import option
from mcu_core.model.build_data import BuildData
from mcu_core.stages.simulation import Tool
from mcu_simulators.firmware.emulated import BoardSimulator, FirmwareOptions, parts_of

_PROGRAMS = (
    "FVP_Corstone_SSE-300_Ethos-U55",
    "FVP_Corstone_SSE-300_Ethos-U65",
    "FVP_Corstone_SSE-300",
)
_FIX = f"Install Arm's Corstone-300 FVP, and put {_PROGRAMS[0]} on PATH."
# The QEMU machine with the Corstone-300's memory map.
_MACHINE = "mps3-an547"


@dataclass(frozen=True)
class FvpOptions(FirmwareOptions):
    program: str | None = option(None, f"The FVP to start. By default {_PROGRAMS[0]}, from PATH.")


def _find(program: str | None) -> str | None:
    found = next(filter(None, map(shutil.which, [program] if program else _PROGRAMS)), None)
    return str(Path(found).absolute()) if found else None


class Fvp(BoardSimulator):
    name = "fvp"
    description = "The same firmware on Arm's Corstone-300 FVP (untried)"
    Options = FvpOptions
    # The board's counter counts instructions only under QEMU.
    counts_instructions = False

    def why_not(self, build: BuildData) -> str | None:
        if reason := super().why_not(build):
            return reason
        if parts_of(build)[2].machine != _MACHINE:
            return f"the Corstone-300 has a Cortex-M55, and the build is for {build.target.name}"
        return None

    def command(self, build: BuildData, options: Any, image: Path) -> Sequence[str]:
        settings = {
            "mps3_board.visualisation.disable-visualisation": 1,
            "mps3_board.telnetterminal0.start_telnet": 0,
            "mps3_board.uart0.out_file": "-",
            "cpu0.semihosting-enable": 1,
            "cpu0.semihosting-stack_base": 0,
            "cpu0.semihosting-heap_limit": 0,
            "cpu0.semihosting-cwd": image.parent,
        }
        flags = (word for key, value in settings.items() for word in ("-C", f"{key}={value}"))
        return [str(_find(options.program)), *flags, "-a", str(image)]

    def missing_emulator(self, build: BuildData, options: Any) -> str | None:
        if _find(options.program):
            return None
        return f"{options.program or 'the FVP'} was not found. {_FIX}"

    def tools(self) -> Sequence[Tool]:
        return [Tool("Corstone-300 FVP", _find(None), _FIX, optional=True)]


@hookimpl
def mcu_simulators() -> list[Simulator]:
    return [Fvp()]
