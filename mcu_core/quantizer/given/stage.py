"""The Quantize stage for a model that is already quantized."""

from collections.abc import Mapping, Sequence

from torch.fx import Node

from mcu_core.base.arrays import Calibration
from mcu_core.base.errors import DataError
from mcu_core.frontend.decompose import decompose
from mcu_core.frontend.eager import isolated
from mcu_core.fx.builder import arguments_of, constant_of, is_float, name_of
from mcu_core.fx.structure import RECURRENT, WEIGHTED, Structure
from mcu_core.ir.grids import Grid, Range
from mcu_core.quantizer import quantize
from mcu_core.quantizer.batching import BatchedGraph, Run
from mcu_core.quantizer.calibration import check_calibration, measure_ranges
from mcu_core.quantizer.finishing import finish
from mcu_core.quantizer.given import marks
from mcu_core.quantizer.given.bounds import Bounds
from mcu_core.quantizer.given.checking import check_on_noise
from mcu_core.quantizer.given.grids import complete_plan, spread_grids
from mcu_core.quantizer.given.weights import own_weights
from mcu_core.quantizer.grouping import state_pairs
from mcu_core.quantizer.layers import Rounded, nearest_weights, parameters_of
from mcu_core.quantizer.naming import Names
from mcu_core.quantizer.planning import Plan
from mcu_core.quantizer.ranges import needed_ranges
from mcu_core.quantizer.statistics import Statistics
from mcu_core.stages.context import Context
from mcu_core.stages.programs import FloatProgram, QuantizedProgram

TITLE = "Not on the model's own scales"
_NAMES_SHOWN = 5
_WIDE_STEPS = 1 << 14


def keep_scales(
    program: FloatProgram, calibration: Calibration, context: Context
) -> QuantizedProgram:
    with isolated():
        marked = marks.with_marks(program)
    if not marks.has_marks(marked):
        return quantize(marked, calibration, context)
    with isolated():
        decomposed = decompose(marked, more_rules=marks.RULES)
        quantized = _Quantization(decomposed, calibration, context)
        result = quantized.run()
        if not calibration:  # with it, the pipeline makes a better check
            check_on_noise(program, result, quantized.input_grids(), context)
        return result


class _Quantization:
    def __init__(self, program: FloatProgram, calibration: Calibration, context: Context) -> None:
        self.program, self.calibration, self.context = program, calibration, context
        self.graph = program.module.graph
        self._separate_state_writes()
        self.marks = marks.take_marks(self.graph)
        self.structure = Structure(self.graph)
        self.names = Names(program, self.structure)
        self.states = state_pairs(self.structure, len(program.states))
        self.own = spread_grids(self.structure, self.marks)
        self.own |= {write: self.own[read] for read, write in self.states if read in self.own}
        self.constants = {x: constant_of(x) for x in self.graph.find_nodes(op="get_attr")}
        self.findings: list[dict[str, str]] = []

    def _separate_state_writes(self) -> None:
        """A state must go out on the grid on which it comes in, whatever its last layer's is."""
        output, count = self.graph.output_node(), len(self.program.signature.outputs)
        results = arguments_of(output)[0]
        writes = [
            marks.unchanged(self.graph, x, output) if is_float(x) else x for x in results[count:]
        ]
        output.args = ((*results[:count], *writes),)

    def run(self) -> QuantizedProgram:
        plan, method = self._plan()
        for node in self.structure.stored:
            if node not in self.own and node.op != "get_attr" and not self.structure.selects(node):
                self._note(node, f"left in float: {plan.grids[node].dtype}, {method}")
        weights = self._weights(plan)
        self.context.diagnostics.record(TITLE, self.findings)
        # These are rounded and clipped earlier than in the float graph.
        changed = [x for x in self.own if x not in self.marks and x.op == "call_function"]
        module = finish(self.graph, self.constants, plan, weights, changed)
        return QuantizedProgram(module, self.program.signature, self.program.states)

    def input_grids(self) -> list[Grid | None]:
        return [self.own.get(node) for node in self.graph.find_nodes(op="placeholder")]

    def _note(self, node: Node, what: str) -> None:
        self.findings.append({"layer": self.names[node], "how": what})

    def _plan(self) -> tuple[Plan, str]:
        """Bounds are preferred to calibration, since no input can pass them."""
        structure, bounds = self.structure, Bounds(self.structure, self.own)
        unbounded = [node for node in structure.stored if node not in bounds.ranges]
        if not unbounded:
            statistics = {node: Statistics(values) for node, values in bounds.ranges.items()}
            plan = self._complete(statistics)
            in_int8 = {source for _, source in plan.narrow_reads} | plan.narrow_writes
            in_int8 |= {node for node, grid in plan.grids.items() if grid.dtype == "int8"}
            unbounded = [node for node in structure.stored if node in bounds.loose & in_int8]
            if not unbounded:
                return plan, "for the worst case"
        if not self.calibration:
            raise DataError(self._missing_scales(unbounded))
        check_calibration(self.program, self.calibration, self.context)
        with marks.saturating(self.marks):
            run = Run(BatchedGraph(self.graph))
            measured = measure_ranges(self.program, structure, run, self.calibration, self.context)
        return self._complete(measured), "calibrated"

    def _complete(self, statistics: Mapping[Node, Statistics]) -> Plan:
        known = {**statistics, **{x: Statistics(grid.range) for x, grid in self.own.items()}}
        ranges: dict[Node, Range] = needed_ranges(self.structure, known, _WIDE_STEPS)
        for read, write in self.states:
            ranges[read] = ranges[read].hull(ranges[write])
        is_wide = self.context.options.activations != "int8"
        return complete_plan(self.structure, self.own, ranges, self.states, is_wide)

    def _missing_scales(self, nodes: Sequence[Node]) -> str:
        names = [self.names[node] for node in nodes if not self.structure.selects(node)]
        shown = ", ".join(map(repr, names[:_NAMES_SHOWN])) + ", ..." * (len(names) > _NAMES_SHOWN)
        return (
            f"The model is only partly quantized: it has no scale for {shown or 'its state'}. Pass "
            "about 100 samples as calibration data. The scales that it has are kept."
        )

    def _weights(self, plan: Plan) -> dict[Node, Rounded]:
        input_scales, results = {}, {}
        for node in self.structure.stored:
            layer = self.structure.producer(node)
            if name_of(layer) in WEIGHTED | RECURRENT:
                source = self.structure.sources(node)[0]
                reader = self.structure.consumers(node, source)[0]
                input_scales[layer], results[layer] = plan.grid_read(reader, source).scale, node
        weights = nearest_weights(self.constants, input_scales, ())
        for layer, node in results.items():
            is_kept = []
            for weight, _ in parameters_of(layer):
                values = self.constants[weight].numpy()
                weights[weight], is_own = own_weights(layer, values, weights[weight])
                is_kept.append(is_own)
            if not all(is_kept):
                self._note(node, "weights rounded to symmetric int8")
        return weights
