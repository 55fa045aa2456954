"""Plans the memory of a program, and writes it in ExecuTorch's format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mcu_core.codegen.plan.placement import place_intervals
from mcu_core.codegen.plan.schedule import Block, align
from mcu_core.codegen.pte import upstream
from mcu_core.codegen.pte.builder import (
    DelegateCall,
    Dtype,
    Instruction,
    JumpUnless,
    KernelCall,
    OptionalTensors,
    Value,
)

_ALIGNMENT = 16
_SCALAR_TYPES = {
    "uint8": 0,
    "int8": 1,
    "int16": 2,
    "int32": 3,
    "int64": 4,
    "float32": 6,
    "bool": 11,
}
# The state has a planned buffer of its own, so that other code may use the arena between calls.
_MEMORY_IDS = {"arena": 1, "state": 2}


@dataclass(frozen=True)
class PteContents:
    """Each of `states` fills a block of the state region.

    Without `plans_inputs`, an input that is only ever used whole stays in the caller's buffer.
    """

    instructions: Sequence[Instruction]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    states: Sequence[Value]
    plans_inputs: bool = True

    @cached_property
    def operators(self) -> list[str]:
        calls = (call for call in self.instructions if isinstance(call, KernelCall))
        return sorted({call.operator for call in calls})

    @cached_property
    def unplanned(self) -> set[Block]:
        if self.plans_inputs:
            return set()
        used = {value for step in self.instructions for value in _used_by(step)}
        aliases = {value.block for value in (*(used - set(self.inputs)), *self.outputs)}
        return {value.block for value in self.inputs} - aliases

    @cached_property
    def _lifetimes(self) -> dict[Block, tuple[int, int]]:
        """The first and last instruction that needs each block of the arena."""
        spans = {value.block: (0, 0) for value in self.inputs}
        for time, step in enumerate(self.instructions):
            for value in _used_by(step):
                spans[value.block] = (spans.get(value.block, (time,))[0], time)
            if isinstance(step, JumpUnless):
                # What a loop takes from before it, or fills piece by piece, lasts through it.
                start, filled = step.destination, step.filled.block
                for block, (first, last) in spans.items():
                    if first < start <= last or block is filled:
                        spans[block] = (min(first, start), time)
        for value in self.outputs:
            spans[value.block] = (spans[value.block][0], len(self.instructions))
        planned = (b for b in spans if b.region == "arena" and b.nbytes and b not in self.unplanned)
        return {block: spans[block] for block in planned}

    @property
    def peak_bytes(self) -> int:
        """The least that any plan needs."""
        live = np.zeros(len(self.instructions) + 1, np.int64)
        for block, (first, last) in self._lifetimes.items():
            live[first : last + 1] += block.nbytes
        return int(live.max())

    @cached_property
    def _arena(self) -> tuple[dict[Block, int], int]:
        intervals = [(align(b.nbytes, _ALIGNMENT), *span) for b, span in self._lifetimes.items()]
        offsets, size = place_intervals(intervals, _ALIGNMENT)
        return dict(zip(self._lifetimes, offsets, strict=True)), size

    @property
    def arena_bytes(self) -> int:
        return self._arena[1]

    @property
    def state_bytes(self) -> int:
        return sum(align(state.nbytes, _ALIGNMENT) for state in self.states)

    def offsets(self) -> dict[Block, int]:
        """Of every planned block, within its own buffer."""
        offsets, end = dict(self._arena[0]), 0
        for state in self.states:
            offsets[state.block] = end
            end += align(state.nbytes, _ALIGNMENT)
        return offsets


def _used_by(step: Instruction) -> Iterator[Value]:
    return _tensors((step.condition,) if isinstance(step, JumpUnless) else step.arguments)


def _tensors(arguments: Sequence[Any]) -> Iterator[Value]:
    for argument in arguments:
        if isinstance(argument, Value):
            yield argument
        elif isinstance(argument, OptionalTensors):
            yield from filter(None, argument.items)
        elif isinstance(argument, tuple):
            yield from _tensors(argument)


class _Tables:
    """The file's values and data. Equal ones are stored once."""

    def __init__(self, program: PteContents) -> None:
        self.values: list[Any] = []
        self.constants: dict[bytes, int] = {}
        self._schema = upstream.file_schema()
        self._offsets = program.offsets()
        self._initialised = {state: index for index, state in enumerate(program.states, 1)}
        self._indices: dict[str, int] = {}
        for state in program.states:
            self.index(state)

    def index(self, argument: Any) -> int:
        entry = self._entry(argument)
        # Planned tensors that reuse an address are still different values.
        is_variable = isinstance(argument, Value) and argument.block.region != "constant"
        key = f"{entry!r} {id(argument.block) if is_variable else ''}"
        if key not in self._indices:
            self._indices[key] = len(self.values)
            self.values.append(self._schema.EValue(entry))
        return self._indices[key]

    def _entry(self, argument: Any) -> Any:
        schema = self._schema
        match argument:
            case None:
                return schema.Null()
            case bool():
                return schema.Bool(argument)
            case int() | np.integer():
                return schema.Int(int(argument))
            case float():
                return schema.Double(float(argument))
            case str():
                return schema.String(argument)
            case Dtype():
                return schema.Int(_SCALAR_TYPES[argument.name])
            case Value():
                return self._tensor(argument)
            case OptionalTensors():
                return schema.OptionalTensorList(
                    [self.index(x) if x else -1 for x in argument.items]
                )
            case (Value(), *_):
                return schema.TensorList(list(map(self.index, argument)))
        return schema.IntList(list(map(self.index, argument)))

    def _tensor(self, value: Value) -> Any:
        schema, block = self._schema, value.block
        data_index, allocation = self._initialised.get(value, 0), None
        if block.region == "constant":
            data = _little_endian(block)[value.offset : value.offset + value.nbytes]
            data_index = self.constants.setdefault(data, len(self.constants) + 1)
        elif block in self._offsets and value.nbytes:
            offset = self._offsets[block] + value.offset
            allocation = schema.AllocationDetails(_MEMORY_IDS[block.region], offset, 0)
        return schema.Tensor(
            scalar_type=schema.ScalarType(_SCALAR_TYPES[value.dtype]),
            storage_offset=0,
            sizes=list(map(int, value.shape)),
            dim_order=[0, 2, 3, 1] if value.channels_last else list(range(len(value.shape))),
            requires_grad=False,
            layout=0,
            data_buffer_idx=data_index,
            allocation_info=allocation,
            shape_dynamism=schema.TensorShapeDynamism.STATIC,
        )


def _little_endian(block: Block) -> bytes:
    assert block.data is not None
    return block.data.astype(block.data.dtype.newbyteorder("<")).tobytes()


def _tuple_spec(count: int) -> str:
    """ExecuTorch's notation for a tuple of leaves."""
    return f"T{count}{'#1' * count}({','.join('$' * count)})"


def _method(
    name: str, values: list[Any], inputs: list[int], outputs: list[int], **rest: Any
) -> Any:
    schema = upstream.file_schema()
    arguments = f"T2#{len(inputs)}#0({_tuple_spec(len(inputs))},D0())"
    results = "$" if len(outputs) == 1 else _tuple_spec(len(outputs))
    return schema.ExecutionPlan(
        name=name,
        container_meta_type=schema.ContainerMetadata(arguments, results),
        values=values,
        inputs=inputs,
        outputs=outputs,
        chains=[schema.Chain(inputs, outputs, rest.get("instructions", []), None)],
        operators=rest.get("operators", []),
        delegates=rest.get("delegates", []),
        non_const_buffer_sizes=[0, *rest.get("buffers", [])],
    )


def program_bytes(program: PteContents, constant_methods: dict[str, str]) -> bytes:
    schema, tables = upstream.file_schema(), _Tables(program)
    inputs = list(map(tables.index, program.inputs))
    instructions, delegates, blobs = [], [], list[bytes]()
    for step in program.instructions:
        if isinstance(step, KernelCall):
            operator = program.operators.index(step.operator)
            encoded = schema.KernelCall(operator, list(map(tables.index, step.arguments)))
        elif isinstance(step, DelegateCall):
            encoded = schema.DelegateCall(len(blobs), list(map(tables.index, step.arguments)))
            data = schema.BackendDelegateDataReference(schema.DataLocation.INLINE, len(blobs))
            specs = [upstream.compile_spec(*item) for item in step.compile_specs.items()]
            delegates.append(schema.BackendDelegate(step.backend, data, specs))
            blobs.append(step.blob)
        else:
            encoded = schema.JumpFalseCall(tables.index(step.condition), step.destination)
        instructions.append(schema.Instruction(encoded))
    forward = _method(
        "forward",
        tables.values,
        inputs,
        list(map(tables.index, program.outputs)),
        instructions=instructions,
        delegates=delegates,
        operators=[schema.Operator(*name.partition(".")[::2]) for name in program.operators],
        buffers=[program.arena_bytes, program.state_bytes][: 2 if program.states else 1],
    )
    getters = [
        _method(name, [schema.EValue(schema.String(text))], [], [0])
        for name, text in constant_methods.items()
    ]
    initial = [_little_endian(state.block) for state in program.states]
    return upstream.program_bytes([forward, *getters], list(tables.constants), initial, blobs)
