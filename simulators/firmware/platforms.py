"""Where firmware runs: how to build an image for it, and the command that starts one."""

import re
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mcu_core.base.errors import SimulationError
from mcu_core.codegen.flash import DRIVER_LEFT_OUT, stored_bytes
from mcu_core.model.targets import Board, Toolchain
from mcu_simulators.firmware.bundle import Bundle, harness_files
from mcu_simulators.firmware.cmsis_nn import Library
from mcu_simulators.firmware.compiler import Compiler

_TRACE = "-DMCUFLOW_TRACE"


class Platform(ABC):
    counts_instructions = False
    measures_stack = False

    @abstractmethod
    def image(self, bundle: Bundle, traced: bool) -> bytes:
        """The executable. A traced one reports to the Python side after each layer."""

    @abstractmethod
    def command(self, image: Path) -> Sequence[str]: ...

    def flash_bytes(self, bundle: Bundle) -> int | None:
        return None


def _model_objects(compiler: Compiler, files: Mapping[str, bytes], traced: bool) -> list[bytes]:
    # Most sources never look at the macro, and the cache then has their objects already.
    watching = {name for name, data in files.items() if traced and b"MCUFLOW_TRACE" in data}
    if not watching:
        return compiler.compile(files)
    if any(not name.endswith(".c") for name in watching):
        return compiler.with_flags(_TRACE).compile(files)
    define = b"#define MCUFLOW_TRACE 1\n#line 1\n"
    return compiler.compile({**files, **{name: define + files[name] for name in watching}})


@dataclass(frozen=True)
class HostPlatform(Platform):
    """A process on this machine."""

    compiler: str
    flags: tuple[str, ...]

    def image(self, bundle: Bundle, traced: bool) -> bytes:
        compiler = Compiler(self.compiler, self.flags)
        harness = harness_files(*bundle.harness_sources, "hosted.c")
        objects = [
            *compiler.with_flags("-DHARNESS_HOSTED").compile(harness),
            compiler.compile_one("binding.c", bundle.binding_files()),
            *_model_objects(compiler, bundle.artifact.files, traced),
        ]
        return compiler.link(objects, ())

    def command(self, image: Path) -> Sequence[str]:
        return [str(image)]


@dataclass(frozen=True)
class BoardPlatform(Platform):
    """An emulated board. `compiler` replaces the toolchain's for the model's own sources."""

    toolchain: Toolchain
    board: Board
    launch: Callable[[Path], Sequence[str]]
    counts_instructions: bool = True
    compiler: str | None = None
    portable: bool = False
    library: Library | None = None

    measures_stack = True

    def command(self, image: Path) -> Sequence[str]:
        return self.launch(image)

    def image(self, bundle: Bundle, traced: bool) -> bytes:
        self._check_fit(bundle)
        files = harness_files(*bundle.harness_sources, "semihosting.c")
        files |= {f"board/{name}": text.encode() for name, text in self.board.files.items()}
        scripts = [data for name, data in files.items() if name.endswith(".ld")]
        if len(scripts) != 1:
            raise SimulationError(f"The board {self.board.machine} needs exactly one .ld file.")
        native = self._native()
        objects = [
            *native.compile(files | self._string_files("string.h")),
            native.compile_one("binding.c", bundle.binding_files()),
            *self._model(bundle, traced),
        ]
        try:
            return native.link(objects, self._link_arguments(), scripts[0])
        except SimulationError as error:
            if full := re.search(r"region [`'‘](\w+)['’] overflowed by (\d+)", str(error)):  # noqa: RUF001
                problem = f"needs {int(full[2]):,} bytes more {full[1]} than"
                raise SimulationError(self._too_large(problem)) from None
            raise

    def model_image(self, bundle: Bundle) -> bytes:
        """The model linked alone, with only the support routines that it calls."""
        roots = [f"-Wl,--undefined={function}" for function in bundle.functions]
        arguments = [
            *roots,
            *DRIVER_LEFT_OUT,
            f"-Wl,--entry={bundle.functions[-1]}",
            *self._link_arguments(),
        ]
        return self._native().link(self._model(bundle, traced=False), arguments)

    def flash_bytes(self, bundle: Bundle) -> int:
        return stored_bytes(self.model_image(bundle))

    def _native(self) -> Compiler:
        freestanding = () if self.toolchain.c_library else ("-ffreestanding",)
        stamp = self.library.stamp if self.library else ""
        return Compiler(self.toolchain.compiler, (*self.toolchain.flags, *freestanding), stamp)

    def _string_files(self, *names: str) -> dict[str, bytes]:
        if self.toolchain.c_library:
            return {}
        return harness_files(*(f"freestanding/{name}" for name in names))

    def _model(self, bundle: Bundle, traced: bool) -> list[bytes]:
        native = compiler = self._native()
        if self.compiler and "clang" in Path(self.compiler).name:
            compiler = Compiler(self.compiler, self._clang_flags(), native.stamp)
        elif self.compiler:
            compiler = Compiler(self.compiler, native.flags, native.stamp)
        if self.portable:
            compiler = compiler.with_flags("-DMCUFLOW_PORTABLE")
        if self.library:
            compiler = compiler.with_flags(f"-I{self.library.include}")
        files = {**bundle.artifact.files, **self._string_files("string.h", "string.c")}
        return _model_objects(compiler, files, traced)

    def _clang_flags(self) -> tuple[str, ...]:
        if not self.toolchain.clang_flags:
            raise SimulationError("This target has no flags for Clang. Leave out `compiler`.")
        if not self.toolchain.c_library:
            return (*self.toolchain.clang_flags, "-ffreestanding")
        # Clang brings no C library, so it borrows the headers of GCC's.
        probe = [self.toolchain.compiler, *self.toolchain.flags, "-xc", "-E", "-"]
        listing = subprocess.run(probe, input="#include <string.h>", capture_output=True, text=True)
        found = re.search(r'"(.*)/string\.h"', listing.stdout)
        return (*self.toolchain.clang_flags, *(("-isystem", found[1]) if found else ()))

    def _link_arguments(self) -> list[str]:
        arguments = ["-nostartfiles", "-Wl,--gc-sections", *self.toolchain.link_flags]
        if self.library:
            # Its integer functions pass no floats, so either float calling convention serves.
            arguments += [str(self.library.archive), "-Wl,--no-warn-mismatch"]
        return arguments if self.toolchain.c_library else [*arguments, "-nostdlib", "-lgcc"]

    def _check_fit(self, bundle: Bundle) -> None:
        layout = bundle.layout
        for memory, needed, present in (
            ("RAM", layout.arena_bytes + layout.state_bytes, self.board.ram_bytes),
            ("flash", layout.constant_bytes, self.board.flash_bytes),
        ):
            if needed > present:
                problem = f"needs {needed:,} bytes of {memory}, more than the {present:,} that"
                raise SimulationError(self._too_large(problem))

    def _too_large(self, problem: str) -> str:
        return (
            f"The model is too large: it {problem} the {self.board.machine} board has. "
            "Shrink it, choose a target with a larger board, or use the host simulator."
        )
