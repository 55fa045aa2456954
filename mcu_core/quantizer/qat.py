"""Quantization-aware training."""

import copy
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Interpreter, Node

from mcu_core.base.errors import DataError, ModelError
from mcu_core.frontend import check_prepared, prepare
from mcu_core.frontend.decompose import decompose
from mcu_core.frontend.eager import isolated
from mcu_core.frontend.float_indices import with_exact_indices
from mcu_core.fx.builder import arguments_of, constant_of, name_of, set_source
from mcu_core.fx.structure import RECURRENT, SELECTING, WEIGHTED, Structure, parameter_inputs
from mcu_core.ir.grids import Grid, Range
from mcu_core.model.memory_format import TensorSpec, inverse
from mcu_core.model.signature import is_tensor
from mcu_core.quantizer.number_types import SPECTRA, prefers_wide
from mcu_core.quantizer.ranges import needed_ranges, softmax_axes
from mcu_core.quantizer.statistics import Statistics, row_maxima
from mcu_core.stages.programs import FloatProgram, ProgramModule

# How far a range shrinks towards that of each batch.
_MOMENTUM = 0.01


def prepare_qat(
    model: nn.Module, example_inputs: Any, per_channel_linear: bool = False
) -> nn.Module:
    """A trainable copy of the model that simulates int8, in training mode.

    It takes the model's arguments, in batches of any multiple of the example's. Batch norm is
    folded and dropout removed, so start from a trained model. `compile` takes the result without
    calibration data. Give it the same `per_channel_linear`.
    """
    examples = (example_inputs,) if is_tensor(example_inputs) else tuple(example_inputs)
    program = prepare(model, examples)
    signature = program.signature
    samples = [signature.physical_inputs(signature.logical_inputs(examples))]
    check_prepared(model, program, samples)
    with isolated():
        return QatModule(decompose(with_exact_indices(program, samples)), per_channel_linear)


def _rounded(x: Tensor, scale: Tensor | float, low: float, high: float) -> Tensor:
    """Gradients pass straight through the rounding, but not through saturation."""
    steps = (x / scale).clamp(low, high)
    return (steps + (steps.round() - steps).detach()) * scale


class QatModule(ProgramModule):
    """Ranges follow the data in training mode, and are fixed in eval mode."""

    seen: Tensor  # for each stored tensor: lowest, highest, and lowest row maximum
    batches: Tensor

    def __init__(self, program: FloatProgram, per_channel_linear: bool) -> None:
        super().__init__()
        self.program, self.per_channel_linear = program, per_channel_linear
        graph = program.module.graph
        self.structure = Structure(graph)
        # A window or a filter bank stays as it is: a bank's weights must never turn negative.
        layers = [x for x in graph.nodes if not name_of(x).startswith(("addcmul", "mcuflow::"))]
        trained = [x for node in layers for x in parameter_inputs(node)]
        trained += [x for x in self.structure.stored if x.op == "get_attr" and _is_table(x)]
        self.weights = nn.ParameterDict({str(x.target): constant_of(x).clone() for x in trained})
        self.register_buffer("seen", torch.zeros(len(self.structure.stored), 3))
        self.register_buffer("batches", torch.zeros((), dtype=torch.int64))
        self.reset_state()

    def __deepcopy__(self, memo: dict[int, Any]) -> "QatModule":
        twin = QatModule(self.program, self.per_channel_linear).train(self.training)
        twin.load_state_dict(self.state_dict())
        return twin

    def reset_state(self) -> None:
        """Starts a new sequence, for a model with buffers that `forward` updates."""
        self.states: list[Tensor] = []

    def forward(self, *arguments: Any) -> Any:
        signature = self.program.signature
        if len(arguments) != len(signature.arguments.children):
            raise DataError(f"The model takes {len(signature.arguments.children)} argument(s).")
        tensors = signature.arguments.flatten(arguments)
        inputs = list(map(_as_calls, tensors, signature.inputs))
        calls = max(map(len, inputs))
        if not self.states or len(self.states[0]) != calls:
            self.states = [torch.tensor(state.initial)[None] for state in self.program.states]
        inputs = [x.expand(calls, *x.shape[1:]) for x in (*inputs, *self.states)]
        if self.batches == 0:
            with torch.no_grad():
                self._record(self._run(inputs, {})[1])
        results, extremes = self._run(inputs, self._ranges())
        if self.training:
            self._record(extremes)
        self.states = [x.detach() for x in results[len(signature.outputs) :]]
        return signature.result.rebuild(map(_as_batch, results, signature.outputs))

    def to_program(self, example_inputs: tuple[Any, ...]) -> FloatProgram:
        signature = self.program.signature
        try:
            signature.physical_inputs(signature.logical_inputs(example_inputs))
        except DataError as error:
            raise ModelError(f"Compile with the example that prepare_qat had. {error}") from error
        if self.batches == 0:
            raise ModelError("The model from prepare_qat has seen no data. Train it first.")
        if not all(x.isfinite().all() for x in (*self.weights.values(), self.seen[:, :2])):
            raise ModelError("The model's weights hold NaN or infinity: its training diverged.")
        module = GraphModule(self.program.module, copy.deepcopy(self.program.module.graph))
        for name, weight in self.weights.items():
            setattr(module, name, weight.detach().clone())
        for node in module.graph.nodes:
            if node.op in ("placeholder", "call_function"):
                set_source(node, node.name)
        ranges = {
            node.name: (r.low, r.high)
            for node, r in self._ranges().items()
            if node.op != "get_attr"
        }
        return dataclasses.replace(self.program, module=module, learned_ranges=ranges)

    def _ranges(self) -> dict[Node, Range]:
        statistics = {
            node: Statistics(
                Range(low, high), softmax_floor=floor if floor < math.inf else -math.inf
            )
            for node, (low, high, floor) in zip(
                self.structure.stored, self.seen.tolist(), strict=True
            )
        }
        with torch.no_grad():
            return needed_ranges(self.structure, statistics)

    def _run(
        self, inputs: Sequence[Tensor], ranges: dict[Node, Range]
    ) -> tuple[list[Tensor], Tensor]:
        """The graph has the example's shapes, so it is mapped over the batch."""

        def one_call(*tensors: Tensor) -> tuple[Tensor, ...]:
            simulation = _Simulation(self, ranges)
            return (*simulation.run(*tensors), torch.stack(simulation.extremes))

        if any(name_of(node) in RECURRENT for node in self.structure.graph.nodes):
            each = map(one_call, *inputs)  # vmap has no rule for these
            *results, extremes = map(torch.stack, zip(*each, strict=True))
        else:
            *results, extremes = torch.vmap(one_call)(*inputs)
        lowest, highest = extremes.amin(0), extremes.amax(0)
        return results, torch.stack([lowest[:, 0], highest[:, 1], lowest[:, 2]], 1)

    def _record(self, extremes: Tensor) -> None:
        """A range grows at once and shrinks slowly, since clipping costs more than rounding."""
        new = extremes.detach()
        blended = self.seen.lerp(new, _MOMENTUM if self.batches else 1.0)
        outwards = torch.tensor([-1, 1, -1])
        self.seen.copy_(torch.where(blended * outwards > new * outwards, blended, new))
        self.batches += 1


def _is_table(constant: Node) -> bool:
    return any(name_of(user) == "index_select" for user in constant.users)


def _as_calls(batch: Tensor, spec: TensorSpec) -> Tensor:
    """[calls, ...physical shape]."""
    shape = tuple(batch.shape)
    if (
        len(shape) != len(spec.shape)
        or shape[1:] != spec.shape[1:]
        or batch.numel() % math.prod(spec.shape)
    ):
        raise DataError(
            f"'{spec.name}' has shape {shape}, which is no batch of the example's {spec.shape}."
        )
    return batch.reshape(-1, *spec.shape).permute(0, *(axis + 1 for axis in spec.dim_order))


def _as_batch(calls: Tensor, spec: TensorSpec) -> Tensor:
    logical = calls.permute(0, *(axis + 1 for axis in inverse(spec.dim_order)))
    return logical.flatten(0, 1) if spec.shape else logical.squeeze(0)


class _Simulation(Interpreter):
    """One call, with weights and stored tensors rounded as they will be."""

    def __init__(self, owner: QatModule, ranges: dict[Node, Range]) -> None:
        super().__init__(owner.program.module)
        self.owner, self.ranges = owner, ranges
        self.extremes: list[Tensor] = []

    def run_node(self, n: Node) -> Any:
        if n.op == "get_attr" and str(n.target) in self.owner.weights:
            value = self._weight(n, self.owner.weights[str(n.target)])
        else:
            value = super().run_node(n)
        if n not in self.owner.structure.stored:
            return value
        finite = value.detach().nan_to_num(0, 0, 0)
        floors = [row_maxima(finite, axis).min() for axis in softmax_axes(n)]
        floor = torch.stack([torch.tensor(math.inf), *floors]).min()
        self.extremes.append(torch.stack([finite.min(), finite.max(), floor]))
        if n not in self.ranges or name_of(n) in SELECTING:
            return value
        structure = self.owner.structure
        if name_of(n) in SPECTRA or any(prefers_wide(structure, x) for x in structure.readers[n]):
            return value  # It will be int16.
        grid = Grid.covering(self.ranges[n])
        return _rounded(value, grid.scale, -128 - grid.zero_point, 127 - grid.zero_point)

    def _weight(self, node: Node, weight: Tensor) -> Tensor:
        user = next(iter(node.users))
        if name_of(user) not in WEIGHTED | RECURRENT or weight.dim() < 2:
            return weight
        axis = int(name_of(user) == "conv_transpose2d" and len(weight) != arguments_of(user)[6])
        per_channel = name_of(user) != "linear" or self.owner.per_channel_linear
        others = [a for a in range(weight.dim()) if a != axis or not per_channel]
        scale = weight.detach().abs().amax(others, keepdim=True).clamp(min=1e-12) / 127
        # Nothing saturates, and a limit of 127 would cut the largest weight's gradient.
        return _rounded(weight, scale, -128, 128)
