"""Targets as plain data, so that a saved build can be simulated without its backend."""

from dataclasses import dataclass, field, replace

from mcu_core.model.chips import Chip


@dataclass(frozen=True)
class Toolchain:
    """A GCC-style cross compiler. `packages` are the Debian packages that provide it.

    Without a `c_library`, the simulator supplies `memcpy`, `memmove` and `memset`. `clang_flags`
    replace `flags` when a simulator is asked to compile the model with Clang.
    """

    compiler: str
    flags: tuple[str, ...]
    link_flags: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()
    c_library: bool = True
    clang_flags: tuple[str, ...] = ()
    objdump_flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Board:
    """An emulated board. `files` holds its sources and one linker script (.ld), by file name.

    The sources implement the `board.h` of the firmware simulators. `arguments` go to the
    emulator, and make the board's counter count instructions.
    """

    emulator: str
    machine: str
    files: dict[str, str] = field(repr=False)
    ram_bytes: int
    flash_bytes: int
    arguments: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()


@dataclass(frozen=True)
class Target:
    """A core or NPU. Targets that share an `instruction_set` run the same kernels."""

    name: str
    description: str
    instruction_set: str
    default_backend: str
    features: tuple[str, ...] = ()
    toolchain: Toolchain | None = None
    board: Board | None = None
    properties: dict[str, int | float | str] = field(default_factory=dict)
    chip: Chip | None = None  # set if the target is a whole chip

    def in_chip(self, chip: Chip) -> "Target":
        """This core or NPU, as part of a chip."""
        properties = {**self.properties, "clock_mhz": chip.clock_mhz}
        return replace(
            self, name=chip.name, description=chip.description, properties=properties, chip=chip
        )
