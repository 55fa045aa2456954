"""The `board` simulator: the C bundle on real hardware, through a debug probe or a serial port."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mcu_core import McuError, Runner, Simulator, hookimpl
from mcu_core.base.options import option
from mcu_core.base.systems import install_line
from mcu_core.model.build_data import BuildData
from mcu_core.stages.simulation import Tool

_GDB_PROGRAMS = ("arm-none-eabi-gdb", "gdb-multiarch")


@dataclass(frozen=True)
class BoardOptions:
    gdb: str | None = option(
        None, "HOST:PORT of a GDB server. This overwrites the board's flash with test firmware."
    )
    serial: str | None = option(None, "The serial port of your firmware, which calls link_serve.")
    baud: int = option(115200, "The serial port's speed.")
    timeout: float | None = option(
        None, "Seconds to wait for an answer. By default 10, and more for an inference."
    )
    gdb_program: str | None = option(None, f"By default {' or '.join(_GDB_PROGRAMS)}, from PATH.")
    cmsis_nn: str | None = option(None, "For gdb: the folder of CMSIS-NN. By default MCU_CMSIS_NN.")


def _find_gdb(program: str | None) -> str | None:
    return next(filter(None, map(shutil.which, [program] if program else _GDB_PROGRAMS)), None)


class RealBoard(Simulator):
    name = "board"
    description = "The C bundle on real hardware, through a GDB server or a serial port"
    Options = BoardOptions
    oracle = "reference"
    is_hardware = True

    def why_not(self, build: BuildData) -> str | None:
        return None if build.artifact("c") else "it has no C bundle"

    def missing(self, build: BuildData, options: Any) -> str | None:
        if bool(options.gdb) == bool(options.serial):
            return "it needs one of the options gdb=HOST:PORT and serial=PORT"
        if options.serial:
            return None
        toolchain = build.target.toolchain
        if build.target.chip is None or toolchain is None or build.target.chip.npu:
            return (
                "gdb needs a chip's memory map, and cannot start an NPU. Compile for a chip "
                "without one, as in --target stm32f405, or use serial=PORT"
            )
        if not shutil.which(toolchain.compiler):
            return f"{toolchain.compiler} is not on PATH. {install_line(toolchain.packages)}"
        if not _find_gdb(options.gdb_program):
            return f"{options.gdb_program or 'a GDB for Arm'} is not on PATH. {self.tools()[0].fix}"
        return None

    def open(self, build: BuildData, options: Any) -> Runner:
        from mcu_simulators.board.gdb import GdbLink
        from mcu_simulators.board.image import probe_image
        from mcu_simulators.board.runner import BoardRunner
        from mcu_simulators.board.serial_port import SerialLink

        if (options.timeout is not None and not options.timeout > 0) or options.baud <= 0:
            raise McuError("The options timeout and baud must be positive numbers.")
        if options.serial:
            return BoardRunner(build, SerialLink(options.serial, options.baud), options.timeout)
        image = probe_image(build, options.cmsis_nn)
        link = GdbLink(str(_find_gdb(options.gdb_program)), options.gdb, image, options.timeout)
        return BoardRunner(build, link, options.timeout)

    def tools(self) -> Sequence[Tool]:
        return [
            Tool("GDB for Arm", _find_gdb(None), install_line(["gdb-multiarch"]), optional=True)
        ]


@hookimpl
def mcu_simulators() -> list[Simulator]:
    return [RealBoard()]
