"""The integer graph, and its NumPy reference: the oracle for every kernel."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from mcu_core.base.arrays import Array, Step
from mcu_core.ir.analysis.branches import guards, taken_ops
from mcu_core.ir.ops.base import GraphError, Op
from mcu_core.ir.tensor import Tensor
from mcu_core.model.memory_format import TensorSpec
from mcu_core.model.signature import Signature
from mcu_core.model.stream import Streaming


@dataclass(frozen=True, eq=False)
class State:
    """`read` holds `initial` at first, and afterwards what `write` held after the last call."""

    read: Tensor
    write: Tensor
    initial: Array = field(repr=False)


@dataclass(frozen=True, eq=False)
class Graph:
    """Operators in execution order. The specs describe `inputs` and `outputs` one for one.

    An output may be an input or a constant, and may appear twice.
    """

    ops: tuple[Op, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    input_specs: tuple[TensorSpec, ...]
    output_specs: tuple[TensorSpec, ...]
    states: tuple[State, ...] = ()
    streaming: Streaming | None = None  # set once the inputs are hops, and no longer windows

    @classmethod
    def of(cls, ops: Sequence[Op], inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> "Graph":
        """A graph that takes and returns plain integers, for running kernels on their own."""

        def specs(tensors: Sequence[Tensor]) -> tuple[TensorSpec, ...]:
            return tuple(
                TensorSpec(t.name, t.shape, t.dtype, tuple(range(len(t.shape))), t.dtype)
                for t in tensors
            )

        return cls(tuple(ops), tuple(inputs), tuple(outputs), specs(inputs), specs(outputs))

    @property
    def signature(self) -> Signature:
        return Signature.of_tensors(self.input_specs, self.output_specs)

    def tensors(self) -> list[Tensor]:
        """Every tensor once, in order of first use."""
        found = [*self.inputs, *(state.read for state in self.states)]
        for op in self.ops:
            found += [*op.inputs, *op.outputs]
        found += [*self.outputs, *(state.write for state in self.states)]
        return list(dict.fromkeys(found))

    def verify(self) -> None:
        """Raises GraphError unless the wiring, every tensor and every operator are well formed."""
        self.verify_wiring()
        for tensor in self.tensors():
            _check_tensor(tensor)
        for op in self.ops:
            op.check()
        for state in self.states:
            read, write = state.read, state.write
            if (write.dtype, write.size, state.initial.size) != (read.dtype, read.size, read.size):
                raise GraphError(f"The state '{read.name}' changes its type or size.")
        for tensors, specs in ((self.inputs, self.input_specs), (self.outputs, self.output_specs)):
            stored = [(spec.storage, spec.nbytes) for spec in specs]
            if stored != [(tensor.dtype, tensor.nbytes) for tensor in tensors]:
                raise GraphError("The graph's specs do not describe its inputs and outputs.")

    def verify_wiring(self) -> None:
        """Raises GraphError unless names are unique and each tensor is written once, before use."""
        tensors = self.tensors()
        for names in ([t.name for t in tensors], [op.name for op in self.ops]):
            if repeated := [name for name, count in Counter(names).items() if count > 1]:
                raise GraphError(f"The name '{repeated[0]}' is used twice.")
        ready = {*self.inputs, *(state.read for state in self.states)}
        ready |= {tensor for tensor in tensors if tensor.data is not None}
        for op in self.ops:
            if not ready.issuperset(op.inputs) or not ready.isdisjoint(op.outputs):
                raise GraphError(f"'{op.name}' reads an unwritten tensor, or writes one again.")
            ready.update(op.outputs)
        if not ready.issuperset(tensors):
            raise GraphError("An output is never written.")

    def __str__(self) -> str:
        from mcu_core.ir.printer import graph_text

        return graph_text(self)

    def operator_counts(self) -> Counter[str]:
        return Counter(op.kind for op in self.ops)

    def start(self) -> Step:
        interpreter = Interpreter(self)

        def step(inputs: Sequence[Array]) -> list[Array]:
            stored = [spec.encode(x) for spec, x in zip(self.input_specs, inputs, strict=True)]
            results = zip(self.output_specs, interpreter.run(stored), strict=True)
            return [spec.decode(result) for spec, result in results]

        return step


def _check_tensor(tensor: Tensor) -> None:
    fault = ""
    if tensor.dtype not in ("int8", "uint8", "int16", "int32"):
        fault = f"is {tensor.dtype}, which the integer graph does not have"
    elif min(tensor.shape, default=0) < 1:
        fault = "must have an axis, and a value along each"
    elif not tensor.limits[0] <= tensor.zero_point <= tensor.limits[1]:
        fault = "has a zero point outside its type"
    elif (data := tensor.data) is not None and (data.dtype.name, data.size) != (
        tensor.dtype,
        tensor.size,
    ):
        fault = "has data of another type or size"
    if fault:
        raise GraphError(f"The tensor '{tensor.name}' {fault}.")


class Interpreter:
    """Runs a graph on stored integers, and keeps its state."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._constants = {t: t.data for t in graph.tensors() if t.data is not None}
        self._guards = guards(graph)
        self.reset()

    def reset(self) -> None:
        self._state = {state.read: state.initial for state in self.graph.states}

    def trace(self, inputs: Sequence[Array]) -> dict[Tensor, Array]:
        """Runs once, and returns the value of every tensor."""
        given = zip(self.graph.inputs, inputs, strict=True)
        values = self._constants | self._state | {t: x.reshape(t.shape) for t, x in given}
        for op in taken_ops(self.graph.ops, self._guards, values):
            values.update(zip(op.outputs, op.run([values[t] for t in op.inputs]), strict=True))
        self._state = {s.read: values[s.write].reshape(s.read.shape) for s in self.graph.states}
        return values

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        values = self.trace(inputs)
        outputs = zip(self.graph.outputs, self.graph.output_specs, strict=True)
        return [values[tensor].reshape(spec.physical_shape) for tensor, spec in outputs]
