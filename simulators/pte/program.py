"""A .pte file's `forward` method as plain data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from mcu_core.base.arrays import Shape
from mcu_core.base.errors import SimulationError
from mcu_simulators.pte import upstream

# By their number in the file format.
DTYPES = {
    0: "uint8",
    1: "int8",
    2: "int16",
    3: "int32",
    4: "int64",
    5: "float16",
    6: "float32",
    7: "float64",
    11: "bool",
}


class Refusal(Exception):
    """Why the real runtime would reject an instruction, or compute nonsense from it."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)


@dataclass(frozen=True)
class Slot:
    """A tensor. `place` is a planned buffer and an offset; `data` a constant or initial value."""

    index: int
    dtype: str
    sizes: Shape
    dim_order: Shape
    place: tuple[int, int] | None = None
    data: bytes | None = field(default=None, repr=False)

    @property
    def shape(self) -> Shape:
        """The physical shape."""
        return tuple(self.sizes[axis] for axis in self.dim_order)

    @property
    def nbytes(self) -> int:
        return math.prod(self.sizes) * np.dtype(self.dtype).itemsize

    @property
    def contiguous(self) -> bool:
        return list(self.dim_order) == sorted(self.dim_order)

    def overlaps(self, other: "Slot") -> bool:
        if not (self.place and other.place and self.nbytes and other.nbytes):
            return False
        distance = self.place[1] - other.place[1]
        return self.place[0] == other.place[0] and -self.nbytes < distance < other.nbytes


@dataclass(frozen=True)
class DelegateData:
    id: str
    blob: bytes = field(repr=False)
    compile_specs: Mapping[str, bytes]


@dataclass(frozen=True)
class CallKernel:
    """`arguments` are slots, scalars and lists: the schema's arguments, then its results."""

    operator: str
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class CallDelegate:
    """`index` counts the delegate calls in execution order."""

    index: int
    delegate: DelegateData
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]


@dataclass(frozen=True)
class JumpUnless:
    condition: Slot | bool
    destination: int


Instruction: TypeAlias = CallKernel | CallDelegate | JumpUnless


@dataclass(frozen=True)
class LoadedPte:
    """`buffer_bytes` is by planned buffer. `metadata` holds the results of constant methods."""

    slots: tuple[Slot, ...]
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    instructions: tuple[Instruction, ...]
    operators: tuple[str, ...]
    delegates: tuple[DelegateData, ...]
    buffer_bytes: Mapping[int, int]
    metadata: Mapping[str, Any]

    @property
    def state_bytes(self) -> int:
        """Planned memory that has an initial value, and so must last between calls."""
        sizes = {s.place: s.nbytes for s in self.slots if s.place and s.data is not None}
        return sum(sizes.values())

    @property
    def arena_bytes(self) -> int:
        return sum(self.buffer_bytes.values()) - self.state_bytes


def load_program(data: bytes) -> LoadedPte:
    try:
        require(data[4:8] == b"ET12", "it is not an ExecuTorch program")
        return _program(upstream.read_file(data))
    except Refusal as refusal:
        raise SimulationError(f"The .pte file cannot be loaded: {refusal}.") from None
    except ImportError:
        raise
    except Exception as error:  # a damaged flatbuffer can raise anything
        raise SimulationError(
            f"The .pte file is damaged ({type(error).__name__}: {error}). Compile it again."
        ) from error


def _program(file: Any) -> LoadedPte:
    plans = {plan.name: plan for plan in file.program.execution_plan}
    require("forward" in plans, "it has no `forward` method")
    plan = plans.pop("forward")
    values = _values(file, plan)
    buffer_bytes = dict(list(enumerate(plan.non_const_buffer_sizes))[1:])
    slots = tuple(value for value in values if isinstance(value, Slot))
    for slot in slots:
        if slot.place:
            buffer, offset = slot.place
            fits = offset + slot.nbytes <= buffer_bytes.get(buffer, -1)
            require(fits, f"tensor {slot.index} lies outside its planned buffer")
    operators = tuple(f"{op.name}.{op.overload}".rstrip(".") for op in plan.operators)
    delegates = tuple(
        DelegateData(
            delegate.id,
            bytes(file.program.backend_delegate_data[delegate.processed.index].data),
            {spec.key: bytes(spec.value) for spec in delegate.compile_specs},
        )
        for delegate in plan.delegates
    )
    inputs, outputs = (tuple(values[i] for i in side) for side in (plan.inputs, plan.outputs))
    require(all(isinstance(x, Slot) for x in inputs + outputs), "it takes or returns a non-tensor")
    require(len(plan.chains) == 1, "it has several instruction chains")
    raw = [instruction.instr_args for instruction in plan.chains[0].instructions]
    instructions = _instructions(raw, values, operators, delegates, inputs, outputs)
    metadata = {
        name: _values(file, other)[other.outputs[0]]
        for name, other in plans.items()
        if len(other.outputs) == 1 and not other.inputs and not other.operators
    }
    return LoadedPte(
        slots, inputs, outputs, instructions, operators, delegates, buffer_bytes, metadata
    )


def _values(file: Any, plan: Any) -> list[Any]:
    raw = [entry.val for entry in plan.values]
    values: list[Any] = [None] * len(raw)
    for index, value in enumerate(raw):
        match type(value).__name__:
            case "Tensor":
                values[index] = _slot(file, index, value)
            case "Int" | "Bool" | "String" as kind:
                values[index] = getattr(value, f"{kind.lower()}_val")
            case "Double":
                values[index] = float(value.double_val)
            case "DoubleList" | "BoolList":
                values[index] = list(value.items)
    for index, value in enumerate(raw):
        if type(value).__name__ in ("IntList", "TensorList", "OptionalTensorList"):
            values[index] = [None if item < 0 else values[item] for item in value.items]
    return values


def _slot(file: Any, index: int, tensor: Any) -> Slot:
    require(int(tensor.scalar_type) in DTYPES, f"tensor {index} has an unsupported dtype")
    sizes, order = tuple(map(int, tensor.sizes)), tuple(map(int, tensor.dim_order))
    require(sorted(order) == list(range(len(sizes))), f"tensor {index} has an invalid dim order")
    require(tensor.storage_offset == 0, f"tensor {index} has a storage offset")
    external = tensor.extra_tensor_info and tensor.extra_tensor_info.location
    require(not external, f"tensor {index} is stored in another file")
    planned = tensor.allocation_info
    place = (planned.memory_id, planned.memory_offset) if planned else None
    dtype = DTYPES[int(tensor.scalar_type)]
    data = None
    if tensor.data_buffer_idx:
        nbytes = math.prod(sizes) * np.dtype(dtype).itemsize
        buffers = file.mutable_data if planned else file.program.constant_buffer
        data = bytes(buffers[tensor.data_buffer_idx].storage)[:nbytes]
        require(len(data) == nbytes, f"the data of tensor {index} is cut short")
    return Slot(index, dtype, sizes, order, place, data)


def slots_in(arguments: Sequence[Any]) -> list[Slot]:
    """The tensors among some arguments, including those in lists."""
    flat = [x for value in arguments for x in (value if isinstance(value, list) else [value])]
    return [x for x in flat if isinstance(x, Slot)]


def _instructions(
    raw: Sequence[Any],
    values: Sequence[Any],
    operators: Sequence[str],
    delegates: Sequence[DelegateData],
    inputs: Sequence[Slot],
    outputs: Sequence[Slot],
) -> tuple[Instruction, ...]:
    used = [slots_in([values[index] for index in getattr(step, "args", ())]) for step in raw]
    last_use = {slot.index: at for at, slots in enumerate([*used, outputs]) for slot in slots}
    # Mutable buffers are written last, so they count as filled from the start.
    mutable = [
        slots[0]
        for step, slots in zip(raw, used, strict=True)
        if hasattr(step, "op_index") and operators[step.op_index].startswith("aten::copy")
    ]
    filled = {slot.index: slot for slot in (*inputs, *mutable)}

    def is_input(slot: Slot, position: int) -> bool:
        """The file does not mark a delegate's outputs, and gives a view no instruction."""
        if slot.index in filled or slot.data is not None:
            return True
        return last_use[slot.index] == position and any(
            (other.place, other.dtype, other.nbytes) == (slot.place, slot.dtype, slot.nbytes)
            for other in filled.values()
        )

    instructions: list[Instruction] = []
    for position, (step, slots) in enumerate(zip(raw, used, strict=True)):
        match type(step).__name__:
            case "KernelCall":
                arguments = tuple(values[index] for index in step.args)
                instructions.append(CallKernel(operators[step.op_index], arguments))
            case "DelegateCall":
                delegate = delegates[step.delegate_index]
                split = len(slots) - 1
                while split and not is_input(slots[split - 1], position):
                    split -= 1
                split = int(delegate.compile_specs.get("input_count", split))
                count = sum(isinstance(earlier, CallDelegate) for earlier in instructions)
                instructions.append(
                    CallDelegate(count, delegate, tuple(slots[:split]), tuple(slots[split:]))
                )
            case "JumpFalseCall":
                destination = step.destination_instruction
                require(0 <= destination <= len(raw), "a jump leaves the program")
                instructions.append(JumpUnless(values[step.cond_value_index], destination))
            case other:
                raise Refusal(f"the simulator does not run {other} instructions")
        filled |= {slot.index: slot for slot in slots}
    return tuple(instructions)
