"""The jobs of a build as files and plain data, which is all that the simulators need."""

from collections.abc import Sequence
from typing import Any

from mcu_core.model.artifacts import Artifact
from mcu_ethos_u.job import NpuJob
from mcu_ethos_u.vela import Vela


def job_artifacts(jobs: Sequence[NpuJob], vela: Vela) -> tuple[Artifact, Artifact]:
    """The "npu" artifact, with Vela's output and estimates, and the "tosa" one, with its input."""
    digits = len(str(max(len(jobs) - 1, 0)))
    blobs, graphs, partitions = {}, {}, []
    for index, job in enumerate(jobs):
        stem = f"partition_{index:0{digits}}"
        paths = {"tosa": f"tosa/{stem}.tosa", "blob": f"npu/{stem}.bin"}
        graphs[paths["tosa"]], blobs[paths["blob"]] = job.tosa.data, job.compiled.blob
        partitions.append(paths | job.details())
    system: dict[str, Any] = {
        "accelerator": vela.accelerator,
        "system_config": vela.system_config,
        "memory_mode": vela.memory_mode,
        "constants_in_sram": vela.has_constants_in_sram,
        "clock_mhz": next((min(job.compiled.clock_mhz, vela.fastest_mhz) for job in jobs), None),
        "partitions": partitions,
    }
    return Artifact("npu", blobs, details={"npu": system}), Artifact("tosa", graphs)
