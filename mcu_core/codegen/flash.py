"""The flash that a bundle takes, for checking it against a budget."""

import io
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from mcu_core.codegen.layout import BundleLayout
from mcu_core.model.artifacts import Artifact
from mcu_core.model.targets import Toolchain

# An NPU's driver belongs to the application, so a model links alone without it.
DRIVER_LEFT_OUT = tuple(
    f"-Wl,--defsym=ethosu_{function}=0"
    for function in ("reserve_driver", "invoke_v3", "release_driver")
)

# The terms of the upper estimate.
_SUPPORT_ROUTINES = 2048  # memcpy, division and the like
_BYTES_PER_C_TOKEN = 2
_BYTES_PER_INSTRUCTION = 4
_COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)


@dataclass(frozen=True)
class Flash:
    nbytes: int
    method: str


def stored_bytes(image: bytes) -> int:
    """Code, constants and initial values: all that flash would hold."""
    return sum(
        int(section["sh_size"])
        for section in ELFFile(io.BytesIO(image)).iter_sections()
        if section["sh_flags"] & SH_FLAGS.SHF_ALLOC and section["sh_type"] != "SHT_NOBITS"
    )


def flash_of(bundle: Artifact, toolchain: Toolchain | None) -> Flash:
    """Measured where the bundle links alone on this machine, and otherwise estimated from above."""
    layout = BundleLayout.of(bundle)
    if toolchain and not layout.requires and (image := _link(bundle, layout.name, toolchain)):
        return Flash(stored_bytes(image), f"as {toolchain.compiler} links it")
    return upper_estimate(bundle)


def upper_estimate(bundle: Artifact) -> Flash:
    layout = BundleLayout.of(bundle)
    without = "".join(f", without {library}'s own code" for library in layout.requires)
    return Flash(layout.constant_bytes + _code_estimate(bundle), f"by an upper estimate{without}")


def _link(bundle: Artifact, name: str, toolchain: Toolchain) -> bytes | None:
    program = shutil.which(toolchain.compiler)
    if program is None:
        return None
    roots = [f"-Wl,--undefined={name}_{function}" for function in ("init", "input", "output")]
    command = [
        str(Path(program).absolute()),
        *toolchain.flags,
        *("-ffunction-sections", "-fdata-sections", "-nostartfiles", "-Wl,--gc-sections"),
        *DRIVER_LEFT_OUT,
        *(path for path in bundle.files if path.endswith((".c", ".S"))),
        *(*roots, f"-Wl,--entry={name}_invoke", *toolchain.link_flags, "-o", "image"),
    ]
    with tempfile.TemporaryDirectory(prefix="mcuflow-") as folder:
        for path, data in bundle.files.items():
            Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, path).write_bytes(data)
        done = subprocess.run(command, cwd=folder, capture_output=True, check=False)
        return None if done.returncode else Path(folder, "image").read_bytes()


def _code_estimate(bundle: Artifact) -> int:
    total = _SUPPORT_ROUTINES
    for path, data in bundle.files.items():
        if path.endswith(".S"):
            total += _BYTES_PER_INSTRUCTION * _instructions(_COMMENT.sub("", data.decode()))
        elif path.endswith((".c", ".h")) and not path.endswith(("_constants.c", "_constants.h")):
            total += _BYTES_PER_C_TOKEN * len(re.findall(r"\w+", _COMMENT.sub("", data.decode())))
    return total


def _instructions(assembly: str) -> int:
    """At most so many: each statement counts, as often as `.rept` repeats it."""
    total, repeats = 0, [1]
    for statement in re.split(r"[\n;]", assembly):
        if match := re.match(r"\s*\.rept\s+(\d+)", statement):
            repeats.append(repeats[-1] * int(match[1]))
        elif statement.strip() == ".endr":
            repeats = repeats[:-1] or [1]
        elif statement.strip() and not statement.strip().startswith((".cfi", "#")):
            total += repeats[-1]
    return total
