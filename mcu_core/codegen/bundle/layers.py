"""The statements of each layer, and of the state's reset."""

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.codegen.bundle.parts import ALWAYS, Constant, Parts
from mcu_core.codegen.c_text import block, c_type, comment, identifiers, plus
from mcu_core.codegen.layout import Branch
from mcu_core.codegen.plan.placement import overreads
from mcu_core.codegen.plan.planner import Plan
from mcu_core.codegen.plan.schedule import (
    CACHE_LINE,
    SCRATCH_ALIGNMENT,
    TENSOR_ALIGNMENT,
    BlockPart,
    Call,
    Copy,
)
from mcu_core.codegen.portable import copy_kernel
from mcu_core.codegen.selection import Choice
from mcu_core.ir import Tensor
from mcu_core.stages.kernels import Kernel, KernelContext

_BASES = {"arena": "memory", "state": "kept"}


class LayerWriter:
    """Writes C, and leaves what that C refers to in `parts`."""

    def __init__(self, plan: Plan, context: KernelContext) -> None:
        self.plan = plan
        self.context = context
        self.parts = Parts(context.prefix)
        # By name, those that the layers so far use when every library's condition holds.
        self.constant_bytes: dict[str, int] = {}
        self.branches: dict[BlockPart, Branch] = {}  # by their condition
        self._reaches = overreads(plan.schedule)
        choices = (call.choice for step in plan.schedule.steps for call in step.calls)
        used = dict.fromkeys(choice.library for choice in choices if choice and choice.library)
        self._libraries = sorted(used, key=lambda library: -library.priority)

    def layer(self, index: int, call: Call) -> list[str]:
        lines = [line for copy in call.before for line in self._copy(copy)]
        if call.choice is not None:
            lines += block("", self._choice(call))
        lines += [line for copy in call.after for line in self._copy(copy)]
        done = f"{self.context.prefix.upper()}LAYER_DONE({index});"
        return [comment(f"{index}: {_describe(call)}"), *self._if_taken(call, lines), done]

    def _if_taken(self, call: Call, lines: list[str]) -> list[str]:
        """A layer in a branch runs only on its own side."""
        guard = self.plan.schedule.guards.get(call.results[0], ()) if call.results else ()
        if not guard or not lines:
            return lines
        announced, tests, within = [], [], list[tuple[int, bool]]()
        for condition, side in guard:
            value = f"*({self._address(condition)})"
            if condition not in self.branches:
                macro = f"{self.context.prefix.upper()}BRANCH"
                announced.append(f"{macro}({len(self.branches)}, {value});")
                self.branches[condition] = Branch(tuple(within))
            within.append((list(self.branches).index(condition), side))
            tests.append(value if side else f"!{value}")
        return [*announced, *block(f"if ({' && '.join(tests)})", lines)]

    def reset(self) -> list[str]:
        lines = []
        for state in self.plan.schedule.states:
            assert state.data is not None
            address, stored = self._address(BlockPart.of(state)), state.data.view(np.uint8)
            if (stored == stored[0]).all():
                lines.append(f"memset({address}, {stored[0]}, {state.nbytes});")
                continue
            # A stream's history starts as one row many times over, so only that row is stored.
            row = _period(state.data)
            constant = self._count(self.parts.add_constant("state", row, ALWAYS))
            if row.nbytes == state.nbytes:
                lines.append(f"memcpy({address}, {constant.name}, {state.nbytes});")
            else:
                loop = f"for (size_t at = 0; at < {state.nbytes}; at += {row.nbytes})"
                lines += block(loop, [f"memcpy({address} + at, {constant.name}, {row.nbytes});"])
        return lines

    def _choice(self, call: Call) -> list[str]:
        assert call.op is not None and call.choice is not None
        choice, pointers = call.choice, []
        used = identifiers(choice.portable.call) & identifiers(choice.preferred.call)
        operands = (
            ("input", "const ", call.op.inputs, call.inputs),
            ("output", "", call.op.outputs, call.outputs),
        )
        for role, qualifier, tensors, views in operands:
            for index, (tensor, view) in enumerate(zip(tensors, views, strict=True)):
                name, pointer = f"{role}{index}", f"{qualifier}{c_type(tensor.dtype)} *"
                address = f"({qualifier}void *)({self._address(view)})"
                pointers.append(f"{pointer}const {name} = {address};")
                pointers += [] if name in used else [f"(void){name};"]
        if choice.library is None or choice.tuned is None:
            return pointers + self._kernel(call, choice.portable, ALWAYS)
        guard = self.parts.guard_of(choice.library)
        return [
            *pointers,
            f"#if {guard}",
            *self._kernel(call, choice.tuned, guard),
            "#else",
            *self._kernel(call, choice.portable, f"!{guard}"),
            "#endif",
        ]

    def _kernel(self, call: Call, kernel: Kernel, guard: str) -> list[str]:
        assert call.choice is not None
        self.parts.add_kernel(kernel, guard)
        used, lines = identifiers(kernel.call), []
        if "scratch" in used:
            address = self._address(BlockPart.of(call.scratch)) if call.scratch else "NULL"
            lines.append(f"void *const scratch = {address};")
        alignment = SCRATCH_ALIGNMENT if kernel is call.choice.tuned else 0
        for name, values in kernel.constants.items():
            if name in used:
                constant = self.parts.add_constant(name, values, guard, alignment)
                if name in kernel.sections:
                    constant.section, constant.alignment = kernel.sections[name], CACHE_LINE
                if kernel is call.choice.preferred:
                    self._count(constant)
                pointer = f"const {c_type(values.dtype.name)} *const"
                lines.append(f"{pointer} {name} = {constant.name};")
        return [*lines, kernel.call.strip("\n")]

    def choice_for(self, copy: Copy) -> Choice:
        source, destination, nbytes = copy.source, copy.destination, copy.source.nbytes
        portable = copy_kernel(
            self._address(destination), self._address(source), nbytes, self.context
        )
        is_aligned = source.offset % TENSOR_ALIGNMENT == destination.offset % TENSOR_ALIGNMENT == 0
        overlaps_from_above = (
            source.block.region == destination.block.region
            and 0 < self._offset(destination) - self._offset(source) < nbytes
        )
        for library in self._libraries if is_aligned and not overlaps_from_above else ():
            if tuned := library.copy(nbytes, self.context):
                return Choice(portable, library, tuned)
        return Choice(portable)

    def _copy(self, copy: Copy) -> list[str]:
        choice = self.choice_for(copy)
        if choice.library is None or choice.tuned is None:
            self.parts.add_kernel(choice.portable, ALWAYS)
            return [choice.portable.call]
        guard = self.parts.guard_of(choice.library)
        self.parts.add_kernel(choice.tuned, guard)
        self.parts.add_kernel(choice.portable, f"!{guard}")
        pointers = [
            f"const uint8_t *const input0 = {self._address(copy.source)};",
            f"uint8_t *const output0 = {self._address(copy.destination)};",
        ]
        tuned = block("", [*pointers, choice.tuned.call])
        return [f"#if {guard}", *tuned, "#else", choice.portable.call, "#endif"]

    def _offset(self, view: BlockPart) -> int:
        return self.plan.offsets[view.block] + view.offset

    def _address(self, view: BlockPart) -> str:
        source = view.block
        if source.region != "constant":
            return f"{_BASES[source.region]} + {self._offset(view)}"
        assert source.data is not None
        extra = self._reaches.get(source, source.nbytes) - source.nbytes
        padded = np.pad(source.data, (0, -(-extra // source.data.itemsize)))
        constant = self._count(self.parts.add_constant("tensor", padded, ALWAYS, TENSOR_ALIGNMENT))
        return f"(const uint8_t *){constant.name}{plus(view.offset)}"

    def _count(self, constant: Constant) -> Constant:
        self.constant_bytes[constant.name] = constant.values.nbytes
        return constant


def _period(values: Array) -> Array:
    """The shortest start of which the values are repeats."""
    sizes = np.flatnonzero(values.size % np.arange(1, values.size + 1) == 0) + 1
    return next(values[:n] for n in sizes if (values.reshape(-1, n) == values[:n]).all())


def _describe(call: Call) -> str:
    if call.op is None:
        return f"{call.name}."

    def shapes(tensors: tuple[Tensor, ...]) -> str:
        return ", ".join("x".join(map(str, tensor.shape)) or "1" for tensor in tensors)

    modules = f" ({', '.join(call.op.origin.modules)})" if call.op.origin.modules else ""
    free = "" if call.choice or call.before else " Its bytes are in place already."
    summary = f"{call.operator}, {shapes(call.op.inputs)} to {shapes(call.op.outputs)}"
    return f"{call.name}{modules}: {summary}.{free}"
