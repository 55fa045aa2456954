"""Walks the quantized graph, and lowers what lies before each quantize node."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np
import torch
from torch.fx import Node

from mcu_core import ir
from mcu_core.base.arrays import Shape
from mcu_core.base.origin import read_origin
from mcu_core.frontend.eager import isolated
from mcu_core.fx.builder import (
    arguments_of,
    dtype_of,
    is_float,
    is_integer,
    merged_origin,
    name_of,
    shape_of,
)
from mcu_core.fx.structure import (
    DEQUANTIZE,
    INDEX_BOUND,
    QUANTIZE,
    Chain,
    chain_roots,
    clamp_limits,
    fraction_bits,
)
from mcu_core.ir.grids import Grid
from mcu_core.lowering.call import Call, array_of
from mcu_core.lowering.chains import INDEX, clamp_steps, integer_grid, lower_chain
from mcu_core.lowering.emitter import Emitter
from mcu_core.lowering.recurrent import recurrent
from mcu_core.lowering.state_layouts import state_layouts
from mcu_core.lowering.tidying import Source, tidy
from mcu_core.lowering.views import View
from mcu_core.model.memory_format import TensorSpec
from mcu_core.quantizer.finishing import grid_of
from mcu_core.stages.programs import QuantizedProgram
from mcu_core.stages.registry import registry


def lower_program(program: QuantizedProgram) -> ir.Graph:
    """State is private, so it takes whichever layout needs fewer bytes moved."""
    with isolated():
        graphs = [_Lowering(program).run(layout) for layout in state_layouts(program)]
    graph = min(graphs, key=_transposed_bytes)
    graph.verify()
    return graph


def _transposed_bytes(graph: ir.Graph) -> int:
    return sum(op.output.nbytes for op in graph.ops if isinstance(op, ir.Transpose))


def _grid_after(node: Node) -> Grid | None:
    return next((grid_of(user) for user in node.users if name_of(user) == QUANTIZE), None)


def _described(spec: TensorSpec, tensor: ir.Tensor) -> TensorSpec:
    if np.dtype(spec.dtype).kind != "f":
        return replace(spec, storage=tensor.dtype)
    return replace(spec, storage=tensor.dtype, scale=tensor.scale, zero_point=tensor.zero_point)


class _Lowering:
    def __init__(self, program: QuantizedProgram) -> None:
        self.program = program
        self.graph = program.module.graph
        self.roots = chain_roots(self.graph)
        self.out = Emitter()
        self.views: dict[Node, View] = {}
        self.sequences: dict[Node, list[View]] = {}
        self.sources: dict[ir.Tensor, Source] = {}

    def run(self, state_orders: Sequence[Shape]) -> ir.Graph:
        signature, states = self.program.signature, self.program.states
        names = [*(spec.name for spec in signature.inputs), *(state.name for state in states)]
        orders = [tuple(range(len(spec.shape))) for spec in signature.inputs]
        orders += state_orders
        reads = list(map(self._input, self.graph.find_nodes(op="placeholder"), names, orders))
        for node in self.graph.nodes:
            if name_of(node) == QUANTIZE or self._is_integer_result(node):
                self.view(node)

        results, count = arguments_of(self.graph.output_node())[0], len(signature.outputs)
        inputs = reads[: len(signature.inputs)]
        outputs = [self._output(node, range(len(shape_of(node)))) for node in results[:count]]
        carried = []
        for state, read, node, order in zip(
            states, reads[len(inputs) :], results[count:], state_orders, strict=True
        ):
            grid = Grid(read.scale, read.zero_point, read.dtype)
            write = self._output(node, order, grid)
            initial = (
                grid.quantize(state.initial.transpose(order))
                if is_float(node)
                else state.initial.transpose(order)
            )
            carried.append(
                ir.State(read, write, np.array(initial, read.dtype, order="C").reshape(read.shape))
            )
        graph = ir.Graph(
            tuple(self.out.ops),
            tuple(inputs),
            tuple(outputs),
            tuple(map(_described, signature.inputs, inputs)),
            tuple(map(_described, signature.outputs, outputs)),
            tuple(carried),
        )
        return tidy(graph, self.sources)

    def _is_integer_result(self, node: Node) -> bool:
        """Whether it is an integer tensor that reaches memory. Those are lowered in their order."""
        is_read = node not in self.roots or any(user not in self.roots for user in node.users)
        return node.op == "call_function" and is_integer(node) and is_read

    def view(self, node: Node) -> View:
        """The value of a quantize or dequantize node, or of an integer node."""
        if node not in self.views:
            before = self.out.origin
            self.views[node] = view = self._lower(node)
            self.out.origin = before
            self._note_source(node, view)
        return self.views[node]

    def _note_source(self, node: Node, view: View) -> None:
        source, order = read_origin(node.meta).node, view.order()
        if source and view.holds(order):
            self.sources.setdefault(view.tensor, (source, order))

    def _input(self, node: Node, name: str, order: tuple[int, ...]) -> ir.Tensor:
        grid = _grid_after(node) or integer_grid(dtype_of(node))
        if is_float(node) and not node.users:
            grid = Grid(1.0)
        elif (bits := fraction_bits(node)) is not None:
            grid = Grid(2.0**-bits, 0, "int32")
        elif dtype_of(node) == torch.int16 and INDEX_BOUND not in node.meta:
            grid = Grid(1.0, 0, "int16")
        tensor = self.out.tensor(name, [shape_of(node)[axis] for axis in order], grid)
        self.views[node] = View.of(tensor, shape_of(node), order)
        self._note_source(node, self.views[node])
        return tensor

    def _output(self, node: Node, order: Sequence[int], grid: Grid | None = None) -> ir.Tensor:
        view = self.view(node)
        origin = read_origin(node.meta)
        self.out.origin = origin.without_node()
        tensor = self.out.arrange(self.out.convert(view, grid) if grid else view, tuple(order))
        self._note_source(node, View.of(tensor, view.shape, tuple(order)))
        return tensor

    def _lower(self, node: Node) -> View:
        name = name_of(node)
        if node.op == "get_attr":
            return self._constant(node, integer_grid(dtype_of(node)))
        if name not in (QUANTIZE, DEQUANTIZE):
            return self._compute(node, None)
        given = node.all_input_nodes[0]
        if name == DEQUANTIZE:
            return (
                self._constant(given, grid_of(node)) if given.op == "get_attr" else self.view(given)
            )
        self.out.origin = read_origin(node.meta)
        is_known = given.op == "placeholder" or name_of(given) == DEQUANTIZE
        view = self.view(given) if is_known else self._compute(given, grid_of(node))
        return self.out.convert(view, grid_of(node))

    def _constant(self, node: Node, grid: Grid) -> View:
        return View.of(self.out.constant(array_of(node), grid), shape_of(node))

    def _compute(self, node: Node, grid: Grid | None) -> View:
        """Lowers the operators between a result and the stored tensors before it."""
        self.out.origin = read_origin(node.meta)
        result = grid or INDEX
        clamp, limits = result.limits, clamp_limits(node)
        if (
            limits
            and node.all_input_nodes[0] not in self.roots
            and is_float(node.all_input_nodes[0])
        ):
            node, clamp = node.all_input_nodes[0], clamp_steps(result, limits)
            self.out.origin = merged_origin(read_origin(node.meta), self.out.origin)
        elif node in self.roots:
            chain = Chain.ending_at(node, lambda x: name_of(x) == DEQUANTIZE or x not in self.roots)
            self.out.origin = reduce(merged_origin, (read_origin(x.meta) for x in chain.members))
            return lower_chain(self.out, chain, self.view(chain.source), grid)
        if node.target is operator.getitem:
            return self._sequence(node.all_input_nodes[0])[int(arguments_of(node)[1])]
        lower = registry().lowerings()[name_of(node)].lower
        view: View = lower(Call(self.out, node, self.view, result, clamp))
        return view

    def _sequence(self, layer: Node) -> list[View]:
        if layer not in self.sequences:
            grids = {arguments_of(u)[1]: grid for u in layer.users if (grid := _grid_after(u))}
            call = Call(self.out, layer, self.view, INDEX, INDEX.limits)
            self.sequences[layer] = recurrent(call, grids)
        return self.sequences[layer]
