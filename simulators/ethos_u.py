"""What the simulators of an Ethos-U .pte share: Vela's estimates, and partition outputs."""

from collections.abc import Sequence
from dataclasses import replace

from mcu_core import Artifact, LayerProfile, Profile
from mcu_core.base.arrays import Array
from mcu_core.model.build_data import BuildData
from mcu_simulators.pte.runner import Delegate, PteRunner

DELEGATE = "EthosUBackend"


def why_not_ethos_u(build: BuildData) -> str | None:
    artifact = build.artifact("pte")
    return None if artifact and "npu" in artifact.details else "it has no .pte for an Ethos-U NPU"


def estimated_profile(artifact: Artifact, base: Profile) -> Profile:
    """Adds Vela's estimates to the interpreter's own profile of the file."""
    npu = artifact.details["npu"]
    partitions = npu["partitions"]
    calls = iter(partitions)
    layers: list[LayerProfile] = []
    for instruction in base.layers:
        if instruction.kernel != DELEGATE:
            layers.append(replace(instruction, kernel="CPU"))
            continue
        layers += [
            LayerProfile(
                layer["name"],
                layer["operator"],
                "NPU",
                tuple(layer["modules"]),
                layer["macs"],
                estimated_cycles=layer["cycles"],
                arena_bytes=layer["sram_bytes"],
            )
            for layer in next(calls)["layers"]
        ]
    # Partitions take turns with one scratch area.
    scratch, cache, sram = (
        max((partition[key] for partition in partitions), default=0)
        for key in ("scratch_bytes", "fast_scratch_bytes", "sram_bytes")
    )
    cycles = sum(partition["cycles"] for partition in partitions) if partitions else None
    planned = base.arena_bytes or 0
    notes = [
        f"Cycles and time are Vela's estimates for {npu['accelerator']} with "
        f"{npu['system_config']} and {npu['memory_mode']}, not measurements.",
        f"RAM is {scratch + cache:,} bytes of NPU scratch ({sram:,} of them in SRAM) and "
        f"{planned:,} planned by ExecuTorch. Flash is the .pte file. The caller's input buffers "
        "and the ExecuTorch runtime are extra.",
    ]
    if on_cpu := sorted({layer.operator for layer in layers if layer.kernel == "CPU"}):
        notes.append(f"Cycles and time do not count the CPU operators: {', '.join(on_cpu)}.")
    return replace(
        base,
        estimated_cycles=cycles,
        estimated_milliseconds=None if cycles is None else cycles / (npu["clock_mhz"] * 1000),
        clock_mhz=npu["clock_mhz"],
        arena_bytes=planned + scratch + cache,
        estimated_sram_bytes=sram,
        layers=tuple(layers),
        notes=tuple(notes),
    )


class EthosURunner(PteRunner):
    """Runs the file's own instructions, and hands each partition to `delegate`."""

    def __init__(self, artifact: Artifact, simulator: str, delegate: Delegate) -> None:
        super().__init__(artifact, simulator, {DELEGATE: delegate})

    def profile(self, inputs: Sequence[Array]) -> Profile:
        return estimated_profile(self.artifact, super().profile(inputs))

    def trace(self, inputs: Sequence[Array]) -> dict[str, Array]:
        self.invoke(inputs)
        outputs = [array for arrays in self.delegate_outputs for array in arrays]
        names = [entry["name"] for entry in self.artifact.details["observed"]]
        return dict(zip(names, outputs, strict=True))
