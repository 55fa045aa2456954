"""What the simulators of an Ethos-U build share: running it, and Vela's estimates.

A build's .pte file is run if it has one. Otherwise the layers between its jobs run as the integer
graph has them. Either way, each job goes to a delegate that the simulator supplies.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mcu_core import Artifact, LayerProfile, Profile, Runner, ir
from mcu_core.base.arrays import Array
from mcu_core.base.errors import BuildError
from mcu_core.codegen.layout import BundleLayout
from mcu_core.ir import storage
from mcu_core.model.build_data import BuildData
from mcu_simulators.pte.program import Slot
from mcu_simulators.pte.runner import Delegate, DelegateCall, PteRunner

DELEGATE = "EthosUBackend"

System = Mapping[str, Any]


def system_of(build: BuildData) -> System:
    """The NPU, its memories and its jobs, as the manifest has them. Empty if there is no NPU."""
    return next((x.details["npu"] for x in build.artifacts if "npu" in x.details), {})


def why_not_ethos_u(build: BuildData) -> str | None:
    return None if system_of(build) else "it has no .pte for an Ethos-U NPU, and no jobs for one"


def open_runner(build: BuildData, simulator: str, delegate: Delegate) -> "EthosURunner":
    pte = build.artifact("pte")
    return (
        _FileRunner(pte, simulator, delegate) if pte else _GraphRunner(build, simulator, delegate)
    )


def npu_layers(partition: Mapping[str, Any]) -> list[LayerProfile]:
    return [
        LayerProfile(
            layer["name"],
            layer["operator"],
            "NPU",
            tuple(layer["modules"]),
            layer["macs"],
            estimated_cycles=layer["cycles"],
            arena_bytes=layer["sram_bytes"],
        )
        for layer in partition["layers"]
    ]


def largest(system: System, key: str) -> int:
    """Jobs take turns with one scratch area."""
    return int(max((partition[key] for partition in system["partitions"]), default=0))


def constants_in_sram(system: System) -> int:
    """The bytes of commands and weights that Vela's estimate assumes to lie in SRAM."""
    if not system.get("constants_in_sram", system["memory_mode"] == "Sram_Only"):
        return 0
    return sum(x["weight_bytes"] + x.get("command_bytes", 0) for x in system["partitions"])


def npu_notes(system: System) -> list[str]:
    notes = [
        f"The NPU's cycles and time are Vela's estimates for {system['accelerator']} with "
        f"{system['system_config']} and {system['memory_mode']}, not measurements."
    ]
    if constants := constants_in_sram(system):
        notes.append(
            f"{system['memory_mode']} needs the {constants:,} bytes of the NPU's weights and "
            "commands copied to SRAM, so they count as RAM too. Shared_Sram leaves them in flash."
        )
    return notes


def estimated_profile(system: System, base: Profile, memory_note: str) -> Profile:
    """Puts Vela's estimates in place of each layer of `base` that is a job."""
    partitions = system["partitions"]
    calls = iter(partitions)
    layers: list[LayerProfile] = []
    for step in base.layers:
        layers += (
            npu_layers(next(calls)) if step.kernel == DELEGATE else [replace(step, kernel="CPU")]
        )
    cycles = sum(partition["cycles"] for partition in partitions) if partitions else None
    notes = [*npu_notes(system), memory_note]
    if system.get("has_branches"):
        notes.append("Cycles are summed over all branches. The qemu simulator gives the costliest.")
    if on_cpu := sorted({layer.operator for layer in layers if layer.kernel == "CPU"}):
        notes.append(
            f"Cycles and time do not count the CPU operators: {', '.join(on_cpu)}. "
            "For a build with a C bundle, the qemu simulator does."
        )
    return replace(
        base,
        estimated_cycles=cycles,
        estimated_milliseconds=None if cycles is None else cycles / (system["clock_mhz"] * 1000),
        clock_mhz=system["clock_mhz"],
        npu_bytes=(base.npu_bytes or 0) + constants_in_sram(system),
        estimated_sram_bytes=largest(system, "sram_bytes") + constants_in_sram(system),
        layers=tuple(layers),
        notes=tuple(notes),
    )


class EthosURunner(Runner):
    """`delegate_blobs` has Vela's output for each job, in execution order."""

    delegate_blobs: list[bytes]


class _FileRunner(PteRunner, EthosURunner):
    def __init__(self, artifact: Artifact, simulator: str, delegate: Delegate) -> None:
        super().__init__(artifact, simulator, {DELEGATE: delegate})

    def profile(self, inputs: Sequence[Array]) -> Profile:
        system, base = self.artifact.details["npu"], super().profile(inputs)
        scratch = largest(system, "scratch_bytes") + largest(system, "fast_scratch_bytes")
        planned = base.arena_bytes or 0
        note = (
            f"The arena is {scratch:,} bytes of NPU scratch and {planned:,} planned by ExecuTorch. "
            "Flash is the .pte file. The caller's inputs and the ExecuTorch runtime are extra."
        )
        return estimated_profile(system, replace(base, arena_bytes=planned + scratch), note)

    def trace(self, inputs: Sequence[Array]) -> dict[str, Array]:
        self.invoke(inputs)
        outputs = [array for arrays in self.delegate_outputs for array in arrays]
        details = self.artifact.details
        if "observed" in details:  # a build of format 1 has no integer graph to name them
            names = [entry["name"] for entry in details["observed"]]
        else:
            names = [name for job in details["npu"]["partitions"] for name in job["outputs"]]
        return dict(zip(names, outputs, strict=True))


@dataclass(frozen=True, eq=False, kw_only=True)
class _Job(ir.Op):
    """Stands for the operators of one job in the integer graph."""

    index: int
    partition: Mapping[str, Any] = field(repr=False)
    delegate: Delegate

    def compute(self, *inputs: Array) -> tuple[Array, ...]:
        given = zip(inputs, self.inputs, self.partition["input_shapes"], strict=True)
        arrays = tuple(x.astype(tensor.dtype).reshape(shape) for x, tensor, shape in given)
        slots = tuple(
            Slot(0, tensor.dtype, tuple(shape), tuple(range(len(shape))))
            for tensor, shape in zip(self.outputs, self.partition["output_shapes"], strict=True)
        )
        return tuple(self.delegate(DelegateCall(self.index, b"", arrays, slots, {})))


class _GraphRunner(EthosURunner):
    def __init__(self, build: BuildData, simulator: str, delegate: Delegate) -> None:
        graph, jobs = build.artifact(storage.KIND), build.artifact("npu")
        if graph is None or jobs is None:
            raise BuildError("This build lacks its graph or its jobs. Compile the model again.")
        self.artifact, self._simulator, self._system = graph, simulator, system_of(build)
        self._bundle = build.artifact("c")
        self.delegate_blobs = [jobs.files[x["blob"]] for x in self._system["partitions"]]
        whole = storage.load_graph(graph)
        self._interpreter = ir.Interpreter(replace(whole, ops=self._steps(whole, delegate)))

    def _steps(self, graph: ir.Graph, delegate: Delegate) -> tuple[ir.Op, ...]:
        """The saved graph has the operators of each job together."""
        tensors = {tensor.name: tensor for tensor in graph.tensors()}
        jobs: dict[str, ir.Op] = {}
        for index, partition in enumerate(self._system["partitions"]):
            inputs, outputs = (
                tuple(tensors[x] for x in partition[k]) for k in ("inputs", "outputs")
            )
            fields = {"index": index, "partition": partition, "delegate": delegate}
            job = _Job(name=partition["name"], inputs=inputs, outputs=outputs, **fields)
            jobs |= dict.fromkeys(partition["operators"], job)
        return tuple(dict.fromkeys(jobs.get(op.name, op) for op in graph.ops))

    def invoke(self, inputs: Sequence[Array]) -> list[Array]:
        return self._interpreter.run(inputs)

    def reset(self) -> None:
        self._interpreter.reset()

    def trace(self, inputs: Sequence[Array]) -> dict[str, Array]:
        return {tensor.name: value for tensor, value in self._interpreter.trace(inputs).items()}

    def profile(self, inputs: Sequence[Array]) -> Profile:
        self.invoke(inputs)
        layers = tuple(
            LayerProfile(
                op.name, op.kind, DELEGATE * isinstance(op, _Job), op.origin.modules, op.macs
            )
            for op in self._interpreter.graph.ops
            if not isinstance(op, ir.Reshape)
        )
        base = Profile(self._simulator, self.artifact.kind, layers=layers)
        if self._bundle:
            layout = BundleLayout.of(self._bundle)
            base = replace(
                base,
                arena_bytes=layout.arena_bytes,
                state_bytes=layout.state_bytes,
                npu_bytes=largest(self._system, "fast_scratch_bytes"),
                flash_bytes=layout.constant_bytes,
            )
        return estimated_profile(
            self._system, base, "RAM is the C bundle's, and flash its constants."
        )
