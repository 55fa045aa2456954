"""The NPU behind the stand-in driver, and its share of a profile."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mcu_core.stages.simulation import LayerProfile, Profile
from mcu_simulators.ethos_u import constants_in_sram, largest, npu_layers, npu_notes
from mcu_simulators.npu.blob import Blob
from mcu_simulators.npu.errors import StreamError
from mcu_simulators.npu.machine import Machine


class AttachedNpu:
    """`system` is the "npu" entry in the details of a C bundle, or empty if it has none."""

    def __init__(self, system: Mapping[str, Any]) -> None:
        self.system = system
        # By layer, whether the last traced inference called the NPU. A branch may skip a job.
        self.ran: dict[str, bool] = {}
        self._machines: dict[tuple[Blob, int], Machine] = {}

    def run(self, payload: bytes, weights: bytes, scratch: bytes, fast_bytes: int) -> bytes:
        """Returns the scratch after the job."""
        job = (Blob(payload, weights, len(scratch), (), ()), fast_bytes)
        if job not in self._machines:
            self._machines[job] = Machine(*job)
        machine, present = self._machines[job], self.system.get("accelerator")
        if machine.npu.name != present:
            raise StreamError(f"the job is for {machine.npu.name}, not {present}")
        return machine.run_on(scratch)

    def add_to(self, profile: Profile) -> Profile:
        """Replaces each job, whose counts are only the stand-in driver's, by Vela's estimates."""
        if not self.system:
            return profile
        jobs = {job["name"]: job for job in self.system["partitions"]}
        layers: list[LayerProfile] = []
        on_host = [layer for layer in profile.layers if layer.name not in jobs]
        for layer in profile.layers:
            if layer.name not in jobs:
                layers.append(layer)
            elif self.ran.get(layer.name, True):
                layers += npu_layers(jobs[layer.name])
        npu_cycles = sum(job["cycles"] for name, job in jobs.items() if self.ran.get(name, True))
        host_cycles = sum(layer.estimated_cycles or 0 for layer in on_host)
        notes = [*npu_notes(self.system), "The NPU's driver is not counted."]
        if profile.estimated_cycles is not None:
            notes.append(f"The NPU takes {npu_cycles:,} cycles, and the host core {host_cycles:,}.")
        elif any(layer.kernel != "alias" for layer in on_host):
            notes.append("Cycles and time do not count the layers on the host core.")
        npu_mhz: float = self.system["clock_mhz"] or profile.clock_mhz or 0
        host_mhz = profile.clock_mhz or npu_mhz
        if host_cycles and host_mhz != npu_mhz:
            notes.append(f"The time assumes {host_mhz:g} MHz for the host core.")
        milliseconds = (npu_cycles / npu_mhz + host_cycles / host_mhz) / 1000 if npu_mhz else None
        counted = profile.instructions is not None
        constants = constants_in_sram(self.system)
        return replace(
            profile,
            instructions=sum(layer.instructions or 0 for layer in on_host) if counted else None,
            estimated_cycles=npu_cycles + host_cycles,
            estimated_milliseconds=milliseconds,
            clock_mhz=npu_mhz or None,
            npu_bytes=largest(self.system, "fast_scratch_bytes") + constants,
            estimated_sram_bytes=largest(self.system, "sram_bytes") + constants,
            layers=tuple(layers),
            notes=(*profile.notes, *notes),
        )
