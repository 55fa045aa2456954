"""What simulators of a whole board share: everything but their command line."""

import shutil
import subprocess
import tempfile
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from mcu_core.base.errors import MissingToolError
from mcu_core.base.options import option
from mcu_core.base.systems import install_line
from mcu_core.model.build_data import BuildData
from mcu_core.model.targets import Board, Toolchain
from mcu_core.stages.simulation import Simulator
from mcu_simulators.firmware.bundle import Bundle, core_of, graph_tensors, why_no_bundle
from mcu_simulators.firmware.cmsis_nn import Library, find_cmsis_nn
from mcu_simulators.firmware.platforms import BoardPlatform
from mcu_simulators.firmware.runner import FirmwareRunner


@dataclass(frozen=True)
class FirmwareOptions:
    timeout: float | None = option(
        None, "Seconds that one inference may take. By default 60, and 1 more per million MACs."
    )
    compiler: str | None = option(
        None, "Compiles the model with this instead of the target's GCC, such as clang."
    )
    portable: bool = option(False, "Runs the portable C kernels instead of the tuned ones.")
    interrupts: bool = option(
        False, "Stresses the kernels with timer interrupts that use the stack and registers."
    )
    cmsis_nn: str | None = option(
        None, "The folder of CMSIS-NN's headers and static library. By default MCU_CMSIS_NN."
    )


def parts_of(build: BuildData) -> tuple[Bundle, Toolchain, Board]:
    """Of a build that `why_not` accepted."""
    artifact, target = build.artifact("c"), core_of(build)
    assert artifact and target.toolchain and target.board
    return Bundle(artifact), target.toolchain, target.board


class BoardSimulator(Simulator):
    """Cross-compiles the C bundle with the target's board files, and runs it on an emulator."""

    Options: type[Any] = FirmwareOptions
    oracle = "reference"
    counts_instructions = True

    @abstractmethod
    def command(self, build: BuildData, options: Any, image: Path) -> Sequence[str]: ...

    @abstractmethod
    def missing_emulator(self, build: BuildData, options: Any) -> str | None: ...

    def why_not(self, build: BuildData) -> str | None:
        if reason := why_no_bundle(build):
            return reason
        core = core_of(build)
        if core.toolchain is None or core.board is None:
            return f"the target {core.name} has no emulated board"
        return None

    def missing(self, build: BuildData, options: Any) -> str | None:
        _, toolchain, _ = parts_of(build)
        if not shutil.which(toolchain.compiler):
            return f"{toolchain.compiler} is not on PATH. {install_line(toolchain.packages)}."
        if options.compiler and not shutil.which(options.compiler):
            return f"{options.compiler} is not on PATH. Install it, or drop the option compiler."
        try:
            self._library(build, options)
        except MissingToolError as error:
            return str(error)
        return self.missing_emulator(build, options)

    def open(self, build: BuildData, options: Any) -> FirmwareRunner:
        return FirmwareRunner(
            parts_of(build)[0].artifact,
            self.platform(build, options),
            self.name,
            options.timeout,
            options.interrupts,
            partial(graph_tensors, build),
        )

    def platform(self, build: BuildData, options: Any) -> BoardPlatform:
        _, toolchain, board = parts_of(build)
        return BoardPlatform(
            toolchain,
            board,
            partial(self.command, build, options),
            self.counts_instructions,
            options.compiler,
            options.portable,
            self._library(build, options),
        )

    def disassemble(self, build: BuildData) -> str | None:
        bundle, toolchain, _ = parts_of(build)
        objdump = shutil.which(toolchain.compiler.removesuffix("gcc") + "objdump")
        if objdump is None or self.missing(build, self.Options()):
            return None
        with tempfile.TemporaryDirectory(prefix="mcuflow-") as folder:
            image = self.platform(build, self.Options()).model_image(bundle)
            Path(folder, "model.elf").write_bytes(image)
            command = [objdump, "-d", *toolchain.objdump_flags, "model.elf"]
            return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout

    def _library(self, build: BuildData, options: Any) -> Library | None:
        if options.portable or "cmsis-nn" not in parts_of(build)[0].layout.requires:
            return None
        return find_cmsis_nn(options.cmsis_nn, build.target)
