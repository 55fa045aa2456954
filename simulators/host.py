"""The `host` simulator: the C bundle's portable kernels, in a process on this machine."""

import os
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from mcu_core import McuError, Runner, Simulator, hookimpl
from mcu_core.base.options import option
from mcu_core.base.systems import install_line
from mcu_core.model.build_data import BuildData
from mcu_core.stages.simulation import Tool

_FIX = f"Install a C compiler, or name one in CC. {install_line(['gcc'])}."
_SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")


@dataclass(frozen=True)
class HostOptions:
    compiler: str | None = option(None, "A C compiler, with any flags. By default CC, or cc.")
    sanitize: bool = option(False, "Stop at undefined behaviour, with the compiler's sanitizers.")
    timeout: float | None = option(None, "Seconds that one inference may take.")


def _compiler(given: str | None) -> list[str]:
    """A program and its flags."""
    text = (given or "").strip() or os.environ.get("CC", "").strip() or "cc"
    if shutil.which(text):
        return [text]
    try:
        return shlex.split(text)
    except ValueError as error:
        raise McuError(f"The compiler command {text!r} cannot be read. {error}.") from None


class Host(Simulator):
    name = "host"
    description = "The C bundle's portable kernels, with this machine's compiler"
    Options = HostOptions
    oracle = "reference"

    def why_not(self, build: BuildData) -> str | None:
        from mcu_simulators.firmware.bundle import why_no_bundle

        return why_no_bundle(build)

    def missing(self, build: BuildData, options: Any) -> str | None:
        program = _compiler(options.compiler)[0]
        return None if shutil.which(program) else f"{program} is not on PATH. {_FIX}"

    def open(self, build: BuildData, options: Any) -> Runner:
        from mcu_simulators.firmware import FirmwareRunner, HostPlatform, graph_tensors

        artifact = build.artifact("c")
        assert artifact is not None
        program, *own = _compiler(options.compiler)
        # The user's come first, so that a wrapper such as ccache finds its compiler there.
        flags = (*own, "-O1", "-DMCUFLOW_PORTABLE", *(_SANITIZERS if options.sanitize else ()))
        return FirmwareRunner(
            artifact,
            HostPlatform(program, flags),
            self.name,
            options.timeout,
            tensors=partial(graph_tensors, build),
        )

    def tools(self) -> Sequence[Tool]:
        program = _compiler(None)[0]
        return [Tool(program, shutil.which(program), _FIX)]


@hookimpl
def mcu_simulators() -> list[Simulator]:
    return [Host()]
