"""Connects the simulated NPU to the rest of a build."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mcu_core import Runner, Simulator
from mcu_core.base.arrays import Array
from mcu_core.base.errors import SimulationError
from mcu_core.base.options import NoOptions
from mcu_core.model.build_data import BuildData
from mcu_simulators.ethos_u import System, open_runner, system_of, why_not_ethos_u
from mcu_simulators.npu.disassembly import disassemble
from mcu_simulators.npu.errors import StreamError
from mcu_simulators.npu.machine import Machine
from mcu_simulators.pte.runner import DelegateCall


class NpuSimulator(Simulator):
    name = "npu"
    description = "An Ethos-U build, with each job's command stream executed in NumPy"
    oracle = "tosa"

    def why_not(self, build: BuildData) -> str | None:
        return why_not_ethos_u(build)

    def open(self, build: BuildData, options: NoOptions) -> Runner:
        machines: list[Machine] = []

        def run(call: DelegateCall) -> Sequence[Array]:
            with _in_partition(call.index):
                outputs = [(slot.shape, slot.dtype) for slot in call.outputs]
                return machines[call.index].run(call.inputs, outputs)

        runner = open_runner(build, self.name, run)
        for index, blob in enumerate(runner.delegate_blobs):
            with _in_partition(index):
                machines.append(_load(system_of(build), index, blob))
        return runner

    def disassemble(self, build: BuildData) -> str:
        listings = []
        for index, blob in enumerate(open_runner(build, self.name, lambda _: ()).delegate_blobs):
            with _in_partition(index):
                listings.append(f"; partition {index}\n{disassemble(blob)}")
        return "\n".join(listings) or "; nothing runs on the NPU\n"


def _load(system: System, index: int, blob: bytes) -> Machine:
    """The manifest stands for the chip: it names the NPU, and sizes the fast scratch."""
    if index >= len(system["partitions"]):
        raise StreamError("the manifest does not list it")
    machine = Machine(blob, system["partitions"][index]["fast_scratch_bytes"])
    if machine.npu.name != system["accelerator"]:
        raise StreamError(f"it is for {machine.npu.name}, not {system['accelerator']}")
    return machine


@contextmanager
def _in_partition(index: int) -> Iterator[None]:
    try:
        yield
    except StreamError as error:
        raise SimulationError(
            f"The npu simulator stops in partition {index} of the model: {error}. If the file is "
            "damaged, compile the model again. `mcu disassemble` lists its commands, and the "
            "tosa simulator runs the model without them."
        ) from None
