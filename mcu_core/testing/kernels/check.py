"""Runs many kernels in one firmware image, and compares them with the reference.

The whole arena goes in and comes back. Each kernel's buffers lie between gaps of random bytes, so
a stray write shows as surely as a wrong value.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from mcu_core.base.arrays import Array
from mcu_core.codegen.portable import portable_kernel
from mcu_core.compiler.pipeline import build_graph
from mcu_core.ir import Gather, Graph, Interpreter, Op, Tensor
from mcu_core.model.targets import Target
from mcu_core.runtime.build import Build
from mcu_core.stages.kernels import Kernel, KernelContext, KernelLibrary
from mcu_core.stages.registry import registry
from mcu_core.testing.bundles import Statements, raw_build

_GAP = 96
_ALIGNED = "__attribute__((aligned(16)))"
# The smallest board has 4 MiB of RAM.
_IMAGE_BYTES = 2**20
_PATTERNS = ("random", "extremes", "near zero", "highest", "lowest", "random")


class PortableKernels(KernelLibrary):
    """The core's portable C, for checking it on a target that has tuned kernels."""

    name = "portable"

    def supports(self, target: Target) -> bool:
        return True

    def select(self, op: Op, context: KernelContext) -> Kernel:
        return portable_kernel(op, context)


@dataclass(frozen=True)
class KernelReport:
    """`kernels` counts the checked operators by kernel name. `declined` got no kernel."""

    kernels: Counter[str]
    declined: tuple[Op, ...]

    @property
    def checked(self) -> int:
        return self.kernels.total()


@dataclass(frozen=True)
class _Call:
    """One kernel with one placement of its buffers, within `start`..`end` of the arena."""

    index: int
    op: Op
    kernel: Kernel
    placement: str
    offsets: dict[Tensor, int]
    scratch: int
    start: int
    end: int


def check_kernels(
    ops: Sequence[Op],
    target: str | Target,
    library: KernelLibrary | None = None,
    *,
    simulator: str = "qemu",
    options: Mapping[str, Any] | None = None,
    optimize: Literal["speed", "size"] = "speed",
    requires: Sequence[str] = (),
) -> KernelReport:
    """Raises AssertionError unless every kernel gives the reference's bytes and writes no others.

    Each runs on random and extreme inputs: with its buffers apart, and with its output at exactly
    each declared overlap lead. Without a `library`, kernels are chosen as a compile would.
    `options` are the simulator's, and `requires` names libraries to link, such as "cmsis-nn".
    """
    core = target if isinstance(target, Target) else registry().targets[target]
    libraries = (
        [library] if library else [*registry().kernel_libraries_for(core), PortableKernels()]
    )
    context = KernelContext(core, "model_", optimize)
    images: list[list[_Call]] = [[]]
    kernels, declined = Counter[str](), []
    for index, op in enumerate(ops):
        kernel = next(filter(None, (x.select(op, context) for x in libraries)), None)
        if kernel is None:
            declined.append(op)
            continue
        kernels[kernel.name] += 1
        if images[-1] and images[-1][-1].end > _IMAGE_BYTES:
            images.append([])
        images[-1] += _calls(index, op, kernel, images[-1][-1].end if images[-1] else 0)
    faults: dict[int, str] = {}
    for calls in filter(None, images):
        build = _build(core, calls, requires)
        with build.runner(simulator, options) as session:
            random = np.random.default_rng(0)
            for pattern in _PATTERNS:
                before, expected = _prepare(calls, pattern, random)
                (after,) = session.run_stored([before])
                for call in calls:
                    if fault := _fault(call, before, after, expected[call.index]):
                        where = f"{call.kernel.name}, {call.placement}, {pattern} input"
                        message = f"ops[{call.index}] ({where}): {fault}\n    {call.op!r}"
                        faults.setdefault(call.index, message)
    if faults:
        shown = "\n".join(faults[index] for index in sorted(faults)[:4])
        raise AssertionError(
            f"{len(faults)} of {kernels.total()} kernels fail on {core.name}: "
            f"{sorted(faults)}\n{shown}"
        )
    return KernelReport(kernels, tuple(declined))


def check_graph(
    graph: Graph,
    target: str | Target,
    backend: str | None = None,
    *,
    simulator: str = "qemu",
    options: Mapping[str, Any] | None = None,
    backend_options: Mapping[str, Any] | None = None,
) -> None:
    """Compiles an integer graph with a backend, and expects the reference's bytes."""
    build = build_graph(graph, target, backend, options=backend_options)
    reference, random = Interpreter(graph), np.random.default_rng(0)
    with build.runner(simulator, options) as session:
        for pattern in _PATTERNS:
            inputs = [_values(tensor, graph.ops, pattern, random) for tensor in graph.inputs]
            pairs = zip(
                graph.outputs, session.run_stored(inputs), reference.run(inputs), strict=True
            )
            for tensor, found, expected in pairs:
                if difference := _difference(found, expected):
                    raise AssertionError(f"'{tensor.name}', on {pattern} input: {difference}")


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _calls(index: int, op: Op, kernel: Kernel, start: int) -> Iterator[_Call]:
    placements: list[tuple[str, Tensor | None, int]] = [("buffers apart", None, 0)]
    for position, lead in kernel.overlap.items():
        shared = op.inputs[position]
        uses = [i for i, tensor in enumerate(op.inputs) if tensor is shared]
        if all(kernel.overlap.get(use, lead + 1) <= lead for use in uses):
            for distance in (_round_up(lead, 4), _round_up(lead, 4) + 4 * (1 + index % 9)):
                placements.append((f"output {distance} below input{position}", shared, distance))
    for placement, overwritten, distance in placements:
        scratch = _round_up(start + _GAP, 16)
        offsets, end = {}, scratch + kernel.scratch_bytes
        for count, tensor in enumerate(dict.fromkeys((*op.outputs, *op.inputs))):
            if tensor is not overwritten:
                # Kernels are promised only 4-byte alignment.
                offsets[tensor] = _round_up(end + _GAP, 16) + 4 * ((index + count) % 4)
                end = offsets[tensor] + tensor.nbytes
            if overwritten and tensor is op.output:
                offsets[tensor] += max(-distance, 0)
                offsets[overwritten] = offsets[tensor] + distance
                end = max(offsets[t] + t.nbytes for t in (tensor, overwritten))
        end += _GAP + kernel.overread
        yield _Call(index, op, kernel, placement, offsets, scratch, start, end)
        start = end


def _pointers(op: Op) -> list[tuple[str, str, Tensor]]:
    return [
        *((f"const {t.dtype}_t *", f"input{i}", t) for i, t in enumerate(op.inputs)),
        *((f"{t.dtype}_t *", f"output{i}", t) for i, t in enumerate(op.outputs)),
    ]


def _function(index: int, op: Op, kernel: Kernel) -> str:
    parameters = "".join(f"{c_type}{name}, " for c_type, name, _ in _pointers(op))
    lines = []
    for name, values in kernel.constants.items():
        symbol, c_type = f"constant{index}_{name}", f"{values.dtype.name}_t"
        items = ",".join(map(str, values.ravel().tolist())) or "0"
        lines.append(f"static const {c_type} {symbol}[] {_ALIGNED} = {{{items}}};")
        lines.append(f"const {c_type} *const {name} = {symbol};")
    body = "\n".join([*lines, kernel.call, "return 0;"])
    head = f"__attribute__((noinline)) static int kernel{index}({parameters}void *scratch)"
    return f"{head}\n{{\n{body}\n}}"


def _build(target: Target, calls: Sequence[_Call], requires: Sequence[str]) -> Build:
    once = {call.index: call for call in calls}.values()
    sources: dict[str, str] = {}
    for name, text in (item for call in once for item in call.kernel.sources.items()):
        if sources.setdefault(name, text) != text:
            raise AssertionError(f"Two kernels have different sources named {name}.")
    declarations = [
        *dict.fromkeys(call.kernel.declarations for call in once),
        *(_function(call.index, call.op, call.kernel) for call in once),
    ]
    layers = []
    for call in calls:
        offsets = [*(call.offsets[tensor] for _, _, tensor in _pointers(call.op)), call.scratch]
        arguments = ", ".join(f"(void *)(arena + {offset})" for offset in offsets)
        name = f"ops[{call.index}], {call.placement}"
        code = f"return kernel{call.index}({arguments});"
        layers.append(Statements(name, code, call.op.kind, call.kernel.name))
    return raw_build(
        target,
        layers,
        calls[-1].end,
        declarations="\n".join(declarations),
        sources=sources,
        requires=requires,
    )


def _values(tensor: Tensor, ops: Sequence[Op], pattern: str, random: np.random.Generator) -> Array:
    if tensor.data is not None:
        return tensor.data
    low, high = int(np.iinfo(tensor.dtype).min), int(np.iinfo(tensor.dtype).max)
    for op in ops:
        if isinstance(op, Gather) and tensor is op.inputs[1]:
            low, high = 0, min(high, op.input.shape[op.axis] - 1)
    if pattern == "random":
        values = random.integers(low, high + 1, tensor.shape)
    elif pattern == "near zero":
        values = np.clip(tensor.zero_point + random.integers(-4, 5, tensor.shape), low, high)
    else:
        choices = {"extremes": [low, high], "highest": [high], "lowest": [low]}[pattern]
        values = random.choice(choices, tensor.shape)
    return np.asarray(values).astype(tensor.dtype)


def _view(arena: Array, call: _Call, tensor: Tensor) -> Array:
    start = call.offsets[tensor]
    return arena[start : start + tensor.nbytes].view(tensor.dtype).reshape(tensor.shape)


def _prepare(
    calls: Sequence[_Call], pattern: str, random: np.random.Generator
) -> tuple[Array, dict[int, list[Array]]]:
    """An arena with the inputs in place, and each operator's expected outputs."""
    arena = random.integers(0, 256, calls[-1].end, np.uint8)
    inputs: dict[int, dict[Tensor, Array]] = {}
    expected = {}
    for call in calls:
        op = call.op
        if call.index not in inputs:
            inputs[call.index] = {t: _values(t, [op], pattern, random) for t in op.inputs}
            expected[call.index] = op.run([inputs[call.index][t] for t in op.inputs])
        for tensor, values in inputs[call.index].items():
            _view(arena, call, tensor)[...] = values
    return arena, expected


def _difference(found: Array, expected: Array) -> str | None:
    wrong = np.argwhere(found != expected)
    if not len(wrong):
        return None
    first = tuple(wrong[0].tolist())
    return (
        f"{len(wrong)} of {found.size} values differ, first at {first}: "
        f"{found[first]} instead of {expected[first]}"
    )


def _fault(call: _Call, before: Array, after: Array, expected: Sequence[Array]) -> str | None:
    for index, (tensor, values) in enumerate(zip(call.op.outputs, expected, strict=True)):
        if difference := _difference(_view(after, call, tensor), values):
            return f"output{index}: {difference}"
    buffers = {name: (call.offsets[t], t.nbytes) for _, name, t in _pointers(call.op)}
    buffers["scratch"] = call.scratch, call.kernel.scratch_bytes
    changed = before[call.start : call.end] != after[call.start : call.end]
    for name, (offset, size) in buffers.items():
        if not name.startswith("input"):
            changed[offset - call.start :][:size] = False
    if not changed.any():
        return None
    stray = call.start + int(changed.argmax())
    name, (offset, size) = min(
        buffers.items(), key=lambda item: max(item[1][0] - stray, stray - sum(item[1]))
    )
    return (
        f"{int(changed.sum())} bytes outside its output and scratch changed, "
        f"first at byte {stray - offset} of {name}, which has {size}"
    )
