"""A firmware runner whose profile also estimates cycles and time."""

import queue
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import IO, Any

from mcu_core.base.arrays import Array
from mcu_core.base.errors import SimulationError
from mcu_core.stages.simulation import Profile
from mcu_core.stages.timing import TimingModel
from mcu_simulators.cycles.block_log import LOG_ITEMS, Block, LayerBlocks, count_layers
from mcu_simulators.cycles.listing import Listing
from mcu_simulators.firmware.link import Stopped
from mcu_simulators.firmware.protocol import Firmware, Request
from mcu_simulators.firmware.runner import FirmwareRunner

# Logging every block slows the emulator down, and the timeout grows by this factor.
_PATIENCE = 10


@dataclass(frozen=True)
class LayerCost:
    instructions: int
    cycles: int


class CycleRunner(FirmwareRunner):
    """Its platform must start QEMU. Other arguments are those of `FirmwareRunner`."""

    def __init__(
        self, *arguments: Any, timing: TimingModel, objdump: Sequence[str], clock_mhz: float | None
    ) -> None:
        super().__init__(*arguments)
        self.timing, self.objdump, self.clock_mhz = timing, objdump, clock_mhz

    def profile_core(self, inputs: Sequence[Array]) -> Profile:
        request = self.request(inputs)  # before the inference changes the state
        profile = super().profile_core(inputs)
        if not shutil.which(self.objdump[0]):
            note = f"Cycles are not estimated, because {self.objdump[0]} is not on PATH."
            return replace(profile, notes=(*profile.notes, note))
        costs = self.layer_costs(request)
        cycles = sum(cost.cycles for cost in costs)
        return replace(
            profile,
            estimated_cycles=cycles,
            estimated_milliseconds=cycles / (1000 * self.clock_mhz) if self.clock_mhz else None,
            clock_mhz=self.clock_mhz,
            layers=tuple(
                replace(layer, estimated_cycles=cost.cycles)
                for layer, cost in zip(profile.layers, costs, strict=True)
            ),
            notes=(*profile.notes, self.timing.note),
        )

    def layer_costs(self, request: Request) -> list[LayerCost]:
        if not self.bundle.layout.layers:
            return []
        listing, layers = self.executed_blocks(request)
        code = cache(lambda block: listing.between(*block))

        @cache
        def cycles(before: Block, block: Block) -> int:
            return self.timing.cycles_after(code(before), code(block), before[1] != block[0])

        return [
            LayerCost(
                sum(count * len(code(block)) for (_, block), count in layer.items()),
                sum(count * cycles(*pair) for pair, count in layer.items()),
            )
            for layer in layers
        ]

    def executed_blocks(self, request: Request) -> tuple[Listing, list[LayerBlocks]]:
        """Runs the inference once more, on a QEMU that logs what it executes."""
        image = self.platform.image(self.bundle, traced=True)
        with tempfile.TemporaryDirectory(prefix="mcuflow-") as folder:
            Path(folder, "firmware.elf").write_bytes(image)
            listing = Listing.of(self.objdump, Path(folder, "firmware.elf"))
            layers = self._run_logged(image, request, listing)
        if len(layers) != len(self.bundle.layout.layers):
            raise SimulationError(
                "This QEMU's execution log does not show every layer. Set the option cycles=false."
            )

        return listing, layers

    def _run_logged(self, image: bytes, request: Request, listing: Listing) -> list[LayerBlocks]:
        """The log may run to gigabytes, so it is counted as it streams by."""
        entry = listing.functions[f"{self.bundle.layout.name}_invoke"]
        marker = listing.functions["mcuflow_trace"]

        def command(path: Path) -> list[str]:
            return [*self.platform.command(path), "-d", LOG_ITEMS]

        counted = queue.SimpleQueue[list[LayerBlocks]]()

        def count(log: IO[bytes]) -> None:
            layers = []
            try:
                layers = count_layers(log, entry, marker)
            finally:
                counted.put(layers)

        timeout = _PATIENCE * self.timeout
        with closing(Firmware(self.bundle, image, command, timeout, count)) as firmware:
            try:
                firmware.invoke(request)
            except Stopped as stop:
                problem = f"While cycles were estimated, the model {stop}."
                raise SimulationError(f"{problem} Set the option cycles=false.") from None
        return counted.get()
