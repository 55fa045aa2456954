"""Builds the firmware that a debugger loads: the model, its link, and a few lines of start-up."""

import re
from importlib.resources import files

from mcu_core.base.errors import BudgetError, SimulationError
from mcu_core.codegen.bundle.packaging import link_artifact
from mcu_core.model.build_data import BuildData
from mcu_core.model.chips import STACK_BYTES, Chip
from mcu_simulators.firmware.cmsis_nn import find_cmsis_nn
from mcu_simulators.firmware.compiler import Compiler
from mcu_simulators.firmware.emulated import parts_of

# The link's own variables come out of what a chip's budget keeps for the stack.
_LINK_BYTES = 128


def probe_image(build: BuildData, cmsis_nn: str | None) -> bytes:
    (bundle, toolchain, _), chip = parts_of(build), build.target.chip
    assert chip is not None
    name, own = bundle.layout.name, files(__package__)
    sources = {
        **bundle.artifact.files,
        **link_artifact(name).files,
        "probe.c": own.joinpath("probe.c").read_bytes(),
        "probe_model.h": (
            f'#include "{name}_link.h"\n#define SERVE {name}_link_serve\n'
            f"#define ARENA_BYTES {bundle.layout.arena_bytes}\n"
            f"#define STATE_BYTES {bundle.layout.state_bytes}\n"
        ).encode(),
    }
    compiler = Compiler(toolchain.compiler, (*toolchain.flags, "-DMCUFLOW_TRACE"))
    arguments = ["-nostartfiles", "-Wl,--gc-sections", *toolchain.link_flags]
    if "cmsis-nn" in bundle.layout.requires:
        library = find_cmsis_nn(cmsis_nn, build.target)
        compiler = Compiler(
            compiler.command, (*compiler.flags, f"-I{library.include}"), library.stamp
        )
        arguments += [str(library.archive), "-Wl,--no-warn-mismatch"]
    script = _memory_map(chip).encode() + own.joinpath("probe.ld").read_bytes()
    try:
        return compiler.link(compiler.compile(sources), arguments, script)
    except SimulationError as error:
        if not (full := re.search(r"region \W(\w+)\W overflowed by (\d+)", str(error))):
            raise
        in_ram = chip.flash.kind != "flash"
        why = ", where it must all lie because the flash is external" if in_ram else ""
        raise BudgetError(
            f"The test firmware needs {int(full[2]):,} bytes more {full[1]} than {chip.name} "
            f"has{why}. Shrink the model, or run it in your own firmware with serial=PORT."
        ) from None


def _memory_map(chip: Chip) -> str:
    """External flash needs the board's own set-up code, so such a chip runs from RAM."""
    regions = {"RAM": chip.rams[0], **({"flash": chip.flash} if chip.flash.kind == "flash" else {})}
    lines = (f"{key} : ORIGIN = {x.address:#x}, LENGTH = {x.nbytes}" for key, x in regions.items())
    return (
        "MEMORY {\n" + "\n".join(lines) + "\n}\n"
        f'REGION_ALIAS("CODE", {list(regions)[-1]});\n'
        f"LEAST_STACK_BYTES = {STACK_BYTES - _LINK_BYTES};\n"
    )
