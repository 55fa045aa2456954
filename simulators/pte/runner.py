"""Executes a .pte file's own instructions, in buffers laid out by its own memory plan."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from mcu_core import Artifact, LayerProfile, Profile, Runner
from mcu_core.base.arrays import Array
from mcu_core.base.errors import SimulationError
from mcu_core.model.build_data import BuildData
from mcu_simulators.pte.arguments import bind, require_separate
from mcu_simulators.pte.memory import Memory
from mcu_simulators.pte.program import (
    CallDelegate,
    CallKernel,
    Instruction,
    JumpUnless,
    Refusal,
    Slot,
    load_program,
    require,
)

FILE = "model.pte"
INSTRUCTION_SET_METHOD = "get_instruction_set"
_MAX_STEPS = 10_000_000


@dataclass(frozen=True)
class DelegateCall:
    """`index` counts the delegate calls in execution order. Arrays are physical."""

    index: int
    blob: bytes
    inputs: tuple[Array, ...]
    outputs: tuple[Slot, ...]
    compile_specs: Mapping[str, bytes]


Delegate: TypeAlias = Callable[[DelegateCall], Sequence[Array]]
# Runs one instruction, and returns where to continue if that is not the next.
_Step: TypeAlias = Callable[[Memory], int | None]


def pte_artifact(build: BuildData) -> Artifact:
    artifact = build.artifact("pte")
    if artifact is None:
        raise SimulationError(f"This build has no {FILE}.")
    return artifact


class PteRunner(Runner):
    """`instruction_set` is the core's, in CMSIS-NN's terms: "MVE", "DSP" or "SCALAR"."""

    def __init__(
        self,
        artifact: Artifact,
        simulator: str,
        delegates: Mapping[str, Delegate] | None = None,
        instruction_set: str = "MVE",
    ) -> None:
        self.artifact = artifact
        self.simulator = simulator
        self.program = load_program(artifact.files[FILE])
        self._delegates = delegates or {}
        self._instruction_set = instruction_set
        self._check_fit()
        calls = [step for step in self.program.instructions if isinstance(step, CallDelegate)]
        self.delegate_blobs = [call.delegate.blob for call in calls]
        self.delegate_outputs: list[list[Array]] = [[] for _ in calls]
        self._steps = []
        for position, instruction in enumerate(self.program.instructions):
            with self._blaming(position):
                self._steps.append(self._prepare(instruction))
        self._memory = Memory(self.program)

    def reset(self) -> None:
        self._memory = Memory(self.program)

    def invoke(self, inputs: Sequence[Array]) -> list[Array]:
        for slot, array in zip(self.program.inputs, inputs, strict=True):
            with self._blaming(None):
                self._memory.write(slot, array)
        position = 0
        for _ in range(_MAX_STEPS):
            if position == len(self._steps):
                return [self._memory.read(slot) for slot in self.program.outputs]
            with self._blaming(position):
                destination = self._steps[position](self._memory)
            position = position + 1 if destination is None else destination
        raise SimulationError(f"{FILE} did not finish within {_MAX_STEPS:,} instructions.")

    def profile(self, inputs: Sequence[Array]) -> Profile:
        self.invoke(inputs)
        described = self.artifact.details.get("layers", ())
        layers = []
        for position, instruction in enumerate(self.program.instructions):
            kernel = _kernel_name(instruction)
            layer = described[position] if position < len(described) else {}
            layers.append(
                LayerProfile(
                    layer.get("name", f"instruction{position}"),
                    layer.get("operator", kernel),
                    kernel,
                    tuple(layer.get("modules", ())),
                    layer.get("macs"),
                )
            )
        return Profile(
            self.simulator,
            self.artifact.kind,
            arena_bytes=self.program.arena_bytes,
            state_bytes=self.program.state_bytes,
            flash_bytes=len(self.artifact.files[FILE]),
            layers=tuple(layers),
            notes=("RAM is the memory plan and flash the file. The ExecuTorch runtime is extra.",),
        )

    def _check_fit(self) -> None:
        written_for = self.program.metadata.get(INSTRUCTION_SET_METHOD, self._instruction_set)
        if written_for != self._instruction_set:
            raise SimulationError(
                f"{FILE} was written for the {written_for} instruction set, but this core runs "
                f"CMSIS-NN's {self._instruction_set} kernels. Compile the model for this core."
            )
        for side, specs, slots in (
            ("inputs", self.artifact.inputs, self.program.inputs),
            ("outputs", self.artifact.outputs, self.program.outputs),
        ):
            promised = [f"{spec.storage}{list(spec.physical_shape)}" for spec in specs]
            found = [f"{slot.dtype}{list(slot.shape)}" for slot in slots]
            if found != promised:
                raise SimulationError(
                    f"The {side} of {FILE} are {', '.join(found)}, but the manifest says "
                    f"{', '.join(promised)}. Compile the model again."
                )

    @contextmanager
    def _blaming(self, position: int | None) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            culprit = "an input"
            if position is not None:
                name = _kernel_name(self.program.instructions[position])
                culprit = f"instruction {position} ({name})"
            raise SimulationError(f"{FILE} fails at {culprit}: {refusal}.") from None

    def _prepare(self, instruction: Instruction) -> _Step:
        if isinstance(instruction, JumpUnless):
            return partial(_jump, instruction)
        if isinstance(instruction, CallDelegate):
            known = instruction.delegate.id in self._delegates
            require(known, f"the simulator '{self.simulator}' has no such delegate")
            return partial(self._delegate, instruction)
        from mcu_simulators.pte import cortex_m, portable

        call = bind(instruction)
        if call.operator.startswith("cortex_m::"):
            require_separate(call, in_place=call.name in cortex_m.ELEMENTWISE)
            return cortex_m.prepare(call, self._instruction_set)
        require_separate(call, in_place=call.name in portable.ELEMENTWISE)
        portable.check(call)
        return partial(portable.run, call)

    def _delegate(self, step: CallDelegate, memory: Memory) -> None:
        delegate = step.delegate
        inputs = tuple(map(memory.read, step.inputs))
        call = DelegateCall(step.index, delegate.blob, inputs, step.outputs, delegate.compile_specs)
        results = self._delegates[delegate.id](call)
        require(
            len(results) == len(step.outputs),
            f"it gave {len(results)} outputs where the file has {len(step.outputs)}",
        )
        for slot, result in zip(step.outputs, results, strict=True):
            memory.write(slot, result)
        self.delegate_outputs[step.index] = [memory.read(slot) for slot in step.outputs]


def _jump(jump: JumpUnless, memory: Memory) -> int | None:
    condition = jump.condition
    if isinstance(condition, Slot):
        require(condition.dtype == "bool", "the condition must be boolean")
        condition = bool(memory.read(condition).all())
    return None if condition else jump.destination


def _kernel_name(instruction: Instruction) -> str:
    if isinstance(instruction, CallKernel):
        return instruction.operator
    return instruction.delegate.id if isinstance(instruction, CallDelegate) else "jump"
