"""The interface of simulators, and the profile that they measure."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mcu_core.base.arrays import Array
from mcu_core.base.options import NoOptions
from mcu_core.model.artifacts import Artifact
from mcu_core.model.build_data import BuildData
from mcu_core.model.chips import MemoryUse


@dataclass(frozen=True)
class LayerProfile:
    name: str
    operator: str
    kernel: str = ""
    modules: tuple[str, ...] = ()
    macs: int | None = None
    instructions: int | None = None
    estimated_cycles: int | None = None
    arena_bytes: int | None = None  # in use while the layer runs
    flash_bytes: int | None = None
    cycles: int | None = None  # measured on a board


def _joined(name: str, bands: list[LayerProfile]) -> LayerProfile:
    def over_bands(combine: Callable[[list[int]], int], field: str) -> int | None:
        figures = [getattr(band, field) for band in bands]
        return None if None in figures else combine(figures)

    if len(bands) == 1:
        return bands[0]
    return replace(
        bands[0],
        name=f"{name} ({len(bands)} bands)",
        macs=over_bands(sum, "macs"),
        instructions=over_bands(sum, "instructions"),
        estimated_cycles=over_bands(sum, "estimated_cycles"),
        cycles=over_bands(sum, "cycles"),
        arena_bytes=over_bands(max, "arena_bytes"),
        flash_bytes=over_bands(sum, "flash_bytes"),
    )


@dataclass(frozen=True)
class Profile:
    """The cost of one inference. A figure that the simulator cannot give is None."""

    simulator: str
    artifact: str
    instructions: int | None = None
    estimated_cycles: int | None = None
    estimated_milliseconds: float | None = None
    clock_mhz: float | None = None
    arena_bytes: int | None = None
    state_bytes: int | None = None
    stack_bytes: int | None = None
    flash_bytes: int | None = None
    layers: tuple[LayerProfile, ...] = ()
    notes: tuple[str, ...] = ()
    estimated_sram_bytes: int | None = None  # what an accelerator's compiler keeps in fast memory
    npu_bytes: int | None = None  # RAM that an NPU needs outside the arena: a cache, or weights
    cycles: int | None = None  # measured on a board
    memories: tuple[MemoryUse, ...] = ()  # if the target is a chip

    @property
    def ram_bytes(self) -> int | None:
        """Arena, state, stack and an NPU's own buffers, as far as they are known."""
        if self.arena_bytes is None:
            return None
        return (
            self.arena_bytes
            + (self.state_bytes or 0)
            + (self.stack_bytes or 0)
            + (self.npu_bytes or 0)
        )

    @property
    def whole_layers(self) -> list[LayerProfile]:
        """`layers`, with the bands of each, such as `stem[0:6]`, added up into one row."""
        bands: dict[str | int, list[LayerProfile]] = {}
        for index, layer in enumerate(self.layers):
            band = re.fullmatch(r"(.+)\[\d+:\d+\]", layer.name)
            bands.setdefault(band[1] if band else index, []).append(layer)
        return [_joined(str(name), parts) for name, parts in bands.items()]

    def summary(self) -> dict[str, str]:
        """The known figures as text, by label."""
        lines = {}
        if self.instructions is not None:
            lines["instructions"] = f"{self.instructions:,}"
        if self.cycles is not None:
            lines["measured cycles"] = f"{self.cycles:,}"
            if self.clock_mhz:
                milliseconds = self.cycles / self.clock_mhz / 1000
                lines["measured cycles"] += f" ({milliseconds:.3g} ms at {self.clock_mhz:g} MHz)"
        if self.estimated_cycles is not None:
            lines["estimated cycles"] = f"{self.estimated_cycles:,}"
        if self.estimated_milliseconds is not None and self.clock_mhz:
            lines["estimated time"] = (
                f"{self.estimated_milliseconds:.3g} ms at {self.clock_mhz:g} MHz"
            )
        if self.ram_bytes is not None:
            parts = {
                "arena": self.arena_bytes,
                "state": self.state_bytes,
                "stack": self.stack_bytes,
                "NPU": self.npu_bytes,
            }
            known = ", ".join(f"{name} {size:,}" for name, size in parts.items() if size)
            lines["RAM"] = f"{self.ram_bytes:,} bytes ({known})"
        if self.estimated_sram_bytes is not None:
            lines["estimated SRAM"] = f"{self.estimated_sram_bytes:,} bytes of that RAM"
        if self.flash_bytes is not None:
            lines["flash"] = f"{self.flash_bytes:,} bytes"
        for memory in self.memories:
            share = f"{memory.used_bytes / memory.size_bytes:.1%} of {memory.size_bytes:,} bytes"
            lines[f"chip's {memory.name}"] = f"{share} ({memory.holds or 'not used'})"
        return lines


@dataclass(frozen=True)
class Tool:
    """Something outside Python that a plugin needs, as `mcu doctor` shows it."""

    name: str
    found: str | None  # where, or which version
    fix: str
    optional: bool = False


class Runner(ABC):
    """One running artifact. Arrays are physical, in the storage types of `artifact`.

    The core checks and converts them on both sides, so a subclass only executes.
    """

    artifact: Artifact

    @abstractmethod
    def invoke(self, inputs: Sequence[Array]) -> list[Array]:
        """Runs one inference. Model state carries over to the next."""

    @abstractmethod
    def reset(self) -> None:
        """Returns model state to its initial value."""

    @abstractmethod
    def profile(self, inputs: Sequence[Array]) -> Profile:
        """Runs one inference and reports its cost."""

    def trace(self, inputs: Sequence[Array]) -> dict[str, Array]:
        """Runs one inference and returns the inner tensors that the simulator can see, by name."""
        self.invoke(inputs)
        return {}

    def close(self) -> None:  # noqa: B027
        """Ends processes and removes temporary files. Safe to call twice."""


class Simulator(ABC):
    """Runs one kind of serialized artifact. `options` is an instance of `Options`."""

    name: str
    description: str = ""
    Options: type[Any] = NoOptions
    # The simulator of the stage before, whose bytes this one must reproduce exactly.
    oracle: str | None = None
    # Real hardware runs only when it is named, and serves one runner at a time.
    is_hardware: bool = False

    @abstractmethod
    def why_not(self, build: BuildData) -> str | None:
        """Why this kind of build is not for this simulator, on any machine; None if it is."""

    def missing(self, build: BuildData, options: Any) -> str | None:
        """What must be installed to run the build on this machine, and how; None if nothing."""
        return None

    @abstractmethod
    def open(self, build: BuildData, options: Any) -> Runner: ...

    def tools(self) -> Sequence[Tool]:
        """What `mcu doctor` should look for."""
        return ()

    def disassemble(self, build: BuildData) -> str | None:
        """A readable listing of the code that this simulator would run, if it can give one."""
        return None
