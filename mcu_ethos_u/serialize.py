"""The Serialize stage: the .pte file with Vela's estimates, and each partition's TOSA."""

import copy
from collections.abc import Mapping
from typing import Any

from mcu_core.base.origin import Origin
from mcu_core.model.artifacts import Artifact
from mcu_ethos_u.delegated import DelegatedProgram, Partition
from mcu_ethos_u.upstream.emitting import emit


def serialize(lowered: DelegatedProgram) -> list[Artifact]:
    digits = len(str(max(len(lowered.partitions) - 1, 0)))
    named = {f"tosa/partition_{i:0{digits}}.tosa": x for i, x in enumerate(lowered.partitions)}
    details = {
        "npu": {
            "accelerator": lowered.vela.accelerator,
            "system_config": lowered.vela.system_config,
            "memory_mode": lowered.vela.memory_mode,
            "clock_mhz": next((x.compiled.clock_mhz for x in lowered.partitions), None),
            "partitions": [_estimates(path, partition) for path, partition in named.items()],
        },
        "observed": [
            {"name": f"partition{index}_output{position}", **entry}
            for index, partition in enumerate(lowered.partitions)
            for position, entry in enumerate(partition.observed)
        ],
    }
    files = {"model.pte": emit(copy.deepcopy(lowered.edge), lowered.states)}
    return [
        Artifact("pte", files, lowered.inputs, lowered.outputs, details, lowered.fallbacks),
        Artifact("tosa", {path: partition.tosa.data for path, partition in named.items()}),
    ]


def _estimates(path: str, partition: Partition) -> dict[str, Any]:
    compiled = partition.compiled
    return {
        "tosa": path,
        "cycles": compiled.cycles,
        "scratch_bytes": compiled.scratch_bytes,
        "fast_scratch_bytes": compiled.fast_scratch_bytes,
        "sram_bytes": compiled.sram_bytes,
        "weight_bytes": compiled.weight_bytes,
        "layers": [
            {
                "name": layer.tensor,
                "operator": layer.operator,
                "modules": list(_origin(layer.tensor, partition.origins).modules),
                "macs": layer.macs,
                "cycles": layer.cycles,
                "sram_bytes": layer.sram_bytes,
            }
            for layer in compiled.layers
        ],
    }


def _origin(tensor: str, origins: Mapping[str, Origin]) -> Origin:
    """Vela names a tensor of its own by extending the name of one of ours."""
    while tensor and tensor not in origins:
        tensor = tensor[:-1]
    return origins.get(tensor, Origin())
