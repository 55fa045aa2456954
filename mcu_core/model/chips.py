"""Chips as plain data: a core, its memories and its clock."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from mcu_core.base.errors import McuError

# What a budget keeps free for one inference's stack. `mcu profile` measures the true figure.
STACK_BYTES = 1024


@dataclass(frozen=True)
class Memory:
    """Banks that follow each other count as one. External flash is the size on a common board."""

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    name: str
    kind: Literal["ram", "flash", "external flash"]
    address: int
    kilobytes: int

    @property
    def nbytes(self) -> int:
        return self.kilobytes * 1024


@dataclass(frozen=True)
class MemoryUse:
    """What one model takes of one of a chip's memories."""

    name: str
    holds: str
    used_bytes: int
    size_bytes: int


@dataclass(frozen=True)
class Chip:
    """`core` and `npu` name targets. `source` says where the figures come from."""

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    name: str
    core: str
    clock_mhz: float
    memories: tuple[Memory, ...]
    description: str = ""
    npu: str | None = None
    source: str = ""

    @property
    def rams(self) -> list[Memory]:
        """Largest first."""
        return sorted((x for x in self.memories if x.kind == "ram"), key=lambda x: -x.kilobytes)

    @property
    def flash(self) -> Memory:
        return next(memory for memory in self.memories if memory.kind != "ram")

    @property
    def ram_budget(self) -> int:
        """For the arena and the state. They lie in the largest RAM, and so does the stack."""
        return self.rams[0].nbytes - STACK_BYTES

    def use(self, ram_bytes: int, flash_bytes: int | None) -> tuple[MemoryUse, ...]:
        held = {self.rams[0]: ("arena, state and stack", ram_bytes)}
        if flash_bytes is not None:
            held[self.flash] = ("code and constants", flash_bytes)
        return tuple(MemoryUse(x.name, *held.get(x, ("", 0)), x.nbytes) for x in self.memories)


def parse_chip(fields: Mapping[str, Any], where: str) -> Chip:
    from pydantic import TypeAdapter, ValidationError

    try:
        chip = TypeAdapter(Chip).validate_python(fields)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise McuError(f"{where} does not describe a chip: {key}: {first['msg']}.") from None
    if {memory.kind == "ram" for memory in chip.memories} != {True, False}:
        raise McuError(f"{where} needs one memory of the kind ram, and one of the kind flash.")
    for memory in chip.memories:
        if memory.kilobytes < 2 or not 0 <= memory.address <= 2**32 - memory.nbytes:
            raise McuError(
                f"In {where}, '{memory.name}' needs at least 2 kilobytes, at 32-bit addresses. "
                "Check that its size is not in bytes."
            )
    if not 0 < chip.clock_mhz < 100_000:
        raise McuError(f"In {where}, clock_mhz is {chip.clock_mhz:g}. Give the clock in MHz.")
    return chip


def read_chip(path: Path) -> Chip:
    """From a user's TOML file. Its name is the file's, unless it gives one."""
    try:
        fields = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise McuError(
            f"Cannot read the chip {path}: {error}. Give a TOML file in UTF-8."
        ) from None
    return parse_chip({"name": path.stem, **fields}, str(path))
