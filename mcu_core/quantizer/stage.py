"""The Quantize stage: decompose, observe with PT2E, plan the grids, convert."""

import copy
from collections.abc import Collection

import numpy as np
import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec, Quantizer

from mcu_core.base.arrays import Calibration
from mcu_core.frontend.decompose import decompose
from mcu_core.frontend.eager import isolated
from mcu_core.fx.builder import set_source
from mcu_core.fx.structure import Structure
from mcu_core.ir.grids import Range
from mcu_core.quantizer.calibration import run_calibration
from mcu_core.quantizer.checking import check_decomposed
from mcu_core.quantizer.finishing import finish
from mcu_core.quantizer.observers import RangeObserver, Statistics
from mcu_core.quantizer.options import CalibrationMethod
from mcu_core.quantizer.planning import plan_grids
from mcu_core.quantizer.ranges import softmax_axes
from mcu_core.stages.context import Context
from mcu_core.stages.programs import FloatProgram, QuantizedProgram, TorchProgram

# Stands in for the values within a learned range: most lie near its middle.
_BELL = 0.5 + 0.5 * np.arctanh(np.linspace(-0.999, 0.999, 1000)) / np.arctanh(0.999)


class IntegerQuantizer(Quantizer):  # type: ignore[misc]
    """Puts an observer on each stored tensor. Sharing is settled after calibration."""

    def __init__(self, stored: Collection[str], calls: int) -> None:
        super().__init__()
        self._stored, self._calls = stored, calls

    def annotate(self, model: GraphModule) -> GraphModule:
        for node in model.graph.nodes:
            if node.name in self._stored:
                observer = RangeObserver.with_args(
                    calls=self._calls, softmax_axes=softmax_axes(node)
                )
                spec = QuantizationSpec(torch.int8, observer, -128, 127, torch.per_tensor_affine)
                node.meta["quantization_annotation"] = QuantizationAnnotation(output_qspec=spec)
        return model

    def validate(self, model: GraphModule) -> None:
        """Decomposition has already refused what cannot be quantized."""


def quantize_program(
    program: FloatProgram, calibration: Calibration, context: Context
) -> QuantizedProgram:
    options = context.options
    with isolated():
        decomposed = program if program.learned_ranges else decompose(program)
        structure = Structure(decomposed.module.graph)
        stored = {node.name: node for node in structure.stored}
        module = GraphModule(decomposed.module, copy.deepcopy(decomposed.module.graph))
        observed = prepare_pt2e(module, IntegerQuantizer(stored, max(len(calibration), 1)))
    if program.learned_ranges:  # one run shows the observers the constants
        zeros = [np.zeros(spec.physical_shape, spec.dtype) for spec in program.signature.inputs]
        TorchProgram(observed, program.signature, program.states).start()(zeros)
    else:
        run_calibration(observed, decomposed, calibration, context)
    with isolated():
        observers = {
            stored[node.all_input_nodes[0].name]: observed.get_submodule(node.target)
            for node in observed.graph.nodes
            if node.op == "call_module"
        }
        statistics = {
            node: _statistics(node, observer, program, options.calibration_method)
            for node, observer in observers.items()
        }
        plan = plan_grids(structure, statistics, len(program.states), bool(program.learned_ranges))
        for node, observer in observers.items():
            observer.use(plan.grids[node])
        clipped = {node.name for node in plan.clipped}
        for node in observed.graph.nodes:
            if node.name in clipped:
                set_source(node, "")
        narrow = {node.name: grid for node, grid in plan.narrow.items()}
        converted = convert_pt2e(observed, fold_quantize=False)
        module = finish(converted, narrow, options.per_channel_linear)
    check_decomposed(program, decomposed, calibration)
    return QuantizedProgram(module, program.signature, program.states)


def _statistics(
    node: Node, observer: RangeObserver, program: FloatProgram, method: CalibrationMethod
) -> Statistics:
    if node.op == "get_attr":
        return observer.statistics(None)
    if not program.learned_ranges:
        return observer.statistics(method)
    learned = Range(*program.learned_ranges[node.name])
    return Statistics(learned, np.interp(_BELL, (0, 1), learned).astype(np.float32))
