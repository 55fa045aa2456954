"""Reads and runs the TOSA of one partition."""

import math
import os
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tosa_reference_model
import tosa_serializer
from tosa.Op import Op
from tosa.TosaGraph import TosaGraph

from mcu_core.base.arrays import Array, Shape
from mcu_ethos_u.errors import RefusalError

_OPERATORS = {code: name for name, code in vars(Op).items() if name.isupper()}
_descriptors = threading.RLock()


@contextmanager
def native_output_hidden() -> Iterator[None]:
    """Discards what C++ code prints, which bypasses `sys.stdout` and `sys.stderr`."""
    with _descriptors, tempfile.TemporaryFile() as sink:
        saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
        try:
            sys.stdout.flush()
            for descriptor in saved:
                os.dup2(sink.fileno(), descriptor)
            yield
        finally:
            sys.stdout.flush()
            for descriptor, original in saved.items():
                os.dup2(original, descriptor)
                os.close(original)


def new_graph() -> Any:
    """An empty `TosaSerializer` for the version that Vela reads."""
    return tosa_serializer.TosaSerializer(
        "", targetMajor=1, targetMinor=0, targetPatch=0, targetDraft=False
    )


def trivial_graph() -> bytes:
    """One transpose, which every NPU can do."""
    graph, int8 = new_graph(), tosa_serializer.DType.INT8
    graph.addInputTensor(tosa_serializer.TosaSerializerTensor("x", [4, 4], int8, data=None))
    result, attribute = (
        graph.addIntermediate([4, 4], int8),
        tosa_serializer.TosaSerializerAttribute(),
    )
    attribute.TransposeAttribute([1, 0])
    graph.addOperator(tosa_serializer.Op.TRANSPOSE, ["x"], [result.name], attribute)
    graph.addOutputTensor(result)
    return bytes(graph.serialize())


class Tosa:
    def __init__(self, data: bytes) -> None:
        self.data = data
        block = TosaGraph.GetRootAs(data).Regions(0).Blocks(0)
        tensors = {x.Name(): x for x in map(block.Tensors, range(block.TensorsLength()))}

        def shape(name: bytes) -> Shape:
            return tuple(map(tensors[name].Shape, range(tensors[name].ShapeLength())))

        self.input_shapes = [shape(block.Inputs(i)) for i in range(block.InputsLength())]
        self.output_shapes = [shape(block.Outputs(i)) for i in range(block.OutputsLength())]
        operators = map(block.Operators, range(block.OperatorsLength()))
        self.operator_counts = Counter(_OPERATORS[operator.Op()] for operator in operators)
        del self.operator_counts["CONST"], self.operator_counts["CONST_SHAPE"]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """TOSA has no unsigned type: such bytes go in as int8."""
        signed = [x.view("int8") if x.dtype == "uint8" else x for x in inputs]
        with native_output_hidden():
            outputs, status = tosa_reference_model.run(self.data, signed)
        if status != tosa_reference_model.GraphStatus.TOSA_VALID:
            raise RefusalError(f"the TOSA reference model rejects it ({status.name})")
        assert [x.size for x in outputs] == list(map(math.prod, self.output_shapes))
        return list(outputs)
