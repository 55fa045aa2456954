"""Connects the simulated NPU to the .pte interpreter."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mcu_core import Artifact, Runner, Simulator
from mcu_core.base.arrays import Array
from mcu_core.base.errors import SimulationError
from mcu_core.base.options import NoOptions
from mcu_core.model.build_data import BuildData
from mcu_simulators.ethos_u import EthosURunner, why_not_ethos_u
from mcu_simulators.npu.disassembly import disassemble
from mcu_simulators.npu.errors import StreamError
from mcu_simulators.npu.machine import Machine
from mcu_simulators.pte.program import CallDelegate, load_program
from mcu_simulators.pte.runner import FILE, DelegateCall, pte_artifact


class NpuSimulator(Simulator):
    name = "npu"
    description = "An Ethos-U .pte, with each delegate's command stream executed in NumPy"
    oracle = "tosa"

    def why_not(self, build: BuildData) -> str | None:
        return why_not_ethos_u(build)

    def open(self, build: BuildData, options: NoOptions) -> Runner:
        return NpuRunner(pte_artifact(build))

    def disassemble(self, build: BuildData) -> str:
        listings = []
        for call in load_program(pte_artifact(build).files[FILE]).instructions:
            if isinstance(call, CallDelegate):
                with _in_partition(call.index):
                    listings.append(f"; partition {call.index}\n{disassemble(call.delegate.blob)}")
        return "\n".join(listings) or "; nothing runs on the NPU\n"


class NpuRunner(EthosURunner):
    def __init__(self, artifact: Artifact) -> None:
        super().__init__(artifact, NpuSimulator.name, self._run_partition)
        self._machines = []
        for index, blob in enumerate(self.delegate_blobs):
            with _in_partition(index):
                self._machines.append(self._load(index, blob))

    def _load(self, index: int, blob: bytes) -> Machine:
        """The manifest stands for the chip: it names the NPU, and sizes the fast scratch."""
        system = self.artifact.details["npu"]
        if index >= len(system["partitions"]):
            raise StreamError("the manifest does not list it")
        machine = Machine(blob, system["partitions"][index]["fast_scratch_bytes"])
        if machine.npu.name != system["accelerator"]:
            raise StreamError(f"it is for {machine.npu.name}, not {system['accelerator']}")
        return machine

    def _run_partition(self, call: DelegateCall) -> Sequence[Array]:
        with _in_partition(call.index):
            outputs = [(slot.shape, slot.dtype) for slot in call.outputs]
            return self._machines[call.index].run(call.inputs, outputs)


@contextmanager
def _in_partition(index: int) -> Iterator[None]:
    try:
        yield
    except StreamError as error:
        raise SimulationError(
            f"The npu simulator stops in partition {index} of {FILE}: {error}. If the file is "
            "damaged, compile the model again. `mcu disassemble` lists its commands, and the "
            "tosa simulator runs the model without them."
        ) from None
