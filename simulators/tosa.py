"""The `tosa` simulator: an Ethos-U build, with each job in the TOSA reference model."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from mcu_core import Runner, Simulator, hookimpl
from mcu_core.base.arrays import Array
from mcu_core.base.errors import SimulationError
from mcu_core.model.build_data import BuildData
from mcu_simulators.ethos_u import open_runner, system_of, why_not_ethos_u
from mcu_simulators.pte.runner import DelegateCall

if TYPE_CHECKING:
    from mcu_simulators.pte.program import Slot

_Type = tuple[str, list[int]]  # a tensor's element type and shape
# TOSA has no unsigned type: such bytes travel as int8.
_SIGNED = {"uint8": "int8"}
# The reference model's own version. It prints a warning for any other, although it runs 1.0.
_MODEL_VERSION = {6: struct.pack("<i", 1), 10: b"\x01"}  # minor and draft, by vtable offset


class _Partition:
    def __init__(self, path: str, data: bytes) -> None:
        from tosa.DType import DType
        from tosa.TosaGraph import TosaGraph

        self._path = path
        dtypes = {code: name.lower() for name, code in vars(DType).items() if name.isupper()}
        try:
            graph = TosaGraph.GetRootAs(data)
            block = graph.Regions(0).Blocks(0)
            tensors = {
                x.Name(): (dtypes[x.Type()], list(map(x.Shape, range(x.ShapeLength()))))
                for x in map(block.Tensors, range(block.TensorsLength()))
            }
            self._inputs = [tensors[block.Inputs(i)] for i in range(block.InputsLength())]
            self._outputs = [tensors[block.Outputs(i)] for i in range(block.OutputsLength())]
            self._data = _with_model_version(data, graph.Version()._tab)
        except (struct.error, AttributeError, IndexError, KeyError, TypeError, ValueError):
            raise SimulationError(f"{path} is not a TOSA file. Compile the model again.") from None

    def run(self, call: DelegateCall) -> list[Array]:
        import tosa_reference_model

        self._check("inputs", self._inputs, call.inputs)
        self._check("outputs", self._outputs, call.outputs)
        given = zip(call.inputs, self._inputs, strict=True)
        inputs = [x.view(dtype).reshape(shape) for x, (dtype, shape) in given]
        outputs, status = tosa_reference_model.run(self._data, inputs)
        if status != tosa_reference_model.GraphStatus.TOSA_VALID:
            raise SimulationError(
                f"The TOSA reference model stops with {status.name} in {self._path}. "
                "Compile the model again, with calibration data like this input."
            )
        pairs = zip(outputs, call.outputs, strict=True)
        return [array.astype(slot.dtype).reshape(slot.shape) for array, slot in pairs]

    def _check(self, side: str, declared: list[_Type], given: Sequence[Array | Slot]) -> None:
        """The reference model takes any array with the right number of bytes."""
        found = [(_SIGNED.get(str(x.dtype), str(x.dtype)), list(x.shape)) for x in given]
        if list(map(_without_unit_axes, found)) != list(map(_without_unit_axes, declared)):
            raise SimulationError(
                f"The {side} of {self._path} are {_describe(declared)}, but model.pte has "
                f"{_describe(found)}. Compile the model again."
            )


def _without_unit_axes(tensor: _Type) -> _Type:
    return tensor[0], [size for size in tensor[1] if size > 1]


def _describe(tensors: Sequence[_Type]) -> str:
    return ", ".join(f"{dtype}{shape}" for dtype, shape in tensors)


def _with_model_version(data: bytes, version: Any) -> bytes:
    patched = bytearray(data)
    for field, value in _MODEL_VERSION.items():
        if offset := version.Offset(field):
            patched[version.Pos + offset : version.Pos + offset + len(value)] = value
    return bytes(patched)


class TosaSimulator(Simulator):
    name = "tosa"
    description = "An Ethos-U build, with each job in the TOSA reference model"
    oracle = "reference"

    def why_not(self, build: BuildData) -> str | None:
        return why_not_ethos_u(build)

    def open(self, build: BuildData, options: Any) -> Runner:
        tosa = build.artifact("tosa")
        files = tosa.files if tosa else {}
        paths = [partition["tosa"] for partition in system_of(build)["partitions"]]
        partitions = [_Partition(path, files.get(path, b"")) for path in paths]
        runner = open_runner(build, self.name, lambda call: partitions[call.index].run(call))
        if len(runner.delegate_blobs) != len(partitions):
            raise SimulationError(
                f"model.pte calls {len(runner.delegate_blobs)} partition(s), but the build has "
                f"TOSA for {len(partitions)}. Compile the model again."
            )
        return runner


@hookimpl
def mcu_simulators() -> list[Simulator]:
    return [TosaSimulator()]
